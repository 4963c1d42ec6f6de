"""The checks on a finished output. `output.py` is the entry point."""

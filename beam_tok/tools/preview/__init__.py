"""A preview of what the steps do to a sample. `findings.py` is the entry point."""

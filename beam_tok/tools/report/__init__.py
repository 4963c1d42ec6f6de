"""The HTML report on a finished output. `page.py` is the entry point."""

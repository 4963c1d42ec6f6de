"""Looking into a finished output: its rows, its documents and their text."""

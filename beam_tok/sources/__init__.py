"""Finding input files, and reading them into blocks."""

"""The built-in document steps."""

"""Reading tar and zip files like folders, in a single pass."""

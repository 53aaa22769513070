"""Files that hold code objects."""

"""One reader for each format of code object."""

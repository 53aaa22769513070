"""Generated callers for a kernel's layout."""

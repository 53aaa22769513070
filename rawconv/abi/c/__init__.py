"""C and C++ declarations, as parameter types."""

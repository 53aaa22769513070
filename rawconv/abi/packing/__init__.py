"""Python values as the bytes of an argument buffer."""

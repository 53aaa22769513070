"""The ways in which people write problems, one file each."""

"""The checks for races and for memory that nothing wrote."""

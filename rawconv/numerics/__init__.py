"""Number types, rounding, and the arithmetic of matrix cores."""

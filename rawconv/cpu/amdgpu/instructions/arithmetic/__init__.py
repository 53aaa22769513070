"""What the arithmetic instructions compute, as tables of functions of NumPy arrays."""

"""From machine code to instructions. Nothing here needs NumPy or a device."""

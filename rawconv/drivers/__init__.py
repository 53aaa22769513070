"""The GPU drivers over ctypes, behind one interface."""

"""The CPU device as an AMD GPU: it decodes machine code, and runs many waves at once as NumPy arrays."""

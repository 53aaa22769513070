"""The problems that the shipped kernels solve, and the notations that people write them in."""

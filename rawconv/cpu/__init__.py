"""A back end that executes kernels on the host."""

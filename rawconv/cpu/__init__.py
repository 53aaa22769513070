"""A back end that executes PTX on the host."""

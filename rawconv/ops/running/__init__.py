"""Queueing loaded kernels on any framework's arrays, with the scratch memory that they need."""

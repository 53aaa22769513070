"""Hopper's asynchronous copies, which one thread starts. The bytes move at once."""

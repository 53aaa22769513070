"""Arithmetic that carries its rounding errors along, and the operations that are written in it."""

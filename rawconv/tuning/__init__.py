"""Timing and search."""

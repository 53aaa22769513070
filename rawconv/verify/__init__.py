"""Comparisons, guarded launches, captures and isolated workers."""

"""Devices, arrays, streams, modules and launches."""

"""NVIDIA's driver and compiler."""

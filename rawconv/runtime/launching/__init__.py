"""What launchers, streams and kernels share."""

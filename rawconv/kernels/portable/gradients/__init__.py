"""The gradients of any convolution, on NVIDIA from sm_80 and on AMD: ptx/src/portable/gradients."""

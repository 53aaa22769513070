"""Convolution, shift convolution and GEMM."""

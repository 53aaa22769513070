"""Host references: sums in float64, rounded once, with a bound on what a right kernel may give."""

from rawconv.reference.api import conv, conv_transpose, expect, gemm, shift_conv
from rawconv.reference.expected import Expected

__all__ = ["Expected", "conv", "conv_transpose", "expect", "gemm", "shift_conv"]

"""Host references: results with a bound on what a right kernel may give, or a chip's very bits."""

from rawconv.numerics.order import Order
from rawconv.reference.api import conv, conv_transpose, expect, shift_conv
from rawconv.reference.arrays import convert
from rawconv.reference.bounded.array import Bounded
from rawconv.reference.bounded.operations import attention, layer_norm, rms_norm, softmax
from rawconv.reference.expected import Expected
from rawconv.reference.matmul import gemm
from rawconv.reference.orders import OrderReport, find_order
from rawconv.reference.quantized import Quantized, pack_fp4, quantize, unpack_fp4

__all__ = [
    "Bounded",
    "Expected",
    "Order",
    "OrderReport",
    "Quantized",
    "attention",
    "conv",
    "conv_transpose",
    "convert",
    "expect",
    "find_order",
    "gemm",
    "layer_norm",
    "pack_fp4",
    "quantize",
    "rms_norm",
    "shift_conv",
    "softmax",
    "unpack_fp4",
]

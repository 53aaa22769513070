"""Triton reads a kernel's source from its module, so this one has a file of its own."""

import triton
import triton.language as tl


@triton.jit
def square(x, out, rows, by_descriptor: tl.constexpr):
    """Multiply each 128 x 128 matrix by itself."""
    first = tl.program_id(0) * 128
    index = tl.arange(0, 128)
    offsets = (first + index[:, None]) * 128 + index[None, :]
    if by_descriptor:
        left = tl.make_tensor_descriptor(x, [rows, 128], [128, 1], [128, 128]).load([first, 0])
        right = left
    else:
        left, right = tl.load(x + offsets), tl.load(x + offsets, cache_modifier=".cg")
    tl.store(out + offsets, tl.dot(left, right))

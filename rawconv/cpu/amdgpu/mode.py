"""A wave's MODE register. Steps are built for one value of it."""

from typing import NamedTuple

ROUNDING_BITS, DENORMAL_BITS = 0x0F, 0xF0
DX10_CLAMP, IEEE, FP16_OVERFLOW, INDEXING, SKIP_VECTOR = 1 << 8, 1 << 9, 1 << 23, 1 << 27, 1 << 28
SRAM_ECC = 1 << 32  # no bit of the register, but steps depend on it in the same way

_ROUNDINGS = ("rn", "rp", "rm", "rz")


class FloatMode(NamedTuple):
    rounding: str
    flush_inputs: bool
    flush_outputs: bool


def float_mode(mode: int, size: int) -> FloatMode:
    """For floats of `size` bytes. fp32 has its own bits, and fp16 shares fp64's."""
    shift = 0 if size == 4 else 2
    denormals = mode >> 4 + shift
    return FloatMode(_ROUNDINGS[mode >> shift & 3], not denormals & 1, not denormals & 2)

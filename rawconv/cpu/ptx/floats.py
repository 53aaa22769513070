"""Floating-point formats of up to 32 bits, with every rounding mode.

Results are formed in float64 and rounded once. Where float64 is itself inexact the value is first rounded to odd, which
makes the second rounding give what one rounding would.
"""

import numpy as np

from rawconv.cpu.machine.values import F16, F32, F64, U16, U32, U64, Value, any_set
from rawconv.numerics.rounding import decode, odd_sum, rounded
from rawconv.numerics.types import FLOATS, NumberType

NAN32 = np.uint32(0x7FFFFFFF).view(F32)  # every float32 NaN that a GPU computes
NAN16 = np.uint16(0x7FFF)

_DROPPED_BITS = np.uint64((1 << 29) - 1)  # from float64 to float32
_HALFWAY = np.uint64(1 << 28)


HALF, BFLOAT, SINGLE = FLOATS["fp16"], FLOATS["bf16"], FLOATS["fp32"]
FORMATS = {"f16": HALF, "f16x2": HALF, "bf16": BFLOAT, "bf16x2": BFLOAT, "f32": SINGLE}


class _Underflows:
    """Counts the processor's underflow signals: a test for subnormal results that costs no pass over an array."""

    count = 0

    def __call__(self, kind: str, flags: int) -> None:
        self.count += 1


_underflows = _Underflows()


def arithmetic_state() -> np.errstate:
    """The NumPy error state that kernels run in."""
    return np.errstate(all="ignore", under="call", call=_underflows)


def to_single(value: Value, form: NumberType) -> Value:
    """What a register of this format holds, as float32."""
    if form is HALF:
        return decode(value, HALF)
    if form is BFLOAT:
        return (value.astype(U32) << 16).view(F32)
    return value.view(F32)


def from_exact(value: Value, form: NumberType) -> Value:
    """The register that holds this value, rounded to nearest if the format is half or single."""
    if form is SINGLE:
        return canonical(value.astype(F32))
    bits = value.astype(F16).view(U16) if form is HALF else (value.astype(F32).view(U32) >> 16).astype(U16)
    is_nan = value != value
    return np.where(is_nan, NAN16, bits) if any_set(is_nan) else bits


def round_to(value: Value, form: NumberType, mode: str, *, flushes: bool = False) -> Value:
    """The register that holds a float32 or float64 value after one rounding.

    A result is flushed if it is subnormal when rounded to full precision, even where it would round up to a normal one.
    """
    if mode == "rn" and not flushes and (form is SINGLE or form is HALF):
        return from_exact(value, form)
    return from_exact(rounded(value, form, mode, flush=flushes), form)


def canonical(value: Value) -> Value:
    is_nan = value != value
    return np.where(is_nan, NAN32, value) if any_set(is_nan) else value


def flush(value: Value, form: NumberType = SINGLE) -> Value:
    """Subnormal numbers to zeros of the same sign."""
    tiny = np.abs(value) < form.smallest_normal
    return np.where(tiny, value * 0, value) if any_set(tiny) else value


def saturate(value: Value) -> Value:
    """Into [0, 1], with NaN to 0."""
    return np.where(value > 0, np.minimum(value, 1), 0)


def fused_multiply_add(a: Value, b: Value, c: Value) -> Value:
    """fma.rn.f32, the commonest instruction. Rounding twice errs only on an exact tie, or in the subnormal range."""
    product, addend = a.astype(F64) * b.astype(F64), c.astype(F64)
    total = product + addend
    underflows = _underflows.count
    result = total.astype(F32)
    dropped = total.view(U64) & _DROPPED_BITS
    if underflows != _underflows.count or (any_set(dropped == _HALFWAY) and _is_inexact(total, product, addend)):
        result = odd_sum(product, addend, "rn").astype(F32)
    return canonical(result)


def _is_inexact(total: Value, product: Value, addend: Value) -> bool:
    return any_set(total - product != addend) or any_set(total - addend != product)

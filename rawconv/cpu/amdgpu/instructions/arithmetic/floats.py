"""Floating-point arithmetic, and how the MODE register changes it."""

import functools
import math
import operator
from fractions import Fraction

import numpy as np

from rawconv.cpu.amdgpu.instructions.arithmetic import bits
from rawconv.cpu.amdgpu.instructions.arithmetic.table import Function
from rawconv.cpu.machine import doubles
from rawconv.cpu.machine.values import F64, U64, UNSIGNED, DType, Value
from rawconv.numerics import rounding
from rawconv.numerics.types import BY_NUMPY

_DROPPED_BITS = (1 << 28) - 1  # of a float64, below the bit that decides how it rounds to fp32
_TRIGONOMETRIC_BITS = 1280


def flushed(values: Value) -> Value:
    return rounding.flushed(values, BY_NUMPY[values.dtype.name])


def fused(a: Value, b: Value, c: Value) -> Value:
    """A float64 that rounds to nearest as the exact result does."""
    if a.dtype == F64:
        a, b, c = np.broadcast_arrays(a, b, c)
        return doubles.fused_multiply_add(a, b, c)
    product = a.astype(F64) * b
    total = product + c
    may_be_a_tie = total.view(U64) & _DROPPED_BITS == 0
    if (may_be_a_tie & ((total - product != c) | (total - c != product))).any():
        return rounding.odd_sum(product, c.astype(F64))
    return total


def unfused(a: Value, b: Value, c: Value) -> Value:
    return flushed(a * b) + c


def zero_wins(a: Value, b: Value) -> tuple[Value, Value]:
    """Factors for DX9's product, in which zero times anything is zero."""
    is_zero = (a == 0) | (b == 0)
    return np.where(is_zero, 0, a), np.where(is_zero, 0, b)


def subtract_reversed(a: Value, b: Value) -> Value:
    return b - a


def convert(value: Value) -> Value:
    return value


def scale(value: Value, exponent: Value) -> Value:
    if value.dtype == F64:
        return np.ldexp(value, exponent)
    return np.ldexp(value.astype(F64), np.clip(exponent, -400, 400))


def _directed_fma(a: Value, b: Value, c: Value, mode: str) -> Value:
    a, b, c = np.broadcast_arrays(a, b, c)
    if a.dtype == F64:
        return doubles.fused_multiply_add(a, b, c, mode)
    return rounding.odd_sum(a.astype(F64) * b, c.astype(F64), mode)


def _directed_product(a: Value, b: Value, mode: str) -> Value:
    if a.dtype != F64:
        return a.astype(F64) * b
    ordinary = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    return doubles.exactly(operator.mul, mode, a * b, ordinary, a, b)


def _directed_quotient(a: Value, b: Value, mode: str) -> Value:
    a, b = a.astype(F64), b.astype(F64)
    return doubles.exactly(operator.truediv, mode, a / b, np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0), a, b)


def _directed_scale(value: Value, exponent: Value, mode: str) -> Value:
    if value.dtype != F64:
        return scale(value, exponent)
    ordinary, exponent = np.isfinite(value) & (value != 0), np.clip(exponent, -2200, 2200)
    return doubles.exactly(lambda x, n: x * Fraction(2) ** int(n), mode, value, ordinary, value, exponent)


def _directed_unfused(a: Value, b: Value, c: Value, mode: str) -> Value:
    product = rounding.round_to(_directed_product(a, b, mode), a.dtype, mode)
    return _directed_fma(flushed(product), np.ones_like(c), c, mode)


def quotient(estimate: Value, divisor: Value, dividend: Value) -> Value:
    """The division sequence yields the IEEE quotient, so its last step computes that outright."""
    return dividend / divisor


# The functions that follow the rounding mode. Each gives a float64 that rounds in that mode as the exact result does.
_DIRECTED: dict[Function, Function] = {
    np.add: lambda a, b, mode: _directed_fma(a, np.ones_like(a), b, mode),
    np.subtract: lambda a, b, mode: _directed_fma(b, -np.ones_like(a), a, mode),
    subtract_reversed: lambda a, b, mode: _directed_fma(a, -np.ones_like(a), b, mode),
    np.multiply: _directed_product,
    fused: _directed_fma,
    unfused: _directed_unfused,
    scale: _directed_scale,
    quotient: lambda estimate, divisor, dividend, mode: _directed_quotient(dividend, divisor, mode),
    convert: lambda value, mode: value.astype(F64),
}


def with_rounding(function: Function, dtype: DType, mode: str) -> Function:
    if mode == "rn" or function not in _DIRECTED:
        return function
    directed = _DIRECTED[function]
    return lambda *values: rounding.round_to(directed(*values, mode), dtype, mode)


def _ordered(choose: Function, of_zeros: Function, a: Value, b: Value) -> Value:
    """-0 counts as less than +0."""
    chosen = choose(a, b)
    if a.dtype.kind != "f" or not (zeros := (a == 0) & (b == 0)).any():
        return chosen
    unsigned = UNSIGNED[a.itemsize]
    return np.where(zeros, of_zeros(a.view(unsigned), b.view(unsigned)).view(a.dtype), chosen)


def least(*values: Value) -> Value:
    """Of the values that are numbers."""
    return functools.reduce(functools.partial(_ordered, np.fmin, np.bitwise_or), values)


def greatest(*values: Value) -> Value:
    return functools.reduce(functools.partial(_ordered, np.fmax, np.bitwise_and), values)


def minimum(*values: Value) -> Value:
    """NaN if any value is."""
    return functools.reduce(functools.partial(_ordered, np.minimum, np.bitwise_or), values)


def maximum(*values: Value) -> Value:
    return functools.reduce(functools.partial(_ordered, np.maximum, np.bitwise_and), values)


def median(a: Value, b: Value, c: Value) -> Value:
    return np.where((a != a) | (b != b) | (c != c), least(a, b, c), greatest(least(a, b), least(greatest(a, b), c)))


def fraction(value: Value) -> Value:
    return np.minimum(value - np.floor(value), np.nextafter(value.dtype.type(1), 0))


def turns(value: Value) -> Value:
    """As an angle. The sine and cosine take whole turns."""
    return 2 * math.pi * (value - np.rint(value)).astype(F64)


def in_class(value: Value, mask: Value) -> Value:
    """The mask's bits: signalling and quiet NaN; -inf, -normal, -subnormal, -0; +0, +subnormal, +normal, +inf."""
    size, form = np.abs(value), np.finfo(value.dtype)
    rank = (size > 0).astype(np.int8) + (size >= form.smallest_normal) + np.isinf(size)
    quiet = value.view(UNSIGNED[value.itemsize]) >> form.nmant - 1 & 1
    position = np.where(np.isnan(value), quiet.astype(np.int8), np.where(np.signbit(value), 5 - rank, 6 + rank))
    return mask >> position & 1 == 1


@functools.cache
def _two_over_pi() -> int:
    """Its first bits after the point, by Machin's formula."""
    one = 1 << _TRIGONOMETRIC_BITS + 64

    def arctangent_of_inverse(x: int) -> int:
        return sum((-1) ** k * (one // x ** (2 * k + 1) // (2 * k + 1)) for k in range(_TRIGONOMETRIC_BITS // 4))

    return (one << _TRIGONOMETRIC_BITS + 1) // (16 * arctangent_of_inverse(5) - 4 * arctangent_of_inverse(239))


def _segment(exponent: int, number: int) -> float:
    shift = 53 * number + max(exponent - 1077, 0)
    digits = _two_over_pi() << shift >> _TRIGONOMETRIC_BITS - 53 & (1 << 53) - 1
    return math.ldexp(digits, -53 - shift + 128 * (exponent >= 1968))


def segment_of_two_over_pi(value: Value, number: Value) -> Value:
    """For reducing the argument of a sine."""
    exponents = (value.view(U64) >> 52 & 0x7FF).astype(object)
    return np.frompyfunc(_segment, 2, 1)(exponents, (number & 31).astype(object)).astype(F64)


def _less_or_greater(a: Value, b: Value) -> Value:
    return (a < b) | (a > b)


def _negation(holds: Function) -> Function:
    return lambda a, b: ~holds(a, b)


_ORDERED = {name: bits.COMPARISONS[name] for name in ("lt", "le", "gt", "ge", "eq")} | {"lg": _less_or_greater}
COMPARISONS: dict[str, Function] = {
    **_ORDERED,
    **{f"n{name}": _negation(holds) for name, holds in _ORDERED.items()},
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}

"""float64 arithmetic that NumPy lacks: the fused multiply-add, and directed rounding."""

import math
import sys
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from rawconv.cpu.machine.values import F64, Value, any_set
from rawconv.numerics.rounding import odd_sum, two_sum

_SPLITTER = 2.0**27 + 1
_SAFE_LOW, _SAFE_HIGH = 2.0**-450, 2.0**450  # factors between these neither overflow nor underflow when split
_ROOT_BITS = 1200  # more than lie between the point and the last bit of any root


def _halves(value: Value) -> tuple[Value, Value]:
    scaled = value * _SPLITTER
    high = scaled - (scaled - value)
    return high, value - high


def _two_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded product and its error (Dekker)."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def fused_multiply_add(a: Value, b: Value, c: Value, mode: str = "rn") -> Value:
    """Boldo and Melquiond's emulation; rational arithmetic for the extremes, and for directed rounding."""
    product, product_error = _two_product(a, b)
    plain = np.where(np.isfinite(a) & np.isfinite(b) & np.isinf(c), c, product + c)
    if mode == "rm":
        plain = np.where(plain == 0, -(-product - c), plain)
    ordinary = np.isfinite(a) & np.isfinite(b) & np.isfinite(c) & (a != 0) & (b != 0)
    if mode != "rn":
        return exactly(lambda x, y, z: x * y + z, mode, plain, ordinary, a, b, c)
    total, sum_error = two_sum(c, product)
    result = np.where(ordinary, total + odd_sum(sum_error, product_error, mode), plain)
    small, large = np.minimum(np.abs(a), np.abs(b)), np.maximum(np.abs(a), np.abs(b))
    extreme = (small < _SAFE_LOW) | (large > _SAFE_HIGH) | (np.abs(c) > _SAFE_HIGH**2)
    return exactly(lambda x, y, z: x * y + z, mode, result, ordinary & extreme, a, b, c)


def exact_root(value: Fraction) -> Fraction:
    """The square root, or a number that rounds as it does."""
    scaled = int(value * 4**_ROOT_BITS)
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2 ** (_ROOT_BITS + 1))


def exactly(operation: Callable[..., Fraction], mode: str, plain: Value, where: Value, *operands: Value) -> Value:
    """`plain`, with the chosen elements computed one by one in rational arithmetic."""
    if not any_set(where):
        return plain
    plain, where, *spread = np.broadcast_arrays(plain, where, *operands)
    result = np.array(plain, F64)
    columns = zip(*(operand[where].tolist() for operand in spread), strict=True)
    result[where] = [_round(operation(*map(Fraction, values)), mode) for values in columns]
    return result


def _round(exact: Fraction, mode: str) -> float:
    if exact == 0:
        return -0.0 if mode == "rm" else 0.0
    try:
        nearest = abs(float(exact))
    except OverflowError:
        nearest = math.inf
    if mode != "rn":
        nearest = min(nearest, sys.float_info.max)
        away = mode == ("rp" if exact > 0 else "rm")
        if away and nearest < abs(exact):
            nearest = math.nextafter(nearest, math.inf)
        elif not away and nearest > abs(exact):
            nearest = math.nextafter(nearest, 0)
    return nearest if exact > 0 else -nearest

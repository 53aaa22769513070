"""The rules by which a block of products joins an accumulator.

Each takes factors with the depth as their first axis, whose other axes broadcast to the accumulator's.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rawconv.numerics.matrix_cores.units import Rule, Unit
from rawconv.numerics.rounding import Array, flushed, odd_sum, rounded, to_odd, two_sum
from rawconv.numerics.types import FLOATS, NumberType

_ABSENT = -4000  # the exponent of a zero, which takes no part in the alignment
_SINGLE = FLOATS["fp32"]
_NARROW_RANGE = 48  # of a factor's exponents, within which products and their scales fit in float32
_LATE_BITS = 31  # fractional bits that CDNA3 keeps of the products' sum
_LATE_REACH = 25  # for fp8, it drops an accumulator that is more than this many binary places down


class Factor(NamedTuple):
    values: Array  # float32 where that holds every product exactly, and float64 otherwise
    exponents: Array

    def part(self, index: Any) -> "Factor":
        return Factor(self.values[index], self.exponents[index])


def exponents_of(values: Array, form: NumberType) -> Array:
    """Of float32 values that a type holds. A subnormal number has the smallest normal one's."""
    exponents = (values.view(np.uint32) >> 23).astype(np.uint8).astype(np.int16) - 127
    np.maximum(exponents, form.min_exponent, out=exponents)
    exponents[values == 0] = _ABSENT
    return exponents


def factor(values: Array, form: NumberType, unit: Unit) -> Factor:
    if unit.rule in ("fma", "exact", "assumed"):
        return Factor(values.astype(np.float64, order="C"), values)
    values = values.astype(np.float32, order="C")
    if form.name == "tf32":  # the low bits are ignored, even those that make a NaN
        values = (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    if unit.rule == "pairwise":
        return Factor(flushed(values, form) + np.float32(0), values)
    exponents = exponents_of(values, FLOATS["fp16"] if unit.rule == "through_fp16" else form)
    extreme = (exponents > _NARROW_RANGE) | ((exponents < -_NARROW_RANGE) & (exponents != _ABSENT))
    return Factor(values.astype(np.float64) if extreme.any() else values, exponents)


def _power_of_two(exponents: Array) -> Array:
    return ((exponents + np.int16(1023)).astype(np.int64) << 52).view(np.float64)


def _largest_exponent(a: Factor, b: Factor, lowest: int) -> Array:
    """A product's exponent is the sum of its factors': the hardware does not normalise it."""
    largest: Array = (a.exponents + b.exponents).max(0, initial=lowest)
    return largest


def _cut_sum(a: Factor, b: Factor, scale: Array, bits: int) -> Array:
    """The sum of the scaled products, each cut toward zero to a whole number."""
    terms = a.values * b.values
    if terms.dtype == np.float64:
        return np.asarray(np.trunc(terms * scale).sum(0))
    if terms.shape[1:] != scale.shape:
        terms = np.broadcast_to(terms, (len(terms), *scale.shape)).copy()
    terms *= np.minimum(scale, 2.0**126).astype(np.float32)  # any larger scale has only zeros to scale
    return np.asarray(terms.astype(np.int32).sum(0, np.int32 if len(terms) << bits + 2 <= 1 << 31 else np.int64))


def _aligned(a: Factor, b: Factor, c: Array, unit: Unit) -> Array:
    """NVIDIA: align the products and the accumulator to the largest, cut each toward zero, add, and cut the sum."""
    top = np.maximum(_largest_exponent(a, b, unit.lowest), exponents_of(c, unit.sums))
    scale = _power_of_two(unit.bits - top)
    total = np.trunc(c * scale)
    total += _cut_sum(a, b, scale, unit.bits)
    total /= scale
    if unit.sums is not _SINGLE:
        return _narrowed(total, unit.sums) + np.float32(0)
    if top.min() < _SINGLE.min_exponent + unit.bits:  # the sum may be subnormal
        step = 2.0 ** (_SINGLE.min_exponent - unit.kept)
        total = np.where(np.abs(total) < _SINGLE.smallest_normal, np.trunc(total / step) * step, total)
    cut: Array = (total.view(np.int64) & -(1 << 52 - unit.kept)).view(np.float64).astype(np.float32)
    return cut + np.float32(0)  # a zero is always +0


def _through_fp16(a: Factor, b: Factor, c: Array, unit: Unit) -> Array:
    """mma.sync with no fp8 unit: two fp16 instructions from zero, on alternate pairs, then an ordinary addition."""
    total = np.zeros_like(c)
    second = np.arange(len(a.values)) // 2 % 2 == 1
    for half in (~second, second):
        total = _aligned(a.part(half), b.part(half), total, dataclasses.replace(unit, rule="aligned"))
    return rounded(total.astype(np.float64) + c, unit.sums).astype(np.float32)


def _late_accumulator(a: Factor, b: Factor, c: Array, unit: Unit) -> Array:
    """CDNA3: the products are aligned and added alone. Their sum and the accumulator are rounded down, and added."""
    is_fp8 = unit.a.bits == 8
    top = _largest_exponent(a, b, unit.lowest)
    total: Any = 0.0
    for group in (slice(0, None, 2), slice(1, None, 2)) if is_fp8 else (slice(None),):
        own = _largest_exponent(a.part(group), b.part(group), unit.lowest) if is_fp8 else top
        part = _cut_sum(a.part(group), b.part(group), _power_of_two(unit.bits - own), unit.bits)
        total = total + (np.floor(part * _power_of_two(own - top)) if is_fp8 else part)
    of_c = exponents_of(c, unit.sums)
    both = np.maximum(top, of_c)
    scale = _power_of_two(unit.bits - both)
    extra = _LATE_BITS - unit.bits
    total = np.floor(total * _power_of_two(top - both + extra)) / 2**extra
    addend = np.floor(c * scale)
    if is_fp8:
        addend[of_c < both - _LATE_REACH] = 0
    result: Array = ((total + addend) / scale).astype(np.float32)
    if np.float64 in (a.values.dtype, b.values.dtype):  # a product too large for fp32 is infinite
        products = a.values * b.values
        result += np.where(np.abs(products) >= 2.0**128, products * np.inf, 0).sum(0).astype(np.float32)
    return result


def _pairwise(a: Factor, b: Factor, c: Array, unit: Unit) -> Array:
    """CDNA2: fp32 additions in a tree, with subnormal numbers flushed everywhere."""
    terms = flushed(a.values * b.values, _SINGLE)
    while len(terms) > 1:
        pairs = terms[::2].copy()
        pairs[: len(terms) // 2] += terms[1::2]
        terms = flushed(pairs, _SINGLE)
    return flushed(flushed(c, _SINGLE) + terms[0], _SINGLE)


def _exact(a: Factor, b: Factor, c: Array, unit: Unit) -> Array:
    """CDNA1: the exact sum, rounded once."""
    total, lost = c.astype(np.float64), np.zeros(c.shape)
    for product in a.values * b.values:
        total, error = two_sum(total, product)
        lost += error
    return to_odd(*two_sum(total, np.nan_to_num(lost))).astype(np.float32)


def _assumed(a: Factor, b: Factor, c: Array, unit: Unit) -> Array:
    """A stand-in where nothing is published: the sum in float64, rounded once."""
    return _narrowed(np.einsum("k...,k...->...", a.values, b.values) + c, unit.sums)


def _fma(a: Factor, b: Factor, c: Array, unit: Unit) -> Array:
    if unit.sums.name == "fp64":
        return _double_fma(a.values[0], b.values[0], c)
    product = a.values[0] * b.values[0]
    if unit.a.precision + unit.b.precision <= unit.sums.precision:  # then rounding twice does no harm
        return _narrowed(product + c, unit.sums)
    return _narrowed(odd_sum(product, c.astype(np.float64)), unit.sums)


def _double_fma(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's emulation, which holds while the product is far from overflow and underflow."""

    def halves(value: Array) -> tuple[Array, Array]:
        spread = value * (2.0**27 + 1)
        high = spread - (spread - value)
        return high, value - high

    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, lost = two_sum(c, product)
    rest = odd_sum(lost, error)
    return np.where(np.isfinite(rest) & (rest != 0), total + rest, total)


def _narrowed(values: Array, form: NumberType) -> Array:
    return (values if form is _SINGLE else rounded(values, form)).astype(np.float32)


RULES: dict[Rule, Callable[[Factor, Factor, Array, Unit], Array]] = {
    "aligned": _aligned,
    "through_fp16": _through_fp16,
    "late_accumulator": _late_accumulator,
    "pairwise": _pairwise,
    "exact": _exact,
    "assumed": _assumed,
    "fma": _fma,
}

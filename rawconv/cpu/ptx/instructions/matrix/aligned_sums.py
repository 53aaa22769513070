"""The tensor cores' fp32 sums of ordinary numbers, with the bits of `matrix_cores.multiply_add` in under half its time.

The rule aligns a block of products and the accumulator to the largest exponent among them, cuts each, and cuts the sum.
Far from overflow and underflow, BLAS can find that exponent and form the products, and the terms fit in integers.
"""

import functools
import math

import numpy as np

from rawconv.cpu.machine.values import F32, F64, S32, S64, U32, Value
from rawconv.numerics import matrix_cores
from rawconv.numerics.matrix_cores import Unit

_BIAS, _FRACTION_BITS = 127, 23
_FACTOR_RANGE, _SUM_RANGE = 32, 90  # of exponents that are ordinary
_DIGIT = 8  # a factor weighs 2 ** (8 * exponent), so a sum of products' weights shows the largest exponent
_OUTPUTS_AT_ONCE = 1 << 15
_PRODUCTS_AT_ONCE = 1 << 16
_TF32_BITS = np.uint32(0xFFFFE000)


def multiply_add(a: Value, b: Value, c: Value, unit: Unit) -> Value:
    fits = unit.rule == "aligned" and unit.sums.name == "fp32" and unit.block << unit.bits + 2 <= 1 << 31
    if not fits or a.shape[-1] % unit.block:
        return matrix_cores.multiply_add(a, b, c, unit)
    if unit.a.name == "tf32":
        a, b = ((side.view(U32) & _TF32_BITS).view(F32) for side in (a, b))
    weights_a, weights_b = _weights(a, unit.a.min_exponent), _weights(b, unit.b.min_exponent)
    if weights_a is None or weights_b is None or not _are_ordinary_sums(c):
        return matrix_cores.multiply_add(a, b, c, unit)

    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2], c.shape[:-2])
    weights_a *= 2.0 ** (_DIGIT * _BIAS - 1023)  # the top bits of a sum of weights are then a biased exponent
    columns, rows, weights_a, weights_b, c = (
        np.broadcast_to(each, (*leading, *each.shape[-2:])).reshape(-1, *each.shape[-2:])
        for each in (a, b, weights_a, weights_b, c)
    )
    (count, m, depth), n = columns.shape, c.shape[2]
    # BLAS forms an outer product faster than broadcasting does, but NumPy calls it only for a depth of two or more.
    left, right = np.zeros((depth, count, m, 2), F32), np.zeros((depth, count, 2, n), F32)
    left[..., 0], right[:, :, 0] = columns.transpose(2, 0, 1), rows.swapaxes(0, 1)
    sums = np.empty(c.shape, F32)
    step = math.ceil(count / math.ceil(c.size / _OUTPUTS_AT_ONCE))
    for start in range(0, count, step):
        some = slice(start, start + step)
        total = c[some]
        for first in range(0, depth, unit.block):
            block = slice(first, first + unit.block)
            scale = _scale(weights_a[some, :, block] @ weights_b[some, block], total, unit)
            total = _cut_sum(_cut_products(left[block, some], right[block, some], scale), total, scale, unit)
        sums[some] = total
    return sums.reshape(*leading, m, n)


@functools.cache
def _weight_table(min_exponent: int) -> Value:
    """By the sign and exponent bits of a float32. Zero for a zero, and for all that is not ordinary."""
    exponents = np.maximum(np.arange(256) - _BIAS, min_exponent)
    weights = np.ldexp(np.abs(exponents) <= _FACTOR_RANGE, _DIGIT * exponents, dtype=F64)
    weights[0] = 0
    return np.tile(weights, 2)


def _weights(values: Value, min_exponent: int) -> Value | None:
    weights = _weight_table(min_exponent).take(values.view(U32) >> _FRACTION_BITS)
    return weights if np.count_nonzero(weights != 0) == np.count_nonzero(values != 0) else None


def _are_ordinary_sums(sums: Value) -> bool:
    magnitudes = sums.view(U32) << 1
    least, most = (_BIAS + exponent << _FRACTION_BITS + 1 for exponent in (-_SUM_RANGE, _SUM_RANGE))
    return bool(magnitudes.max() < most and np.subtract(magnitudes, 1, out=magnitudes).min() >= least)  # zero wraps


def _scale(weights: Value, sums: Value, unit: Unit) -> Value:
    """The power of two that makes the last kept bit of each term 1."""
    top = np.right_shift(weights.view(S64), 52 + _DIGIT.bit_length() - 1, out=weights.view(S64)).astype(S32)
    top <<= _FRACTION_BITS
    np.maximum(top, sums.view(S32) & 0xFF << _FRACTION_BITS, out=top)
    np.maximum(top, _BIAS - _SUM_RANGE << _FRACTION_BITS, out=top)  # where every term is zero
    return np.subtract(np.uint32(2 * _BIAS + unit.bits << _FRACTION_BITS), top.view(U32), out=top.view(U32)).view(F32)


def _cut_products(left: Value, right: Value, scale: Value) -> Value:
    step = min(len(left), 1 << max(_PRODUCTS_AT_ONCE // scale.size, 1).bit_length() - 1)
    terms, whole, total = (np.empty((step, *scale.shape), dtype) for dtype in (F32, S32, S32))
    for first in range(0, len(left), step):
        np.matmul(left[first : first + step], right[first : first + step], out=terms)
        terms *= scale
        np.copyto(whole if first else total, terms, "unsafe")
        if first:
            total += whole
    return total.sum(0, S32) if step > 1 else total[0]


def _cut_sum(products: Value, sums: Value, scale: Value, unit: Unit) -> Value:
    total = products.astype(F64)
    total += np.trunc(sums * scale)
    total.view(S64)[...] &= -(1 << 52 - unit.kept)
    result = total.astype(F32)
    result /= scale
    return result

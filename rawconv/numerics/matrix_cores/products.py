"""Whole matrix products by a unit's rule, laid out so that NumPy's loops are long and stay in the cache."""

import math

import numpy as np

from rawconv.numerics.matrix_cores.rules import RULES, factor
from rawconv.numerics.matrix_cores.units import Unit
from rawconv.numerics.rounding import Array

_PRODUCTS_AT_ONCE = 1 << 17
_OUTPUTS_AT_ONCE = 1 << 14


def multiply_add(a: Array, b: Array, c: Array | None, unit: Unit) -> Array:
    """a[..., m, k] times b[..., k, n] plus c[..., m, n], as a chain of instructions from the first k to the last.

    The arrays hold values of the unit's types, in any float type, and their leading axes broadcast. The result is
    float32, or float64 for fp64 sums, and need not be contiguous. Its NaNs have no particular bits.
    """
    dtype = np.float64 if unit.sums.name == "fp64" else np.float32
    addend = np.zeros((), dtype) if c is None else np.asarray(c)
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2], addend.shape[:-2])
    (m, depth), n, count = a.shape[-2:], b.shape[-1], math.prod(leading)
    with np.errstate(all="ignore"):
        # Every array as [depth,] batch, row, column; then the longest of those three goes last.
        a = np.broadcast_to(a, (*leading, m, depth)).reshape(count, m, 1, depth)
        b = np.broadcast_to(b, (*leading, depth, n)).reshape(count, 1, depth, n).swapaxes(2, 3)
        order = sorted(range(3), key=(count, m, n).__getitem__)
        left, right = factor(a.transpose(3, *order), unit.a, unit), factor(b.transpose(3, *order), unit.b, unit)
        sums = np.broadcast_to(addend, (*leading, m, n)).reshape(count, m, n).transpose(order).astype(dtype, order="C")
        for piece in _pieces(sums.shape, min(_PRODUCTS_AT_ONCE // unit.block, _OUTPUTS_AT_ONCE)):
            of_a, of_b = (_within(piece, side.values.shape[1:]) for side in (left, right))
            total = sums[piece]
            for start in range(0, depth, unit.block):
                block = slice(start, start + unit.block)
                total = RULES[unit.rule](left.part((block, *of_a)), right.part((block, *of_b)), total, unit)
            sums[piece] = total
    return sums.transpose(np.argsort(order)).reshape(*leading, m, n)


def _pieces(shape: tuple[int, ...], limit: int) -> list[tuple[slice, ...]]:
    pieces: list[tuple[slice, ...]] = [()]
    for extent in reversed(shape):
        step = max(1, min(extent, limit))
        limit //= step
        pieces = [(slice(start, start + step), *inner) for start in range(0, extent, step) for inner in pieces]
    return pieces


def _within(piece: tuple[slice, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(part if extent > 1 else slice(None) for part, extent in zip(piece, shape, strict=True))

"""Shapes and strides, counted in elements. An order lists axes from the slowest in memory to the fastest."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from rawconv.numerics.types import type_name

Ints = tuple[int, ...]


class Layout(NamedTuple):
    """How an array lies in memory."""

    shape: Ints
    strides: Ints
    dtype: str

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = dense_strides(self.shape, order)
        return all(n == 1 or have == want for n, have, want in zip(self.shape, self.strides, wanted, strict=True))


@functools.cache
def short_type_name(dtype: Any) -> str:
    return type_name(dtype)


def dense_strides(shape: Ints, order: Sequence[int] | None = None) -> Ints:
    result, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        result[axis] = step
        step *= max(shape[axis], 1)
    return tuple(result)


def memory_order(strides: Ints) -> tuple[list[int], list[int]]:
    """The order in which an array lies, and the transposition that undoes it."""
    axes = range(len(strides))
    order = sorted(axes, key=lambda axis: -strides[axis])
    return order, sorted(axes, key=order.__getitem__)


def axis_order(axes: int, named: str, stored: str) -> Ints:
    """The order of a tensor whose shape is in layout `named` and whose memory is in layout `stored`."""
    if named == stored:
        return tuple(range(axes))
    return (0, *range(2, axes), 1) if named == "nchw" else (0, axes - 1, *range(1, axes - 1))


def memory_format(array: Layout, named: str) -> str:
    """The layout that an array's strides are nearest to; `named` where they fit either."""
    channel = 1 if named == "nchw" else len(array.shape) - 1
    pixel_strides = [
        abs(array.strides[axis]) for axis in range(1, len(array.shape)) if axis != channel and array.shape[axis] > 1
    ]
    channel_stride = abs(array.strides[channel])
    if not pixel_strides or not channel_stride or not min(pixel_strides):
        return named
    return "nhwc" if channel_stride <= min(pixel_strides) else "nchw"

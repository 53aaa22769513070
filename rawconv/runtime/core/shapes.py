"""Arithmetic on shapes and strides. Strides are in bytes."""

import operator
from collections.abc import Sequence
from typing import SupportsIndex

from rawconv.errors import ArgumentError

Shape = SupportsIndex | Sequence[SupportsIndex]


def integers(values: Shape, what: str) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    try:
        if hasattr(values, "__len__"):
            return tuple(map(operator.index, values))  # type: ignore[arg-type]
        return (operator.index(values),)
    except TypeError:
        raise ArgumentError(f"{what} is an integer or a sequence of integers, not {values!r}") from None


def check_shape(shape: Shape) -> tuple[int, ...]:
    sizes = integers(shape, "a shape")
    if sizes and min(sizes) < 0:
        raise ArgumentError(f"the shape {sizes} has a negative size")
    return sizes


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(size, 1)
    return tuple(reversed(strides))


def is_dense(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether the elements lie in C order with no gaps. The stride of a dimension of one does not count."""
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != itemsize:
            return 0 in shape
        itemsize *= size
    return True


def extent(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The lowest address of any element, and the end of the highest."""
    if 0 in shape:
        return address, address
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return address + sum(min(reach, 0) for reach in reaches), address + sum(
        max(reach, 0) for reach in reaches
    ) + itemsize

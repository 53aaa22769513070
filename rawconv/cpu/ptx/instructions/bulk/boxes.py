"""Which elements of a tensor a TMA copy takes, and where in shared memory each goes."""

import functools
from typing import NamedTuple

import numpy as np

from rawconv.cpu.machine.values import Value
from rawconv.cpu.ptx.tensor_map import TensorMap

CHUNK = 16  # the bytes that a swizzle moves as one
_SWIZZLE_ROW_SHIFT = 7


class Box(NamedTuple):
    """Both are [row, element]."""

    addresses: Value
    inside: Value


def swizzled(addresses: Value, span: int, base_offset: int = 0) -> Value:
    """A chunk's place in its row of 128 bytes is exchanged by that row's number. `span` is 0, 32, 64 or 128."""
    if not span:
        return addresses
    return addresses ^ ((addresses >> _SWIZZLE_ROW_SHIFT) - base_offset & span // CHUNK - 1) * CHUNK


@functools.lru_cache(maxsize=256)
def chunk_addresses(start: int, rows: int, row_bytes: int, span: int) -> Value:
    """Of a box in shared memory. A row that is shorter than the swizzle's span still takes all of it."""
    offsets = np.arange(rows)[:, None] * max(row_bytes, span) + np.arange(0, row_bytes, CHUNK)
    return swizzled(start + offsets, span)


def tiled(tensor: TensorMap, start: list[int]) -> Box:
    steps = [np.arange(0, *pair) for pair in zip(tensor.box[1:], tensor.element_strides[1:], strict=True)]
    rows = np.meshgrid(*steps[::-1], indexing="ij")[::-1]
    return _box(tensor, start[0], [first + row.ravel() for first, row in zip(start[1:], rows, strict=True)])


def im2col(tensor: TensorMap, start: list[int], offsets: list[int]) -> Box:
    """Pixels run from `start` to the upper corner, and begin again at the lower one with a step along the next axis."""
    assert tensor.corners is not None
    steps, coordinates = np.arange(tensor.box[1]), []
    for axis, (lower, upper, offset) in enumerate(zip(*tensor.corners, offsets, strict=True), 1):
        last, stride = tensor.shape[axis] - 1 + upper, tensor.element_strides[axis]
        in_first_run = max((last - start[axis]) // stride + 1, 1)
        wraps, later = np.divmod(steps - in_first_run, max((last - lower) // stride + 1, 1))
        wrapped = steps >= in_first_run
        coordinates.append(np.where(wrapped, lower + later * stride, start[axis] + steps * stride) + offset)
        steps = np.where(wrapped, wraps + 1, 0)
    return _box(tensor, start[0], [*coordinates, start[-1] + steps * tensor.element_strides[-1]])


def _box(tensor: TensorMap, first: int, rows: list[Value]) -> Box:
    """`rows` has each row's coordinate along every dimension but the innermost."""
    starts, present = np.full(1, tensor.address), np.ones(1, bool)
    for coordinate, extent, pitch in zip(rows, tensor.shape[1:], tensor.pitches[1:], strict=True):
        starts = starts + coordinate * pitch
        present = present & (coordinate >= 0) & (coordinate < extent)
    columns = first + np.arange(tensor.box[0])
    return Box(starts[:, None] + columns * tensor.size, present[:, None] & (columns >= 0) & (columns < tensor.shape[0]))

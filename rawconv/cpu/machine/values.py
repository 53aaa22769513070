"""How a register is held for many threads at once.

A value broadcasts to (blocks, threads). It is a NumPy scalar where all threads agree, has shape (1, threads) where all
blocks agree, and (blocks, 1) where the threads of each block do, so work that threads share is done once. Values are
never changed in place. A register keeps the dtype it was written with, and a reader reinterprets its bits.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Value = Any  # an array or a NumPy scalar; NumPy's annotations cannot follow arithmetic on such a union
Mask = NDArray[np.bool_] | None  # the active threads; None is all of them
DType = np.dtype[Any]
Shape = tuple[int, int]

WARP = 32

PRED = np.dtype(np.bool_)
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
S8, S16, S32, S64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
F16, F32, F64 = (np.dtype(f"f{size}") for size in (2, 4, 8))

UNSIGNED: dict[int, DType] = {1: U8, 2: U16, 4: U32, 8: U64}
SIGNED: dict[int, DType] = {1: S8, 2: S16, 4: S32, 8: S64}
# One element for each size of memory access. complex128 is only ever copied; NumPy has no 16-byte integer.
CELLS: dict[int, DType] = {**UNSIGNED, 16: np.dtype(np.complex128)}

_LANE_BITS = np.uint32(1) << np.arange(WARP, dtype=U32)


def reinterpret(value: Value, dtype: DType) -> Value:
    """The same bits as another type; the low ones, if that is narrower."""
    if value.dtype is dtype:
        return value
    if value.itemsize == dtype.itemsize:
        return value.view(dtype)
    return value.view(UNSIGNED[value.itemsize]).astype(UNSIGNED[dtype.itemsize]).view(dtype)


def widen(value: Value, size: int) -> Value:
    """Extend to a register of `size` bytes, with the sign if the value has one."""
    if value.itemsize >= size:
        return value
    if value.dtype.kind == "i":
        return value.astype(SIGNED[size])
    return value.view(UNSIGNED[value.itemsize]).astype(UNSIGNED[size])


def blend(mask: Value, chosen: Value, other: Value) -> Value:
    """`chosen` where the mask is set, else `other`, bit for bit."""
    return np.where(mask, chosen, reinterpret(other, chosen.dtype))


def both(mask: Mask, condition: Value) -> Value:
    return condition if mask is None else mask & condition


def any_set(condition: Value) -> bool:
    return bool(np.count_nonzero(condition))  # several times quicker than .any() on small arrays


def spread(value: Value, shape: tuple[int, ...]) -> Value:
    """A contiguous array of exactly this shape."""
    if value.shape == shape and value.flags.c_contiguous:
        return value
    result = np.empty(shape, value.dtype)
    result[...] = value
    return result


def common_shape(threads: int, *values: Value) -> Shape:
    """The smallest shape with whole blocks that holds all the values. None among them is skipped."""
    return max((value.shape[0] for value in values if value is not None and value.ndim), default=1), threads


def by_warp(value: Value, threads: int, warp: int = WARP) -> Value:
    """The value with shape (blocks or 1, warps, lanes)."""
    shape = common_shape(threads, value)
    return spread(value, shape).reshape(shape[0], -1, warp)


def for_each_lane(per_warp: Value) -> Value:
    """From one number a warp to one a thread."""
    return np.repeat(per_warp, WARP, axis=1)


def ballot(condition: Value, threads: int) -> Value:
    """For each thread, the lanes of its warp where the condition holds, as bits."""
    packed = np.packbits(by_warp(condition, threads), axis=-1, bitorder="little")
    return for_each_lane(packed.view(U32)[..., 0])


def lane_bits(threads: int) -> Value:
    """For each thread, the bit of its own lane."""
    return np.tile(_LANE_BITS, threads // WARP)[None]


def first_set(condition: Value) -> tuple[int, int]:
    """The block and thread of the first set element."""
    if condition.ndim == 0:
        return 0, 0
    block, thread = divmod(int(condition.argmax()), condition.shape[1])
    return block, thread


def each_set(condition: Value, shape: Shape) -> list[tuple[int, int]]:
    """The block and thread of every set element."""
    return [divmod(position, shape[1]) for position in np.flatnonzero(spread(condition, shape)).tolist()]


def value_at(value: Value, where: tuple[int, int]) -> Value:
    """What one thread holds."""
    if value.ndim == 0:
        return value[()]
    return value[where[0] % value.shape[0], where[1] % value.shape[1]]


def join(parts: list[Value]) -> Value:
    """Put values of one dtype side by side, the first lowest, into one cell."""
    if len(parts) == 1:
        return parts[0].view(CELLS[parts[0].itemsize])
    joined = np.empty((*np.broadcast(*parts).shape, len(parts)), parts[0].dtype)
    for position, part in enumerate(parts):
        joined[..., position] = part
    return joined.view(CELLS[joined.itemsize * len(parts)])[..., 0][()]


def split(cell: Value, dtype: DType) -> list[Value]:
    """The reverse of `join`."""
    if cell.itemsize == dtype.itemsize:
        return [cell.view(dtype)]
    parts = np.asarray(cell)[..., None].view(dtype)
    if cell.ndim == 0:
        return list(parts)
    return list(parts.transpose(2, 0, 1).copy())


def group_rows(*columns: Value) -> list[tuple[tuple[int, ...], Value]]:
    """Each distinct row of the columns, with the places that have it."""
    if not len(columns[0]):
        return []
    order = np.lexsort(columns)
    rows = np.stack(columns)[:, order]
    starts = [0, *(np.flatnonzero((rows[:, 1:] != rows[:, :-1]).any(axis=0)) + 1).tolist()]
    ends = [*starts[1:], len(order)]
    return [
        (tuple(key), order[start:end]) for key, start, end in zip(rows[:, starts].T.tolist(), starts, ends, strict=True)
    ]

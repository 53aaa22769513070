"""Integer arithmetic that the scalar and the vector unit share."""

import numpy as np

from rawconv.cpu.amdgpu.instructions.arithmetic.table import Function
from rawconv.cpu.machine.values import Value

COMPARISONS: dict[str, Function] = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "lg": np.not_equal},
}


def width_of(values: Value) -> int:
    return int(8 * values.itemsize)


def shift_left(value: Value, count: Value) -> Value:
    return value << (count & width_of(value) - 1).astype(value.dtype, copy=False)


def shift_right(value: Value, count: Value) -> Value:
    return value >> (count & width_of(value) - 1).astype(value.dtype, copy=False)


def wide(values: Value) -> Value:
    return values.astype(np.int64 if values.dtype.kind == "i" else np.uint64)


def high_product(a: Value, b: Value) -> Value:
    return wide(a) * wide(b) >> 32


def low_24(values: Value) -> Value:
    """Extended with the sign if the type has one."""
    return values << 8 >> 8


def bit_field(value: Value, offset: Value, width: Value) -> Value:
    """Extended with the sign if the type has one."""
    spare = (64 - np.minimum(width, 64)).astype(np.uint64)
    field = wide(shift_right(value, offset))
    return np.where(width == 0, 0, shift_right(shift_left(field, spare), spare))


def ones(count: Value, offset: Value) -> Value:
    return shift_left(shift_left(np.ones_like(count), count) - 1, offset)


def leading_zeros(value: Value) -> Value:
    """-1 for zero, as also below."""
    smeared = value.copy()
    for shift in (1, 2, 4, 8, 16, 32):
        smeared |= smeared >> shift
    return np.where(value == 0, -1, width_of(value) - np.bitwise_count(smeared).astype(np.int32))


def trailing_zeros(value: Value) -> Value:
    return np.where(value == 0, -1, np.bitwise_count(~value & (value - 1)).astype(np.int32))


def leading_sign_bits(value: Value) -> Value:
    return leading_zeros((value ^ value >> width_of(value) - 1).view(f"u{value.itemsize}"))


def as_bytes(value: Value) -> Value:
    """With a last axis of the value's bytes."""
    return np.ascontiguousarray(value[..., None]).view(np.uint8)


def items(data: Value, width: int) -> Value:
    """A last axis of bytes, as the numbers of `width` bits that lie densely in them."""
    if width % 8 == 0:
        return np.ascontiguousarray(data).view(f"u{width // 8}")
    spread = np.unpackbits(data, axis=-1, bitorder="little").reshape(*data.shape[:-1], -1, width)
    return np.packbits(spread, axis=-1, bitorder="little")[..., 0]


def packed(numbers: Value, width: int) -> Value:
    """The reverse of `items`."""
    if width % 8 == 0:
        return np.ascontiguousarray(numbers, f"u{width // 8}").view(np.uint8)
    spread = np.unpackbits(numbers.astype(np.uint8)[..., None], axis=-1, count=width, bitorder="little")
    return np.ascontiguousarray(np.packbits(spread.reshape(*numbers.shape[:-1], -1), axis=-1, bitorder="little"))


def integers(data: Value, width: int, signed: bool) -> Value:
    values, sign = items(data, width).astype(np.int64), 1 << width - 1
    return (values ^ sign) - sign if signed else values


def reverse_bits(value: Value) -> Value:
    return packed(items(as_bytes(value), 1)[..., ::-1], 1).view(value.dtype)[..., 0]

"""What the scalar and the vector unit both compute, and the table that their instructions are entered in."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Operation(NamedTuple):
    function: Callable
    result: str
    sources: tuple[str, ...]

    def source_types(self, count):
        """The last type stands for all further sources."""
        return (*self.sources, *self.sources[-1:] * count)[:count]


class Table(dict):
    def define(self, names, types, function, signature="T = T"):
        """Enter each name for each type. `{}` in a name and `T` in the signature stand for the type."""
        for type_name in types.split():
            result, _, *sources = signature.replace("T", type_name).split()
            for name in names.split():
                self[name.format(type_name)] = Operation(function, result, tuple(sources))


def bits_of(values):
    return 8 * values.dtype.itemsize


def shift_left(value, count):
    return value << (count & bits_of(value) - 1).astype(value.dtype, copy=False)


def shift_right(value, count):
    return value >> (count & bits_of(value) - 1).astype(value.dtype, copy=False)


def wide(values):
    return values.astype(np.int64 if values.dtype.kind == "i" else np.uint64)


def high_product(a, b):
    return wide(a) * wide(b) >> 32


def low_24(values):
    """Extended with the sign if the type has one."""
    return values << 8 >> 8


def bit_field(value, offset, width):
    """Extended with the sign if the type has one."""
    spare = (64 - np.minimum(width, 64)).astype(np.uint64)
    field = wide(shift_right(value, offset))
    return np.where(width == 0, 0, shift_right(shift_left(field, spare), spare))


def ones(count, offset):
    return shift_left(shift_left(np.ones_like(count), count) - 1, offset)


def leading_zeros(value):
    """-1 for zero, as also below."""
    smeared = value.copy()
    for shift in (1, 2, 4, 8, 16, 32):
        smeared |= smeared >> shift
    return np.where(value == 0, -1, bits_of(value) - np.bitwise_count(smeared).astype(np.int32))


def trailing_zeros(value):
    return np.where(value == 0, -1, np.bitwise_count(~value & (value - 1)).astype(np.int32))


def leading_sign_bits(value):
    return leading_zeros((value ^ value >> bits_of(value) - 1).view(f"u{value.itemsize}"))


def reverse_bits(value):
    bits = np.unpackbits(np.ascontiguousarray(value[..., None]).view(np.uint8), axis=-1, bitorder="little")
    return np.ascontiguousarray(np.packbits(bits[..., ::-1], axis=-1, bitorder="little")).view(value.dtype)[..., 0]


INTEGER_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "lg": np.not_equal,
}

"""Integer arithmetic."""

import operator

import numpy as np

from rawconv.cpu.machine.values import PRED, S8, S16, S32, S64, SIGNED, U8, U16, U32, U64, UNSIGNED, DType, Value, split
from rawconv.cpu.ptx.instructions.table import Opcode, Operation, Semantics, instruction, pure
from rawconv.cpu.ptx.syntax import Unsupported
from rawconv.cpu.ptx.types import TYPES

INTEGERS = "u16 u32 u64 s16 s32 s64"

_LOW_32 = 0xFFFFFFFF


def _unsigned(opcode: Opcode) -> DType:
    """Where the sign makes no difference, one dtype for both saves reinterpreting."""
    return UNSIGNED[opcode.dtype.itemsize]


def _wide(dtype: DType) -> DType:
    if dtype.itemsize == 8:
        raise Unsupported("there is no integer twice as wide")
    return (SIGNED if dtype.kind == "i" else UNSIGNED)[2 * dtype.itemsize]


def _clamp_s32(value: Value) -> Value:
    return np.clip(value, -(1 << 31), (1 << 31) - 1).astype(S32)


def _high_product(a: Value, b: Value) -> Value:
    if a.itemsize < 8:
        return (np.multiply(a, b, dtype=_wide(a.dtype)) >> 8 * a.itemsize).astype(UNSIGNED[a.itemsize])
    x, y = a.view(U64), b.view(U64)
    x_low, x_high, y_low, y_high = x & _LOW_32, x >> 32, y & _LOW_32, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    high = x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & _LOW_32) >> 32)
    return high - (a < 0) * y - (b < 0) * x


def _product(opcode: Opcode) -> tuple[Operation, DType, DType]:
    """The chosen part of a product, the type of its factors, and its own, which is unsigned."""
    part = opcode.choice("lo hi wide")
    if part == "lo":
        return operator.mul, _unsigned(opcode), _unsigned(opcode)
    if part == "hi":
        return _high_product, opcode.dtype, _unsigned(opcode)
    wide = UNSIGNED[_wide(opcode.dtype).itemsize]
    return (lambda a, b: a.astype(wide) * b.astype(wide)), opcode.dtype, wide


def _add_with_carry(a: Value, b: Value, carry: Value = np.False_) -> tuple[Value, Value]:
    partial = a + b
    total = partial + carry
    return total, (partial < a) | (total < partial)


def _subtract_with_carry(a: Value, b: Value, carry: Value = np.True_) -> tuple[Value, Value]:
    """The flag is set when nothing was borrowed. nvcc's 128-bit division reads it with `addc`, and relies on that."""
    return _add_with_carry(a, ~b, carry)


def _carrying(opcode: Opcode, pair: Operation, *inputs: DType) -> Semantics:
    carry_in = opcode.name.endswith("c")
    inputs += (PRED,) * carry_in
    return pure(lambda *values: pair(*values)[0], *inputs, pair=pair, carry_in=carry_in, carry_out=opcode.has("cc"))


@instruction("add min max", "u16x2 s16x2", "relu")
def _on_pairs(opcode: Opcode) -> Semantics:
    operation = {"add": np.add, "min": np.minimum, "max": np.maximum}[opcode.name]
    half = S16 if opcode.types[0] == "s16x2" else U16

    def one(a: Value, b: Value) -> Value:
        result = operation(a.astype(half), b.astype(half))
        return (np.maximum(result, 0) if opcode.has("relu") else result).astype(U16).astype(U32)

    return pure(lambda a, b: one(a >> 16, b >> 16) << 16 | one(a, b), U32, U32)


@instruction("min max", "s32", "relu", needs="relu")
def _extreme_or_zero(opcode: Opcode) -> Semantics:
    operation = np.minimum if opcode.name == "min" else np.maximum
    return pure(lambda a, b: np.maximum(operation(a, b), 0), S32, S32)


@instruction("add sub addc subc", INTEGERS, "sat cc")
def _add(opcode: Opcode) -> Semantics:
    adds, dtype = opcode.name.startswith("add"), _unsigned(opcode)
    if opcode.has("cc") or opcode.name.endswith("c"):
        return _carrying(opcode, _add_with_carry if adds else _subtract_with_carry, dtype, dtype)
    operation = operator.add if adds else operator.sub
    if opcode.has("sat"):
        return pure(lambda a, b: _clamp_s32(operation(a.astype(S64), b)), S32, S32)
    return pure(operation, dtype, dtype)


@instruction("mul", INTEGERS, "lo hi wide")
def _multiply(opcode: Opcode) -> Semantics:
    product, factor, _ = _product(opcode)
    return pure(product, factor, factor)


@instruction("mad madc", INTEGERS, "lo hi wide sat cc")
def _multiply_add(opcode: Opcode) -> Semantics:
    product, factor, result = _product(opcode)
    if opcode.has("cc") or opcode.name == "madc":
        return _carrying(opcode, lambda a, b, *rest: _add_with_carry(product(a, b), *rest), factor, factor, result)
    if opcode.has("sat"):
        return pure(lambda a, b, c: _clamp_s32(product(a, b).view(S32).astype(S64) + c), S32, S32, S32)
    return pure(lambda a, b, c: product(a, b) + c, factor, factor, result)


@instruction("mul24 mad24", "u32 s32", "lo hi sat")
def _multiply_24(opcode: Opcode) -> Semantics:
    dtype, shift = opcode.dtype, 16 if opcode.has("hi") else 0

    def product(a: Value, b: Value) -> Value:
        return (np.multiply(a << 8 >> 8, b << 8 >> 8, dtype=S64) >> shift).astype(dtype)

    if opcode.name == "mul24":
        return pure(product, dtype, dtype)
    if opcode.has("sat"):
        return pure(lambda a, b, c: _clamp_s32(product(a, b).astype(S64) + c), dtype, dtype, dtype)
    return pure(lambda a, b, c: product(a, b) + c, dtype, dtype, dtype)


def _quotient(a: Value, b: Value) -> Value:
    if a.dtype.kind == "u":
        return a // b
    unsigned = UNSIGNED[a.itemsize]
    magnitude = (np.abs(a).view(unsigned) // np.abs(b).view(unsigned)).view(a.dtype)
    sign = (a ^ b) >> 8 * a.itemsize - 1
    return (magnitude ^ sign) - sign


@instruction("div rem", INTEGERS)
def _divide(opcode: Opcode) -> Semantics:
    all_ones = ~opcode.dtype.type(0)  # what the hardware gives for a zero divisor; PTX leaves it open
    divides = opcode.name == "div"

    def operation(a: Value, b: Value) -> Value:
        result = _quotient(a, b) if divides else a - _quotient(a, b) * b
        return result if np.count_nonzero(b) == b.size else np.where(b == 0, all_ones, result)

    return pure(operation, opcode.dtype, opcode.dtype)


@instruction("abs neg", "s16 s32 s64")
def _sign(opcode: Opcode) -> Semantics:
    return pure(np.abs if opcode.name == "abs" else np.negative, opcode.dtype)


@instruction("min max", INTEGERS)
def _extreme(opcode: Opcode) -> Semantics:
    return pure(np.minimum if opcode.name == "min" else np.maximum, opcode.dtype, opcode.dtype)


@instruction("sad", INTEGERS)
def _absolute_difference(opcode: Opcode) -> Semantics:
    return pure(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, *[opcode.dtype] * 3)


@instruction("dp4a dp2a", "u32 s32", "lo hi", type_counts=(2,))
def _dot_product(opcode: Opcode) -> Semantics:
    signed_a, signed_b = (TYPES[name].kind == "i" for name in opcode.types)
    type_a = (S8 if signed_a else U8) if opcode.name == "dp4a" else (S16 if signed_a else U16)
    first_byte = 2 if opcode.has("hi") else 0

    def operation(a: Value, b: Value, total: Value) -> Value:
        for x, y in zip(split(a, type_a), split(b, S8 if signed_b else U8)[first_byte:], strict=False):
            total = total + np.multiply(x, y, dtype=S32)
        return total

    return pure(operation, U32, U32, S32)

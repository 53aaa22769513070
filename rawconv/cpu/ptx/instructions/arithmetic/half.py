"""float16 and bfloat16 arithmetic, alone or in pairs."""

import numpy as np

from rawconv.cpu.machine.values import F64, U16, U32, Value
from rawconv.cpu.ptx.floats import FORMATS, flush, round_to, saturate, to_single
from rawconv.cpu.ptx.instructions.arithmetic.single import APPROXIMATE, EXACT, OPERAND_COUNTS, extreme
from rawconv.cpu.ptx.instructions.table import Opcode, Operation, Semantics, instruction, pure

HALVES = "f16 f16x2 bf16 bf16x2"


def low_half(pair: Value) -> Value:
    return pair.astype(U16)


def high_half(pair: Value) -> Value:
    return (pair >> 16).astype(U16)


def pair_of(low: Value, high: Value) -> Value:
    return high.astype(U32) << 16 | low


def relu(value: Value) -> Value:
    """Negative numbers to +0; NaN stays."""
    return np.where(value <= 0, 0, value)


def _on_halves(opcode: Opcode, function: Operation, count: int) -> Semantics:
    """An instruction from a function that takes float32 values, and gives one that needs only its last rounding."""
    form, flushes = FORMATS[opcode.types[0]], opcode.has("ftz")
    limit = saturate if opcode.has("sat") else relu if opcode.has("relu") else None

    def one(*halves: Value) -> Value:
        values = [to_single(half, form) for half in halves]
        result = function(*(flush(value, form) if flushes else value for value in values))
        return round_to(limit(result) if limit else result, form, "rn", flushes=flushes)

    def two(*pairs: Value) -> Value:
        return pair_of(one(*map(low_half, pairs)), one(*map(high_half, pairs)))

    return pure(two if opcode.dtype is U32 else one, *[opcode.dtype] * count, costly=True)


@instruction("add sub mul fma", HALVES, "rn ftz sat relu")
def _arithmetic(opcode: Opcode) -> Semantics:
    exact = EXACT[opcode.name]
    count = OPERAND_COUNTS[opcode.name]
    return _on_halves(opcode, lambda *values: exact(*(value.astype(F64) for value in values), "rn"), count)


@instruction("abs neg", HALVES, "ftz")
def _sign(opcode: Opcode) -> Semantics:
    return _on_halves(opcode, np.abs if opcode.name == "abs" else np.negative, 1)


@instruction("min max", HALVES, "ftz NaN")
def _extreme(opcode: Opcode) -> Semantics:
    return _on_halves(opcode, extreme(opcode), 2)


@instruction("ex2 tanh", HALVES, "approx ftz")
def _approximate(opcode: Opcode) -> Semantics:
    return _on_halves(opcode, lambda a: APPROXIMATE[opcode.name](a.astype(F64)), 1)

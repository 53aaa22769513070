"""float64 arithmetic."""

import operator

import numpy as np

from rawconv.cpu.machine.doubles import exact_root, exactly, fused_multiply_add
from rawconv.cpu.machine.values import F64, U64, Value, any_set
from rawconv.cpu.ptx.instructions.arithmetic.single import OPERAND_COUNTS, ROUNDINGS, extreme
from rawconv.cpu.ptx.instructions.table import Opcode, Operation, Semantics, instruction, pure

_OPERATIONS: dict[str, Operation] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda a: 1 / a,
    "sqrt": np.sqrt,
}
_HIGH_WORD = np.uint64(0xFFFFFFFF << 32)
_QUIET = np.uint64(1 << 51)
_DEFAULT_NAN = np.uint64(0xFFF8 << 48).view(F64)
_APPROXIMATE_NAN = np.uint64(0x7FFFFFFF << 32).view(F64)
_SMALLEST_NORMAL = 2.0**-1022


def _with_nans(operation: Operation, count: int, *, first_wins: bool = False) -> Semantics:
    """Unlike float32, a float64 NaN keeps its payload. Which operand's is set here, as hosts differ."""

    def propagating(*values: Value) -> Value:
        result = operation(*values)
        if not any_set(is_nan := result != result):
            return result
        result = np.where(is_nan, _DEFAULT_NAN, result)
        for value in reversed(values) if first_wins else values:
            result = np.where(is_nan & (value != value), (value.view(U64) | _QUIET).view(F64), result)
        return result

    return pure(propagating, *[F64] * count, costly=count == 3)


@instruction("rcp", "f64", "approx ftz")
@instruction("rsqrt", "f64", "approx ftz")
def _approximate(opcode: Opcode) -> Semantics:
    function: Operation = (lambda a: 1 / a) if opcode.name == "rcp" else (lambda a: 1 / np.sqrt(a))
    if not opcode.has("ftz"):
        return _with_nans(function, 1)

    def high_word(value: Value) -> Value:
        return (np.where(np.abs(value) < _SMALLEST_NORMAL, value * 0, value).view(U64) & _HIGH_WORD).view(F64)

    def operation(a: Value) -> Value:
        result = function(high_word(a))
        return np.where(result != result, _APPROXIMATE_NAN, high_word(result))

    return pure(operation, F64)


@instruction("add sub mul div rcp sqrt fma mad", "f64", ROUNDINGS)
def _arithmetic(opcode: Opcode) -> Semantics:
    name, mode = opcode.name, opcode.choice(ROUNDINGS, "rn")
    if name in ("fma", "mad"):
        return _with_nans(lambda a, b, c: fused_multiply_add(a, b, c, mode), 3)
    if mode == "rn":
        return _with_nans(_OPERATIONS[name], OPERAND_COUNTS[name], first_wins=name == "div")
    if name in ("add", "sub"):
        sign = np.float64(1 if name == "add" else -1)
        return _with_nans(lambda a, b: fused_multiply_add(sign, b, a, mode), 2)

    def directed(*values: Value) -> Value:
        nearest = _OPERATIONS[name](*values)
        ordinary = nearest == nearest
        for value in values:
            ordinary = ordinary & np.isfinite(value) & (value != 0)
        return exactly(exact_root if name == "sqrt" else _OPERATIONS[name], mode, nearest, ordinary, *values)

    return _with_nans(directed, OPERAND_COUNTS[name], first_wins=name == "div")


@instruction("abs neg", "f64")
def _sign(opcode: Opcode) -> Semantics:
    return _with_nans(np.abs if opcode.name == "abs" else np.negative, 1)


@instruction("min max", "f64")
def _extreme(opcode: Opcode) -> Semantics:
    return _with_nans(extreme(opcode), 2)

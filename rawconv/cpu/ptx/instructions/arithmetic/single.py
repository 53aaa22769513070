"""float32 arithmetic. Approximate instructions give the correctly rounded result."""

import functools
import operator

import numpy as np

from rawconv.cpu.machine.values import F32, F64, U64, UNSIGNED, Value, any_set, join, split
from rawconv.cpu.ptx.batch import Step
from rawconv.cpu.ptx.floats import SINGLE, canonical, flush, fused_multiply_add, round_to, saturate
from rawconv.cpu.ptx.instructions.table import Opcode, Operation, Semantics, bind_operation, instruction, pure
from rawconv.cpu.ptx.site import Site
from rawconv.numerics.rounding import odd_sum

ROUNDINGS = "rn rz rm rp"

# Each takes float64 values and the rounding mode, and gives a float64 that rounds as the exact result does.
EXACT: dict[str, Operation] = {
    "add": odd_sum,
    "sub": lambda a, b, mode: odd_sum(a, -b, mode),
    "mul": lambda a, b, mode: a * b,
    "fma": lambda a, b, c, mode: odd_sum(a * b, c, mode),
    "mad": lambda a, b, c, mode: odd_sum(a * b, c, mode),
    # A quotient or root of float32 values is either a float32 or too far from one for float64 to round onto it.
    "div": lambda a, b, mode: a / b,
    "rcp": lambda a, mode: 1 / a,
    "sqrt": lambda a, mode: np.sqrt(a),
}
APPROXIMATE: dict[str, Operation] = {
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}
OPERAND_COUNTS = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "mad": 3, "rcp": 1, "sqrt": 1}

_NEAREST: dict[str, Operation] = {
    "add": lambda a, b: canonical(a + b),
    "sub": lambda a, b: canonical(a - b),
    "mul": lambda a, b: canonical(a * b),
    "div": lambda a, b: canonical(a / b),
    "fma": fused_multiply_add,
    "mad": fused_multiply_add,
}
_LARGEST_APPROXIMATE_DIVISOR = 2.0**126


def _with_modifiers(opcode: Opcode, operation: Operation) -> Operation:
    """Add what .ftz and .sat ask for."""

    def flushed(*values: Value) -> Value:
        return flush(operation(*map(flush, values)))

    inner = flushed if opcode.has("ftz") else operation
    return (lambda *values: saturate(inner(*values))) if opcode.has("sat") else inner


def _finish(opcode: Opcode, operation: Operation, count: int) -> Semantics:
    return pure(_with_modifiers(opcode, operation), *[F32] * count, costly=count == 3 and not opcode.has("sat"))


@instruction("add sub mul fma mad", "f32", f"{ROUNDINGS} ftz sat")
@instruction("div rcp sqrt", "f32", f"{ROUNDINGS} ftz approx full")
def _arithmetic(opcode: Opcode) -> Semantics:
    if opcode.name == "div" and opcode.has("approx"):
        return _finish(opcode, _approximate_quotient, 2)
    return _finish(opcode, _rounded_operation(opcode), OPERAND_COUNTS[opcode.name])


def _rounded_operation(opcode: Opcode) -> Operation:
    name, mode, flushes = opcode.name, opcode.choice(ROUNDINGS, "rn"), opcode.has("ftz")

    def rounded(*values: Value) -> Value:
        return round_to(EXACT[name](*(value.astype(F64) for value in values), mode), SINGLE, mode, flushes=flushes)

    def nearest_flushed(*values: Value) -> Value:
        result = _NEAREST[name](*values)
        return rounded(*values) if any_set(np.abs(result) == SINGLE.smallest_normal) else result

    if mode != "rn" or name not in _NEAREST:
        return rounded
    return nearest_flushed if flushes else _NEAREST[name]


@instruction("add sub mul fma", "f32x2", f"{ROUNDINGS} ftz")
def _on_pairs(opcode: Opcode) -> Semantics:
    one = _with_modifiers(opcode, _rounded_operation(opcode))

    def operation(*pairs: Value) -> Value:
        return join([one(*halves) for halves in zip(*(split(pair, F32) for pair in pairs), strict=True)])

    return pure(operation, *[U64] * OPERAND_COUNTS[opcode.name])


def _approximate_quotient(a: Value, b: Value) -> Value:
    """It is a * (1 / b), and the reciprocal of a huge divisor is flushed to zero."""
    huge = np.abs(b) > _LARGEST_APPROXIMATE_DIVISOR
    return canonical(np.where(huge, a * np.copysign(np.float32(0), b), a / b))


@instruction(" ".join(APPROXIMATE), "f32", "approx ftz")
def _approximate(opcode: Opcode) -> Semantics:
    function = APPROXIMATE[opcode.name]
    return _finish(opcode, lambda a: canonical(function(a.astype(F64)).astype(F32)), 1)


@instruction("abs neg", "f32", "ftz")
def _sign(opcode: Opcode) -> Semantics:
    function = np.abs if opcode.name == "abs" else np.negative
    return _finish(opcode, lambda a: canonical(function(a)), 1)


@instruction("copysign", "f32 f64")
def _copy_sign(opcode: Opcode) -> Semantics:
    return pure(lambda sign, magnitude: np.copysign(magnitude, sign), opcode.dtype, opcode.dtype)


def extreme(opcode: Opcode) -> Operation:
    """min or max of floats: a number wins over NaN unless .NaN says otherwise, and -0 is less than +0."""
    is_min, keeps_nan = opcode.name == "min", opcode.has("NaN")
    choose = np.minimum if is_min else np.maximum
    combine_zeros = operator.or_ if is_min else operator.and_

    def operation(a: Value, b: Value) -> Value:
        result = choose(a, b)
        if any_set(equal := a == b):
            unsigned = UNSIGNED[a.itemsize]
            result = np.where(equal, combine_zeros(a.view(unsigned), b.view(unsigned)).view(a.dtype), result)
        if not keeps_nan and any_set(result != result):
            result = np.where(a != a, b, np.where(b != b, a, result))
        return result

    return operation


@instruction("min max", "f32", "ftz NaN")
def _extreme(opcode: Opcode) -> Semantics:
    operation = extreme(opcode)

    def bind(site: Site) -> Step:
        site.expect(3, 4)  # three sources from sm_100 on
        of_all = _with_modifiers(opcode, lambda *values: canonical(functools.reduce(operation, values)))
        return bind_operation(site, of_all, (F32,) * (len(site.operands) - 1))

    return Semantics(bind)

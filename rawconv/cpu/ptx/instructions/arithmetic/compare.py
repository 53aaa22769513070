"""Comparisons and selections."""

import operator

import numpy as np

from rawconv.cpu.machine.values import F32, PRED, U16, UNSIGNED, DType, Value
from rawconv.cpu.ptx.floats import FORMATS, flush, from_exact, to_single
from rawconv.cpu.ptx.instructions.arithmetic.half import HALVES, high_half, low_half, pair_of
from rawconv.cpu.ptx.instructions.table import Opcode, Operation, Semantics, instruction, pure
from rawconv.cpu.ptx.types import TYPES

_NUMBERS = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64"
_COMPARISONS: dict[str, Operation] = {
    "eq": operator.eq,
    "ne": operator.ne,
    **dict.fromkeys(("lt", "lo"), operator.lt),
    **dict.fromkeys(("le", "ls"), operator.le),
    **dict.fromkeys(("gt", "hi"), operator.gt),
    **dict.fromkeys(("ge", "hs"), operator.ge),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINERS: dict[str, Operation] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_MODIFIERS = " ".join([*_COMPARISONS, *_COMBINERS, "ftz"])
_TESTS: dict[str, Operation] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: a == a,
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ((a == 0) | (np.abs(a) >= np.finfo(a.dtype).smallest_normal)),
    "subnormal": lambda a: (a != 0) & (np.abs(a) < np.finfo(a.dtype).smallest_normal),
}


def _comparison(opcode: Opcode, type_name: str) -> Operation:
    name = opcode.choice(" ".join(_COMPARISONS))
    compare = _COMPARISONS[name]
    if name == "ne" and "f" in type_name:  # false for NaN, unlike C's
        compare = lambda a, b: (a < b) | (a > b)  # noqa: E731
    form = FORMATS.get(type_name)
    if form is None or (type_name == "f32" and not opcode.has("ftz")):
        return compare
    if opcode.has("ftz"):
        return lambda a, b: compare(flush(to_single(a, form), form), flush(to_single(b, form), form))
    return lambda a, b: compare(to_single(a, form), to_single(b, form))


def _outcomes(opcode: Opcode, type_name: str) -> tuple[Operation, Operation, tuple[DType, ...]]:
    """The first predicate; both, which for pairs are those of the two halves; and the types of the sources."""
    compare, dtype = _comparison(opcode, type_name), TYPES[type_name]
    combiner = _COMBINERS.get(opcode.choice("and or xor", ""))

    def two(a: Value, b: Value, other: Value = None) -> tuple[Value, Value]:
        if type_name.endswith("x2"):
            first, second = compare(low_half(a), low_half(b)), compare(high_half(a), high_half(b))
        else:
            first = compare(a, b)
            second = ~first
        return (combiner(first, other), combiner(second, other)) if combiner else (first, second)

    if combiner:
        return (lambda a, b, other: combiner(compare(a, b), other)), two, (dtype, dtype, PRED)
    return compare, two, (dtype, dtype)


@instruction("setp", f"{_NUMBERS} {HALVES}", _MODIFIERS)
def _set_predicate(opcode: Opcode) -> Semantics:
    one, two, inputs = _outcomes(opcode, opcode.types[0])
    return pure(one, *inputs, pair=two)


@instruction("set", f"{_NUMBERS} {HALVES}", _MODIFIERS, type_counts=(2,))
def _set(opcode: Opcode) -> Semantics:
    result, source = opcode.types
    one, two, inputs = _outcomes(opcode, source)
    in_pairs = source.endswith("x2")
    truth = (
        from_exact(F32.type(1), FORMATS[result]) if result in FORMATS else ~(U16 if in_pairs else opcode.dtype).type(0)
    )
    if in_pairs:
        return pure(lambda *values: pair_of(*(outcome * truth for outcome in two(*values))), *inputs)
    return pure(lambda *values: one(*values) * truth, *inputs)


def _select(chosen: Value, other: Value, condition: Value) -> Value:
    if condition.ndim == 0:
        return chosen if condition else other
    return np.where(condition, chosen, other)


@instruction("selp", _NUMBERS)
def _select_by_predicate(opcode: Opcode) -> Semantics:
    dtype = opcode.dtype if opcode.dtype.kind == "f" else UNSIGNED[opcode.dtype.itemsize]
    return pure(_select, dtype, dtype, PRED)


@instruction("slct", _NUMBERS, "ftz", type_counts=(2,))
def _select_by_sign(opcode: Opcode) -> Semantics:
    flushes = opcode.has("ftz")
    inputs = (opcode.dtype, opcode.dtype, TYPES[opcode.types[1]])
    return pure(lambda a, b, c: _select(a, b, (flush(c) if flushes else c) >= 0), *inputs)


@instruction("testp", "f32 f64", " ".join(_TESTS))
def _test(opcode: Opcode) -> Semantics:
    return pure(_TESTS[opcode.choice(" ".join(_TESTS))], opcode.dtype)

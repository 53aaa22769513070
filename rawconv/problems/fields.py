"""Checking and normalising the fields that all problems share."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from rawconv.errors import ProblemError
from rawconv.numerics.types import type_name

INPUT_TYPES = ("fp16", "bf16", "fp32", "tf32", "int8")
LARGEST_EXTENT = 2**31 - 1  # kernels take each extent as an int; products of them may be larger

_LONGEST_QUOTE = 60


class Implied(str):
    """A value that followed from another field, so `dataclasses.replace` works it out afresh."""

    __slots__ = ()


def quote(value: object) -> str:
    """A value for a message: escaped, and short."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a {value.bit_length()}-bit number"
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def integer(name: str, value: Any, least: int = 1) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ProblemError(f"{name} must be an integer, got {quote(value)}")
    if number < least:
        raise ProblemError(f"{name} must be at least {least}, got {quote(number)}")
    if number > LARGEST_EXTENT:
        raise ProblemError(f"{name} must be below 2^31, got {quote(number)}")
    return number


def listed(value: Any) -> Sequence[Any] | None:
    """The items of a list, tuple or array; None for a single value."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return value if isinstance(value, list | tuple | range) else None


def integers(name: str, value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    """One integer for each of `count` dimensions, from one for all or a list."""
    items = listed(value)
    if items is None:
        return (integer(name, value, least),) * count
    if len(items) != count:
        raise ProblemError(f"{name} has {len(items)} values, but the problem has {count} spatial dimensions")
    return tuple(integer(name, item, least) for item in items)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    chosen = value.strip().lower() if isinstance(value, str) else None
    if chosen is None or chosen not in choices:
        raise ProblemError(f"{name} must be one of {', '.join(choices)}; got {quote(value)}")
    return chosen


def flag(name: str, value: Any) -> bool:
    if listed(value) is not None or value not in (True, False):
        raise ProblemError(f"{name} must be true or false, got {quote(value)}")
    return bool(value)


def resolve_types(dtype: Any, precision: str | None, out_dtype: Any) -> dict[str, str | None]:
    """The `dtype`, `precision` and `out_dtype` fields in their normal form."""
    stored = choice("dtype", type_name(dtype), INPUT_TYPES)
    if stored == "tf32":
        stored, precision = "fp32", Implied("tf32")
    elif isinstance(precision, Implied):
        precision = precision if stored == "fp32" else None
    elif precision is not None:
        precision = choice("precision", precision, ("fp32", "tf32"))
        if precision == "fp32":
            precision = None
        elif stored != "fp32":
            raise ProblemError(f"precision tf32 is for fp32 inputs, and these are {stored}")

    usual = "int32" if stored == "int8" else stored
    if out_dtype is None or isinstance(out_dtype, Implied):
        output: str = Implied(usual)
    else:
        output = choice(f"out_dtype for {stored} inputs", type_name(out_dtype), dict.fromkeys((usual, "fp32", "int8")))
    return {"dtype": stored, "precision": precision, "out_dtype": output}

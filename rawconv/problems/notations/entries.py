"""What a notation yields, and how that becomes a problem."""

import dataclasses
import difflib
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rawconv.errors import ProblemError
from rawconv.numerics.types import type_name
from rawconv.problems import calls, fields
from rawconv.problems.base import Problem
from rawconv.problems.conv import DIRECTIONS, ConvProblem
from rawconv.problems.gemm import GemmProblem
from rawconv.problems.shift import ShiftProblem

KINDS: dict[str, type[Problem]] = {kind.op: kind for kind in (ConvProblem, ShiftProblem, GemmProblem)}
SPATIAL = ("size", "filter", "stride", "dilation", "pad_left", "pad_right", "padding")

_SHORTHANDS = {"conv": ("padding",), "shift": ("max_shift",), "gemm": ()}
_EPILOGUE = ("bias", "scaled", "residual", "activation", "rounding", "input_op", "weight_op", "output_op")
# A transposed layer's forward pass is a data gradient, and the other way round.
_TRANSPOSED = {"forward": "data", "data": "forward", "weights": "weights"}
_MOST_DRAWN_SHIFTS = 1 << 20


@dataclass(frozen=True)
class Draft:
    """A problem's fields as they were written."""

    where: str
    fields: Mapping[str, Any]
    name: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # how the notation asks for it to be run
    passes: tuple[str, ...] = ("forward",)  # those that it asks for
    stated_pass: str = "forward"  # the one whose epilogue the fields hold
    transposed: bool = False


@dataclass
class Entry:
    name: str
    problem: Problem
    count: int = 1  # how often it was written
    settings: Mapping[str, Any] = field(default_factory=dict)


class Unsupported(ProblemError):
    """A sound request for something that no problem describes."""


def names_of(op: str) -> list[str]:
    return [*(each.name for each in dataclasses.fields(KINDS[op])), *_SHORTHANDS[op]]


def nearest(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f" Did you mean {close[0]}?" if close else ""


def build(draft: Draft, overrides: Mapping[str, Any]) -> list[Problem]:
    """A problem for each pass. A `direction` among the overrides, which may be "all", says which."""
    try:
        return [_build(*_for_pass(draft, overrides, name)) for name in _passes(draft, overrides)]
    except ProblemError as error:
        named = f" ({draft.name})" if draft.name else ""
        raise ProblemError(f"{draft.where}{named}: {error}") from None


def _passes(draft: Draft, overrides: Mapping[str, Any]) -> tuple[str, ...]:
    asked = overrides.get("direction")
    if asked != "all":
        return draft.passes if asked is None else (asked,)
    return DIRECTIONS if has_gradients(draft, overrides) else draft.passes


def has_gradients(draft: Draft, overrides: Mapping[str, Any]) -> bool:
    values = {**draft.fields, **overrides}
    return str(values.get("op", "conv")).lower() == "conv" and type_name(values.get("dtype")) != "int8"


def _for_pass(draft: Draft, overrides: Mapping[str, Any], name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields and the overrides. An epilogue stays with its own pass, but a layer's bias has a gradient too."""

    def without_epilogue(values: Mapping[str, Any]) -> dict[str, Any]:
        has_gradient = name == "weights" and draft.stated_pass == "forward" and not draft.transposed
        left_out = set(_EPILOGUE) - ({"bias"} if has_gradient else set())
        left_out |= {"out_dtype"} if type_name(values.get("out_dtype")) == "int8" else set()
        return {key: value for key, value in values.items() if key not in left_out}

    is_own = name == draft.stated_pass
    values = dict(draft.fields) if is_own else without_epilogue(draft.fields)
    replacing = dict(overrides) if is_own or overrides.get("direction") != "all" else without_epilogue(overrides)
    direction = _TRANSPOSED[name] if draft.transposed else name
    return values, replacing | {"direction": None if direction == "forward" else direction}


def _build(values: dict[str, Any], overrides: Mapping[str, Any]) -> Problem:
    if "dtype" in overrides:
        values.pop("precision", None)
        if type_name(values.get("out_dtype")) in (type_name(values.get("dtype")), "int32"):
            values.pop("out_dtype", None)  # it only followed the type that is being replaced
    if "padding" in overrides:
        values = {name: value for name, value in values.items() if name not in ("pad_left", "pad_right")}
    values = {name: value for name, value in (values | dict(overrides)).items() if value is not None}
    op = fields.choice("op", values.pop("op", "conv"), KINDS)
    known = names_of(op)
    for name in values:
        if name not in known:
            raise ProblemError(f"a {op} problem has no {fields.quote(name)}.{nearest(name, known)}")
    if op == "shift" and "c" in values:
        _draw_shifts(values)
    needed = [each.name for each in dataclasses.fields(KINDS[op]) if each.default is dataclasses.MISSING]
    if missing := [name for name in needed if name not in values]:
        raise ProblemError(f"a {op} problem needs {', '.join(missing)}")
    if op == "conv":
        _spread_over_dimensions(values)
    return KINDS[op](**values)


def _spread_over_dimensions(values: dict[str, Any]) -> None:
    """The lists say how many dimensions there are, and `padding` stands for both sides."""
    lists = [items for name in SPATIAL if (items := fields.listed(values.get(name)))]
    dims = len(lists[0]) if lists else 1
    values["size"], values["filter"] = (fields.integers(name, values[name], dims) for name in ("size", "filter"))
    if "padding" in values:
        steps = values.get("stride", 1), values.get("dilation", 1)
        left, right = calls.padding_sides(values.pop("padding"), values["size"], values["filter"], *steps)
        values.setdefault("pad_left", left)
        values.setdefault("pad_right", right)


def _draw_shifts(values: dict[str, Any]) -> None:
    largest = fields.integer("max_shift", values.pop("max_shift", 1), 0)
    channels, rng = fields.integer("c", values["c"]), random.Random(0)
    if channels > _MOST_DRAWN_SHIFTS:
        raise ProblemError(f"shifts are drawn for at most {_MOST_DRAWN_SHIFTS} channels, not {channels}")
    for name in ("shift_h", "shift_w"):
        values.setdefault(name, [rng.randint(-largest, largest) for _ in range(channels)])

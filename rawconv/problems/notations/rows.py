"""One problem from named values: a JSON object, a CSV row or the command line's flags."""

import json
import re
from collections.abc import Iterable
from typing import Any

from rawconv.errors import ProblemError
from rawconv.problems import fields
from rawconv.problems.notations import entries
from rawconv.problems.notations.entries import SPATIAL, Draft, Unsupported

COMMAND_END = re.compile(r"\s(?:#|[0-9&]?>|\||&)|;(?![0-9])")  # a comment, a redirection or the next command
FIELDS = sorted({name for op in entries.KINDS for name in entries.names_of(op)} | {"op", "name"})
REMARKS = (
    "",
    "comment",
    "comments",
    "note",
    "notes",
    "remark",
    "remarks",
    "model",
    "network",
    "source",
    "description",
    "id",
    "index",
    "count",
    "unnamed_0",
)

_COUNTS = ("n", "c", "k", "m", "groups", "vector", "max_shift")
_FLAGS = ("bias", "scaled", "residual", "trans_a", "trans_b")
_TRUTHS = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
_ALIASES = {
    **dict.fromkeys(("batch", "batchsize", "batch_size"), "n"),
    **dict.fromkeys(("in_channels", "channels"), "c"),
    **dict.fromkeys(("g", "group", "group_count"), "groups"),
    **dict.fromkeys(("kernel", "kernel_size", "filter_size"), "filter"),
    **{"out_channels": "k", "input_size": "size", "pad": "padding", "strides": "stride", "layer": "name"},
    **{"mode": "direction", "type": "dtype", "height": "size_h", "width": "size_w", "depth": "size_d"},
    **{"d": "size_d", "h": "size_h", "w": "size_w", "t": "filter_d", "r": "filter_h", "s": "filter_w"},
    **{"z": "filter_d", "y": "filter_h", "x": "filter_w"},
}
_DIRECTIONS = {
    **dict.fromkeys(("forward", "fwd", "fprop", "f", "conv"), "forward"),
    **dict.fromkeys(("data", "dgrad", "bwd", "bwddata", "backwarddata", "b"), "data"),
    **dict.fromkeys(("weights", "wgrad", "wrw", "bwdweight", "bwdweights", "backwardweights", "w"), "weights"),
}
_AXIS_PREFIXES = {"in": "size", "fil": "filter", "kernel": "filter", "conv_stride": "stride", "pad": "padding"}
_SQUASHED = {name.replace("_", ""): name for name in FIELDS}
_INTEGER = re.compile(r"([-+]?[0-9]{1,30})(?:\.00?)?")  # spreadsheets add ".0"


def column(title: str) -> str | None:
    """The field that a title stands for, with _d, _h or _w if it holds one axis; None if it is unknown."""
    name = re.sub(r"[\s:_-]+", "_", title.strip().lower()).strip("_")
    name = _ALIASES.get(name) or _SQUASHED.get(name.replace("_", ""), name)
    if name in FIELDS or name in REMARKS:
        return name
    prefix, _, axis = name.rpartition("_")
    prefix = _AXIS_PREFIXES.get(prefix, prefix)
    return f"{prefix}_{axis}" if prefix in SPATIAL and axis in ("d", "h", "w") else None


def whole_number(name: str, text: str) -> int:
    if (found := _INTEGER.fullmatch(text.strip().replace("\N{MINUS SIGN}", "-"))) is None:
        raise ProblemError(f"{name} must be an integer in plain digits, got {fields.quote(text)}")
    return int(found[1])


def _numbers(name: str, text: str) -> Any:
    """A number, or a list written as 3x3, 3,3, 3 3, (3, 3) or [[0, 1], [0, 1]]."""
    if text.startswith(("[[", "((", "[(")):
        try:
            return json.loads(text.translate(str.maketrans("()", "[]")))
        except (ValueError, RecursionError):
            raise ProblemError(f"{name} must be a list of pairs, got {fields.quote(text)}") from None
    items = [item for item in re.split(r"[\sx\N{MULTIPLICATION SIGN}*,;]+", text.strip("[]()").lower()) if item]
    if len(items) > 1 and any(re.match("0[0-9]", item) for item in items):
        raise ProblemError(f"{name} is {fields.quote(text)}: write numbers without separators, and lists as 3x3")
    numbers = [whole_number(name, item) for item in items]
    return numbers[0] if len(numbers) == 1 and text[0] not in "[(" and name in SPATIAL else numbers


def value_of(name: str, value: Any) -> Any:
    """Text, or a number that JSON holds as a float, as the field's own type. None if it is blank."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list) and not any(isinstance(item, list) for item in value):
        return [value_of("n", item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text or (text.lower() in ("none", "null") and name != "name"):
        return None
    if name in _FLAGS:
        return _TRUTHS.get(text.lower(), text)
    if name == "padding" and text.isalpha():
        return text
    if name in (*SPATIAL, "shift_h", "shift_w"):
        return _numbers(name, text)
    return whole_number(name, text) if name in _COUNTS or name[:-2] in SPATIAL else text


def draft(where: str, items: Iterable[tuple[str, Any]]) -> Draft:
    try:
        values = _collect(items)
        _join_axes(values)
        written = str(values.pop("direction", "forward"))
        if (direction := _DIRECTIONS.get(re.sub(r"[\s_-]", "", written.lower()))) is None:
            raise Unsupported(
                f"it asks for {fields.quote(written)}, and the directions are forward, data and weights. A transposed "
                "convolution is the data gradient of the layer that reads its output"
            )
    except ProblemError as error:
        raise ProblemError(f"{where}: {error}") from None
    name = values.pop("name", None)
    return Draft(where, values, None if name is None else str(name), passes=(direction,), stated_pass=direction)


def _collect(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for title, written in items:
        name = column(title)
        if name in REMARKS or written is None or written == "":
            continue
        if name is None:
            hint = entries.nearest(title.lower(), FIELDS)
            raise ProblemError(f"{fields.quote(title)} is not a known field, and might change the problem.{hint}")
        if name in values:
            raise ProblemError(f"{name} is given twice")
        if (value := value_of(name, written)) is not None:
            values[name] = value
    return values


def _join_axes(values: dict[str, Any]) -> None:
    """Turn size_h and size_w into size, and so on."""
    axes = [axis for axis in "dhw" if any(f"{name}_{axis}" in values for name in ("size", "filter"))]
    for name in SPATIAL:
        given = {axis: values.pop(f"{name}_{axis}") for axis in "dhw" if f"{name}_{axis}" in values}
        if not given:
            continue
        if name in values:
            raise ProblemError(f"{name} is given both whole and by axis")
        if missing := [axis for axis in axes if axis not in given]:
            raise ProblemError(f"{name} is given along {', '.join(given)} but not along {', '.join(missing)}")
        values[name] = list(given.values())

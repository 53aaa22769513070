"""The argument buffer as a sequence of spans, and drawn as a map of its bytes."""

import string
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rawconv.abi.signature import Param, Signature
from rawconv.abi.types import Array, Field, Struct, Type, is_empty, members

_ROW_BYTES = 16
_CELL = 4  # characters for each byte
_GUTTER = 7
_MOST_ELEMENTS = 8
_LABEL_CHARACTERS = frozenset(string.ascii_letters + string.digits + "_$#.[]")


class Span(NamedTuple):
    offset: int
    size: int
    role: Literal["argument", "padding", "hidden"]
    param: Param | None = None  # None for the gaps between parameters


def labels(signature: Signature) -> list[str]:
    """A name for each parameter: its own, else its kind if it is hidden, else its place in a call, as in `#3`."""
    names = []
    number = 0
    for param in signature.params:
        number += not param.hidden and not param.is_automatic
        names.append(param.name or ((param.kind or "hidden") if param.hidden else f"#{number}"))
    return names


def spans(signature: Signature) -> list[Span]:
    """The buffer from its start, as far as offsets are known."""
    placed = sorted(
        ((param.offset, param) for param in signature.params if param.offset is not None), key=lambda pair: pair[0]
    )
    found = []
    end = 0
    for offset, param in placed:
        if offset > end:
            found.append(Span(end, offset - end, "padding"))
        found.append(Span(offset, param.size, "hidden" if param.hidden else "argument", param))
        end = max(end, offset + param.size)
    if signature.segment_size is not None and signature.segment_size > end:
        found.append(Span(end, signature.segment_size - end, "padding"))
    return found


def leaves(kind: Type, start: int = 0, path: str = "") -> list[Field]:
    """A struct's fields at every depth, each by its path. An array is one field, unless it holds a few structs."""
    if isinstance(kind, Struct) or (isinstance(kind, Array) and kind.count <= _MOST_ELEMENTS and leaves(kind.element)):
        return [
            leaf
            for step, offset, member in members(kind)
            if not is_empty(member)
            for leaf in leaves(member, start + offset, path + step)
            or [Field((path + step).removeprefix("."), start + offset, member)]
        ]
    return []


def _fine_spans(signature: Signature) -> Iterator[tuple[Span, str]]:
    """The spans and their labels, with structs taken apart. Of fields that share bytes, the first is drawn."""
    names = {param.offset: name for param, name in zip(signature.params, labels(signature), strict=True) if param.size}
    for span in spans(signature):
        fields = leaves(span.param.type, span.offset) if span.param and span.role == "argument" else []
        end = span.offset
        for field in sorted(fields, key=lambda field: (field.offset, -field.type.size)):
            first, stop = max(field.offset, end), field.offset + field.type.size
            if stop > first:
                yield Span(end, first - end, "padding"), ""
                yield span._replace(offset=first, size=stop - first), _shortened(field.name, stop - first)
                end = stop
        if fields:
            yield Span(end, span.offset + span.size - end, "padding"), ""
        else:
            yield span, names.get(span.offset, "")


def _shortened(path: str, size: int) -> str:
    """As much of the path's end as fits in so many bytes of the map."""
    while len(path) > size * _CELL - 2 and "." in path:
        path = path.partition(".")[2]
    return path


def padding(signature: Signature) -> list[Span]:
    """The gaps inside the part of the buffer that the caller packs."""
    size = signature.size
    return [span for span in spans(signature) if span.role == "padding" and (size is None or span.offset < size)]


def draw(signature: Signature) -> str:
    """Sixteen bytes a row: `[name]` is an argument, `.` padding, and `~` what the runtime fills."""
    size = signature.size
    pieces = []
    for span, label in _fine_spans(signature):
        if not span.size:
            continue
        if span.role == "hidden" or (size is not None and span.offset >= size):
            pieces.append("  ~ " * span.size)
        elif span.param is None:
            pieces.append("  . " * span.size)
        else:
            width = span.size * _CELL - 2
            name = "".join(char if char in _LABEL_CHARACTERS else "?" for char in label[: _ROW_BYTES * _CELL])
            name = name if len(name) <= width else name.removeprefix("#")[:width]
            pieces.append(f"[{name.ljust(width, '-')}]")
    strip = "".join(pieces)

    row_width = _ROW_BYTES * _CELL
    rows = [strip[start : start + row_width] for start in range(0, len(strip), row_width)]
    lines = [" " * _GUTTER + "".join(f"{column:<{_CELL}}" for column in range(_ROW_BYTES)).rstrip()] if rows else []
    for number, row in enumerate(rows):
        is_filler = row in ("-" * row_width, "  ~ " * _ROW_BYTES, "  . " * _ROW_BYTES)
        if not (is_filler and 0 < number < len(rows) - 1 and row == rows[number - 1]):
            lines.append(f"{number * _ROW_BYTES:>{_GUTTER - 2}}  {row}".rstrip())
        elif lines[-1].strip() != ":":
            lines.append(f"{':':>{_GUTTER - 2}}")
    if size is None:
        lines.append(f"{'?':>{_GUTTER - 2}}  the rest depends on the target")
    return "\n".join(lines)

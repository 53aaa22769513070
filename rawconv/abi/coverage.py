"""The argument bytes whose type is unknown, which no check can judge."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rawconv.abi.signature import Param, Signature
from rawconv.abi.types import Array, Integer, Opaque, Pointer, Struct, Type, is_empty, members
from rawconv.text import counted, shortened

ADVICE = "build with debug information (-G; for AMD, -g -fstandalone-debug), or give header= (--header) or a prototype"
IN_A_UNION = " in a union"
_MOST_NAMED = 6


class Unjudged(NamedTuple):
    name: str  # "#2", "params.layout"
    offset: int | None  # in the buffer; None where it depends on the target
    size: int


def unjudged(
    signature: Signature,
    *,
    unions: bool = False,
    targets: bool = False,
    doubt: Callable[[Param], str | None] | None = None,
) -> list[Unjudged]:
    """With `unions`, their members too: which of them a caller meant cannot be told from the bytes.

    With `targets`, the pointers that lead to a struct whose fields are unknown.
    `doubt` gives the words to put after the name of any other parameter that the caller cannot judge.
    """
    found = []
    for number, param in enumerate((param for param in signature.explicit if not param.is_automatic), 1):
        label, words = param.name or f"#{number}", doubt and doubt(param)
        spans = [(f"{label} {words}", 0, param.size)] if words else _unknown(param.type, label, 0, unions, targets)
        found += [Unjudged(name, None if param.offset is None else param.offset + at, size) for name, at, size in spans]
    return found


def has_fields(param: Param) -> bool:
    """Whether it is, or points to, a struct whose fields are known."""
    kind = param.type.pointee if isinstance(param.type, Pointer) else param.type
    return isinstance(kind, Struct) and not is_empty(kind)


def pointer_or_integer(param: Param) -> str | None:
    """A doubt about PTX's `.u64`, which may be either."""
    is_either = param.type_source == "object" and param.type == Integer(param.size, maybe_pointer=True)
    return "as a pointer or an integer" if is_either else None


def _unknown(kind: Type, name: str, start: int, unions: bool, targets: bool) -> Iterator[tuple[str, int, int]]:
    if isinstance(kind, Opaque):
        yield name, start, kind.size
    elif isinstance(kind, Pointer) and targets:
        if target := next(_undescribed(kind, frozenset()), None):
            yield f"{name} leading to {target}", start, kind.size
    elif isinstance(kind, Array) and any(_unknown(kind.element, name, start, unions, targets)):
        for step, offset, element in members(kind):
            yield from _unknown(element, name + step, start + offset, unions, targets)
    elif isinstance(kind, Struct):
        end = 0
        for field in sorted(kind.fields, key=lambda field: (field.offset, -field.type.size)):
            if not (unions and field.name in kind.alternatives):
                yield from _unknown(field.type, f"{name}.{field.name}", start + field.offset, unions, targets)
            elif (stop := field.offset + field.type.size) > end:
                first = max(field.offset, end)
                yield f"{name}.{field.name}{IN_A_UNION}", start + first, stop - first
                end = stop


def _undescribed(kind: Type | None, enclosing: frozenset[str]) -> Iterator[str]:
    """The names of the unknown types that it holds or leads to. A list's link leads to a type that is known."""
    if isinstance(kind, Opaque) and kind.name and kind.name not in enclosing:
        yield kind.name
    elif isinstance(kind, Pointer | Array):
        yield from _undescribed(kind.pointee if isinstance(kind, Pointer) else kind.element, enclosing)
    elif isinstance(kind, Struct):
        for field in kind.fields:
            yield from _undescribed(field.type, enclosing | {kind.name})


def in_words(spans: Sequence[Unjudged]) -> str:
    """`20 bytes: #1 (0 to 15), n (16 to 19)`."""
    named = [
        shortened(name) + ("" if offset is None else f" ({offset} to {offset + size - 1})")
        for name, offset, size in spans[:_MOST_NAMED]
    ]
    more = f" and {len(spans) - _MOST_NAMED} more" * (len(spans) > _MOST_NAMED)
    return f"{counted(sum(span.size for span in spans), 'byte')}: {', '.join(named)}{more}"

"""The argument bytes whose type is unknown, which no check can judge."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rawconv.abi.signature import Signature
from rawconv.abi.types import Array, Opaque, Struct, Type, members
from rawconv.text import counted, shortened

ADVICE = "build with debug information (-G; for AMD, -g -fstandalone-debug), or give header= (--header) or a prototype"
IN_A_UNION = " in a union"
_MOST_NAMED = 6


class Unjudged(NamedTuple):
    name: str  # "#2", "params.layout"
    offset: int | None  # in the buffer; None where it depends on the target
    size: int


def unjudged(signature: Signature, *, unions: bool = False) -> list[Unjudged]:
    """With `unions`, their members too: which of them a caller meant cannot be told from the bytes."""
    called = [param for param in signature.explicit if not param.is_automatic]
    return [
        Unjudged(name, None if param.offset is None else param.offset + offset, size)
        for number, param in enumerate(called, 1)
        for name, offset, size in _unknown(param.type, param.name or f"#{number}", 0, unions)
    ]


def _unknown(kind: Type, name: str, start: int, unions: bool) -> Iterator[tuple[str, int, int]]:
    if isinstance(kind, Opaque):
        yield name, start, kind.size
    elif isinstance(kind, Array) and any(_unknown(kind.element, name, start, unions)):
        for step, offset, element in members(kind):
            yield from _unknown(element, name + step, start + offset, unions)
    elif isinstance(kind, Struct):
        end = 0
        for field in sorted(kind.fields, key=lambda field: (field.offset, -field.type.size)):
            if not (unions and field.name in kind.alternatives):
                yield from _unknown(field.type, f"{name}.{field.name}", start + field.offset, unions)
            elif (stop := field.offset + field.type.size) > end:
                first = max(field.offset, end)
                yield f"{name}.{field.name}{IN_A_UNION}", start + first, stop - first
                end = stop


def in_words(spans: Sequence[Unjudged]) -> str:
    """`20 bytes: #1 (0 to 15), n (16 to 19)`."""
    named = [
        shortened(name) + ("" if offset is None else f" ({offset} to {offset + size - 1})")
        for name, offset, size in spans[:_MOST_NAMED]
    ]
    more = f" and {len(spans) - _MOST_NAMED} more" * (len(spans) > _MOST_NAMED)
    return f"{counted(sum(span.size for span in spans), 'byte')}: {', '.join(named)}{more}"

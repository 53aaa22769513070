"""What the readers ask of pyelftools' entries."""

from collections.abc import Iterator
from typing import Any

from elftools.dwarf.die import DIE

from rawconv.errors import FormatError
from rawconv.objects.limits import MAX_NAME_BYTES
from rawconv.text import from_c


def tag(entry: DIE) -> str:
    return str(entry.tag).removeprefix("DW_TAG_")


def value(entry: DIE, attribute: str) -> Any:
    found = entry.attributes.get(f"DW_AT_{attribute}")
    return None if found is None else found.value


def number(entry: DIE, attribute: str) -> int | None:
    found = value(entry, attribute)
    if found is not None and not isinstance(found, int):
        raise FormatError(f"the {attribute} of the entry at offset {entry.offset:#x} is not a number")
    return found


def name(entry: DIE, attribute: str = "name") -> str | None:
    found = value(entry, attribute)
    return from_c(found[:MAX_NAME_BYTES]) if isinstance(found, bytes) and found else None


def target(entry: DIE, attribute: str = "type") -> DIE | None:
    key = f"DW_AT_{attribute}"
    return entry.get_DIE_from_attribute(key) if key in entry.attributes else None


def children(entry: DIE) -> Iterator[DIE]:
    """In order. pyelftools' own walk would follow a damaged sibling link round in a circle."""
    offset, depth = entry.offset + entry.size, int(bool(entry.has_children))
    while depth:
        child = entry.cu.get_DIE_from_refaddr(offset)
        offset += max(child.size, 1)
        if child.is_null():
            depth -= 1
            continue
        if depth == 1:
            yield child
        depth += bool(child.has_children)

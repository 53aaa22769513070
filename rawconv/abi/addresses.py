"""The places in a value that hold an address, or may."""

from collections.abc import Iterator
from typing import NamedTuple

from rawconv.abi.types import Array, Integer, Opaque, Pointer, Scalar, Struct, TensorMapType, Type, members

WORD = 8
ADDRESSES = range(1 << 32, 1 << 57)  # no driver maps memory lower, and five-level paging ends there
USUAL_MAPPINGS = range(0x7000 << 32, 0x8000 << 32)  # where Linux puts mappings, and so most device memory


class Place(NamedTuple):
    offset: int
    type: Type
    path: str  # ".out", "[2]", " (byte 16)"; empty for the whole value

    @property
    def is_certain(self) -> bool:
        """A tensor map starts with its address."""
        return isinstance(self.type, Pointer | TensorMapType)


def places(kind: Type) -> list[Place]:
    """In order. Of a union's members, one that is a pointer stands for all."""
    by_offset = {place.offset: place for place in sorted(_places(kind, 0, ""), key=lambda place: place.is_certain)}
    return [by_offset[offset] for offset in sorted(by_offset)]


def _places(kind: Type, start: int, path: str) -> Iterator[Place]:
    if isinstance(kind, Pointer | TensorMapType):
        if kind.size >= WORD:
            yield Place(start, kind, path)
    elif isinstance(kind, Array) and kind.element.size == 1:  # bytes that stand for a struct
        yield from _places(Opaque(kind.size), start, path)
    elif isinstance(kind, Struct | Array):
        for step, offset, member in members(kind):
            yield from _places(member, start + offset, path + step)
    elif isinstance(kind, Integer | Opaque) or (isinstance(kind, Scalar) and kind.dtype in ("int64", "uint64")):
        for at in range(-start % WORD, kind.size - WORD + 1, WORD):
            yield Place(start + at, kind, path if kind.size == WORD else f"{path} (byte {at})")

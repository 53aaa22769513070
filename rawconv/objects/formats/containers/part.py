"""What a container holds."""

from collections.abc import Callable
from typing import NamedTuple

from rawconv.errors import FormatError


class Part(NamedTuple):
    """One entry of a container, still packed."""

    place: str  # for messages: "fatbin entry for sm_90 at offset 0x1f0"
    unpack: Callable[[], bytes | memoryview]  # raises FormatError
    expands_to: int = 0  # its stated size, if it is compressed
    suffix: str = ""  # the `a` or `f` that a fatbin records for its target
    optional: bool = False  # it may well hold no GPU code, as an archive's member may
    packed: memoryview | None = None  # a fatbin entry's compressed bytes, by which to know a repeat of it
    build: tuple[int, int, str] | None = None  # a fatbin entry's kind, SM number and suffix
    packed_with: int = 0  # the size of all that must be unpacked to get at it, if it is compressed with others


def refusal(place: str, reason: str) -> Part:
    """A part that cannot be read."""

    def refuse() -> bytes:
        raise FormatError(reason)

    return Part(place, refuse)

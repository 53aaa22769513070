"""Static libraries (`ar` archives)."""

import functools
import struct
from collections.abc import Iterator

from rawconv.errors import FormatError
from rawconv.objects.formats.binary import align_up, take, unpack
from rawconv.objects.formats.containers.part import Part
from rawconv.text import from_c, shortened

MAGIC = b"!<arch>\n"

_MEMBER = struct.Struct("16s32x10s2s")
_MEMBER_END = b"`\n"
_SYMBOL_TABLES = (b"/", b"/SYM64/")
_LONG_NAMES = b"//"
_SHOWN_NAME_BYTES = 256


def archive_parts(data: memoryview) -> Iterator[Part]:
    position = len(MAGIC)
    long_names = b""
    while position < len(data):
        name, size, end_mark = unpack(_MEMBER, data, position, "archive: a member's header")
        if end_mark != _MEMBER_END or not size.strip().isdigit():
            raise FormatError(f"archive: the member's header at offset {position:#x} is corrupt")
        name, size, start = name.rstrip(), int(size), position + _MEMBER.size
        if name == _LONG_NAMES:
            long_names = bytes(take(data, start, size, "archive: the table of names"))
        elif name not in _SYMBOL_TABLES:
            if name.startswith(b"/") and name[1:].isdigit():
                name = long_names[int(name[1:]) :][:_SHOWN_NAME_BYTES].partition(b"\n")[0]
            place = f"archive member {shortened(from_c(name.rstrip(b'/')))} at offset {position:#x}"
            yield Part(place, functools.partial(take, data, start, size, "its data"), optional=True)
        position = align_up(start + size, 2)

"""Fatbins: NVIDIA's container for one translation unit, built for several targets."""

import functools
import re
import struct
from collections.abc import Callable, Iterator

from rawconv.errors import FormatError
from rawconv.objects.formats.binary import check_span, take, unpack
from rawconv.objects.formats.containers.compression import Method, decompress
from rawconv.objects.formats.containers.part import Part, refusal

MAGIC = (0xBA55ED50).to_bytes(4, "little")
SIGNATURE = MAGIC + b"\x01\x00\x10\x00"  # with the version and the header's size: rare enough to search for

_HEADER = struct.Struct("<4xHHQ")
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_MEMBER_COUNT = struct.Struct("<II")  # and the bytes that it and the members' headers take
_ENTRY_VERSION = b"\x01\x01"
# An entry's kind, version and header size.
_ENTRY_START = re.compile(rb"(?:[\x01\x02]\x00|\x00\x01)\x01\x01[\x40-\xff][\x00-\x0f]\x00\x00")
_PTX, _ELF, _LTO_IR, _CONCATENATED = 1, 2, 8, 0x100
_LZ4, _ZSTD = 0x2000, 0x8000
_ARCH_SPECIFIC, _FAMILY_SPECIFIC = 0x100000, 0x200000


def fatbin_length(data: memoryview) -> int:
    version, header_size, body_size = unpack(_HEADER, data, 0, "fatbin: the header")
    if version != 1 or header_size < _HEADER.size:
        raise FormatError(f"fatbin: the header at offset 0x4 has version {version} and size {header_size}: corrupt")
    check_span(data, header_size, body_size, "fatbin: the body")
    return int(header_size + body_size)


def fatbin_parts(data: memoryview) -> Iterator[Part]:
    data = data[: fatbin_length(data)]
    position = searched = _HEADER.unpack_from(data)[1]
    while position < len(data):
        try:
            parts, following = _entry(data, position)
            searched = position + 1
        except FormatError as error:
            # Either this header is damaged or the size in the last one was, so look on from there.
            parts = [refusal("fatbin", str(error))]
            found = next((m for m in _ENTRY_START.finditer(data, searched) if m.start() != position), None)
            following, searched = found.span() if found else (len(data), len(data))
        yield from parts
        position = following


def without_assembled_ptx(parts: list[Part]) -> list[Part]:
    """The parts less each PTX entry that has a cubin of the same target, and so the same kernels, beside it."""
    assembled = {(_PTX, *part.build[1:]) for part in parts if part.build and part.build[0] == _ELF}
    return [part for part in parts if part.build not in assembled]


def _entry(data: memoryview, position: int) -> tuple[list[Part], int]:
    """An entry's images, and the position of the next."""
    kind, header_size, padded_size, packed_size, sm, flags, full_size = unpack(_ENTRY, data, position, "an entry")
    if not _ENTRY.size <= header_size <= len(data) - position:
        raise FormatError(f"the entry at offset {position:#x} has a header of {header_size} bytes: corrupt")
    payload = take(data, position + header_size, padded_size, "an entry's data")
    method: Method | None = "zstd" if flags & _ZSTD else "lz4" if flags & _LZ4 else None
    if method:
        packed = payload[:packed_size]
        whole = Part("", functools.partial(decompress, method, packed, full_size), full_size, packed=packed)
    else:
        whole = Part("", payload.toreadonly)
    following = position + header_size + padded_size
    if kind == _CONCATENATED and method:
        return _members(data[position : position + header_size], position, whole), following
    return [_image(whole, kind, sm, flags, position)], following


def _image(part: Part, kind: int, sm: int, flags: int, position: int) -> Part:
    suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
    place = f"fatbin entry for sm_{sm}{suffix} at offset {position:#x}"
    if kind == _LTO_IR:
        part = refusal(place, "holds LTO-IR, which has no argument layout until it is linked")
    elif kind not in (_PTX, _ELF):
        part = refusal(place, f"is of kind {kind}, which is neither PTX nor a cubin")
    return part._replace(place=place, suffix=suffix, build=(kind, sm, suffix))


def _members(header: memoryview, position: int, whole: Part) -> list[Part]:
    """The images that `nvcc --concat` compressed as one.

    Each has an entry's header, with its offset in the unpacked data where an entry has its header's size. Names and
    options of no stated total follow that header, so the next is known by the offset that it must hold.
    """
    what = f"the concatenated entry at offset {position:#x}"
    count, _ = unpack(_MEMBER_COUNT, header, _ENTRY.size, what)
    table = bytes(header)
    parts: list[Part] = []
    at, offset = _ENTRY.size + _MEMBER_COUNT.size, 0
    while len(parts) < count and offset < min(whole.expands_to, 2**32):
        at = table.find(_ENTRY_VERSION + offset.to_bytes(4, "little"), at) - 2
        if at < 0:
            break
        kind, _, size, _, sm, flags, _ = unpack(_ENTRY, header, at, what)
        member = Part("", functools.partial(_slice, whole.unpack, offset, size), size, packed_with=whole.expands_to)
        parts.append(_image(member, kind, sm, flags, position + at))
        at, offset = at + _ENTRY.size, offset + size
    if len(parts) != count or offset != whole.expands_to:
        raise FormatError(f"{what} does not list {count} images of {whole.expands_to} bytes in all: corrupt")
    return parts


def _slice(unpack_all: Callable[[], bytes | memoryview], offset: int, size: int) -> bytes | memoryview:
    return _latest(unpack_all)[offset : offset + size]


@functools.lru_cache(maxsize=1)  # members are read one after another
def _latest(unpack_all: Callable[[], bytes | memoryview]) -> bytes | memoryview:
    return unpack_all()

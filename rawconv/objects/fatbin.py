"""Fatbins: NVIDIA's container for one translation unit, built for several targets."""

import functools
import struct
from collections.abc import Iterator

from rawconv.errors import FormatError
from rawconv.objects.binary import take, unpack
from rawconv.objects.compression import Method, decompress
from rawconv.objects.part import Part

MAGIC = (0xBA55ED50).to_bytes(4, "little")
SIGNATURE = MAGIC + b"\x01\x00\x10\x00"  # with the version and the header's size: rare enough to search for

_HEADER = struct.Struct("<4xHHQ")
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX, _ELF, _LTO_IR = 1, 2, 8
_LZ4, _ZSTD = 0x2000, 0x8000
_ARCH_SPECIFIC, _FAMILY_SPECIFIC = 0x100000, 0x200000


def fatbin_length(data: memoryview) -> int:
    """The length that the header states."""
    version, header_size, body_size = unpack(_HEADER, data, 0, "fatbin: the header")
    if version != 1 or header_size < _HEADER.size:
        raise FormatError(f"fatbin: the header at offset 0x4 has version {version} and size {header_size}: corrupt")
    return int(header_size + body_size)


def fatbin_parts(data: memoryview) -> Iterator[Part]:
    """The entries, up to the first whose header is damaged."""
    end = fatbin_length(data)
    data = data[:end]
    position = _HEADER.unpack_from(data)[1]
    number = 0
    while position < end:
        number += 1
        what = f"fatbin: entry {number}"
        kind, header_size, padded_size, packed_size, sm, flags, full_size = unpack(_ENTRY, data, position, what)
        if header_size < _ENTRY.size:
            raise FormatError(f"{what} at offset {position:#x} has a header of {header_size} bytes: corrupt")
        payload = take(data, position + header_size, padded_size, what)
        suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
        place = f"fatbin entry {number} (sm_{sm}{suffix}) at offset {position:#x}"
        method: Method | None = "zstd" if flags & _ZSTD else "lz4" if flags & _LZ4 else None
        if kind not in (_PTX, _ELF):
            yield Part(place, functools.partial(_refuse, kind))
        elif method:
            yield Part(
                place, functools.partial(decompress, method, payload[:packed_size], full_size), full_size, suffix
            )
        else:
            yield Part(place, payload.toreadonly, suffix=suffix)
        position += header_size + padded_size


def _refuse(kind: int) -> bytes:
    if kind == _LTO_IR:
        raise FormatError("holds LTO-IR, which has no argument layout until it is linked")
    raise FormatError(f"is of kind {kind}, which is neither PTX nor a cubin")

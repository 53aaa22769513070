"""Clang's containers: offload bundles, plain and compressed, and the new driver's offload binaries."""

import functools
import struct
from collections.abc import Iterator

from rawconv.errors import FormatError
from rawconv.objects.formats.binary import check_span, take, unpack
from rawconv.objects.formats.containers.compression import Method, check_stated_size, decompress, stream_length
from rawconv.objects.formats.containers.part import Part
from rawconv.objects.limits import MAX_NAME_BYTES, MAX_UNPACKED_BYTES
from rawconv.text import from_c, shortened

MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
COMPRESSED_MAGIC = b"CCOB"
OFFLOAD_BINARY_MAGIC = b"\x10\xff\x10\xad"

_MAX_ALIGN = 4096
_COUNT = struct.Struct("<Q")
_ENTRY = struct.Struct("<QQQ")
_COMPRESSED_START = struct.Struct("<4xHH")
# By version: the length with the header (v1 has none), the unpacked size, and a hash.
_COMPRESSED_SIZES = {1: struct.Struct("<8xI8s"), 2: struct.Struct("<8xII8s"), 3: struct.Struct("<8xQQ8s")}
_METHODS: dict[int, Method] = {0: "zlib", 1: "zstd"}
_OFFLOAD_HEADER = struct.Struct("<4xIQQQ")
_OFFLOAD_ENTRY = struct.Struct("<4xI16xQQ")
_METADATA_ONLY = 1  # a flag of version 2


def _entries(data: memoryview) -> Iterator[tuple[str, int, int]]:
    """Each entry's target, offset and size."""
    (count,) = unpack(_COUNT, data, len(MAGIC), "offload bundle: the header")
    position = len(MAGIC) + _COUNT.size
    check_span(data, position, count * _ENTRY.size, f"offload bundle: the table of {count} entries")
    for number in range(1, count + 1):
        what = f"offload bundle: the header of entry {number}"
        offset, size, name_size = unpack(_ENTRY, data, position, what)
        name = take(data, position + _ENTRY.size, name_size, what)[:MAX_NAME_BYTES]
        position += _ENTRY.size + name_size
        yield from_c(bytes(name)), offset, size


def bundle_length(data: memoryview) -> int:
    """An entry that lies where it should but runs past the end means a cut file. A wild one costs only itself."""
    end = len(MAGIC) + _COUNT.size
    for name, offset, size in _entries(data):
        if offset + size <= len(data):
            end = max(end, offset + size)
        elif offset <= max(end, len(data)) + _MAX_ALIGN and size <= MAX_UNPACKED_BYTES:
            check_span(data, offset, size, f"offload bundle: entry {shortened(name, 80)}")
    return end


def bundle_parts(data: memoryview) -> Iterator[Part]:
    return _stored_parts(
        data,
        (
            (f"offload bundle entry {shortened(name, 80)} at offset {offset:#x}", offset, size)
            for name, offset, size in _entries(data)
            if size and not name.startswith("host-")
        ),
    )


def _stored_parts(data: memoryview, spans: Iterator[tuple[str, int, int]]) -> Iterator[Part]:
    unread = len(data)
    for place, offset, size in spans:
        # Entries that share bytes multiply the work as compression does, and are counted like it.
        unread -= size if offset + size <= len(data) else 0
        yield Part(place, functools.partial(take, data, offset, size, "its data"), size if unread < 0 else 0)


def _compressed_header(data: memoryview) -> tuple[Method, memoryview, int, bytes, int]:
    """The method, the packed bytes, their unpacked size and hash, and the length with the header."""
    what = "compressed offload bundle: the header"
    version, method_number = unpack(_COMPRESSED_START, data, 0, what)
    if version not in _COMPRESSED_SIZES or method_number not in _METHODS:
        raise FormatError(f"{what} at offset 0x4 has version {version} and method {method_number}; v1 to v3 are known")
    layout, method = _COMPRESSED_SIZES[version], _METHODS[method_number]
    *stated, size, digest = unpack(layout, data, 0, what)
    try:
        check_stated_size(method, len(data), size)
        length = stated[0] if stated else layout.size + stream_length(method, data[layout.size :], size)
    except FormatError as error:
        raise FormatError(f"{what} at offset 0x8: {error}") from None
    if length <= layout.size:
        raise FormatError(f"{what} at offset 0x8 gives a length of {length} bytes: corrupt")
    packed = take(data, layout.size, length - layout.size, "compressed offload bundle: the data")
    return method, packed, size, digest, length


def compressed_length(data: memoryview) -> int:
    return _compressed_header(data)[-1]


def compressed_parts(data: memoryview) -> Iterator[Part]:
    method, packed, size, digest, _ = _compressed_header(data)

    def unpack_checked() -> bytes:
        import hashlib

        bundle = decompress(method, packed, size)
        if hashlib.md5(bundle, usedforsecurity=False).digest()[: len(digest)] != digest:
            raise FormatError("the unpacked data does not match the hash in the header: corrupt")
        return bundle

    yield Part("compressed offload bundle", unpack_checked, size)


def offload_binary_length(data: memoryview) -> int:
    version, length, _, _ = unpack(_OFFLOAD_HEADER, data, 0, "offload binary: the header")
    if version not in (1, 2) or length < _OFFLOAD_HEADER.size:
        raise FormatError(f"offload binary: the header at offset 0x4 has version {version} and length {length}")
    return int(length)


def offload_binary_parts(data: memoryview) -> Iterator[Part]:
    version, _, table, count = unpack(_OFFLOAD_HEADER, data, 0, "offload binary: the header")
    if version == 1:  # has the size of its one entry there
        count = 1
    entries = take(data, table, count * _OFFLOAD_ENTRY.size, f"offload binary: the table of {count} entries")
    yield from _stored_parts(
        data,
        (
            (f"offload binary's image at offset {offset:#x}", offset, size)
            for flags, offset, size in _OFFLOAD_ENTRY.iter_unpack(entries)
            if version == 1 or not flags & _METADATA_ONLY
        ),
    )

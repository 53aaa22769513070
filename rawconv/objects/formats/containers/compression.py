"""Decompression that never allocates on the word of a header alone."""

from typing import Literal

from rawconv.errors import FormatError
from rawconv.objects.limits import MAX_UNPACKED_BYTES

Method = Literal["lz4", "zstd", "zlib"]

_LZ4_MAX_RATIO = 255
_CHUNK = 16 << 20


def check_stated_size(method: Method, packed_size: int, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise FormatError(f"{method} data claims to unpack to {size} bytes, and the limit is {MAX_UNPACKED_BYTES}")
    if method == "lz4" and size > packed_size * _LZ4_MAX_RATIO:
        raise FormatError(f"{packed_size} bytes of lz4 data cannot unpack to the stated {size}: corrupt")


def decompress(method: Method, packed: memoryview, size: int) -> bytes:
    """Exactly `size` bytes."""
    check_stated_size(method, len(packed), size)
    data = {"lz4": _lz4, "zstd": _zstd, "zlib": _zlib}[method](packed, size)
    if len(data) != size:
        raise FormatError(f"the {method} data does not unpack to the stated {size} bytes: truncated or corrupt")
    return data


def stream_length(method: Method, packed: memoryview, size: int) -> int:
    """How many of the bytes belong to the zlib or zstd stream at their start, for headers that do not say."""
    if method == "zstd":
        return _zstd_frame_length(packed)
    import zlib

    stream = zlib.decompressobj()
    try:
        stream.decompress(packed, size + 1)
    except zlib.error as error:
        raise FormatError(f"the zlib data is corrupt ({error})") from None
    return len(packed) - len(stream.unused_data)


def _zstd_frame_length(packed: memoryview) -> int:
    import zstandard

    block_header, checksum, run_length_block = 3, 4, 1
    try:
        position = zstandard.frame_header_size(packed)
        has_checksum = zstandard.get_frame_parameters(packed).has_checksum
    except zstandard.ZstdError as error:
        raise FormatError(f"the zstd data is corrupt ({error})") from None
    while position < len(packed):
        header = int.from_bytes(packed[position : position + block_header], "little")
        position += block_header + (1 if header >> 1 & 3 == run_length_block else header >> 3)
        if header & 1:
            break
    return min(position + checksum * has_checksum, len(packed))


def _lz4(packed: memoryview, size: int) -> bytes:
    import lz4.block

    try:
        data: bytes = lz4.block.decompress(packed, uncompressed_size=size)
    except (lz4.block.LZ4BlockError, ValueError, OverflowError):
        raise FormatError("the lz4 data is corrupt") from None
    return data


def _zstd(packed: memoryview, size: int) -> bytes:
    import zstandard

    # Clang compresses bundles with windows as long as the bundle.
    decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_UNPACKED_BYTES)
    chunks = []
    wanted = size + 1  # one more, to notice data that is longer than stated
    try:
        if size <= _CHUNK and zstandard.frame_content_size(packed) == size:
            return decompressor.decompress(packed)  # which saves a copy through the window
        with decompressor.stream_reader(packed) as stream:
            while wanted and (chunk := stream.read(min(wanted, _CHUNK))):
                chunks.append(chunk)
                wanted -= len(chunk)
    except zstandard.ZstdError as error:
        raise FormatError(f"the zstd data is corrupt ({error})") from None
    return b"".join(chunks)


def _zlib(packed: memoryview, size: int) -> bytes:
    import zlib

    try:
        return zlib.decompressobj().decompress(packed, size + 1)
    except zlib.error as error:
        raise FormatError(f"the zlib data is corrupt ({error})") from None

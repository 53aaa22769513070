"""Bounds-checked reads, whose failures name the format and the place."""

import os
import struct
from typing import Any, Protocol

from rawconv.errors import FormatError


class Source(Protocol):
    """Bytes that can be sliced: a memoryview, or a file that is read only where it is sliced."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> memoryview: ...


class FileSource:
    """An open file as a Source. Unlike a memory map, it cannot crash the process if the file shrinks."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice, /) -> memoryview:
        start, stop, _ = span.indices(self._size)
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            file.seek(start)
            data = file.read(max(stop - start, 0))
        if len(data) < stop - start:
            raise FormatError(f"the file was cut to {start + len(data)} bytes while it was being read")
        return memoryview(data)


def check_span(data: Source, offset: int, size: int, what: str) -> None:
    """`what` starts with the format's name: "cubin: the section table"."""
    if offset + size > len(data):
        raise FormatError(
            f"{what} (offset {offset:#x}, {size} bytes) runs past the end at {len(data):#x}: truncated or corrupt"
        )


def take(data: Source, offset: int, size: int, what: str) -> memoryview:
    check_span(data, offset, size, what)
    return data[offset : offset + size]


def unpack(layout: struct.Struct, data: Source, offset: int, what: str) -> tuple[Any, ...]:
    return layout.unpack(take(data, offset, layout.size, what))


def align_up(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment

"""Reading what a program hands its driver, where it lies in this process."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rawconv.objects.formats import elf
from rawconv.objects.formats.containers import bundle, fatbin
from rawconv.tracing.function import Values

# Reading through one view of all addresses costs a third of what ctypes.string_at does.
_ALL = (ctypes.c_char * (1 << 57)).from_address(0)
MEMORY = memoryview(_ALL).cast("B")

_WORD = struct.Struct("<Q")
_WRAPPER = struct.Struct("<I4xQ")  # what nvcc and clang register: a magic number, a version and the container
_WRAPPER_MAGICS = (0x466243B1, 0x48495046)
_LENGTHS: dict[bytes, Callable[[memoryview], int]] = {
    fatbin.MAGIC: fatbin.fatbin_length,
    bundle.MAGIC[:4]: bundle.bundle_length,
    bundle.COMPRESSED_MAGIC: bundle.compressed_length,
    elf.MAGIC: lambda data: elf.Elf(data, "the loaded object").end,
}
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2  # the keys of a launch's `extra`, for both vendors


class Loaded(NamedTuple):
    """What a load was given."""

    fetch: Callable[[], bytes]
    path: str | None = None


class _DlInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("base", ctypes.c_void_p), ("rest", ctypes.c_void_p * 2))


def word(address: int) -> int:
    value: int = _WORD.unpack_from(MEMORY, address)[0]
    return value


def loaded_at(address: int) -> Loaded:
    """A wrapper points into the program's own file, so that copy can wait."""
    magic, wrapped = _WRAPPER.unpack_from(MEMORY, address)
    if magic in _WRAPPER_MAGICS:
        return Loaded(lambda: _copy(wrapped))
    data = _copy(address)
    return Loaded(lambda: data)


def _copy(address: int) -> bytes:
    length = _LENGTHS.get(bytes(MEMORY[address : address + 4]))
    return ctypes.string_at(address) if length is None else bytes(MEMORY[address : address + length(MEMORY[address:])])


def loaded_from(path_address: int) -> Loaded:
    path = os.path.abspath(os.fsdecode(ctypes.string_at(path_address)))
    with open(path, "rb") as file:
        data = file.read()
    return Loaded(lambda: data, path)


def file_at(address: int) -> str | None:
    """The executable or shared library that an address lies in."""
    found = _DlInfo()
    if not ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(found)):
        return None
    with open("/proc/self/maps", "rb") as mappings:  # dladdr has only argv[0] for the executable
        lines = [line.split(None, 5) for line in mappings if line.startswith(b"%08x-" % found.base)]
    return os.fsdecode(lines[0][5].rstrip(b"\n") if lines else found.file)


class ArgumentReader:
    """Takes a kernel's arguments as the driver will: the caller states neither their number nor their sizes."""

    def __init__(self, layout: Sequence[tuple[int, int]]) -> None:
        self._layout, self._sizes = layout, [size for _, size in layout]
        self._pointers = struct.Struct(f"<{len(layout)}Q").unpack_from

    def from_pointers(self, table: int) -> Values:
        pointers, memory = self._pointers(MEMORY, table), _ALL
        if 0 in pointers:  # the driver refuses the launch
            return [bytes(size) for size in self._sizes]
        return [memory[at : at + size] for at, size in zip(pointers, self._sizes)]  # type: ignore[misc]  # noqa: B905

    def following(self, table: int) -> dict[int, bytes]:
        """The rest of the aligned word that each value of 4 bytes starts, which shows one that was given as 8."""
        pairs = enumerate(zip(self._pointers(MEMORY, table), self._sizes, strict=True))
        return {
            number: bytes(MEMORY[at + 4 : at + 8]) for number, (at, size) in pairs if size == 4 and at and not at % 8
        }

    def from_buffer(self, extra: int, *, trusts_size: bool) -> tuple[Values, int | None]:
        """The values, and the size that the caller stated. HIP ignores that, and reads all that the kernel takes."""
        given = {}
        while extra and (key := word(extra)) in (_BUFFER_POINTER, _BUFFER_SIZE):
            given[key] = word(extra + _WORD.size)
            extra += 2 * _WORD.size
        start = given.get(_BUFFER_POINTER, 0)
        stated = word(given[_BUFFER_SIZE]) if start and given.get(_BUFFER_SIZE) else 0
        needed = max((offset + size for offset, size in self._layout), default=0)
        length = needed if start and not trusts_size else min(stated, needed)
        data = bytes(MEMORY[start : start + length]).ljust(needed, b"\0")
        return [data[offset : offset + size] for offset, size in self._layout], stated if stated < needed else None

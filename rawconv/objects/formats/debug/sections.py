"""The DWARF sections that hold types, from an ELF file or from the numbers that PTX spells them with."""

import re
import struct

from rawconv.errors import FormatError
from rawconv.objects.formats.binary import unpack
from rawconv.objects.formats.containers import compression
from rawconv.objects.formats.elf import EM_AMDGPU, EM_CUDA, Elf, Section
from rawconv.objects.limits import MAX_DEBUG_BYTES

NAMES = ("info", "abbrev", "str", "str_offsets", "line_str", "addr", "loclists", "rnglists")

_SHT_RELA, _SHT_REL = 4, 9
_SHF_COMPRESSED = 0x800
_COMPRESSION_HEADER = struct.Struct("<I4xQ8x")
_METHODS: dict[int, compression.Method] = {1: "zlib", 2: "zstd"}
_RELOCATIONS = {_SHT_RELA: struct.Struct("<QIIq"), _SHT_REL: struct.Struct("<QII")}
_SYMBOL_VALUE = struct.Struct("<8xQ8x")
_ABSOLUTE_32 = {EM_AMDGPU: 6, EM_CUDA: 1}  # the relocation that an offset into another section gets

_PTX_SECTION = re.compile(rb"^[ \t]*\.section\s+\.debug_(\w+)\s*\{([^{}]*)\}", re.MULTILINE)
_PTX_COMMENT = re.compile(rb"//[^\n]*")
_PTX_DATA = re.compile(rb"([\w$.]++):|\.b(8|16|32|64)[ \t]+([^\n]*)")
_PTX_ADDRESS = re.compile(rb"\s*([\w$.]+)\s*(?:\+\s*(\d{1,10}))?\s*")


def of_elf(data: bytes) -> dict[str, bytes]:
    elf = Elf(memoryview(data), "ELF")
    wanted = {f".debug_{name}": name for name in NAMES}
    numbers = {wanted[section.name]: number for number, section in enumerate(elf.sections) if section.name in wanted}
    found = {}
    for name, number in numbers.items():
        contents = _contents(elf, elf.sections[number])
        for table in [each for each in elf.sections if each.type in _RELOCATIONS and each.info == number][:2]:
            _relocate(elf, table, contents)
        found[name] = bytes(contents)
    return found


def _contents(elf: Elf, section: Section) -> bytearray:
    stored = elf.contents(section)
    if not section.flags & _SHF_COMPRESSED:
        _check_size(len(stored))
        return bytearray(stored)
    method, size = unpack(_COMPRESSION_HEADER, stored, 0, f"the header of {section.name}")
    _check_size(size)
    if method not in _METHODS:
        raise FormatError(f"{section.name} is compressed by the unknown method {method}")
    return bytearray(compression.decompress(_METHODS[method], stored[_COMPRESSION_HEADER.size :], size))


def _check_size(size: int) -> None:
    if size > MAX_DEBUG_BYTES:
        raise FormatError(f"a section has {size} bytes, and the limit is {MAX_DEBUG_BYTES}")


def _relocate(elf: Elf, table: Section, contents: bytearray) -> None:
    """An unlinked object leaves its offsets into other sections to the linker."""
    layout, rows = _RELOCATIONS[table.type], elf.contents(table)
    if len(rows) % layout.size:
        raise FormatError("a table of relocations has a wrong size")
    symbols = elf.contents(elf.sections[table.link])
    for offset, kind, symbol, *addend in layout.iter_unpack(rows):
        if kind == _ABSOLUTE_32.get(elf.machine) and offset + 4 <= len(contents):
            (value,) = unpack(_SYMBOL_VALUE, symbols, symbol * _SYMBOL_VALUE.size, "a relocation's symbol")
            value += addend[0] if addend else int.from_bytes(contents[offset : offset + 4], "little")
            contents[offset : offset + 4] = (value % 2**32).to_bytes(4, "little")


def of_ptx(text: bytes) -> dict[str, bytes]:
    found: dict[str, bytearray] = {}
    labels: dict[bytes, int] = {}
    references: list[tuple[bytearray, int, int, bytes]] = []
    for section in _PTX_SECTION.finditer(text):
        name = section[1].decode()
        if name not in NAMES:
            continue
        contents = found.setdefault(name, bytearray())
        for label, bits, values in _PTX_DATA.findall(_PTX_COMMENT.sub(b"", section[2])):
            if label:
                labels[label] = len(contents)
                continue
            size = int(bits) // 8
            for value in values.split(b","):
                try:
                    contents += (int(value, 0) % (1 << 8 * size)).to_bytes(size, "little")
                except ValueError:
                    references.append((contents, len(contents), size, value))
                    contents += bytes(size)
        _check_size(len(contents))
    for contents, offset, size, value in references:
        # Addresses of code and data stay zero, and so does a section's own name.
        if address := _PTX_ADDRESS.fullmatch(value):
            place = labels.get(address[1], 0) + int(address[2] or 0)
            contents[offset : offset + size] = (place % (1 << 8 * size)).to_bytes(size, "little")
    return {name: bytes(contents) for name, contents in found.items()}

"""The little of ELF that the readers need: sections, symbols and notes of 64-bit little-endian files.

A general ELF library builds an object for every field, which makes it many times slower on a library of kernels.
"""

import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from rawconv.errors import FormatError
from rawconv.objects.formats.binary import Source, align_up, check_span, take, unpack
from rawconv.objects.limits import MAX_EXPANSION, MAX_NAME_BYTES
from rawconv.text import shortened

MAGIC = b"\x7fELF"
EM_CUDA = 190
EM_AMDGPU = 224
ET_REL = 1
SHT_NULL, SHT_PROGBITS, SHT_SYMTAB = 0, 1, 2
SHT_NOTE, SHT_NOBITS, SHT_DYNSYM = 7, 8, 11
SHF_WRITE, SHF_EXECINSTR = 0x1, 0x4
STT_OBJECT, STT_FUNC = 1, 2

_CLASS_64, _LITTLE_ENDIAN = 2, 1
_PT_NOTE = 4
_SHN_XINDEX = 0xFFFF
_HEADER = struct.Struct("<4sBBxBB7xHH4x8xQQI2xHHHHH")
_SECTION = struct.Struct("<IIQQQQII16x")
_SEGMENT = struct.Struct("<I4xQ16xQ16x")
_SYMBOL = struct.Struct("<IBBH16x")
_SIZED_SYMBOL = struct.Struct("<IBBH8xQ")
_STB_GLOBAL = 1
_NOTE = struct.Struct("<III")
_MACHINE_OFFSET = 18


class Section(NamedTuple):
    name: str
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int


class Symbol(NamedTuple):
    number: int
    name: str
    other: int


class SymbolEntry(NamedTuple):
    name: str
    type: int
    is_global: bool
    other: int
    section: int  # 0 if it is undefined
    size: int


def machine_of(head: bytes) -> int:
    return int.from_bytes(head[_MACHINE_OFFSET : _MACHINE_OFFSET + 2], "little")


class _Strings:
    """A string table. Names may overlap, so their total length is bounded here and not by the table's size."""

    def __init__(self, table: memoryview, what: str) -> None:
        self._text = str(table, "latin-1")  # one character for each byte, so offsets hold
        self._is_ascii = self._text.isascii()
        self._what = what

    def at(self, offsets: list[int]) -> list[str]:
        text = self._text
        ends = [text.find("\0", offset, offset + MAX_NAME_BYTES) for offset in offsets]
        if -1 in ends or sum(ends) - sum(offsets) > MAX_EXPANSION * len(text):
            offset = offsets[ends.index(min(ends))]
            raise FormatError(f"{self._what}: the name at offset {offset:#x} is outside the table, or too long")
        names = [text[offset:end] for offset, end in zip(offsets, ends, strict=True)]
        return names if self._is_ascii else [name.encode("latin-1").decode(errors="backslashreplace") for name in names]


class Elf:
    """An ELF file whose tables have been checked against its length. `label` names the format in errors."""

    def __init__(self, data: Source, label: str) -> None:
        self.data = data
        self.label = label
        header = unpack(_HEADER, data, 0, f"{label}: the ELF header")
        _, word_class, byte_order, self.os_abi, self.abi_version, self.type, self.machine = header[:7]
        segments_at, sections_at, self.flags, segment_size, segment_count = header[7:12]
        section_size, section_count, names_index = header[12:]
        if (word_class, byte_order) != (_CLASS_64, _LITTLE_ENDIAN):
            raise FormatError(f"{label}: the ELF header at offset 0x4 does not say 64-bit little-endian")
        if (segment_count and segment_size != _SEGMENT.size) or (sections_at and section_size != _SECTION.size):
            raise FormatError(f"{label}: the ELF header at offset 0x36 gives a wrong size for table entries")
        self.end: int = _HEADER.size  # where the last table or section ends
        self.sections = self._read_sections(sections_at, section_count, names_index) if sections_at else []
        table = self._table(segments_at, segment_count * _SEGMENT.size, "the program header table")
        self._segments: list[tuple[int, int, int]] = list(_SEGMENT.iter_unpack(table))

    def _table(self, offset: int, size: int, what: str) -> memoryview:
        if not size:
            return memoryview(b"")
        self.end = max(self.end, offset + size)
        return take(self.data, offset, size, f"{self.label}: {what}")

    def _read_sections(self, offset: int, count: int, names_index: int) -> list[Section]:
        first = Section(*unpack(_SECTION, self.data, offset, f"{self.label}: the section table"))
        count = count or first.size  # above 65,279 sections, both numbers move into the first entry
        names_index = first.link if names_index == _SHN_XINDEX else names_index
        rows = list(_SECTION.iter_unpack(self._table(offset, count * _SECTION.size, "the section table")))
        if names_index >= len(rows):
            raise FormatError(f"{self.label}: the ELF header at offset 0x3e puts the names in a missing section")
        table = Section(*rows[names_index])
        names = _Strings(self._table(table.offset, table.size, "the section names"), f"{self.label}: the section names")
        named = zip(names.at([row[0] for row in rows]), rows, strict=True)
        return [Section._make((name, *row[1:])) for name, row in named]

    def check_extent(self, sizes_only: frozenset[int] = frozenset()) -> int:
        """Check that all the contents are there, and return their end. `sizes_only`: more types that store none."""
        empty_types = sizes_only | {SHT_NULL, SHT_NOBITS}
        end, length = self.end, len(self.data)
        count = len(self.sections)
        for section in self.sections:
            if section.link >= count:
                raise FormatError(
                    f"{self.label}: section {shortened(section.name)} links to a missing section: corrupt"
                )
            if section.size and section.type not in empty_types and section.offset + section.size > end:
                end = section.offset + section.size
                if end > length:
                    self.contents(section)
        for number, (_, offset, size) in enumerate(self._segments):
            if size:
                check_span(self.data, offset, size, f"{self.label}: segment {number}")
                end = max(end, offset + size)
        return end

    def contents(self, section: Section) -> memoryview:
        if section.offset + section.size > len(self.data):
            check_span(self.data, section.offset, section.size, f"{self.label}: section {shortened(section.name)}")
        return self.data[section.offset : section.offset + section.size]

    def _symbol_table(self) -> tuple[memoryview, _Strings]:
        tables = {section.type: section for section in self.sections if section.type in (SHT_SYMTAB, SHT_DYNSYM)}
        table = tables.get(SHT_SYMTAB) or tables.get(SHT_DYNSYM)
        if table is None:
            return memoryview(b""), _Strings(memoryview(b""), self.label)
        what = f"{self.label}: the symbol table at offset {table.offset:#x}"
        if table.size % _SYMBOL.size or table.link >= len(self.sections):
            raise FormatError(f"{what} has a wrong size, or no names")
        return self.contents(table), _Strings(self.contents(self.sections[table.link]), what)

    def symbol_entries(self) -> list[SymbolEntry]:
        table, strings = self._symbol_table()
        rows = list(_SIZED_SYMBOL.iter_unpack(table))
        named = zip(strings.at([row[0] for row in rows]), rows, strict=True)
        return [SymbolEntry(name, info & 0xF, info >> 4 == _STB_GLOBAL, *rest) for name, (_, info, *rest) in named]

    def symbols(self, symbol_type: int) -> list[Symbol]:
        """The defined symbols of one type, quickly."""
        table, strings = self._symbol_table()
        rows = enumerate(_SYMBOL.iter_unpack(table))
        chosen = [(n, name, other) for n, (name, info, other, section) in rows if info & 0xF == symbol_type and section]
        names = strings.at([name for _, name, _ in chosen])
        # A library has each name once for every target.
        return [Symbol(number, sys.intern(name), other) for (number, _, other), name in zip(chosen, names, strict=True)]

    def notes(self) -> Iterator[tuple[bytes, int, memoryview]]:
        """Each note's owner, type and contents."""
        spans = {section.offset: section.size for section in self.sections if section.type == SHT_NOTE}
        spans = spans or {offset: size for kind, offset, size in self._segments if kind == _PT_NOTE}
        if sum(spans.values()) > len(self.data):
            raise FormatError(f"{self.label}: the notes at offset {min(spans):#x} are larger than the file")
        for start, size in spans.items():
            area = take(self.data, start, size, f"{self.label}: the notes")
            position = 0
            while position + _NOTE.size <= size:
                owner_size, contents_size, note_type = _NOTE.unpack_from(area, position)
                what = f"{self.label}: in the notes at offset {start:#x}, a note"
                owner = bytes(take(area, position + _NOTE.size, owner_size, what)).rstrip(b"\0")
                position = align_up(position + _NOTE.size + owner_size, 4)
                yield owner, note_type, take(area, position, contents_size, what)
                position = align_up(position + contents_size, 4)

"""A code object as a loader sees it: its bytes at their addresses, its symbols and its kernels' descriptors."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from rawconv.errors import FormatError, LoadError
from rawconv.objects.amd_targets import feature_suffix
from rawconv.objects.formats.elf import SHT_DYNSYM, SHT_NOBITS, SHT_SYMTAB, Elf, Section
from rawconv.text import from_c, shortened

_SHARED_OBJECT = 3
_ALLOCATED = 2
_SHT_RELA = 4
_LARGEST = 1 << 32
_SYMBOL = struct.Struct("<IBxHQQ")
_RELOCATION = struct.Struct("<QIIq")
_RELOCATIONS = {1: ("<I", 0), 2: ("<I", 32), 3: ("<Q", 0), 6: ("<I", 0), 13: ("<Q", 0)}  # a format, and a shift
_FUNCTION, _VERSION_2_KERNEL = 2, 10
_DESCRIPTOR = struct.Struct("<3I4xq20x3I2H4x")
_VERSION_2_SIZES = struct.Struct("<60x2I")
_PRELOAD_PROLOGUE = 256  # bytes of code that firmware which preloads arguments skips


class Symbol(NamedTuple):
    address: int
    size: int
    type: int


@dataclass(frozen=True)
class Descriptor:
    """The 64 bytes at a kernel's `.kd` symbol. Version 2 has most of them at the same offsets of a longer header."""

    first_instruction: int
    lds_size: int
    scratch_size: int
    resources_1: int
    resources_2: int
    resources_3: int
    properties: int
    preloaded_words: range  # of the arguments, which arrive in scalar registers

    @property
    def entry(self) -> int:
        return self.first_instruction + _PRELOAD_PROLOGUE * bool(self.preloaded_words)

    @property
    def width(self) -> int:
        return 32 if self.properties >> 10 & 1 else 64

    @property
    def has_dynamic_stack(self) -> bool:
        return bool(self.properties >> 11 & 1)


class CodeObject:
    """Addresses count from where the object is loaded."""

    def __init__(self, data: bytes) -> None:
        self._elf = elf = Elf(memoryview(data), "HSACO")
        if elf.type != _SHARED_OBJECT:
            raise LoadError("this code object has not been linked. Link it with: ld.lld -shared")
        sections = [section for section in elf.sections if section.flags & _ALLOCATED]
        stored = [section for section in sections if section.type != SHT_NOBITS]
        self.size = max((section.address + section.size for section in sections), default=0)
        if not 0 < self.size <= _LARGEST:
            raise FormatError(f"HSACO: its sections take {self.size} bytes of addresses; the limit is {_LARGEST}")
        contents = bytearray(max((section.address + section.size for section in stored), default=0))
        for section in stored:
            contents[section.address : section.address + section.size] = elf.contents(section)
        self.contents = bytes(contents)
        tables = (section for section in elf.sections if section.type in (SHT_SYMTAB, SHT_DYNSYM))
        self.symbols = {name: symbol for table in tables for name, symbol in self._symbols(table) if symbol}

    def allows_sram_ecc(self, processor: str) -> bool:
        return ":sramecc-" not in feature_suffix(processor, self._elf.flags, self._elf.abi_version + 2)

    def _symbols(self, table: Section) -> list[tuple[str, Symbol | None]]:
        """None for one that is not defined here."""
        if table.size % _SYMBOL.size or table.link >= len(self._elf.sections):
            raise FormatError("HSACO: a symbol table has a wrong size, or no names")
        names = bytes(self._elf.contents(self._elf.sections[table.link]))
        return [
            (from_c(names[name : names.find(0, name)]), Symbol(address, size, info & 15) if section else None)
            for name, info, section, address, size in _SYMBOL.iter_unpack(self._elf.contents(table))
        ]

    def relocate(self, memory: memoryview, base: int) -> None:
        for section in self._elf.sections:
            if section.type != _SHT_RELA or not section.flags & _ALLOCATED:
                continue
            try:
                table = self._symbols(self._elf.sections[section.link])
                for offset, kind, number, addend in _RELOCATION.iter_unpack(self._elf.contents(section)):
                    name, symbol = table[number]
                    if number and symbol is None:
                        raise LoadError(f"the code object needs {shortened(name)}, which it does not define")
                    form, shift = _RELOCATIONS[kind]
                    value = base + (symbol.address if symbol else 0) + addend >> shift
                    struct.pack_into(form, memory, offset, value % (1 << 8 * struct.calcsize(form)))
            except (LookupError, struct.error):
                raise FormatError(f"HSACO: {shortened(section.name)} holds a relocation that is not valid") from None

    def kernel(self, name: str) -> Symbol:
        """The symbol of its descriptor."""
        symbol = self.symbols.get(f"{name}.kd") or self.symbols.get(name)
        if symbol is None or symbol.type == _FUNCTION:
            raise LoadError(f"the code object has no descriptor for a kernel named {shortened(name)}")
        return symbol

    def descriptor(self, symbol: Symbol) -> Descriptor:
        address = symbol.address
        if address + _VERSION_2_SIZES.size * (symbol.type == _VERSION_2_KERNEL) > len(self.contents) - _DESCRIPTOR.size:
            raise FormatError("HSACO: a kernel's descriptor lies outside the object")
        lds, scratch, _, entry, third, first, second, properties, preload = _DESCRIPTOR.unpack_from(
            self.contents, address
        )
        if symbol.type == _VERSION_2_KERNEL:
            scratch, lds = _VERSION_2_SIZES.unpack_from(self.contents, address)
            third, preload = 0, 0
        preloaded = range(preload >> 7, (preload >> 7) + (preload & 127))
        return Descriptor(address + entry, lds, scratch, first, second, third, properties, preloaded)

    def functions(self) -> set[int]:
        return {symbol.address for symbol in self.symbols.values() if symbol.type == _FUNCTION}

    def place(self, address: int) -> str:
        """As `function+0x1c`, or "" if no function starts before it."""
        starts = (
            (symbol.address, name)
            for name, symbol in self.symbols.items()
            if symbol.type in (_FUNCTION, _VERSION_2_KERNEL) and symbol.address <= address
        )
        start, name = max(starts, default=(0, ""))
        return f"{shortened(name, 60)}+{address - start:#x}" if name else ""

"""Finding a kernel among the functions that DWARF describes."""

import io
import re
from collections.abc import Iterator, Mapping

from elftools.dwarf.die import DIE
from elftools.dwarf.dwarfinfo import DebugSectionDescriptor, DwarfConfig, DWARFInfo

from rawconv.abi.c.declared import Declared
from rawconv.errors import FormatError
from rawconv.objects.formats.debug import entries
from rawconv.objects.formats.debug.types import Types

_SECTIONS = """
    info aranges abbrev frame eh_frame str loc ranges line pubtypes pubnames addr str_offsets line_str loclists rnglists
    sup altlink types
"""  # in the order of DWARFInfo's parameters
_CONFIG = DwarfConfig(little_endian=True, machine_arch="x64", default_address_size=8)
# nvcc starts a function's entry with its abbreviation, its two addresses, DW_OP_call_frame_cfa and its symbol.
_NVCC_FRAME_BASE = b"\x01\x9c"
_NVCC_ADDRESS_BYTES = 16


class Functions:
    def __init__(self, sections: Mapping[str, bytes]) -> None:
        self._sections = sections
        self._types = Types()
        self._seen: dict[str, DIE] = {}
        self._info: DWARFInfo | None = None
        self._unseen = self._walk()
        self._damage: FormatError | None = None

    def parameters(self, symbol: str) -> list[Declared] | None:
        try:
            function = self._by_its_bytes(symbol) or self._by_walking(symbol)
            return None if function is None else list(self._parameters(function))
        except FormatError:
            raise
        except Exception as error:  # pyelftools raises whatever the damage leads it to
            raise FormatError(f"it is damaged ({type(error).__name__}: {error})") from None

    def _dwarf(self) -> DWARFInfo:
        def descriptor(name: str) -> DebugSectionDescriptor | None:
            data = self._sections.get(name)
            return None if data is None else DebugSectionDescriptor(io.BytesIO(data), name, None, len(data), 0)

        if self._info is None:
            self._info = DWARFInfo(_CONFIG, *map(descriptor, _SECTIONS.split()))
        return self._info

    def _by_its_bytes(self, symbol: str) -> DIE | None:
        """nvcc puts the types first, and a library's take many seconds to walk past."""
        info = self._sections["info"]
        found = re.search(re.escape(_NVCC_FRAME_BASE + symbol.encode() + b"\0"), info)
        if found is None:
            return None
        start = found.start() - _NVCC_ADDRESS_BYTES - 1
        if start < 1 or info[start - 1] >= 0x80:  # an abbreviation's number may take two bytes
            return None
        function = self._dwarf().get_DIE_from_refaddr(start)
        return function if entries.tag(function) == "subprogram" and _symbol(function) == symbol else None

    def _by_walking(self, symbol: str) -> DIE | None:
        wanted = symbol.encode()
        if not any(wanted in data for data in self._sections.values()):
            return None
        while symbol not in self._seen:
            if self._damage:
                raise self._damage
            self._damage = FormatError("it is damaged before this kernel's entry")
            function = next(self._unseen, None)
            self._damage = None
            if function is None:
                return None
            self._seen.setdefault(_symbol(function) or "", function)
        return self._seen[symbol]

    def _walk(self) -> Iterator[DIE]:
        for unit in self._dwarf().iter_CUs():
            offset = unit.cu_die_offset
            while offset < unit.cu_offset + unit.size:
                entry = unit.get_DIE_from_refaddr(offset)
                offset += max(entry.size, 1)
                if entry.tag == "DW_TAG_subprogram" and not entries.value(entry, "declaration"):
                    yield entry

    def _parameters(self, function: DIE) -> Iterator[Declared]:
        for child in entries.children(function):
            is_pack = entries.tag(child) == "GNU_formal_parameter_pack"
            for param in entries.children(child) if is_pack else [child]:
                if entries.tag(param) == "formal_parameter":
                    origin = entries.target(param, "abstract_origin") or param
                    yield Declared(entries.name(origin), self._types.of(origin), 1)


def _symbol(function: DIE) -> str | None:
    declared = entries.target(function, "specification") or entries.target(function, "abstract_origin") or function
    names = (
        entries.name(each, key)
        for key in ("linkage_name", "MIPS_linkage_name", "name")
        for each in (function, declared)
    )
    return next(filter(None, names), None)

"""Puts a code object into global memory, as the HSA runtime's loader does."""

import functools
import io
import struct

import numpy as np
from elftools.elf.elffile import ELFFile

from tests.amd.isa.program import Program

_MACHINES = {0x30: "gfx908", 0x3F: "gfx90a", 0x4C: "gfx942", 0x4F: "gfx950", 0x41: "gfx1100"}
_R_AMDGPU_ABS64, _R_AMDGPU_RELATIVE64 = 3, 13


@functools.lru_cache(maxsize=32)
def program_of(image):
    return Program(image, rdna=target_of(image) == "gfx1100")


def target_of(image):
    return _MACHINES[ELFFile(io.BytesIO(image))["e_flags"] & 0xFF]


class LoadedObject:
    def __init__(self, image, memory):
        self.image, self.target = image, target_of(image)
        elf = ELFFile(io.BytesIO(image))
        segments = list(elf.iter_segments("PT_LOAD"))
        self.allocation = memory.allocate(max(segment["p_vaddr"] + segment["p_memsz"] for segment in segments))
        self.base, contents = self.allocation.start, self.allocation.data[: self.allocation.size]
        contents[:] = 0
        for segment in segments:
            contents[segment["p_vaddr"] :][: segment["p_filesz"]] = np.frombuffer(segment.data(), np.uint8)

        table = list(elf.get_section_by_name(".dynsym").iter_symbols())
        self.symbols = {symbol.name: (self.base + symbol["st_value"], symbol["st_size"]) for symbol in table}
        for section in elf.iter_sections("SHT_RELA"):
            for relocation in section.iter_relocations():
                assert relocation["r_info_type"] in (_R_AMDGPU_ABS64, _R_AMDGPU_RELATIVE64), relocation
                value = self.base + table[relocation["r_info_sym"]]["st_value"] + relocation["r_addend"]
                struct.pack_into("<Q", contents, relocation["r_offset"], value)

    def holds(self, address):
        return 0 <= address - self.base < self.allocation.size

    def name_at(self, address):
        return next(name for name, (start, _) in self.symbols.items() if start == address)

"""Writes the AMD emulator's decode tables, one a chip, from what LLVM's disassembler makes of every opcode.

    python -m tools.build_amd_tables [--check]

Each field of an encoding gets a register number of its own, so the disassembly shows which fields an opcode uses, in
what order, and how many registers each stands for. Needs libLLVM 22 or later: run tools/setup/llvm.sh.
"""

import ctypes
import ctypes.util
import functools
import itertools
import re
import sys
from collections.abc import Iterator

from rawconv.cpu.amdgpu.chips import CHIPS, Chip
from rawconv.cpu.amdgpu.decoding import encodings, opcodes
from rawconv.cpu.amdgpu.decoding.encodings import Encoding
from rawconv.cpu.amdgpu.decoding.instruction import EXEC
from rawconv.storage import write_atomically
from rawconv.text import from_c

_LLVM_RELEASES = range(30, 21, -1)
_MARKERS = {
    **{"vdst": 16, "sdst": 96, "sdata": 16, "src0": 32, "src1": 48, "src2": 64},
    **{"sbase": 80, "vaddr": 80, "vdata": 32, "data0": 32, "data1": 48},
}
_LITERAL = 0x1234
_FIRST_VECTOR = 256
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])(\.l)?")
_FIXED = {"vcc": "vcc:2", "vcc_lo": "vcc", "exec": "exec:2", "exec_lo": "exec", hex(_LITERAL): "literal"}


@functools.cache
def llvm() -> ctypes.CDLL | None:
    path = next(filter(None, (ctypes.util.find_library(f"LLVM-{major}") for major in _LLVM_RELEASES)), None)
    if path is None:
        return None
    library = ctypes.CDLL(path)
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        library[f"LLVMInitializeAMDGPU{part}"]()
    library.LLVMCreateDisasmCPUFeatures.restype = ctypes.c_void_p
    return library


class Disassembler:
    def __init__(self, library: ctypes.CDLL, chip: Chip) -> None:
        features = b"+real-true16" if chip.is_rdna else b""
        target = b"amdgcn-amd-amdhsa", chip.name.encode(), features
        self._context = ctypes.c_void_p(library.LLVMCreateDisasmCPUFeatures(*target, None, 0, None, None))
        self._disassemble = library.LLVMDisasmInstruction
        self._text = ctypes.create_string_buffer(512)

    def __call__(self, code: bytes) -> tuple[int, str]:
        """The size and text of the first instruction. The size is 0 if there is none."""
        sizes = ctypes.c_uint64(len(code)), ctypes.c_uint64(0)
        size = self._disassemble(self._context, code, *sizes, self._text, ctypes.c_size_t(len(self._text)))
        return size, from_c(self._text.value).strip() if size else ""


def _backgrounds(chip: Chip, encoding: Encoding) -> list[int]:
    """Values of the other fields, of which some opcodes decode with only one."""
    fields = encoding.modifiers | encoding.address

    def with_fields(**values: int) -> int:
        return sum(fields[name].placed(value) for name, value in values.items() if name in fields)

    if encoding.name == "VOP3P":
        return [0, with_fields(op_sel_hi=3, op_sel_hi2=1)]
    if encoding.name == "VOP3":  # RDNA's v_cmpx names EXEC
        return [0, encoding.vectors["vdst"].placed(EXEC)] if chip.is_rdna else [0]
    if encoding.name == "VOPD":  # beside `v_dual_mov_b32 v1, s0`
        return [encodings.DUAL_X.opcode.placed(8) | encodings.DUAL_X.vectors["vdst"].placed(1)]
    if "saddr" in fields:
        off = with_fields(saddr=0x7C if chip.is_rdna else 0x7F)
        returning = with_fields(glc=1, th=1)
        return [off | returning, returning, off, 0]
    return [with_fields(glc=1, th=1, imm=1), with_fields(gds=1), with_fields(lds=1), 0]


def _markings(encoding: Encoding) -> Iterator[int]:
    choices = [(place.placed(_MARKERS[name]), 0) for name, place in encoding.vectors.items()]
    for name, place in encoding.sources.items():
        vector = [place.placed(_FIRST_VECTOR + _MARKERS[name])] if place.width > 8 else []
        choices.append((*vector, place.placed(_MARKERS[name]), 0))
    return (sum(marking) for marking in itertools.product(*choices))


def _operands(encoding: Encoding, text: str) -> list[str]:
    by_marker = {_MARKERS[name]: name for name in (*encoding.vectors, *encoding.sources)}
    found = []
    for word in text.replace(",", " ").split()[1:]:
        if word in _FIXED and encoding.name.startswith(("VOP", "SOP")):
            found.append(_FIXED[word])
        elif (match := _REGISTER.fullmatch(word)) and (name := by_marker.get(int(match[2] or match[3]))):
            count = int(match[4]) - int(match[3]) + 1 if match[3] else 1
            size = ":half" if match[5] else f":{count}" * (count > 1)
            is_usual = match[1] == "v" or (match[1] == "s" and name in encoding.sources)
            found.append(f"{name}{size}" if is_usual else f"{name}{size}/{match[1]}")
    return found


def _row(disassemble: Disassembler, chip: Chip, encoding: Encoding, opcode: int) -> str | None:
    start = encoding.pattern[1] | encoding.opcode.placed(opcode)
    if next(each for each in encodings.encodings(chip) if start & each.pattern[0] == each.pattern[1]) is not encoding:
        return None
    best: list[str] = []
    for background, marking in itertools.product(_backgrounds(chip, encoding), _markings(encoding)):
        bits = start | background | marking | _LITERAL << 8 * encoding.size
        size, text = disassemble(bits.to_bytes(encoding.size + 4, "little"))
        if size and "/*" not in text:
            text = text.rpartition(" :: ")[2]
            row = [re.sub(r"_e(32|64)$", "", text.split()[0]), *_operands(encoding, text)]
            best = max(best, row, key=len)
    return " ".join([encoding.name, str(opcode), *best]) if best else None


def table(library: ctypes.CDLL, chip: Chip) -> str:
    disassemble = Disassembler(library, chip)
    rows = (
        _row(disassemble, chip, encoding, opcode)
        for encoding in encodings.encodings(chip)
        for opcode in range(1 << encoding.opcode.width)
    )
    heading = "# Written by tools/build_amd_tables.py: encoding, opcode, name, then field[:registers][/file] an operand"
    return "".join(f"{row}\n" for row in (heading, *rows) if row)


def main(arguments: list[str]) -> int:
    if (library := llvm()) is None:
        sys.exit(f"needs libLLVM {_LLVM_RELEASES[-1]} or later: run tools/setup/llvm.sh")
    stale = 0
    for chip in CHIPS.values():
        path, text = opcodes.table_path(chip), table(library, chip).encode()
        if path.exists() and path.read_bytes() == text:
            continue
        if "--check" in arguments:
            stale += 1
            print(f"{path.name} is stale")
        else:
            write_atomically(path, text)
            print(f"wrote {path.name}")
    return int(stale > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Cubins: NVIDIA's ELF files, in ELF ABI 7 (to CUDA 12) and 8."""

import functools
import re
import struct

from rawconv.abi.signature import Dim3, Param, Resources, Signature
from rawconv.abi.types import Opaque
from rawconv.errors import FormatError
from rawconv.objects.formats.elf import ET_REL, STT_FUNC, Elf, Section, Symbol
from rawconv.objects.formats.layout import check_layout
from rawconv.objects.image import Image, Kernels
from rawconv.text import shortened

# Attributes in .nv.info.<kernel>
_MAX_THREADS = 0x05
_REQUIRED_BLOCK = 0x10
_PARAM = 0x17
_PARAM_BYTES = 0x19
_COOPERATIVE_GROUPS = 0x28
_CLUSTER = 0x3D
_LARGE_PARAM = 0x45
_ANNOTATIONS = 0x55
_KERNEL_ATTRIBUTES = frozenset({_MAX_THREADS, _REQUIRED_BLOCK, _PARAM_BYTES, _CLUSTER, _ANNOTATIONS})
# Attributes in .nv.info: each holds a symbol's number and a value
_FRAME_SIZE = 0x11
_MIN_STACK_SIZE = 0x12
_REGISTERS = 0x2F
# Most records are of these kinds, and lie together. Taking a run at once makes a library several times quicker to read.
_IN_RUNS = {_PARAM: _PARAM, _LARGE_PARAM: _PARAM} | dict.fromkeys(
    (_FRAME_SIZE, _MIN_STACK_SIZE, _REGISTERS), _REGISTERS
)
_RUN = re.compile(rb"(?:\x04[\x17\x45]\x0c\x00.{12})+|(?:\x04[\x11\x12\x2f]\x08\x00.{8})+", re.DOTALL)
# Attribute in .nv.compat
_ARCH_SPECIFIC = 9

_ARCH_SPECIFIC_FLAG = {7: 0x800, 8: 0x8}  # in e_flags, by ELF ABI
_STO_CUDA_ENTRY = 0x10
_SIZED_FORMAT = 4
_SPILL_ANNOTATION = 1
_UNKNOWN_STACK = 0xFFFFFFFF
_RESERVED_SHARED = 1024
_FIRST_SM_THAT_RESERVES = 90
_WARP_SIZE = 32
# Unlinked cubins give .nv.global, .nv.local and .nv.shared types of their own, which store no bytes.
SIZE_ONLY_SECTIONS = frozenset({0x70000007, 0x70000009, 0x7000000A, 0x70000015})

_RECORD = struct.Struct("<BBH")
_PARAM_RECORD = struct.Struct("<xB6xHHI")
_SYMBOL_RECORD = struct.Struct("<xB2xII")
_PAIR = struct.Struct("<II")
_TRIPLE = struct.Struct("<III")


def read_cubin(data: memoryview) -> Image:
    elf = Elf(data, "cubin")
    if elf.abi_version not in _ARCH_SPECIFIC_FLAG:
        raise FormatError(f"cubin: the header at offset 0x8 says ELF ABI {elf.abi_version}; 7 and 8 are known")
    elf.check_extent(SIZE_ONLY_SECTIONS)
    sections = {section.name: section for section in elf.sections}
    if ".symtab" not in sections:
        raise FormatError("cubin: the section table has no .symtab")
    sm = (elf.flags >> 8 if elf.abi_version == 8 else elf.flags) & 0xFF
    usage = _usage_by_symbol(elf, sections.get(".nv.info"))
    kernels = {}
    unread = len(data)
    for symbol in elf.symbols(STT_FUNC):
        if symbol.other & _STO_CUDA_ENTRY:
            info = sections.get(f".nv.info.{symbol.name}")
            if info is None:
                raise FormatError(f"cubin: kernel {shortened(symbol.name)} has no .nv.info section")
            unread -= info.size
            if unread < 0:
                raise FormatError(f"cubin: section {shortened(info.name)} at offset {info.offset:#x} overlaps others")
            kernels[symbol.name] = _read_kernel(elf, symbol, info, sections, usage, sm)
    listed = Kernels(kernels, has_debug_information=".debug_info" in sections)
    return Image("cubin", f"sm_{sm}{_suffix(elf, sections, sm)}", listed, data.tobytes, str(elf.abi_version))


def may_synchronize_grid(data: bytes, name: str) -> bool:
    """Whether the kernel has the marks that cooperative groups' barriers leave. Those of a block leave them too."""
    elf = Elf(memoryview(data), "cubin")
    infos = [section for section in elf.sections if section.name == f".nv.info.{name}"]
    return any(_COOPERATIVE_GROUPS in dict(_records(elf, info, frozenset({_COOPERATIVE_GROUPS}))) for info in infos)


def _records(elf: Elf, section: Section, wanted: frozenset[int]) -> list[tuple[int, bytes]]:
    """The attribute and payload of each wanted record.

    A run of parameter records counts as one, headers included, and so does a run of records about symbols.
    """
    data = bytes(elf.contents(section))
    found = []
    position, end = 0, len(data)
    while position < end:
        start = position
        position += _RECORD.size
        record_format, attribute, length = _RECORD.unpack_from(data, start) if position <= end else (0, 0, 0)
        if record_format == _SIZED_FORMAT:
            if attribute in _IN_RUNS and (run := _RUN.match(data, start)):
                found.append((_IN_RUNS[attribute], run.group()))
                position = run.end()
                continue
            position += length
        if position > end or not 1 <= record_format <= _SIZED_FORMAT:
            raise FormatError(
                f"cubin: section {shortened(section.name)} has a damaged record at offset {section.offset + start:#x}"
            )
        if attribute in wanted:
            found.append((attribute, data[start + (_RECORD.size if record_format == _SIZED_FORMAT else 2) : position]))
    return found


def _usage_by_symbol(elf: Elf, section: Section | None) -> dict[tuple[int, int], int]:
    runs = [run for kind, run in (_records(elf, section, frozenset()) if section else ()) if kind == _REGISTERS]
    return {(attribute, number): value for attribute, number, value in _SYMBOL_RECORD.iter_unpack(b"".join(runs))}


def _suffix(elf: Elf, sections: dict[str, Section], sm: int) -> str:
    if elf.flags & _ARCH_SPECIFIC_FLAG[elf.abi_version]:
        return "a"
    compat = sections.get(".nv.compat")
    if compat and any(dict(_records(elf, compat, frozenset({_ARCH_SPECIFIC}))).get(_ARCH_SPECIFIC, b"")[:1]):
        return "a"
    # Only the assembler's command line, kept in a note, tells a family build from a plain one.
    toolkit = sections.get(".note.nv.tkinfo")
    return "f" if toolkit and re.search(rb"-arch[ =]sm_%df\b" % sm, elf.contents(toolkit)) else ""


def _read_kernel(
    elf: Elf, symbol: Symbol, info: Section, sections: dict[str, Section], usage: dict[tuple[int, int], int], sm: int
) -> Signature:
    records = _records(elf, info, _KERNEL_ATTRIBUTES)
    param_records = b"".join([run for attribute, run in records if attribute == _PARAM])
    others = dict(records)
    try:
        params, size = _params(param_records, others.get(_PARAM_BYTES))
        bounds = _dim3(others.get(_MAX_THREADS))
        required_block, cluster = _dim3(others.get(_REQUIRED_BLOCK)), _dim3(others.get(_CLUSTER))
    except FormatError as error:
        raise FormatError(f"cubin: section {shortened(info.name)} at offset {info.offset:#x}: {error}") from None

    shared = section.size if (section := sections.get(f".nv.shared.{symbol.name}")) else 0
    if sm >= _FIRST_SM_THAT_RESERVES and shared >= _RESERVED_SHARED and elf.type != ET_REL:
        shared -= _RESERVED_SHARED
    registers = usage.get((_REGISTERS, symbol.number))
    if registers is None and (text := sections.get(f".text.{symbol.name}")):
        registers = text.info >> 24 or None
    stack = usage.get((_MIN_STACK_SIZE, symbol.number), usage.get((_FRAME_SIZE, symbol.number)))
    stack = None if stack == _UNKNOWN_STACK else stack
    spills = _spills(others.get(_ANNOTATIONS), stack)
    return Signature(
        symbol.name,
        params,
        segment_size=size,
        max_threads=bounds and bounds[0] * bounds[1] * bounds[2],
        required_block=required_block,
        cluster=cluster,
        resources=_resources(registers, shared, stack, spills),
    )


@functools.lru_cache(maxsize=4096)  # a library repeats these, and each layout, for many kernels and targets
def _resources(registers: int | None, shared: int, stack: int | None, spills: int | None) -> Resources:
    return Resources(registers=registers, shared=shared, stack=stack, spills=spills, warp_size=_WARP_SIZE)


@functools.lru_cache(maxsize=4096)
def _params(records: bytes, stated_size: bytes | None) -> tuple[tuple[Param, ...], int]:
    by_ordinal = {}
    ordinals = range(len(records) // _PARAM_RECORD.size)
    for attribute, ordinal, offset, word in _PARAM_RECORD.iter_unpack(records):
        size = word >> 18 if attribute == _PARAM else word & 0xFFFF
        by_ordinal[ordinal] = Param(offset, size, Opaque(size))
    if sorted(by_ordinal) != list(ordinals):
        raise FormatError("a parameter is missing or listed twice")
    params = tuple(by_ordinal[ordinal] for ordinal in ordinals)
    check_layout(params, "the kernel")
    end = max(((param.offset or 0) + param.size for param in params), default=0)
    total = end if stated_size is None else int.from_bytes(stated_size[:4], "little")
    if total != end:
        raise FormatError(f"the parameters end at {end}, but their total is given as {total} bytes")
    return params, end


def _dim3(payload: bytes | None) -> Dim3 | None:
    if payload is None:
        return None
    if len(payload) != _TRIPLE.size:
        raise FormatError(f"a block or cluster shape has {len(payload)} bytes")
    return _TRIPLE.unpack(payload)


def _spills(annotations: bytes | None, stack: int | None) -> int | None:
    """Recent assemblers mark each spill and refill. With no marks, only an empty stack proves that there is none."""
    if annotations and len(annotations) % _PAIR.size == 0:
        return sum(kind == _SPILL_ANNOTATION for kind, _ in _PAIR.iter_unpack(annotations))
    return 0 if stack == 0 else None

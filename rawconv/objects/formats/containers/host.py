"""Host executables, shared libraries and object files: where their GPU code lies."""

import functools
import re
from collections.abc import Iterator

from rawconv.errors import FormatError
from rawconv.objects.formats import elf
from rawconv.objects.formats.binary import Source, take
from rawconv.objects.formats.containers import bundle, fatbin
from rawconv.objects.formats.containers.part import Part, refusal
from rawconv.objects.formats.cubin import SIZE_ONLY_SECTIONS
from rawconv.text import shortened

# Sections where a compiler puts containers back to back. The first two hold the same kernels, linked and not.
_LINKED, _UNLINKED = ".nv_fatbin", "__nv_relfatbin"
_COMPILER_SECTIONS = (_LINKED, _UNLINKED, ".hip_fatbin", ".llvm.offloading")
_BUNDLE_SECTION = bundle.MAGIC.decode()
_TABLES_FOR_THE_HOST = (".eh_frame", ".gcc_except_table", ".got", ".nvFatBinSegment", ".hipFatBinSegment")

_KPACK_REFERENCE = ".rocm_kpack_ref"  # MessagePack, whose strings are stored as they are
_KPACK_PATH = re.compile(rb"(?:\xd9.|\xda..)?([ -~]+\.(?:kpack|kpm))(?![ -~])", re.DOTALL)
_KPACK_BYTES = 4096

_WINDOW = 4 << 20
_PTX_START = re.compile(rb"\.version[ \t]+\d+\.\d+\s+(?://[^\n]*+\s++)*+\.target\s")
# Outside comments and strings, PTX is ASCII.
_PTX_TEXT = re.compile(rb'(?:[\t-\r !#-.0-~]++|//[^\n\0]*+|/\*(?:[^*\0]++|\*(?!/))*+(?:\*/)?|"[^"\n\0]*+"?|/)*+')
_COMPRESSED_START = re.compile(rb"CCOB[\x01-\x03]\x00[\x00\x01]\x00")
_ELF_START = elf.MAGIC + b"\x02\x01\x01"
_PEEK = 256


class Host:
    """A host binary. One that is not ELF, or has no sections, is all data."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._file = elf.Elf(source, "host ELF") if bytes(source[: len(elf.MAGIC)]) == elf.MAGIC else None
        empty_types = (elf.SHT_NULL, elf.SHT_NOBITS)
        listed = self._file.sections if self._file else []
        self._sections = [section for section in listed if section.size and section.type not in empty_types]
        stored = sum(section.size for section in self._sections if section.offset + section.size <= len(source))
        if stored > len(source):
            raise FormatError("host ELF: the section table lists sections that overlap")
        self._data = [
            (section.offset, min(section.offset + section.size, len(source)), _place(section))
            for section in self._sections
            if _may_hold_data(section)
        ]
        if not self._sections:
            self._data = [(1, len(source), "the file")]
        self.data_size = sum(max(stop - start, 0) for start, stop, _ in self._data)

    def compiled_parts(self) -> Iterator[Part]:
        """The sections that a compiler filled."""
        is_linked = self._file is not None and self._file.type != elf.ET_REL
        superseded = is_linked and any(section.name == _LINKED for section in self._sections)
        for section in self._sections:
            is_for_host = section.name.startswith(f"{_BUNDLE_SECTION}host-")
            if _is_compiled(section) and not is_for_host and not (superseded and section.name == _UNLINKED):
                yield self._section_part(section)
            elif section.name == _KPACK_REFERENCE:
                yield refusal(_place(section), self._kpack_advice(section))

    def _kpack_advice(self, section: elf.Section) -> str:
        reference = bytes(self._source[section.offset : section.offset + min(section.size, _KPACK_BYTES)])
        paths = ", ".join(shortened(path.decode("ascii")) for path in _KPACK_PATH.findall(reference))
        where = f"{paths}, relative to this file" if paths else "a .kpack folder beside this file's own"
        return f"ROCm moved this file's GPU code to kpack archives, which rawconv does not read: it is in {where}"

    def _section_part(self, section: elf.Section) -> Part:
        if section.offset + section.size > len(self._source):
            return Part(
                _place(section), functools.partial(take, self._source, section.offset, section.size, "its data")
            )
        return _part(_place(section), self._source[section.offset : section.offset + section.size])

    def embedded_parts(self) -> Iterator[Part]:
        """What was embedded as plain data, by `#embed`, `xxd -i` or `ld -b binary`."""
        for start, stop, place in self._data:
            yield from _embedded(self._source, start, stop, place)


def _place(section: elf.Section) -> str:
    return f"section {shortened(section.name, 80)}"


def _is_compiled(section: elf.Section) -> bool:
    return section.name in _COMPILER_SECTIONS or section.name.startswith(_BUNDLE_SECTION)


def _may_hold_data(section: elf.Section) -> bool:
    is_data = section.type == elf.SHT_PROGBITS and not section.flags & elf.SHF_EXECINSTR
    return is_data and not _is_compiled(section) and not section.name.startswith((".debug", *_TABLES_FOR_THE_HOST))


def _part(place: str, data: memoryview, *, optional: bool = False) -> Part:
    return Part(place, data.toreadonly, optional=optional)


def _embedded(source: Source, start: int, stop: int, place: str) -> Iterator[Part]:
    """Objects found by their first bytes. The range is searched a window at a time, to keep memory small."""
    resume = start
    rest: memoryview | None = None
    rest_start = 0
    for window_start in range(start, stop, _WINDOW):
        window = bytes(source[window_start : min(window_start + _WINDOW + _PEEK, stop)])
        for position in sorted(_candidates(window)):
            offset = window_start + position
            if position >= _WINDOW or offset < resume:
                continue
            if rest is None:
                rest, rest_start = source[offset:stop], offset
            data = rest[offset - rest_start :]
            if length := _embedded_length(data):
                resume = offset + length
                yield _part(f"{place}, data at file offset {offset:#x}", data[:length], optional=True)


def _candidates(window: bytes) -> Iterator[int]:
    for needle in (fatbin.SIGNATURE, bundle.MAGIC, bundle.COMPRESSED_MAGIC, _ELF_START, b".version"):
        position = window.find(needle)
        while position >= 0:
            head = window[position : position + _PEEK]
            if needle == _ELF_START:
                plausible = elf.machine_of(head) in (elf.EM_CUDA, elf.EM_AMDGPU)
            elif needle == bundle.COMPRESSED_MAGIC:
                plausible = _COMPRESSED_START.match(head) is not None
            else:
                plausible = needle != b".version" or _PTX_START.match(head) is not None
            if plausible:
                yield position
            position = window.find(needle, position + 1)


def _embedded_length(data: memoryview) -> int:
    """0 if this only looks like the start of an object, as the magic numbers in a loader's own constants do."""
    head = bytes(data[:_PEEK])
    try:
        if head.startswith(elf.MAGIC):
            return elf.Elf(data, "ELF").check_extent(SIZE_ONLY_SECTIONS)
        if head.startswith(fatbin.MAGIC):
            return fatbin.fatbin_length(data)
        if head.startswith(bundle.MAGIC):
            return bundle.bundle_length(data)
        if head.startswith(bundle.COMPRESSED_MAGIC):
            return bundle.compressed_length(data)
    except FormatError:
        return 0
    # PTX ends at a NUL, or at the first byte that is not text if it was embedded with none.
    text = _PTX_TEXT.match(data)
    length = text.end() if text else 0
    if length < len(data) and data[length]:
        length = bytes(data[:length]).rfind(b"}") + 1 or length
    return length

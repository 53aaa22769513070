"""`read`: a file or bytes, told apart by content, to the images in it."""

import contextlib
import functools
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from rawconv.errors import ArgumentError, FormatError
from rawconv.objects import limits
from rawconv.objects.formats import elf
from rawconv.objects.formats.binary import FileSource, Source
from rawconv.objects.formats.containers import archive, bundle, fatbin
from rawconv.objects.formats.containers.part import Part
from rawconv.objects.formats.cubin import read_cubin
from rawconv.objects.formats.ptx import clean_ptx, may_be_ptx, read_ptx
from rawconv.objects.formats.triton import with_triton_metadata
from rawconv.objects.image import CodeObject, Image, Kernels, built_on_windows, described
from rawconv.text import printable

Readable = str | os.PathLike[str] | bytes | bytearray | memoryview
_Fetch = Callable[[], bytes | memoryview]

_HEAD_BYTES = 4096
_WORTH_MAPPING = 16 << 20
_KEY_BYTES = 256
_PIPE_CHUNK = 1 << 20
_NOT_ZERO = re.compile(rb"[^\0]")
_WINDOWS_EXECUTABLE = b"MZ"
_FOREIGN = {
    b"BC\xc0\xde": "LLVM bitcode, which has no argument layout until it is compiled",
    b"\xde\xc0\x17\x0b": "LLVM bitcode, which has no argument layout until it is compiled",
    b"\x03\x02\x23\x07": "SPIR-V, which neither driver loads",
    b"!<thin>": "a thin archive, which only names its objects; read those",
    b"PK\x03\x04": "a zip file or a wheel; unpack it first",
    b"\x1f\x8b": "a gzip file; unpack it first",
    b"\x28\xb5\x2f\xfd": "a zstd file; unpack it first",
    b"\xfd7zXZ": "an xz file; unpack it first",
    b"\xcf\xfa\xed\xfe": "a Mach-O file, not a code object",
    b"\x93NUMPY": "a NumPy array, not a code object",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"# __CLANG_OFFLOAD_BUNDLE__": "a bundle of assembly text; assemble it first",
}


class _Container(NamedTuple):
    name: str
    magic: bytes
    length: Callable[[memoryview], int]
    parts: Callable[[memoryview], Iterator[Part]]


_CONTAINERS = (
    _Container("fatbin", fatbin.MAGIC, fatbin.fatbin_length, fatbin.fatbin_parts),
    _Container("offload bundle", bundle.MAGIC, bundle.bundle_length, bundle.bundle_parts),
    _Container("compressed offload bundle", bundle.COMPRESSED_MAGIC, bundle.compressed_length, bundle.compressed_parts),
    _Container(
        "offload binary", bundle.OFFLOAD_BINARY_MAGIC, bundle.offload_binary_length, bundle.offload_binary_parts
    ),
    _Container("archive", archive.MAGIC, len, archive.archive_parts),
)


class Options(NamedTuple):
    search_data: bool = False
    mapped: bool = False  # quicker, but the file must then outlive the result unchanged
    skip_assembled_ptx: bool = False  # PTX takes the longest to unpack, and says less than the cubin built from it
    on_image: Callable[[str], None] | None = None  # told the format and target of each image read


class _PastLimitError(FormatError):
    """Ends the whole read, where other faults cost only the image that has them."""


class _ForeignError(FormatError):
    """The bytes are of no format that we read."""


def read(source: Readable | CodeObject | Image, *, search_data: bool = False) -> CodeObject:
    """Read PTX, a cubin, a fatbin, an HSACO, an offload bundle, or a host binary that embeds any of them.

    `source` is a path or the bytes themselves. A damaged image is listed in `.unreadable`, and is an error only if
    there is no other. The JSON that Triton saves beside an object is read with it.

    A host binary's plain data is searched for objects too, unless there is much of it and the compiler's own sections
    have kernels; `search_data` has it searched even then.
    """
    if isinstance(source, CodeObject):
        return source
    if isinstance(source, Image):
        return CodeObject((source,))
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_source(memoryview(bytes(source)), "<bytes>", Options(search_data))
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"read takes a path or bytes, not {type(source).__name__}")
    path = os.fsdecode(source)
    if ".version" in path and "\n" in path:
        raise ArgumentError("read takes a str for a path. Pass PTX text as bytes: text.encode()")
    return read_file(path, Options(search_data))


def read_file(path: str, options: Options) -> CodeObject:
    origin = printable(path)
    try:
        with open(path, "rb") as file:
            code_object = _read_source(_source_of(file, origin, options.mapped), origin, options)
    except FormatError:
        raise
    except (OSError, ValueError) as error:
        raise FormatError(f"cannot read {origin}: {getattr(error, 'strerror', None) or error}") from None
    return with_triton_metadata(code_object, path)


def _source_of(file: BinaryIO, origin: str, mapped: bool) -> Source:
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode) and status.st_size:
        if mapped and status.st_size > _WORTH_MAPPING:
            import mmap

            with contextlib.suppress(OSError):  # not every file system can
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return FileSource(file.fileno(), status.st_size)
    data = bytearray(file.read(_HEAD_BYTES))
    if _is_known(bytes(data)):
        while chunk := file.read(_PIPE_CHUNK):
            data += chunk
            if len(data) > limits.MAX_STREAM_BYTES:
                raise FormatError(f"{origin}: the limit for a pipe is {limits.MAX_STREAM_BYTES} bytes")
    return memoryview(data)


def _is_known(head: bytes) -> bool:
    return head.startswith((elf.MAGIC, _WINDOWS_EXECUTABLE)) or _container_of(head) is not None or may_be_ptx(head)


def _container_of(head: bytes) -> _Container | None:
    return next((container for container in _CONTAINERS if head.startswith(container.magic)), None)


def _read_source(source: Source, origin: str, options: Options) -> CodeObject:
    walk = _Walk(len(source), options)
    try:
        walk.visit(source, _Context())
    except FormatError as error:
        raise FormatError(f"{origin}: {error}") from None
    if walk.images:
        return CodeObject(tuple(walk.images), origin, tuple(walk.unreadable), unsearched=walk.unsearched)
    if not walk.unreadable:
        head = bytes(source[:_HEAD_BYTES])
        kind = container.name if (container := _container_of(head)) else "host binary"
        raise FormatError(f"{origin}: this {kind} holds no GPU code")
    others = len(walk.unreadable) - 1
    raise FormatError(f"{origin}: {walk.unreadable[0]}" + (f" (and {others} more unreadable)" if others else ""))


class _Context(NamedTuple):
    """Where some bytes lie in the file."""

    path: tuple[str, ...] = ()  # the containers around them, for messages
    fetch: _Fetch | None = None  # gives the bytes again, so that they need not be kept; None for the file itself
    unit: int | None = None
    suffix: str = ""
    decompressed: bool = False


class _Walk:
    """Descends through containers, collecting the images and the reasons why others cannot be read."""

    def __init__(self, file_size: int, options: Options) -> None:
        self.images: list[Image] = []
        self.unreadable: list[str] = []
        self.unsearched = 0
        self._options = options
        self._is_windows_file = False
        self._units = itertools.count()
        self._allowance = max(limits.MAX_EXPANSION * file_size, limits.EXPANSION_ALLOWANCE)
        self._expanded = 0
        self._repeatable: dict[object, tuple[memoryview, Image]] = {}

    def visit(self, source: Source, context: _Context) -> None:
        if len(context.path) > limits.MAX_NESTING:
            raise _PastLimitError(f"{context.path[0]}: containers nest deeper than the limit of {limits.MAX_NESTING}")
        head = bytes(source[:_HEAD_BYTES])
        is_elf = head.startswith(elf.MAGIC)
        if is_elf and elf.machine_of(head) == elf.EM_CUDA:
            self._add(read_cubin(source[:]), context)
        elif is_elf and elf.machine_of(head) == elf.EM_AMDGPU:
            from rawconv.objects.formats.hsaco import read_hsaco

            self._add(read_hsaco(_whole(source)), context)
        elif is_elf or head.startswith(_WINDOWS_EXECUTABLE):
            self._is_windows_file |= not is_elf and not context.path
            self._visit_host(source, context)
        elif _container_of(head):
            self._visit_containers(source[:], context)
        elif may_be_ptx(head):
            if len(source) > limits.MAX_STREAM_BYTES:
                raise FormatError(f"PTX: the text has {len(source)} bytes, and the limit is {limits.MAX_STREAM_BYTES}")
            self._add(read_ptx(_whole(source), known_whole=context.decompressed), context)
        else:
            raise _ForeignError(_describe_foreign(head))

    def _add(self, image: Image, context: _Context) -> None:
        if self._is_windows_file:
            image = built_on_windows(image)
        fetch, finish = context.fetch, clean_ptx if image.format == "ptx" else bytes
        data = image.data if fetch is None else lambda: finish(bytes(fetch()))
        suffix = context.suffix if image.format == "cubin" and image.target[-1].isdigit() else ""
        unit = next(self._units) if context.unit is None else context.unit
        self.images.append(
            _with_debug_information(
                Image(image.format, image.target + suffix, image.kernels, data, image.version, unit)
            )
        )
        if self._options.on_image:
            self._options.on_image(f"{image.format} {image.target}")

    def _note(self, path: tuple[str, ...], error: FormatError) -> None:
        if isinstance(error, _PastLimitError):
            raise error
        self.unreadable.append(": ".join([*path, str(error)]))
        if len(self.unreadable) > limits.MAX_UNREADABLE:
            raise _PastLimitError(f"{self.unreadable[0]} (and over {limits.MAX_UNREADABLE} more unreadable, the limit)")

    def _visit_host(self, source: Source, context: _Context) -> None:
        from rawconv.objects.formats.containers.host import Host

        host = Host(source)
        inside = _Context(context.path)
        first = len(self.images)
        self._visit_parts(host.compiled_parts(), inside)
        has_kernels = any(image.kernels for image in self.images[first:])
        if has_kernels and host.data_size > limits.ALWAYS_SEARCHED_BYTES and not self._options.search_data:
            self.unsearched += host.data_size
        else:
            self._visit_parts(host.embedded_parts(), inside)

    def _visit_containers(self, data: memoryview, context: _Context) -> None:
        """Containers lie back to back, with zeros between them. After a damaged one, look for the next of its kind."""
        position = 0
        magic = b""
        outer, innermost = context.path[:-1], context.path[-1] if context.path else "the file"
        while start := _NOT_ZERO.search(data, position):
            position = start.start()
            rest = data[position:]
            path = (*outer, f"{innermost} + {position:#x}") if position else context.path
            try:
                container = _container_of(bytes(rest[: len(bundle.MAGIC)]))
                if container is None:
                    raise FormatError(f"{len(rest)} bytes follow that start no container")
                magic = container.magic
                length = container.length(rest)
                unit = context.unit if context.unit is not None or magic == archive.MAGIC else next(self._units)
                refetch = None
                if context.decompressed and context.fetch:
                    refetch = functools.partial(_refetch, context.fetch, position, container)
                parts = container.parts(rest)
                if self._options.skip_assembled_ptx and magic == fatbin.MAGIC and refetch is None:
                    parts = iter(fatbin.without_assembled_ptx(list(parts)))
                self._visit_parts(parts, context._replace(path=path, unit=unit), refetch)
                position += length
            except FormatError as error:
                self._note(path, error)
                following = re.compile(re.escape(magic)).search(data, position + 1)
                if following is None:
                    return
                position = following.start()

    def _visit_parts(
        self, parts: Iterator[Part], context: _Context, refetch: Callable[[int], bytes | memoryview] | None = None
    ) -> None:
        for index, part in enumerate(parts):
            path = (*context.path, part.place)
            fetch = part.unpack if refetch is None else functools.partial(refetch, index)
            decompressed = context.decompressed or part.expands_to > 0
            try:
                self._visit_part(part, _Context(path, fetch, context.unit, part.suffix, decompressed))
            except FormatError as error:
                if not (part.optional and isinstance(error, _ForeignError)):
                    self._note(path, error)

    def _visit_part(self, part: Part, context: _Context) -> None:
        """Units that only include the same headers compile to the same image, so a repeat is not unpacked again."""
        packed = part.packed
        key = packed and (part.expands_to, part.suffix, len(packed), bytes(packed[-_KEY_BYTES:]))
        if packed and key in self._repeatable and bytes(self._repeatable[key][0]) == bytes(packed):
            self._add(self._repeatable[key][1], context)
            return
        if (size := max(part.expands_to, part.packed_with)) > self._allowance - self._expanded:
            raise FormatError(f"unpacks to {size} bytes, past this file's limit of {self._allowance}")
        self._expanded += part.expands_to
        before = len(self.images), len(self.unreadable)
        self.visit(memoryview(part.unpack()), context)
        if packed and (len(self.images) - 1, len(self.unreadable)) == before:
            self._repeatable[key] = packed, self.images[-1]


def _with_debug_information(image: Image) -> Image:
    if not (isinstance(image.kernels, Kernels) and image.kernels.has_debug_information):
        return image
    from rawconv.objects.formats.debug import DebugInformation

    return described(image, DebugInformation(image.format, lambda: image.data).describe)


def _refetch(fetch: _Fetch, position: int, container: _Container, index: int) -> bytes | memoryview:
    """A part of a container that was itself decompressed, and has been let go."""
    parts = container.parts(memoryview(fetch())[position:])
    return next(itertools.islice(parts, index, None)).unpack()


def _whole(source: Source) -> bytes:
    view = source[:]
    return view.obj if isinstance(view.obj, bytes) and len(view.obj) == len(view) else bytes(view)


def _describe_foreign(head: bytes) -> str:
    if not head:
        return "is empty"
    for magic, description in _FOREIGN.items():
        if head.lstrip(b"\n").startswith(magic):
            return f"is {description}"
    if re.search(rb"__global__|__kernel|#include", head):
        return "is source code, not a code object: compile it first, as with rawconv.compile"
    if re.search(rb"\.amdgcn_target|\.amdhsa_", head):
        return "is AMD assembly, not a code object: assemble it first"
    return (
        "is not PTX, a cubin, a fatbin, an HSACO, an offload bundle or a host binary: "
        f"at offset 0x0 it has the bytes {head[:8].hex(' ')}"
    )

"""HSACO: AMD's ELF code objects, v2 to v6, linked or not."""

import functools
import math
import re
import struct
from typing import Any

from rawconv.abi.signature import Dim3, Param, Resources, Signature
from rawconv.abi.types import Opaque, Pointer
from rawconv.errors import FormatError
from rawconv.objects.amd_targets import PROCESSORS, feature_suffix
from rawconv.objects.formats.binary import unpack
from rawconv.objects.formats.elf import Elf
from rawconv.objects.formats.hsaco_v2 import read_v2_metadata
from rawconv.objects.formats.layout import check_layout
from rawconv.objects.image import Image, Kernels
from rawconv.objects.limits import MAX_METADATA_BYTES, MAX_NAME_BYTES, MAX_SEGMENT_BYTES
from rawconv.text import shortened

_OS_ABI_HSA = 64
_NEWEST_VERSION = 6
_MESSAGEPACK_NOTE = (b"AMDGPU", 32)
_YAML_NOTE = (b"AMD", 10)
_ISA_NOTE = (b"AMD", 3)
_ISA = struct.Struct("<4xIII")
_POINTER_KINDS = frozenset({"global_buffer", "image", "pipe", "queue"})


def read_hsaco(data: bytes) -> Image:
    elf = Elf(memoryview(data), "HSACO")
    version = elf.abi_version + 2
    if elf.os_abi != _OS_ABI_HSA:
        raise FormatError(f"HSACO: the header at offset 0x7 says OS ABI {elf.os_abi}, which is not amdhsa")
    if version > _NEWEST_VERSION:
        raise FormatError(f"HSACO: the header at offset 0x8 says code object v{version}; v2 to v6 are known")
    elf.check_extent()

    documents = []  # linking several objects leaves one note from each
    isa_note = None
    for owner, note_type, contents in elf.notes():
        if (owner, note_type) == _MESSAGEPACK_NOTE:
            documents.append(_unpack_metadata(contents))
        elif (owner, note_type) == _YAML_NOTE:
            documents.append(read_v2_metadata(contents))
        elif (owner, note_type) == _ISA_NOTE:
            isa_note = contents
    if not documents:
        raise FormatError("HSACO: no note holds metadata, so the kernels' arguments are unknown")

    kernels = {}
    for document in documents:
        for number, entry in enumerate(_field(document, "amdhsa.kernels", list, "HSACO: the metadata") or (), 1):
            signature = _read_kernel(entry, f"HSACO: kernel {number} in the metadata")
            kernels[signature.name] = signature
    processor = _processor(elf, documents[0], isa_note)
    listed = Kernels(kernels, has_debug_information=any(section.name == ".debug_info" for section in elf.sections))
    return Image("hsaco", processor + feature_suffix(processor, elf.flags, version), listed, data, str(version))


def _unpack_metadata(note: memoryview) -> Any:
    import msgpack

    if len(note) > MAX_METADATA_BYTES:
        raise FormatError(f"HSACO: the metadata note has {len(note)} bytes, and the limit is {MAX_METADATA_BYTES}")
    try:
        return msgpack.unpackb(note, unicode_errors="backslashreplace")
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise FormatError(f"HSACO: the metadata note is not valid MessagePack ({str(error) or 'malformed'})") from None


def _processor(elf: Elf, metadata: dict[str, Any], isa_note: memoryview | None) -> str:
    """The header decides, as it does for the runtime. The metadata can name a processor newer than our table."""
    if known := PROCESSORS.get(elf.flags & 0xFF):
        return known
    stated = _field(metadata, "amdhsa.target", str, "HSACO: the metadata") or ""
    if match := re.search(r"gfx[0-9a-z-]{3,20}", stated):
        return match.group()
    if isa_note is not None:
        major, minor, stepping = unpack(_ISA, isa_note, 0, "HSACO: the ISA note")
        return f"gfx{major}{minor}{stepping:x}"
    raise FormatError(f"HSACO: the header at offset 0x30 names the unknown processor {elf.flags & 0xFF:#x}")


def _field(entry: Any, key: str, kind: Any, what: str, *, required: bool = False) -> Any:
    if not isinstance(entry, dict):
        raise FormatError(f"{what} is not a map")
    value: Any = entry.get(key)
    if value is None:
        if required:
            raise FormatError(f"{what} has no {key}")
    elif (
        not isinstance(value, kind)
        or isinstance(value, bool)
        or (kind is int and value < 0)
        or (kind is str and len(value) > MAX_NAME_BYTES)
    ):
        raise FormatError(f"{what} has a malformed {key}")
    return value


def _dim3(entry: dict[str, Any], key: str, what: str) -> Dim3 | None:
    shape = _field(entry, key, list, what)
    if shape is None:
        return None
    if len(shape) != 3 or not all(type(length) is int and length >= 0 for length in shape):
        raise FormatError(f"{what} has a malformed {key}")
    return (shape[0], shape[1], shape[2]) if math.prod(shape) else None


def _read_kernel(entry: Any, what: str) -> Signature:
    name = _field(entry, ".name", str, what, required=True)
    what = f"HSACO: kernel {shortened(name)}"
    arguments = _field(entry, ".args", list, what) or ()
    params = tuple(_read_param(argument, f"{what}, argument {number}") for number, argument in enumerate(arguments, 1))
    check_layout(params, what)

    def count(key: str) -> int | None:
        value: int | None = _field(entry, key, int, what)
        return value

    # Hand-written metadata may leave the size out or understate it.
    segment_size = max([count(".kernarg_segment_size") or 0, *((param.offset or 0) + param.size for param in params)])
    if segment_size > MAX_SEGMENT_BYTES:
        raise FormatError(f"{what}: its arguments take {segment_size} bytes, and the limit is {MAX_SEGMENT_BYTES}")
    spills = [spilled for spilled in (count(".vgpr_spill_count"), count(".sgpr_spill_count")) if spilled is not None]
    return Signature(
        name,
        params,
        segment_size=segment_size,
        max_threads=count(".max_flat_workgroup_size") or None,
        required_block=_dim3(entry, ".reqd_workgroup_size", what),
        cluster=_dim3(entry, ".cluster_dims", what),
        resources=Resources(
            registers=count(".vgpr_count"),
            scalar_registers=count(".sgpr_count"),
            accumulator_registers=count(".agpr_count"),
            shared=count(".group_segment_fixed_size"),
            stack=count(".private_segment_fixed_size"),
            spills=sum(spills) if spills else None,
            warp_size=count(".wavefront_size"),
        ),
    )


def _read_param(argument: Any, what: str) -> Param:
    # `.value_type` and the access marks are left unread: in hand-written kernels they are often false.
    return _param(
        _field(argument, ".offset", int, what, required=True),
        _field(argument, ".size", int, what, required=True),
        _field(argument, ".value_kind", str, what, required=True),
        _field(argument, ".name", str, what),
        _field(argument, ".type_name", str, what),
    )


@functools.lru_cache(maxsize=4096)  # most arguments are the same few hidden ones
def _param(offset: int, size: int, kind: str, name: str | None, declared: str | None) -> Param:
    is_pointer = kind in _POINTER_KINDS and size in (4, 8)
    return Param(
        offset,
        size,
        Pointer(size=size) if is_pointer else Opaque(size),
        "object" if is_pointer else "size only",
        name=re.sub(r"\.coerce\d*$", "", name) if name else None,  # clang's mark on an argument that it retyped
        hidden=kind.startswith("hidden_"),
        kind=kind,
        declared=declared,
    )

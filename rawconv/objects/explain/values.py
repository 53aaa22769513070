"""An argument's bytes as a value, and the signs that they were packed as something else."""

import math
import struct
from collections.abc import Iterator
from typing import Any

from rawconv.abi.types import (
    Array,
    BitField,
    Enumeration,
    Integer,
    Opaque,
    Pointer,
    Scalar,
    Struct,
    TensorMapType,
    Type,
    Vector,
    members,
)
from rawconv.numerics.types import BY_NUMPY

_FLOAT_CODES = {"float16": "e", "float32": "f", "float64": "d"}
_SMALLEST_NORMAL = {name: BY_NUMPY[name].smallest_normal for name in ("float32", "float64")}
_SHOWN_BYTES = 16
_SHOWN_ELEMENTS = 16
_LOWEST_ADDRESS = 1 << 16
_ADDRESS_LIMIT = 1 << 57  # five-level paging
_MAPPED_RANGE = range(0x7000 << 32, 0x8000 << 32)  # where Linux puts mappings, and so both drivers' allocations
_WRITTEN_DIGITS = 4  # a float that a person typed has few digits


def decode(type_: Type, data: bytes) -> Any:
    match type_:
        case Scalar(dtype=dtype) if dtype in _FLOAT_CODES:
            return struct.unpack("<" + _FLOAT_CODES[dtype], data)[0]
        case Scalar(dtype="bool"):
            return data[0] != 0
        case Scalar(dtype=dtype) if dtype.startswith(("int", "uint")):
            return int.from_bytes(data, "little", signed=dtype.startswith("int"))
        case Scalar(dtype=dtype):
            import numpy as np

            from rawconv.numerics.dtypes import resolve

            value = np.frombuffer(data, resolve(dtype))[0]
            return complex(value) if dtype.startswith("complex") else float(value)
        case BitField(base=base, shift=shift, width=width):
            bits = int.from_bytes(data, "little") >> shift & (1 << width) - 1
            is_signed = type(base) is Scalar and base.dtype.startswith("int")
            return bits - (bits >> width - 1 << width) if is_signed else bits
        case Integer() | Pointer():
            return int.from_bytes(data, "little", signed=isinstance(type_, Integer))
        case Array() | Vector():
            return [decode(member, part) for _, member, part in _members(type_, data)]
        case Struct():
            return {name.removeprefix("."): decode(member, part) for name, member, part in _members(type_, data)}
    return data


def _members(type_: Array | Vector | Struct, data: bytes) -> Iterator[tuple[str, Type, bytes]]:
    return ((step, member, data[offset : offset + member.size]) for step, offset, member in members(type_))


def show(type_: Type, data: bytes) -> str:
    bits = int.from_bytes(data[:8], "little")
    match type_:
        case Pointer():
            return f"{bits:#x}" if bits else "null"
        case Integer(maybe_pointer=True) if bits >= 1 << 32 and bits < _ADDRESS_LIMIT:
            return f"{bits:#x} ({bits})"
        case Integer():
            value = decode(type_, data)
            return str(value) if value >= 0 else f"{value} (unsigned: {bits})"
        case Enumeration(members=named):
            value = decode(type_, data)
            return next((f"{name} ({value})" for name, number in named if number == value), str(value))
        case BitField():
            return str(decode(type_, data))
        case Scalar():
            value = decode(type_, data)
            return _shortest(value, data) if type_.dtype == "float32" else str(value)
        case Array() | Vector() | Struct():
            every = list(_members(type_, data))
            shown = every if isinstance(type_, Struct) else every[:_SHOWN_ELEMENTS]
            parts = [(f"{name[1:]}=" if name[0] == "." else "") + show(member, part) for name, member, part in shown]
            return "{" + ", ".join(parts + ["..."] * (len(shown) < len(every))) + "}"
        case Opaque(size=1 | 2 | 4 | 8):
            readings = [f"as an integer {int.from_bytes(data, 'little', signed=True)}"]
            if type_.size >= 4:
                real = Scalar(f"float{8 * type_.size}", type_.size)
                readings.append(f"as a {'float' if type_.size == 4 else 'double'} {show(real, data)}")
            return f"{bits:#0{2 + 2 * type_.size}x} ({', '.join(readings)})"
    return data[:_SHOWN_BYTES].hex(" ") + (" ..." if len(data) > _SHOWN_BYTES else "")


def _shortest(value: float, data: bytes) -> str:
    """The fewest digits that give this float32 back."""
    for digits in range(1, 10):
        rounded = float(f"{value:.{digits}g}")
        if abs(rounded) < 2.0**128 * (1 - 2.0**-25) and struct.pack("<f", rounded) == data:
            return str(rounded)
    return str(value)


def written_real(data: bytes) -> str | None:
    """Words such as `the float 2.5`, if these four or eight bytes are a real number such as people write."""
    if len(data) not in (4, 8):
        return None
    code, name = ("<f", "float") if len(data) == 4 else ("<d", "double")
    value = struct.unpack(code, data)[0]
    if not 1e-9 <= abs(value) <= 1e9:
        return None
    rounded = float(f"{value:.{_WRITTEN_DIGITS}g}")
    return f"the {name} {rounded}" if struct.pack(code, rounded) == data else None


def suspicions(name: str, type_: Type, data: bytes) -> Iterator[str]:
    """Sentences about what looks wrong in a value and in its members."""
    if isinstance(type_, Array | Vector | Struct):
        for suffix, member, part in _members(type_, data):
            if not (isinstance(type_, Struct) and suffix[1:] in type_.alternatives):  # only one of those is meant
                yield from suspicions(name + suffix, member, part)
    elif reason := _suspicion(type_, data):
        yield f"{name} {reason}"


def _suspicion(type_: Type, data: bytes) -> str | None:
    bits = int.from_bytes(data, "little")
    match type_:
        case Pointer(size=8) if bits:
            return _pointer_suspicion(type_, bits, data)
        case TensorMapType() if not bits:
            return "is all zeros, which no encoded tensor map is"
        case Scalar(dtype="bool") if bits > 1:
            return f"is a bool with the byte {bits:#x}, not 0 or 1"
        case Scalar(dtype=dtype) if "float" in dtype:
            return _real_suspicion(type_, bits, data)
        case Scalar(dtype="int32" | "uint32" | "int64" | "uint64") | Integer():
            # A power of two is as likely a size or a flag as it is the float 2.0.
            if bits & (bits - 1) and (real := written_real(data)):
                return f"is {decode(type_, data)}, which has the bits of {real}"
            if isinstance(type_, Scalar) and bits in _MAPPED_RANGE and type_.dtype == "int64":
                return f"is {bits:#x}, which looks like an address"
    return None


def _pointer_suspicion(pointer: Pointer, bits: int, data: bytes) -> str | None:
    if real := written_real(data) or (bits < 1 << 32 and bits % 256 and written_real(data[:4])):
        return f"is a pointer, but has the bits of {real}"
    if bits < _LOWEST_ADDRESS:
        return f"is a pointer, but holds the small number {bits}: an integer, or the upper half of an address"
    if bits < 1 << 32:
        return f"is {bits:#x}, which looks like an address cut to 32 bits"
    if bits >= _ADDRESS_LIMIT:
        return f"is {bits:#x}, which cannot be an address"
    pointee = pointer.pointee
    if isinstance(pointee, Vector):
        alignment = pointee.element.size if pointee.count == 3 else min(pointee.size, 16)
    else:
        alignment = pointee.size if isinstance(pointee, Scalar | Pointer) else 1
    if alignment and bits % alignment:
        return f"is {bits:#x}, which is not aligned to the {alignment} bytes of its elements"
    return None


def _real_suspicion(real: Scalar, bits: int, data: bytes) -> str | None:
    value = decode(real, data)
    signed = int.from_bytes(data, "little", signed=True)
    if math.isnan(value):
        return "is NaN" + (f": the bits of the integer {signed}" if -_LOWEST_ADDRESS < signed < 0 else "")
    if not 0 < abs(value) < _SMALLEST_NORMAL.get(real.dtype, 0):
        return None
    if real.size == 8 and bits < 1 << 32 and (single := written_real(data[:4])):
        return f"is {show(real, data)}: it looks like {single} in a double's slot"
    looks_like = f"the address {bits:#x}" if bits in _MAPPED_RANGE else f"the integer {signed}"
    return f"is {show(real, data)}, a subnormal: it looks like {looks_like}"


def padding_suspicion(before: bytes, gap: bytes) -> str:
    """Why the gap after an argument may not be zero."""
    if len(before) == 4 and (real := written_real(before + gap[:4])) and len(gap) >= 4:
        return f"with the argument before it, it spells {real}, where the kernel takes 4 bytes"
    return "an argument may be shifted, or wider than the kernel's (harmless if it is only uninitialised)"

"""ctypes Structures and NumPy dtypes, as our own types."""

import ctypes
from typing import Any

from rawconv.abi.types import Array, BitField, Field, Opaque, Pointer, Scalar, Struct, Type
from rawconv.errors import ArgumentError

_SCALAR_KINDS = {"?": "bool", **dict.fromkeys("bhilq", "int"), **dict.fromkeys("BHILQ", "uint"), "c": "int"}
_FLOAT_CODES = "fd"
_POINTER_CODES = "PzZ"


def from_ctypes(structure: type[ctypes.Structure | ctypes.Union]) -> Struct:
    fields = []
    for base in reversed(structure.__mro__):
        for name, field_type, *width in vars(base).get("_fields_", ()):
            place, kind = vars(base)[name], _ctypes_type(field_type)
            if width and isinstance(kind, Scalar):
                shift = getattr(place, "bit_offset", None)  # before Python 3.14, it is the low half of `size`
                first = 8 * place.offset + (place.size & 0xFFFF if shift is None else shift)
                fields.append(Field(name, first // 8, BitField(kind, first % 8, width[0])))
            else:
                fields.append(Field(name, place.offset, kind))
    return Struct(structure.__name__, tuple(fields), ctypes.sizeof(structure), ctypes.alignment(structure))


def type_of(value: Any) -> Type | None:
    """What a ctypes or NumPy value says of its own bytes. Plain bytes and arrays of integers say nothing."""
    if isinstance(value, ctypes.Structure | ctypes.Union):
        return from_ctypes(type(value))
    if isinstance(value, ctypes.Array):
        kind = _ctypes_type(type(value))
    elif hasattr(value, "dtype"):
        kind = _numpy_type(value.dtype.newbyteorder("="))
        kind = kind if value.size == 1 else Array(kind, value.size)
    else:
        return None
    element = kind
    while isinstance(element, Array):
        element = element.element
    return None if isinstance(element, Scalar) and element.dtype.startswith(("int", "uint")) else kind


def _ctypes_type(field_type: Any) -> Type:
    size = ctypes.sizeof(field_type)
    if issubclass(field_type, ctypes.Structure | ctypes.Union):
        return from_ctypes(field_type)
    if issubclass(field_type, ctypes.Array):
        array: Any = field_type
        return Array(_ctypes_type(array._type_), array._length_)
    code = getattr(field_type, "_type_", None)
    if isinstance(code, type):  # POINTER(T); a struct may point to itself
        return Pointer(_ctypes_type(code) if isinstance(getattr(code, "_type_", None), str) else None, size=size)
    if not isinstance(code, str):
        return Opaque(size)
    if code in _POINTER_CODES:
        return Pointer(size=size)
    if size > 1 and getattr(field_type, "__ctype_le__", field_type) is not field_type:
        raise ArgumentError("the structure is big-endian, and GPUs are little-endian")
    kind = "float" if code in _FLOAT_CODES else _SCALAR_KINDS.get(code)
    return Opaque(size) if kind is None else Scalar(kind if kind == "bool" else f"{kind}{8 * size}", size)


def from_dtype(dtype: Any) -> Struct:
    fields = [Field(name, dtype.fields[name][1], _numpy_type(dtype.fields[name][0])) for name in dtype.names]
    return Struct("struct", tuple(sorted(fields, key=lambda field: field.offset)), dtype.itemsize, dtype.alignment)


def _numpy_type(dtype: Any) -> Type:
    if dtype.names is not None:
        return from_dtype(dtype)
    if dtype.subdtype is not None:
        element = dtype.subdtype[0]
        return Array(_numpy_type(element), dtype.itemsize // max(element.itemsize, 1))
    if dtype.byteorder == ">":
        raise ArgumentError("the dtype is big-endian, and GPUs are little-endian")
    is_number = dtype.name.startswith(("bool", "int", "uint", "float", "bfloat", "complex"))
    return Scalar(dtype.name, dtype.itemsize) if is_number else Opaque(dtype.itemsize)

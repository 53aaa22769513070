"""The shorter ways to give a struct: as bytes, as a tuple's items, or as the value of its only field."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rawconv.abi.packing.refusal import CTYPES_DATA
from rawconv.abi.types import Struct, Type, is_empty


def own_bytes(value: Any) -> bytes | None:
    """The bytes of a host value that has a width of its own."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject or value.dtype.kind in "SU":
            return None
        return np.asarray(value, value.dtype.newbyteorder("=") if not value.dtype.isnative else None).tobytes()
    return bytes(value) if isinstance(value, (bytes, bytearray, memoryview, *CTYPES_DATA)) else None


def required_fields(struct: Struct) -> list[str]:
    return [field.name for field in struct.fields if field.name != "pad" and not is_empty(field.type)]


def spelled_out(value: Any, kind: Type | None) -> Any:
    """A dict of the struct's fields, if the value is short for one; else the value."""
    if not isinstance(kind, Struct):
        return value
    if isinstance(value, tuple | list) and len(value) == len(items := kind.items) > 1:
        return dict(zip(items, value, strict=True))
    required = required_fields(kind)
    return {required[0]: value} if len(required) == 1 and _is_for_the_field(value, kind, required[0]) else value


def _is_for_the_field(value: Any, wrapper: Struct, name: str) -> bool:
    """Libraries wrap a value in structs of one field, which need not be spelled out."""
    if isinstance(value, Mapping):
        inner = next(field.type for field in wrapper.fields if field.name == name)
        return bool(value) and isinstance(inner, Struct) and not any(field.name in value for field in wrapper.fields)
    data = own_bytes(value)
    return data is None or (isinstance(value, np.number) and len(data) != wrapper.size)

"""What a kernel parameter can be. Types say how to check and encode a value; they never place it in the buffer."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Scalar:
    """A number. `dtype` is a NumPy or ml_dtypes name: "int32", "bool", "bfloat16", "float8_e4m3fn"."""

    dtype: str
    size: int


@dataclass(frozen=True)
class Integer:
    """An integer whose sign the object does not record. With `maybe_pointer`, PTX's `.u64`."""

    size: int
    maybe_pointer: bool = False


@dataclass(frozen=True)
class Pointer:
    """A device address. `pointee` is None for `void*` and where it is unknown."""

    pointee: Type | None = None
    const: bool = False
    size: int = 8


@dataclass(frozen=True)
class Array:
    """A fixed-length array inside a struct."""

    element: Type
    count: int

    @property
    def size(self) -> int:
        return self.element.size * self.count


@dataclass(frozen=True)
class Vector:
    """A built-in vector such as float4 or __half2."""

    element: Scalar
    count: int

    @property
    def size(self) -> int:
        return self.element.size * self.count


@dataclass(frozen=True)
class Field:
    name: str
    offset: int
    type: Type


@dataclass(frozen=True)
class Struct:
    """A struct whose fields are known."""

    name: str
    fields: tuple[Field, ...]
    size: int
    align: int


@dataclass(frozen=True)
class TensorMapType:
    """CUtensorMap."""

    size: int = 128


@dataclass(frozen=True)
class Opaque:
    """Bytes of which only the size is known, and perhaps the type's name. Behind a pointer the size may be 0."""

    size: int
    name: str | None = None


Type = Scalar | Integer | Pointer | Array | Vector | Struct | TensorMapType | Opaque

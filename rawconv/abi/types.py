"""What a kernel parameter can be. Types say how to check and encode a value; they never place it in the buffer."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

TUPLE_ITEM = "item"  # with its index, the name of a tuple's element


@dataclass(frozen=True)
class Scalar:
    """A number. `dtype` is a NumPy or ml_dtypes name: "int32", "bool", "bfloat16", "float8_e4m3fn"."""

    dtype: str
    size: int


@dataclass(frozen=True)
class Enumeration(Scalar):
    """An integer whose values have names."""

    name: str
    members: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Integer:
    """An integer whose sign the object does not record. With `maybe_pointer`, PTX's `.u64`."""

    size: int
    maybe_pointer: bool = False


@dataclass(frozen=True)
class BitField:
    """`width` bits, from bit `shift` of the byte at its field's offset."""

    base: Scalar | Integer
    shift: int
    width: int

    @property
    def size(self) -> int:
        return -(-(self.shift + self.width) // 8)


@dataclass(frozen=True)
class Pointer:
    """A device address. `pointee` is None for `void*` and where it is unknown."""

    pointee: Type | None = None
    const: bool = False
    size: int = 8
    # Read from what a compiler left, not stated by the caller: an array need only be of a type that it can serve as.
    inferred: bool = field(default=False, compare=False, repr=False)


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

    @property
    def bits(self) -> range:
        """Its place in the struct."""
        first = 8 * self.offset
        if isinstance(self.type, BitField):
            return range(first + self.type.shift, first + self.type.shift + self.type.width)
        return range(first, first + 8 * self.type.size)


@dataclass(frozen=True)
class Struct:
    """A struct, class or union whose fields are known. Those of its bases and anonymous members are its own."""

    name: str
    fields: tuple[Field, ...]
    size: int
    align: int
    whole: Struct | None = field(default=None, repr=False)  # what the caller packs, if the kernel takes only a part

    @functools.cached_property
    def alternatives(self) -> dict[str, set[str]]:
        """For each field that shares bits with others, as in a union, their names."""
        shared: dict[str, set[str]] = {}
        open_fields: list[Field] = []
        for each in sorted((each for each in self.fields if not is_empty(each.type)), key=lambda f: f.bits.start):
            open_fields = [other for other in open_fields if other.bits.stop > each.bits.start]
            for other in open_fields:
                shared.setdefault(each.name, set()).add(other.name)
                shared.setdefault(other.name, set()).add(each.name)
            open_fields.append(each)
        return shared

    @property
    def items(self) -> list[str]:
        """If it is a tuple, the names of the elements that hold a value, in their order."""
        names = [each.name for each in self.fields if not is_empty(each.type)]
        is_tuple = all(name.startswith(TUPLE_ITEM) and name.removeprefix(TUPLE_ITEM).isdecimal() for name in names)
        return sorted(names, key=lambda name: (len(name), name)) if is_tuple else []


@dataclass(frozen=True)
class TensorMapType:
    """CUtensorMap."""

    size: int = 128


@dataclass(frozen=True)
class Opaque:
    """Bytes of which only the size is known, and perhaps the type's name. Behind a pointer the size may be 0."""

    size: int
    name: str | None = None


Type = Scalar | Integer | BitField | Pointer | Array | Vector | Struct | TensorMapType | Opaque


def members(kind: Struct | Array | Vector) -> Iterator[tuple[str, int, Type]]:
    """Each field or element: the step to it (".name" or "[2]"), its offset and its type."""
    if isinstance(kind, Struct):
        return ((f".{each.name}", each.offset, each.type) for each in kind.fields)
    return ((f"[{index}]", index * kind.element.size, kind.element) for index in range(kind.count))


def is_empty(kind: Type) -> bool:
    """Whether it holds no value, as a tag or a compile-time constant does not."""
    if isinstance(kind, Array):
        return not kind.count or is_empty(kind.element)
    return isinstance(kind, Struct) and all(is_empty(each.type) for each in kind.fields)

"""The lines of source that check one argument, and give what is packed for it."""

import itertools
import struct
import textwrap
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from rawconv.abi.c import type_names
from rawconv.abi.packing import scalars
from rawconv.abi.packing.encoders import Encoder, encoder
from rawconv.abi.types import (
    Array,
    BitField,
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
from rawconv.runtime import arguments
from rawconv.runtime.core.base import BaseDevice

MOST_VALUES = 128  # beyond this, compiling costs more than it is likely to save
_NUMPY_FLOATS = frozenset[type]({np.float16, np.float32, np.float64})
_NUMPY_INTEGERS = frozenset[type](np.dtype(code).type for code in "bBhHiIlLqQ")

# In these, # stands for the value's number. Only PyTorch's accelerator numbers its devices, and that is ours.
_TENSOR = "type(a#) in tensors and a#.dtype in dtypes# and a#.is_contiguous() and a#.get_device() == index"
_ADDRESS = f"""
if type(a#) is DeviceArray and {{ours}}:
    v# = a#._address
elif {_TENSOR}:
    v# = a#.data_ptr() or give_up()
    seen |= 1
elif type(a#) in cupy_arrays and a#.dtype in dtypes# and a#._c_contiguous and a#.data.device_id == index:
    v# = a#.data.ptr
    seen |= 2
else:
    v# = 0 if a# is None else convert#(a#)"""
_TENSOR_MAP = """
if type(a#) is TensorMap and a#.device is device:
    under = a#.array
    if type(under) is DeviceArray and not under.freed:
        pass
    elif type(under) in tensors and under.data_ptr() == a#.address:
        seen |= 1
    elif type(under) in cupy_arrays and under.data.ptr == a#.address:
        seen |= 2
    else:
        give_up()
    v# = a#.data
else:
    v# = convert#(a#)"""
_MEMBERS = """
if {is_whole} and len(a#) == {count}:{checks}
    v# = pack#({values})
else:
    v# = convert#(a#)"""


class Recipe(NamedTuple):
    """How the generated functions treat one value, which they hold in a variable `a` with its number."""

    number: int
    code: str  # `struct`'s
    value: str  # an expression for what is packed, after `check`
    check: str = ""  # statements
    is_array: bool = False
    ours: str = ""  # of an array, that it is ours and right
    tensor: str = ""  # and that it is PyTorch's and right, but for its address
    multiple_of: int = 1  # what is packed must be


class _NoDeviceValues:
    """With this resolver an encoder refuses arrays and tensor maps, whose streams only the full checks follow."""

    def address(self, value: Any, kind: Pointer) -> None:
        return None

    def tensor_map(self, value: Any) -> None:
        return None


class Recipes:
    """Makes them for one kernel, and gathers the names that they use."""

    def __init__(self, device: BaseDevice, parameters: int) -> None:
        self.device = device
        self.names: dict[str, Any] = {}
        self._numbers = itertools.count(parameters)  # for members

    def of(self, number: int, kind: Type, encode: Encoder) -> Recipe:
        recipe = self._array(number, kind) or self._other(number, kind)
        self.names[f"convert{number}"] = _converter(kind, encode, recipe.code)
        texts = {name: getattr(recipe, name).replace("#", str(number)) for name in ("value", "check", "ours", "tensor")}
        return recipe._replace(**texts)

    def _array(self, number: int, kind: Type) -> Recipe | None:
        maybe_pointer = isinstance(kind, Opaque) or (isinstance(kind, Integer) and kind.maybe_pointer)
        if kind.size != Pointer().size or not (maybe_pointer or isinstance(kind, Pointer)):
            return None
        pointee = kind.pointee if isinstance(kind, Pointer) else None
        element = pointee.element if isinstance(pointee, Vector) else pointee
        mark: object
        if element is None or isinstance(element, Opaque):
            ours, mark, dtype = "a#._home is mark#", self.device, arguments.ANY_DTYPE
        elif isinstance(element, Scalar):
            ours, mark, dtype = "a#._tag is mark#", self.device.tag(element.dtype), element.dtype
        else:
            return None
        self.names |= {f"mark{number}": mark, f"dtypes{number}": arguments.known_dtypes[dtype]}
        alignment = type_names.alignment(pointee) if isinstance(pointee, Vector) else 1
        return Recipe(number, "Q", "v#", _ADDRESS.format(ours=ours), True, ours, _TENSOR, alignment)

    def _other(self, number: int, kind: Type) -> Recipe:
        if isinstance(kind, Scalar | Integer) and (code := scalars.struct_code(kind)):
            plain = "bool" if code == "?" else "float" if code in "efd" else "int"
            return Recipe(number, code, f"a# if type(a#) is {plain} else convert#(a#)")
        code = f"{kind.size}s"
        if isinstance(kind, TensorMapType | Opaque) and kind.size == TensorMapType().size:
            return Recipe(number, code, "v#", _TENSOR_MAP)
        if isinstance(kind, Struct | Array) and _is_plain(kind):
            return Recipe(number, code, "v#", self._members(number, kind))
        return Recipe(number, code, "convert#(a#)")

    def _members(self, number: int, kind: Struct | Array) -> str:
        """For a dict that has every field, or a list or tuple of every element."""
        keys = [field.name for field in kind.fields] if isinstance(kind, Struct) else range(kind.count)
        checks, placed = "", []
        for key, (_, offset, member) in zip(keys, members(kind), strict=True):
            recipe = self.of(next(self._numbers), member, encoder(member))
            self.names[f"key{recipe.number}"] = key
            checks += f"\na{recipe.number} = a#[key{recipe.number}]{full_check(recipe)}"
            placed.append((offset, recipe))
        self.names[f"pack{number}"] = layout(placed, kind.size).pack
        return _MEMBERS.format(
            is_whole="type(a#) is dict" if isinstance(kind, Struct) else "(type(a#) is list or type(a#) is tuple)",
            count=len(placed),
            checks=textwrap.indent(checks, "    "),
            values=", ".join(recipe.value for _, recipe in placed),
        )


def full_check(recipe: Recipe) -> str:
    if recipe.multiple_of == 1:
        return recipe.check
    return f"{recipe.check}\nif ({recipe.value}) % {recipe.multiple_of}:\n    give_up()"


def layout(placed: Iterable[tuple[int, Recipe]], size: int) -> struct.Struct:
    codes, end = "<", 0
    for offset, recipe in placed:
        codes += f"{offset - end}x{recipe.code}"
        end = offset + struct.calcsize(f"<{recipe.code}")
    return struct.Struct(f"{codes}{size - end}x")


def in_order(spans: Iterable[tuple[int, int]]) -> bool:
    """Whether each offset and size comes after the one before."""
    return all(first + size <= second for (first, size), (second, _) in itertools.pairwise(spans))


def _values(kind: Type) -> int:
    if isinstance(kind, Struct):
        return sum(_values(field.type) for field in kind.fields)
    return kind.count * _values(kind.element) if isinstance(kind, Array) else 1


def _is_plain(kind: Struct | Array) -> bool:
    """Not a union, nor one with bit fields, nor one that the kernel takes only a part of."""
    if not 0 < _values(kind) <= MOST_VALUES or (isinstance(kind, Struct) and kind.whole):
        return False
    inside = [(offset, member) for _, offset, member in members(kind)]
    spans = [*((offset, member.size) for offset, member in inside), (kind.size, 0)]
    return in_order(spans) and not any(isinstance(member, BitField) or not member.size for _, member in inside)


def _converter(kind: Type, encode: Encoder, code: str) -> Callable[[Any], Any]:
    """From a value of a less common type to the one that `struct` packs to the same bytes."""
    unpack, resolver = struct.Struct(f"<{code}").unpack, _NoDeviceValues()
    is_number = isinstance(kind, Scalar | Integer) and code[-1] not in "s?"
    as_they_are = () if not is_number else _NUMPY_FLOATS if code in "efd" else _NUMPY_INTEGERS
    of_its_width = {each for each in _NUMPY_FLOATS | _NUMPY_INTEGERS if each().itemsize == kind.size}
    as_bytes = of_its_width if isinstance(kind, Opaque) else ()

    def convert(value: Any) -> Any:
        if type(value) in as_they_are:
            plain = value
        else:
            (plain,) = unpack(value if type(value) in as_bytes else encode(value, resolver))
        if plain != plain:
            give_up()  # `struct` would lose a NaN's payload
        return plain

    return convert


def give_up() -> None:
    raise LookupError

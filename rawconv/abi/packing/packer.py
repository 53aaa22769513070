"""Checking a call's arguments and packing them at the object's offsets."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from rawconv.abi.packing import scalars
from rawconv.abi.packing.refusal import CTYPES_DATA, Refusal, mention
from rawconv.abi.signature import Signature
from rawconv.abi.spelling import declare, spell
from rawconv.abi.types import Array, Integer, Opaque, Pointer, Scalar, Struct, TensorMapType, Type, Vector
from rawconv.errors import ArgumentError

_ADDRESS = struct.Struct("<Q")
_ANY_POINTER = Pointer()
_LONGEST_LISTING = 24


class Resolver(Protocol):
    """Knows the values that live on a device. Each method gives None for any other, and may raise a Refusal."""

    def address(self, value: Any, kind: Pointer) -> int | None: ...

    def tensor_map(self, value: Any) -> bytes | None: ...


Encoder = Callable[[Any, Resolver], bytes]


class Packer:
    """For one signature whose offsets are all known."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.name = signature.short_name
        self.params = tuple(param for param in signature.explicit if not param.is_automatic)
        self.size = signature.size or 0
        self.encoders = tuple(encoder(param.type) for param in self.params)
        self._spans = tuple(slice(param.offset, (param.offset or 0) + param.size) for param in self.params)
        self._positions = {param.name: index for index, param in reversed(list(enumerate(self.params))) if param.name}

    def bind(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """One value for each parameter, in order."""
        count = len(self.params)
        if len(args) + len(named) == count:
            try:
                return args + tuple([named[param.name or ""] for param in self.params[len(args) :]]) if named else args
            except KeyError:
                pass
        raise ArgumentError(self._why_unbound(args, named))

    def pack(self, values: Sequence[Any], resolver: Resolver) -> bytearray:
        packed = bytearray(self.size)
        view = memoryview(packed)  # which, unlike the bytearray, would never change its length
        for index, (value, encode, span) in enumerate(zip(values, self.encoders, self._spans, strict=True)):
            try:
                view[span] = encode(value, resolver)
            except Refusal as refusal:
                param = self.params[index]
                subject = f"{self.name}, argument {index + 1} ({declare(param)})"
                raise ArgumentError(refusal.message(subject, param.name or "x")) from None
        return packed

    def _why_unbound(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> str:
        listed = [declare(param) for param in self.params[:_LONGEST_LISTING]]
        takes = f"\n  It takes ({', '.join(listed + ['...'] * (len(self.params) > _LONGEST_LISTING))})."
        if any(param.is_pad for param in self.signature.explicit):
            takes += " Parameters named pad are zero-filled; to pass one, give it another name in a prototype."
        for name in named:
            if name not in self._positions:
                unnamed = "" if self._positions else " The object holds no names: give them in a prototype."
                return f"{self.name}: got the keyword {name!r}, which is none of its parameters.{takes}{unnamed}"
            if self._positions[name] < len(args):
                return f"{self.name}: got {name!r} twice, as argument {self._positions[name] + 1} and by name.{takes}"
        given = len(args) + len(named)
        message = f"{self.name}: got {given} argument{'s' * (given != 1)}, expected {len(self.params)}"
        for index, param in enumerate(self.params):
            if index >= len(args) and param.name not in named:
                return f"{message}; argument {index + 1} ({declare(param)}) is missing.{takes}"
        return f"{message}.{takes}"


def encoder(kind: Type) -> Encoder:
    """A function from a value to exactly `kind.size` bytes."""
    match kind:
        case Pointer():
            return _pointer_encoder(kind)
        case Scalar() | Integer():
            return _number_encoder(kind)
        case Array() | Vector():
            return _sequence_encoder(kind)
        case Struct():
            return _struct_encoder(kind)
        case TensorMapType():
            return _encode_tensor_map
        case Opaque():
            return _opaque_encoder(kind)


def own_bytes(value: Any) -> bytes | None:
    """The bytes of a host value that has a width of its own."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject or value.dtype.kind in "SU":
            return None
        return np.asarray(value, value.dtype.newbyteorder("=") if not value.dtype.isnative else None).tobytes()
    return bytes(value) if isinstance(value, (bytes, bytearray, memoryview, *CTYPES_DATA)) else None


def _sized(value: Any, size: int, expected: str) -> bytes:
    data = own_bytes(value)
    if data is None:
        raise Refusal(mention(value), expected)
    if len(data) != size:
        got = f"{mention(value)} ({len(data)} bytes)" if isinstance(value, np.ndarray | np.generic) else mention(value)
        raise Refusal(got, f"{size} bytes")
    return data


def _is_host_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.names is None


def _address(value: Any, kind: Pointer, resolver: Resolver) -> bytes | None:
    address = 0 if value is None else resolver.address(value, kind)
    if address is not None:
        return _ADDRESS.pack(address)
    if _is_host_array(value):
        raise Refusal(mention(value), "an array on the device", "Copy it there with dev.array({name}).")
    return None


def _pointer_encoder(kind: Pointer) -> Encoder:
    if kind.size != _ADDRESS.size:
        return _number_encoder(Integer(kind.size))  # an offset into LDS or scratch

    def encode(value: Any, resolver: Resolver) -> bytes:
        if data := _address(value, kind, resolver):
            return data
        is_address = isinstance(value, ctypes.c_void_p) or scalars.as_integer(value) is not None
        raise Refusal(mention(value), "a device array or None", "Pass an address as rc.ptr(address)." * is_address)

    return encode


def _number_encoder(kind: Scalar | Integer) -> Encoder:
    encode_number = scalars.encoder(kind)
    maybe_pointer = isinstance(kind, Integer) and kind.maybe_pointer

    def encode(value: Any, resolver: Resolver) -> bytes:
        if maybe_pointer and (data := _address(value, _ANY_POINTER, resolver)):
            return data
        return encode_number(value)

    return encode


def _sequence_encoder(kind: Array | Vector) -> Encoder:
    encode_element = encoder(kind.element)
    expected = f"{kind.count} values of type {spell(kind.element)}"

    def encode(value: Any, resolver: Resolver) -> bytes:
        if _is_host_array(value):
            value = list(value)
        elif isinstance(value, Mapping) and isinstance(kind, Vector) and set(value) == set("xyzw"[: kind.count]):
            value = [value[axis] for axis in "xyzw"[: kind.count]]
        elif isinstance(value, np.generic) and value.dtype.kind not in "Vc":
            raise Refusal(mention(value), expected)
        elif not isinstance(value, tuple | list | range):
            return _sized(value, kind.size, expected)
        if len(value) != kind.count:
            raise Refusal(f"{len(value)} values", expected)
        return b"".join([_within(f"[{index}]", encode_element, item, resolver) for index, item in enumerate(value)])

    return encode


def _struct_encoder(kind: Struct) -> Encoder:
    encoders = {field.name: (field.offset, encoder(field.type)) for field in kind.fields}
    required = encoders.keys() - {"pad"}
    listed = ", ".join(name for name in encoders if name in required)

    def encode(value: Any, resolver: Resolver) -> bytes:
        if not isinstance(value, Mapping):
            return _sized(value, kind.size, f"a dict of its fields, or a ctypes or NumPy struct of {kind.size} bytes")
        if not required <= value.keys() <= encoders.keys():
            unknown = [f"the unknown field {name!r}" for name in value if name not in encoders]
            missing = [f"no {name!r}" for name in encoders if name in required and name not in value]
            raise Refusal(f"a dict with {' and '.join(unknown + missing)}", f"the fields {listed}")
        packed = bytearray(kind.size)
        for name, item in value.items():
            offset, encode_field = encoders[name]
            data = _within(f".{name}", encode_field, item, resolver)
            packed[offset : offset + len(data)] = data
        return bytes(packed)

    return encode


def _within(step: str, encode: Encoder, value: Any, resolver: Resolver) -> bytes:
    try:
        return encode(value, resolver)
    except Refusal as refusal:
        refusal.path = step + refusal.path
        raise


def _encode_tensor_map(value: Any, resolver: Resolver) -> bytes:
    expected = "a tensor map, from rc.tensor_map or rc.im2col_map"
    if _is_host_array(value):
        raise Refusal(mention(value), expected)
    return resolver.tensor_map(value) or _sized(value, TensorMapType().size, expected)


def _opaque_encoder(kind: Opaque) -> Encoder:
    size = kind.size
    examples = {
        1: "np.int8(1)",
        2: "np.float16(1)",
        4: "np.int32(1) or np.float32(1)",
        8: "np.int64(1) or np.float64(1)",
    }
    advice = (
        f"The object gives only its size. Pass {examples.get(size, 'a ctypes or NumPy struct')}, "
        "or give module.kernel a prototype."
    )

    def encode(value: Any, resolver: Resolver) -> bytes:
        if size == _ADDRESS.size and (data := _address(value, _ANY_POINTER, resolver)):
            return data
        if size == TensorMapType().size and (data := resolver.tensor_map(value)):
            return data
        if own_bytes(value) is None:
            raise Refusal(mention(value), f"a value that is {size} bytes wide", advice)
        return _sized(value, size, "")

    return encode

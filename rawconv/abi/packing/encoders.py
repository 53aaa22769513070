"""For each type, a function that checks a value and gives its bytes."""

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from rawconv.abi import host_structs, specialisation
from rawconv.abi.comparison import first_difference
from rawconv.abi.packing import scalars
from rawconv.abi.packing.refusal import Refusal, mention
from rawconv.abi.packing.shorthand import own_bytes, required_fields, spelled_out
from rawconv.abi.signature import Param
from rawconv.abi.spelling import spell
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
)
from rawconv.errors import ArgumentError

_ADDRESS = struct.Struct("<Q")
_ANY_POINTER = Pointer()
_MOST_FAULTS = 6


class Resolver(Protocol):
    """Knows the values that live on a device. Each method gives None for any other, and may raise a Refusal."""

    def address(self, value: Any, kind: Pointer) -> int | None: ...

    def tensor_map(self, value: Any) -> bytes | None: ...


Encoder = Callable[[Any, Resolver], bytes]


def parameter_encoder(param: Param) -> Encoder:
    encode = encoder(param.type)
    if param.type_source in ("debug information", "Triton") and not isinstance(param.type, Array | Vector | Opaque):
        encode = _or_as_bits(encode, param)
    return _specialised(encode, param) if param.multiple_of > 1 or param.largest_array else encode


def _or_as_bits(encode: Encoder, param: Param) -> Encoder:
    """A caller who was told only the size passes bits, and that works the same on a build that tells more."""
    kind = param.type
    raw: tuple[type, ...] = (bytes, bytearray, memoryview)
    if isinstance(kind, Pointer):
        raw += (np.uint64, np.int64, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int64)
    elif isinstance(kind, Scalar) and "float" not in kind.dtype and not kind.dtype.startswith("complex"):
        raw += (np.integer,)
    elif isinstance(kind, Scalar) and kind.size < 4:
        raw += (np.unsignedinteger,)

    def encode_either(value: Any, resolver: Resolver) -> bytes:
        data = own_bytes(value) if isinstance(value, raw) else None
        return data if data is not None and len(data) == param.size else encode(value, resolver)

    return encode_either


def _specialised(encode: Encoder, param: Param) -> Encoder:
    advice = "Compile it for this value too, or with do_not_specialize."

    def encode_checked(value: Any, resolver: Resolver) -> bytes:
        data = encode(value, resolver)
        if got := specialisation.offence(param, data):
            raise Refusal(got, specialisation.requirement(param), advice)
        if param.largest_array and (size := getattr(value, "nbytes", 0)) > param.largest_array:
            expected = f"at most {param.largest_array}, which Triton specialised the kernel for"
            raise Refusal(f"an array of {size} bytes", expected, advice)
        return data

    return encode_checked


def encoder(kind: Type) -> Encoder:
    """A function from a value to exactly `kind.size` bytes."""
    match kind:
        case Pointer():
            return _pointer_encoder(kind)
        case Scalar() | Integer():
            return _number_encoder(kind)
        case BitField():
            return _bit_field_encoder(kind)
        case Array() | Vector():
            return _or_tensor_map(_sequence_encoder(kind), kind)
        case Struct():
            return _or_tensor_map(_when_needed(functools.partial(_struct_encoder, kind)), kind)
        case TensorMapType():
            return _encode_tensor_map
        case Opaque():
            return _opaque_encoder(kind)


def _or_tensor_map(encode: Encoder, kind: Type) -> Encoder:
    """Code that avoids cuda.h declares a tensor map as its own struct or array of that size."""
    if kind.size != TensorMapType().size:
        return encode
    return lambda value, resolver: resolver.tensor_map(value) or encode(value, resolver)


def _when_needed(make: Callable[[], Encoder]) -> Encoder:
    """Most launches take the generated path, and a first one should not wait for encoders that it never calls."""
    made = functools.cache(make)
    return lambda value, resolver: made()(value, resolver)


def _sized(value: Any, size: int, expected: str) -> bytes:
    data = own_bytes(value)
    if data is None:
        raise Refusal(mention(value), expected)
    if len(data) != size:
        got = f"{mention(value)} ({len(data)} bytes)" if isinstance(value, np.ndarray | np.generic) else mention(value)
        raise Refusal(got, f"{size} bytes")
    return data


def _whole_encoder(kind: Struct | Array | Vector, expected: str) -> Callable[[Any], bytes]:
    """For a value that is packed already. Each ctypes class or dtype has its fields compared once."""
    approved: set[object] = set()

    def encode(value: Any) -> bytes:
        data = _sized(value, kind.size, expected)
        key = getattr(value, "dtype", type(value))
        if key not in approved:
            _check_fields(value, kind)
            approved.add(key)
        return data

    return encode


def _check_fields(value: Any, kind: Type) -> None:
    subject = "the dtype" if hasattr(value, "dtype") else type(value).__name__
    try:
        given = host_structs.type_of(value)
        difference = given and first_difference(given, kind, subject)
    except ArgumentError as error:
        difference = str(error)
    if difference:
        got = "a NumPy struct" if getattr(getattr(value, "dtype", None), "names", None) else mention(value)
        raise Refusal(got, f"the layout of {spell(kind)}", f"Here {difference}.")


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


def _bit_field_encoder(kind: BitField) -> Encoder:
    encode_number = scalars.encoder(kind.base)
    count = 1 << kind.width
    is_signed = isinstance(kind.base, Integer) or kind.base.dtype.startswith("int")
    lowest = -count // 2 if is_signed else 0
    # Compilers differ on the sign of an enum's or a plain char's bits.
    highest = lowest + count - 1 if type(kind.base) is Scalar else count - 1

    def encode(value: Any, resolver: Resolver) -> bytes:
        number = int.from_bytes(encode_number(value), "little", signed=is_signed)
        if not lowest <= number <= highest:
            raise Refusal(mention(value), f"an integer from {lowest} to {highest}")
        return (number % count << kind.shift).to_bytes(kind.size, "little")

    return encode


def _sequence_encoder(kind: Array | Vector) -> Encoder:
    encode_element = encoder(kind.element)
    expected = f"{kind.count} values of type {spell(kind.element)}"
    encode_whole = _whole_encoder(kind, expected)
    is_complex = isinstance(kind, Vector) and kind.count == 2 and "float" in kind.element.dtype

    def encode(value: Any, resolver: Resolver) -> bytes:
        if _is_host_array(value):
            value = list(value)
        elif isinstance(value, Mapping) and isinstance(kind, Vector) and set(value) == set("xyzw"[: kind.count]):
            value = [value[axis] for axis in "xyzw"[: kind.count]]
        elif is_complex and isinstance(value, complex | np.complexfloating):
            value = [value.real, value.imag]
        elif isinstance(value, np.generic) and value.dtype.kind not in "Vc":
            raise Refusal(mention(value), expected)
        elif not isinstance(value, tuple | list | range):
            return encode_whole(value)
        if value and value[-1] is ... and len(value) <= kind.count + 1:
            value = value[:-1]
        elif len(value) != kind.count:
            advice = "To zero the rest, end with an ellipsis: (1, 2, ...)." * (
                isinstance(kind, Array) and len(value) < kind.count - 1
            )
            raise Refusal(f"{len(value)} values", expected, advice)
        parts = [_within(f"[{index}]", encode_element, item, resolver) for index, item in enumerate(value)]
        return b"".join(parts).ljust(kind.size, b"\0")

    return encode


def _struct_encoder(kind: Struct) -> Encoder:
    whole = kind.whole or kind
    fields = {
        field.name: (field.offset, encoder(field.type), isinstance(field.type, BitField)) for field in whole.fields
    }
    required = set(required_fields(kind))
    expected = f"a dict of its fields, or a ctypes or NumPy struct of {whole.size} bytes"
    encode_whole, encode_part = _whole_encoder(whole, expected), _whole_encoder(kind, expected)
    encode_opaque = _opaque_encoder(Opaque(kind.size))
    holds_pointer = any(isinstance(field.type, Pointer) for field in whole.fields)
    has_shorthand = len(required) == 1 or bool(kind.items)

    def encode(value: Any, resolver: Resolver) -> bytes:
        if has_shorthand:
            value = spelled_out(value, kind)
        if not isinstance(value, Mapping):
            data = own_bytes(value)
            if data is None and whole.alternatives and holds_pointer:
                return encode_opaque(value, resolver)
            return encode_part(value) if data and len(data) == kind.size else encode_whole(value)[: kind.size]
        if whole.alternatives or not required <= value.keys() <= fields.keys():
            value = _checked_names(whole, required, value)
        packed = bytearray(whole.size)
        for name, item in value.items():
            offset, encode_field, is_bit_field = fields[name]
            data = _within(f".{name}", encode_field, item, resolver)
            if is_bit_field:
                data = bytes(map(operator.or_, data, packed[offset : offset + len(data)]))
            if any(data):  # an empty member may lie on top of another
                packed[offset : offset + len(data)] = data
        return bytes(packed[: kind.size])

    return encode


def _checked_names(struct: Struct, required: set[str], value: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Every field must be given, but only one of those that share their bits. `...: 0` zeroes those left out."""
    if ... in value:
        if scalars.as_integer(value[...]) != 0:
            raise Refusal(f"a dict with {mention(value[...])} for ...", "0, which zeroes the other fields")
        value, required = {name: item for name, item in value.items() if name is not ...}, set()
    names = [field.name for field in struct.fields]
    rivals = {name: sorted(others & value.keys()) for name, others in struct.alternatives.items()}
    for name in value:
        if rivals.get(name):
            raise Refusal(f"a dict with both {name!r} and {rivals[name][0]!r}", "one of them, since they share bytes")
    unknown = [f"the unknown field {name!r}" for name in value if name not in names]
    missing = [f"no {name!r}" for name in names if name in required and name not in value and not rivals.get(name)]
    if not unknown and not missing:
        return value
    faults = unknown + missing
    more = f" and {len(faults) - _MOST_FAULTS} more like these" * (len(faults) > _MOST_FAULTS)
    listed = ", ".join(name for name in names if name in required or not required)
    advice = "To zero all that are left out, add the item ...: 0." * (len(missing) > 1)
    raise Refusal(f"a dict with {' and '.join(faults[:_MOST_FAULTS])}{more}", f"the fields {listed}", advice)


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
        "or give module.kernel a prototype or a header."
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

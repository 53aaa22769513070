"""Python and NumPy numbers as the bytes of a C scalar."""

import numbers
import operator
import struct
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from rawconv.abi.packing.refusal import Refusal, mention
from rawconv.abi.types import Enumeration, Integer, Scalar
from rawconv.numerics import dtypes
from rawconv.numerics.rounding import round_number
from rawconv.numerics.types import BY_NUMPY

_FLOAT_FORMATS = {row.numpy: row for row in BY_NUMPY.values() if row.is_float and row.bits >= 8 and row.name != "e8m0"}
_FLOAT_CODES = {"float64": "d", "float32": "f", "float16": "e"}
_SIGNED_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}


def struct_code(kind: Scalar | Integer) -> str | None:
    """The `struct` code that packs a plain int, float or bool of this type rightly or raises, if there is one."""
    if isinstance(kind, Integer) or kind.dtype.startswith("int"):
        return _SIGNED_CODES.get(kind.size)
    if kind.dtype.startswith("uint"):
        return _SIGNED_CODES.get(kind.size, "").upper() or None
    return "?" if kind.dtype == "bool" else _FLOAT_CODES.get(kind.dtype)


def encoder(kind: Scalar | Integer) -> Callable[[Any], bytes]:
    if isinstance(kind, Integer):
        bits = 8 * kind.size
        return _integer_encoder(kind.size, -(2 ** (bits - 1)), 2**bits - 1)
    if isinstance(kind, Enumeration):
        return _enumeration_encoder(kind)
    if kind.dtype == "bool":
        return _encode_bool
    if kind.dtype.startswith("complex"):
        return _complex_encoder(kind)
    if kind.dtype in _FLOAT_FORMATS:
        return _float_encoder(kind.dtype)
    if dtypes.is_integer(kind.dtype):
        count = 2 ** (8 * kind.size)
        lowest = 0 if kind.dtype.startswith("u") else -count // 2
        return _integer_encoder(kind.size, lowest, lowest + count - 1)
    return _exact_encoder(kind.dtype)


def _unwrap(value: Any) -> Any:
    """A ctypes scalar or a host array of no dimensions, as the number that it holds."""
    if isinstance(value, np.ndarray) and not value.ndim:
        return value[()]
    code = getattr(type(value), "_type_", None)
    return value.value if isinstance(code, str) and code in "?bBhHiIlLqQfd" else value


def as_integer(value: Any) -> int | None:
    if type(value) is int:
        return value
    if isinstance(value, np.integer) and not isinstance(value, np.timedelta64):
        return int(value)
    value = _unwrap(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, np.timedelta64):
        return operator.index(value)
    if isinstance(value, np.generic) and (isinstance(value, np.bool_) or dtypes.is_integer(value.dtype)):
        return int(value.item())
    return None


def _as_real(value: Any) -> float | int | Fraction | None:
    if type(value) is float:
        return value
    value = _unwrap(value)
    if isinstance(value, np.longdouble) and np.isfinite(value) and value:
        return Fraction(*value.as_integer_ratio())
    if isinstance(value, float) or (isinstance(value, np.generic) and dtypes.is_float(value.dtype)):
        return float(value)
    return value if isinstance(value, Fraction) else as_integer(value)


def _integer_encoder(size: int, lowest: int, highest: int) -> Callable[[Any], bytes]:
    def encode(value: Any) -> bytes:
        number = as_integer(value)
        if number is None:
            advice = "" if _as_real(value) is None else "Round it yourself, with int() or //."
            raise Refusal(mention(value), "an integer", advice)
        if not lowest <= number <= highest:
            raise Refusal(mention(number), f"an integer from {lowest} to {highest}")
        return number.to_bytes(size, "little", signed=number < 0)

    return encode


def _enumeration_encoder(kind: Enumeration) -> Callable[[Any], bytes]:
    encode_number, values = encoder(Integer(kind.size)), dict(kind.members)  # nvcc does not record an enum's sign

    def encode(value: Any) -> bytes:
        if isinstance(value, str) and value not in values:
            raise Refusal(mention(value), f"an integer, or one of {', '.join(values)}")
        return encode_number(values[value] if isinstance(value, str) else value)

    return encode


def _complex_encoder(kind: Scalar) -> Callable[[Any], bytes]:
    encode_part = encoder(Scalar(f"float{4 * kind.size}", kind.size // 2))

    def encode(value: Any) -> bytes:
        value = _unwrap(value)
        if isinstance(value, complex | np.complexfloating):
            return encode_part(value.real) + encode_part(value.imag)
        if _as_real(value) is None:
            raise Refusal(mention(value), "a complex number")
        return encode_part(value) + encode_part(0.0)

    return encode


def _encode_bool(value: Any) -> bytes:
    number = as_integer(value)
    if number not in (0, 1):
        raise Refusal(mention(value), "True or False")
    return b"\1" if number else b"\0"


def _float_encoder(dtype: str) -> Callable[[Any], bytes]:
    pack = struct.Struct(f"<{_FLOAT_CODES[dtype]}").pack if dtype in _FLOAT_CODES else None
    largest = _FLOAT_FORMATS[dtype].largest

    def encode(value: Any) -> bytes:
        if pack and type(value) is float and abs(value) <= largest:
            return pack(value)
        if isinstance(value, np.generic) and dtypes.name_of(value.dtype) == dtype:
            return value.tobytes()  # a NaN keeps its payload
        number = _as_real(value)
        if number is None:
            raise Refusal(mention(value), "a real number")
        rounded = round_number(number, _FLOAT_FORMATS[dtype])
        if pack:
            return pack(rounded)
        if dtype == "bfloat16":
            return struct.pack("<f", rounded)[2:]
        return np.array(rounded, dtypes.resolve(dtype)).tobytes()

    return encode


def _exact_encoder(dtype: str) -> Callable[[Any], bytes]:
    def encode(value: Any) -> bytes:
        value = _unwrap(value)
        if not isinstance(value, np.generic) or dtypes.name_of(value.dtype) != dtype:
            raise Refusal(mention(value), f"a {dtype} scalar")
        return value.tobytes()

    return encode

"""Python and NumPy numbers as the bytes of a C scalar."""

import math
import numbers
import operator
import struct
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from rawconv.abi import dtypes
from rawconv.abi.packing.refusal import Refusal, mention
from rawconv.abi.types import Integer, Scalar


class _FloatFormat(NamedTuple):
    mantissa_bits: int
    smallest_exponent: int  # of a normal number
    largest: float
    saturates: bool = False  # as CUDA's conversions to the 8-bit types do
    has_infinity: bool = True


_FLOAT_FORMATS = {
    "float64": _FloatFormat(52, -1022, float(np.finfo(np.float64).max)),
    "float32": _FloatFormat(23, -126, float(np.finfo(np.float32).max)),
    "float16": _FloatFormat(10, -14, 65504.0),
    "bfloat16": _FloatFormat(7, -126, math.ldexp(2 - 2**-7, 127)),
    "float8_e5m2": _FloatFormat(2, -14, 57344.0, saturates=True),
    "float8_e4m3fn": _FloatFormat(3, -6, 448.0, saturates=True, has_infinity=False),
    "float8_e5m2fnuz": _FloatFormat(2, -15, 57344.0, saturates=True, has_infinity=False),
    "float8_e4m3fnuz": _FloatFormat(3, -7, 240.0, saturates=True, has_infinity=False),
}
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
    if kind.dtype == "bool":
        return _encode_bool
    if kind.dtype in _FLOAT_FORMATS:
        return _float_encoder(kind.dtype)
    if dtypes.is_integer(kind.dtype):
        count = 2 ** (8 * kind.size)
        lowest = 0 if kind.dtype.startswith("u") else -count // 2
        return _integer_encoder(kind.size, lowest, lowest + count - 1)
    return _exact_encoder(kind.dtype)


def round_float(value: float | int | Fraction, dtype: str) -> float:
    """The nearest number of that type, ties to even, in one rounding."""
    layout = _FLOAT_FORMATS[dtype]
    if value == 0 or value != value:
        return float(value)
    sign = -1.0 if value < 0 else 1.0
    magnitude: float | int | Fraction = -value if value < 0 else value
    if magnitude == math.inf:
        return sign * (math.inf if layout.has_infinity else layout.largest)
    overflowed = sign * (layout.largest if layout.saturates else math.inf)
    if magnitude >= 2 * int(layout.largest):
        return overflowed
    if isinstance(value, float):
        step = max(math.frexp(value)[1] - 1, layout.smallest_exponent) - layout.mantissa_bits
        steps = round(math.ldexp(magnitude, -step))
    else:
        exact = Fraction(magnitude)
        exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
        exponent -= exact < Fraction(2) ** exponent
        step = max(exponent, layout.smallest_exponent) - layout.mantissa_bits
        steps = round(exact / Fraction(2) ** step)
    if step > 0 and steps > math.ldexp(layout.largest, -step):
        return overflowed
    return sign * math.ldexp(steps, step)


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
        rounded = round_float(number, dtype)
        if pack:
            return pack(rounded)
        if dtype == "bfloat16":
            return struct.pack("<f", rounded)[2:]
        return np.array(rounded, dtypes.resolve(dtype)).tobytes()

    return encode


def _exact_encoder(dtype: str) -> Callable[[Any], bytes]:
    def encode(value: Any) -> bytes:
        value = _unwrap(value)
        if dtype.startswith("complex") and isinstance(value, numbers.Complex):
            return np.array(value, dtype).tobytes()
        if not isinstance(value, np.generic) or dtypes.name_of(value.dtype) != dtype:
            raise Refusal(mention(value), f"a {dtype} scalar")
        return value.tobytes()

    return encode

"""The table of number types. A new type is a new row."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, eq=False, repr=False)
class NumberType:
    name: str  # as problems, the command line and messages spell it
    numpy: str  # the NumPy or ml_dtypes type that stores it, which is PyTorch's name too
    bits: int  # in memory
    c: str  # in the kernels' sources; empty if they lack it
    ptx: str
    precision: int = 0  # bits of a float's significand, with the hidden one
    min_exponent: int = 0  # of its smallest normal number
    largest: float = 0.0
    _: KW_ONLY
    has_infinity: bool = True
    aliases: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        """Bytes of an element in a NumPy array, where the narrowest types are not packed."""
        return -(-self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.precision > 0

    @property
    def saturates(self) -> bool:
        """Whether GPUs convert too large a number to the largest one, and not to an infinity."""
        return self.bits <= 8

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1.0, self.min_exponent)

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding a normal number to the nearest."""
        return math.ldexp(1.0, -self.precision)


_ROWS = (
    NumberType("fp64", "float64", 64, "f64", "f64", 53, -1022, (2 - 2**-52) * 2.0**1023, aliases=("double",)),
    NumberType("fp32", "float32", 32, "f32", "f32", 24, -126, (2 - 2**-23) * 2.0**127, aliases=("float",)),
    NumberType("tf32", "float32", 32, "f32", "tf32", 11, -126, (2 - 2**-10) * 2.0**127, aliases=("xf32",)),
    NumberType("fp16", "float16", 16, "f16", "f16", 11, -14, 65504.0, aliases=("half",)),
    NumberType("bf16", "bfloat16", 16, "bf16", "bf16", 8, -126, (2 - 2**-7) * 2.0**127, aliases=("bfp16",)),
    NumberType("e4m3", "float8_e4m3fn", 8, "", "e4m3", 4, -6, 448.0, has_infinity=False, aliases=("e4m3fn",)),
    NumberType("e5m2", "float8_e5m2", 8, "", "e5m2", 3, -14, 57344.0),
    NumberType("e4m3fnuz", "float8_e4m3fnuz", 8, "", "", 4, -7, 240.0, has_infinity=False),
    NumberType("e5m2fnuz", "float8_e5m2fnuz", 8, "", "", 3, -15, 57344.0, has_infinity=False),
    NumberType("e8m0", "float8_e8m0fnu", 8, "", "ue8m0", 1, -127, 2.0**127, has_infinity=False),
    NumberType("e2m3", "float6_e2m3fn", 6, "", "e2m3", 4, 0, 7.5, has_infinity=False),
    NumberType("e3m2", "float6_e3m2fn", 6, "", "e3m2", 3, -2, 28.0, has_infinity=False),
    NumberType("e2m1", "float4_e2m1fn", 4, "", "e2m1", 2, 0, 6.0, has_infinity=False, aliases=("fp4",)),
    NumberType("int8", "int8", 8, "i8", "s8"),
    NumberType("int16", "int16", 16, "", "s16"),
    NumberType("int32", "int32", 32, "i32", "s32"),
    NumberType("int64", "int64", 64, "i64", "s64"),
    NumberType("uint8", "uint8", 8, "", "u8"),
    NumberType("uint16", "uint16", 16, "", "u16"),
    NumberType("uint32", "uint32", 32, "", "u32"),
    NumberType("uint64", "uint64", 64, "", "u64"),
)

TYPES = {row.name: row for row in _ROWS}
FLOATS = {row.name: row for row in _ROWS if row.is_float}
BY_PTX = {row.ptx: row for row in _ROWS if row.ptx}
# The first row wins, so that float32 is fp32 and not tf32.
BY_NUMPY = {row.numpy: row for row in reversed(_ROWS)}
_NAMES = {spelling: row.name for row in reversed(_ROWS) for spelling in (row.numpy, row.c, *row.aliases) if spelling}
_NAMES |= {"f2": "fp16", "f4": "fp32"}  # NumPy's short spellings; its f8 and i8 would be mistaken for bits


def type_name(dtype: Any) -> str:
    """Our name for a type, given as a string, a NumPy type or a framework's. Others keep their own name."""
    if isinstance(dtype, str):
        name = dtype.strip().lower()
    elif dtype is float:
        name = "float64"
    else:
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return _NAMES.get(name, name)

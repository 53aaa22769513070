"""Number formats, and rounding float64 to them in one step."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rawconv.problems.fields import NUMPY_NAMES, type_name

Floats = NDArray[np.float64]


class Format(NamedTuple):
    bits: int  # of the significand, the hidden one included
    min_exponent: int  # of the smallest normal number
    max_exponent: int


FORMATS = {
    "fp16": Format(11, -14, 15),
    "bf16": Format(8, -126, 127),
    "tf32": Format(11, -126, 127),
    "fp32": Format(24, -126, 127),
    "float64": Format(53, -1022, 1023),
}


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bf16":
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(NUMPY_NAMES.get(name, name))


def spacing(values: Floats, name: str) -> Floats:
    """The distance between neighbouring numbers of a format, around each value."""
    bits, min_exponent, _ = FORMATS[name]
    _, exponents = np.frexp(np.maximum(np.abs(values), 2.0**min_exponent))
    result: Floats = np.ldexp(1.0, exponents - bits)
    return result


def round_to(values: Any, dtype: Any, rounding: str = "even") -> NDArray[Any]:
    """Round once. Integers saturate, take NaN to 0, and round ties to even or "away" from zero."""
    name = type_name(dtype)
    wide = np.asarray(values, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        if name == "bf16":
            # ml_dtypes goes through float32, which would round twice.
            step = spacing(wide, name)
            wide = np.rint(wide / step) * step
        elif name not in FORMATS:
            limits = np.iinfo(name)
            wide = np.clip(np.nan_to_num(wide), limits.min, limits.max)
            whole = np.trunc(wide)
            wide = whole + np.trunc(2 * (wide - whole)) if rounding == "away" else np.rint(wide)
        return np.asarray(wide).astype(numpy_dtype(name))

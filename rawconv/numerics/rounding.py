"""Rounding to any number type in one step, as the GPUs' conversions do.

Modes have PTX's names: to the nearest with ties to even (rn) or away from zero (rna), toward zero (rz), down (rm) and
up (rp). NumPy and ml_dtypes only store the results: they round float64 twice, and overflow fp8 to NaN.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.numerics import dtypes
from rawconv.numerics.types import FLOATS, NumberType, type_name

Floats = NDArray[np.float64]
Array = NDArray[Any]


def _ties_away(values: Array) -> Array:
    whole = np.trunc(values)
    return np.where(np.abs(values - whole) >= 0.5, whole + np.sign(values), whole)


TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rna": _ties_away,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
}
_MODES = {"even": "rn", "away": "rna"}


def spacing(values: Floats, name: str) -> Floats:
    """The distance between neighbouring numbers of a float type, around each value."""
    form = FLOATS[name]
    _, exponents = np.frexp(np.maximum(np.abs(values), form.smallest_normal))
    result: Floats = np.ldexp(1.0, exponents - form.precision)
    return result


def rounded(
    values: Any, form: NumberType, mode: str = "rn", *, saturate: bool | None = None, flush: bool = False
) -> Floats:
    """The numbers of a float type that the values round to, as float64.

    `saturate` takes what is too large, infinities too, to the largest number. Types of 8 bits and fewer do so unless
    told not to; then those with no infinity give NaN. `flush` gives zero for a result that is subnormal when rounded to
    full precision, even where it would round up to a normal one.
    """
    wide = np.asarray(values, np.float64)
    if form.saturates if saturate is None else saturate:
        wide = np.clip(wide, -form.largest, form.largest)
    with np.errstate(over="ignore", invalid="ignore"):
        exponent = np.maximum(np.frexp(wide)[1] - 1, form.min_exponent - flush) - (form.precision - 1)
        result: Floats = np.ldexp(TO_INTEGER[mode](np.ldexp(wide, -exponent)), exponent)
    if (too_large := np.abs(result) > form.largest).any():
        beyond = np.inf if form.has_infinity else np.nan
        stops = np.isfinite(wide) & np.where(wide > 0, mode in ("rz", "rm"), mode in ("rz", "rp"))
        result = np.where(too_large, np.copysign(np.where(stops, form.largest, beyond), wide), result)
    return flushed(result, form) if flush else result


def flushed(values: Array, form: NumberType) -> Array:
    """Subnormal numbers to zeros of the same sign."""
    tiny = np.abs(values) < form.smallest_normal
    return np.where(tiny, np.copysign(0, values), values) if tiny.any() else values


def round_to(values: Any, dtype: Any, rounding: str = "even", *, saturate: bool | None = None) -> Array:
    """An array of that type. `rounding` is "even", "away" or a mode. Integers saturate, and take NaN to 0."""
    name, mode = type_name(dtype), _MODES.get(rounding, rounding)
    wide = np.asarray(values, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        if name not in FLOATS:
            limits = np.iinfo(name)
            wide = TO_INTEGER[mode](np.clip(np.nan_to_num(wide), limits.min, limits.max))
            if limits.bits == 64:  # whose largest number float64 lacks
                return np.where(wide >= float(limits.max), limits.max, np.asarray(wide).astype(name))
        elif name == "e8m0":  # a scale: no sign, and no zero
            wide = rounded(
                np.maximum(np.abs(wide), FLOATS[name].smallest_normal), FLOATS[name], mode, saturate=saturate
            )
        elif name not in ("fp16", "fp32", "fp64") or mode != "rn" or saturate:
            if FLOATS[name].bits < 8:  # these have no NaN, and cvt gives their largest number for one
                wide = np.where(np.isnan(wide), FLOATS[name].largest, wide)
            wide = rounded(wide, FLOATS[name], mode, saturate=saturate)
        return np.asarray(wide).astype(dtypes.resolve(name))


def encode(values: Any, form: NumberType, mode: str = "rn", *, saturate: bool | None = None) -> Array:
    """The bits of the rounded values, as unsigned integers."""
    return round_to(values, form.name, mode, saturate=saturate).view(f"u{form.size}")


def decode(bits: Array, form: NumberType) -> Array:
    """What unsigned integers stand for in a float type, as float32, or float64 for fp64."""
    if form.bits <= 16:
        return np.asarray(_every_value(form).take(bits, mode="wrap"))
    if form.name == "tf32":  # matrix cores ignore the low bits
        bits = bits & np.uint32(0xFFFFE000)
    return bits.view(form.numpy)


@functools.cache
def _every_value(form: NumberType) -> Array:
    """Looking a small float up is quicker than NumPy's conversion."""
    if form.name == "bf16":
        return (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        return np.arange(1 << form.bits, dtype=f"u{form.size}").view(dtypes.resolve(form.name)).astype(np.float32)


def round_number(value: float | int | Fraction, form: NumberType) -> float:
    """The nearest number of a float type to one of any size and precision. An infinity stays, if the type has one."""
    if value == 0 or value != value:
        return float(value)
    sign = -1.0 if value < 0 else 1.0
    magnitude: float | int | Fraction = -value if value < 0 else value
    if magnitude == math.inf:
        return sign * (math.inf if form.has_infinity else form.largest)
    overflowed = sign * (form.largest if form.saturates else math.inf)
    if magnitude >= 2 * int(form.largest):
        return overflowed
    if isinstance(value, float):
        step = max(math.frexp(value)[1] - 1, form.min_exponent) - (form.precision - 1)
        steps = round(math.ldexp(magnitude, -step))
    else:
        exact = Fraction(magnitude)
        exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
        exponent -= exact < Fraction(2) ** exponent
        step = max(exponent, form.min_exponent) - (form.precision - 1)
        steps = round(exact / Fraction(2) ** step)
    if step > form.max_exponent - form.precision and steps > math.ldexp(form.largest, -step):
        return overflowed
    return sign * math.ldexp(steps, step)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def to_odd(nearest: Array, error: Array) -> Array:
    """From a float64 rounded to nearest, and the sign of what was lost, to the neighbour whose last bit is set.

    Rounding that to a narrower type gives what one rounding of the exact number would.
    """
    bits = nearest.view(np.int64)
    needs_step = (np.abs(error) > 0) & (bits & 1 == 0)
    step = np.where((error > 0) == (nearest > 0), 1, -1)
    result: Array = (bits + step * needs_step).view(np.float64)
    return result


def odd_sum(a: Array, b: Array, mode: str = "rn") -> Array:
    """The float64 sum rounded to odd, with the sign that `mode` gives an exact zero."""
    total = to_odd(*two_sum(a, b))
    return np.where(total == 0, -(-a - b), total) if mode == "rm" else total

"""What happens to a sum on its way out, with its error carried along."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.numerics.rounding import Floats, odd_sum, round_to, spacing
from rawconv.numerics.types import FLOATS
from rawconv.reference.sums import Estimate

Channels = slice | NDArray[np.int64]

_FP32_ULP = 2.0**-23
_FUNCTION_ERROR = 2.0**-20  # of a device's exp or erf and the arithmetic around it, relative to the argument
_TIE = 2.0**-10
_STEEPEST_SLOPE = 1.13  # GELU's; SiLU's is 1.10

_erfc = np.frompyfunc(math.erfc, 1, 1)


def silu(values: Floats) -> Floats:
    return np.asarray(values / (1 + np.exp(-values)))


def gelu(values: Floats) -> Floats:
    return values * np.asarray(_erfc(-values / math.sqrt(2)), np.float64) / 2


@dataclass(frozen=True)
class Epilogue:
    """round(output_op(activation(sum * scale + bias + residual)))."""

    out_dtype: str
    rounding: str = "even"
    scale: Floats | None = None
    bias: Floats | None = None
    activation: str | None = None
    output_op: Callable[[Any], Any] | None = None
    residual: NDArray[Any] | None = None  # (positions, channels)
    fused: bool = False  # the sums are certain, and meet the scale and the bias in one fp32 multiply-add

    def apply(self, sums: Estimate, positions: NDArray[np.int64], channels: Channels) -> tuple[NDArray[Any], Estimate]:
        """The rounded values and their estimate, from sums of shape (positions, channels)."""
        residual = None if self.residual is None else self.residual[positions, channels].astype(float)
        if self.fused and self.out_dtype != "fp64":
            result = Estimate.certain(self._multiply_add(sums.value, channels, residual))
        else:
            result = self._scale_and_bias(sums, channels)
            if residual is not None:
                result = _in_fp32(result)
                result = _in_fp32(result._replace(value=result.value + residual))
        result = self._activate(result)
        if self.output_op is not None:
            result = _through(self.output_op, result)
        if self.out_dtype in FLOATS:
            return round_float(result, self.out_dtype)
        return round_integer(result, self.out_dtype, self.rounding)

    def _multiply_add(self, sums: Floats, channels: Channels, residual: Floats | None) -> Floats:
        value = sums if self.scale is None else sums * self.scale[channels]
        for addend in (None if self.bias is None else self.bias[channels], residual):
            value = value if addend is None else odd_sum(value, addend)
            value = value.astype(np.float32).astype(np.float64)
        return value

    def _scale_and_bias(self, sums: Estimate, channels: Channels) -> Estimate:
        stays_integer = self.out_dtype == "int32" and self.activation in (None, "relu") and self.output_op is None
        if self.scale is None and self.bias is None:
            return sums if stays_integer or self.out_dtype != "fp32" else _in_fp32(sums)
        if self.scale is None and self.bias is not None and stays_integer:
            bias = self.bias[channels]  # a kernel may round it before adding, which matters only at a tie
            return Estimate(sums.value + bias, sums.bound + _TIE * (bias % 1 == 0.5), sums.rms)
        result = _in_fp32(sums)
        if self.scale is not None:
            scale = self.scale[channels]
            result = _in_fp32(Estimate(result.value * scale, result.bound * abs(scale), result.rms * abs(scale)))
        if self.bias is not None:
            result = _in_fp32(result._replace(value=result.value + self.bias[channels]))
        return result

    def _activate(self, before: Estimate) -> Estimate:
        value, bound, rms = before
        if self.activation is None:
            return before
        if self.activation == "relu":
            clipped = (value + bound < 0) | (value == -np.inf)
            return Estimate(np.maximum(value, 0), np.where(clipped, 0, bound), np.where(clipped, 0, rms))
        own_error = _FUNCTION_ERROR * np.abs(value)
        after = silu(value) if self.activation == "silu" else gelu(value)
        return Estimate(after, _STEEPEST_SLOPE * bound + own_error, _STEEPEST_SLOPE * rms + own_error / 2)


def round_integer(result: Estimate, name: str, rounding: str = "even") -> tuple[NDArray[Any], Estimate]:
    value, bound, rms = result
    bound = np.where(np.isfinite(value), bound, 0)
    lowest, rounded, highest = (round_to(edge, name, rounding) for edge in (value - bound, value, value + bound))
    limits = np.iinfo(name)
    value = np.clip(np.nan_to_num(value), limits.min, limits.max)
    certain = lowest == highest
    rms = np.where(certain, np.abs(rounded - value), rms + 0.5)
    return rounded, Estimate(value, np.where(certain, 0, bound + 0.5), rms)


def round_float(result: Estimate, name: str) -> tuple[NDArray[Any], Estimate]:
    """The values in a float type, and their estimate as an `Expected` has it."""
    value, bound, rms = result
    if FLOATS[name].saturates:
        value = np.clip(value, -FLOATS[name].largest, FLOATS[name].largest)
    rounded = round_to(value, name)
    step = spacing(np.abs(value) + bound, name)
    certain = bound == 0
    bound, rms = bound + step / 2, np.sqrt(rms * rms + step * step / 12)
    if certain.any():
        bound[certain] = 0
        rms[certain] = np.abs(rounded[certain].astype(np.float64) - value[certain])
    bound[~np.isfinite(value) | np.isnan(bound)] = np.inf
    rms[~np.isfinite(rms)] = 0
    return rounded, Estimate(value, bound, rms)


def _in_fp32(result: Estimate) -> Estimate:
    """Allow for one rounding to fp32, except of a value that is certain and fits."""
    value, bound, rms = result
    fits = (bound == 0) & (value.astype(np.float32) == value)
    error = np.where(fits, 0, _FP32_ULP * np.abs(value))
    return Estimate(value, bound + error, rms + error / 4)


def _through(function: Callable[[Any], Any], before: Estimate) -> Estimate:
    """Carry an error through a user's function, by trying both ends of its range."""
    value = np.asarray(function(before.value), np.float64)
    own_error = _FUNCTION_ERROR * (np.abs(value) + np.abs(before.value))

    def spread(error: Floats) -> Floats:
        error = error + _FP32_ULP * np.abs(before.value)
        below, above = (np.abs(function(before.value + sign * error) - value) for sign in (-1, 1))
        result: Floats = np.nan_to_num(np.fmax(below, above)) + own_error
        return result

    return Estimate(value, spread(before.bound), spread(before.rms))

"""Sums of products through BLAS, and how far a kernel's arithmetic can take it from them."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rawconv.numerics.rounding import Floats
from rawconv.numerics.types import FLOATS, NumberType, type_name
from rawconv.problems import fields

# Tensor cores align the products to the largest and truncate, which costs up to four unit roundoffs a product.
_ROUNDOFFS_PER_PRODUCT = 4
# fp32 may be formed from three tf32 products, which costs as much as a few more additions.
_EXTRA_PRODUCTS = 4
_TF32_BOUND, _TF32_RMS = 2.0**-9, 2.0**-10  # of one product, when both operands are truncated
_TF32_INTEGERS = 2.0**11
_STRETCHES = 8  # of a row, after each of which its running sum is looked at

_SUMS: dict[str, NumberType] = {name: FLOATS[name] for name in ("fp16", "bf16", "fp32", "fp64")}
_SUMS["fp22"] = dataclasses.replace(FLOATS["fp32"], name="fp22", precision=14)  # in the fp8 cores of Ada and Hopper


class Estimate(NamedTuple):
    """Values, with the bound on their error and its typical size."""

    value: Floats
    bound: Floats
    rms: Floats

    @classmethod
    def certain(cls, value: Floats) -> "Estimate":
        return cls(value, np.zeros_like(value), np.zeros_like(value))


@dataclass(frozen=True)
class Arithmetic:
    """How a kernel multiplies and adds."""

    math: str
    accumulate: str = "fp32"
    operand_error: float = 0.0  # relative, where operands come out of a user's expression
    exact_on_integers: bool = True
    flushes_operands: bool = False  # subnormal ones may count as zero


def sums_type(accumulate: Any, math_type: str, usual: str = "fp32") -> str:
    """What the keyword `accumulate` asks for."""
    if math_type == "int8":
        return fields.choice("accumulate for int8", type_name(accumulate or "int32"), ("int32",))
    name = type_name(accumulate or ("fp64" if math_type == "fp64" else usual))
    return fields.choice("accumulate", name, _SUMS)


class Weights:
    """A block of weights, (groups, channels, taps, inputs), with what every block of rows needs of it."""

    def __init__(self, block: NDArray[Any]) -> None:
        wide = block.astype(np.float64, order="C")
        groups, channels = wide.shape[:2]
        self.values = wide.reshape(groups, channels, -1).transpose(0, 2, 1)
        self.magnitudes = np.abs(self.values)
        self.squares = np.square(self.values)
        self.largest = float(self.magnitudes.max())
        self.integral = _integral(wide)
        # The largest running sum, whether a kernel walks taps or inputs in its outer loop.
        running = [np.abs(wide.sum(axis).cumsum(-1)).max(-1) for axis in (2, 3)]
        self.swing = np.maximum(*running)[:, np.newaxis, :]
        self.mean = np.abs(self.values.mean(1, keepdims=True))


def _integral(values: Floats) -> bool:
    glimpse = values.reshape(-1)[:1024] if values.flags.c_contiguous else values[0, 0]
    return all(np.array_equal(part, np.rint(part), equal_nan=True) for part in (glimpse, values))


def sum_products(rows: Floats, weights: Weights, arithmetic: Arithmetic) -> Estimate:
    """rows (groups, positions, depth) times weights, as (groups, positions, channels). Overwrites `rows`."""
    total = rows @ weights.values
    if arithmetic.math == "int8":
        return Estimate.certain(total)

    depth = rows.shape[-1]
    integral = arithmetic.exact_on_integers and weights.integral and _integral(rows)
    running = np.abs(np.add.reduceat(rows, range(0, depth, -(-depth // _STRETCHES)), -1).cumsum(-1))
    swing = np.maximum(running[..., -1:] / depth * weights.swing, running.max(-1, keepdims=True) * weights.mean)
    np.abs(rows, out=rows)
    exact_below = _exact_below(float(np.fmax.reduce(rows, None)), weights.largest, arithmetic) if integral else 0.0
    if arithmetic.operand_error:
        rows += rows.mean(-1, keepdims=True)  # cancellation inside an expression leaves an absolute error
    magnitude = rows @ weights.magnitudes
    flushed = _flushed(rows, weights, FLOATS[arithmetic.math]) if arithmetic.flushes_operands else None
    norm = np.sqrt(np.square(rows, out=rows) @ weights.squares)

    drift = drift_of(total, swing, norm)
    bound, rms = summation_error(total, magnitude, norm, drift, depth, arithmetic.accumulate)
    if flushed is not None:
        bound, rms = bound + flushed, rms + flushed
    tf32 = arithmetic.math == "tf32"
    if relative := arithmetic.operand_error + tf32 * _TF32_BOUND:
        bound += relative * magnitude
        rms += (arithmetic.operand_error + tf32 * _TF32_RMS) * (norm + drift)

    exact = magnitude <= exact_below
    bound[exact] = 0
    return Estimate(total, bound, np.minimum(rms, bound))


def _flushed(sizes: Floats, weights: Weights, form: NumberType) -> Floats:
    """The sum of the magnitudes of the products that have a subnormal factor."""
    left, right = (np.where(side < form.smallest_normal, side, 0) for side in (sizes, weights.magnitudes))
    lost: Floats = np.nan_to_num(left @ weights.magnitudes + sizes @ right)
    return lost


def drift_of(total: Floats, swing: Floats, norm: Floats) -> Floats:
    """Running sums wander about `norm`, and on one-signed or sorted data they drift beyond it."""
    drift: Floats = np.maximum(np.maximum(np.abs(total), swing) - 2 * norm, 0)
    return drift


def summation_error(
    total: Floats, magnitude: Floats, norm: Floats, drift: Floats, depth: int, sums: str
) -> tuple[Floats, Floats]:
    """The bound and the RMS model for matrix cores, from the products' sum, sum of sizes and root sum of squares."""
    form = _SUMS[sums]
    # fp32 sums may flush subnormals to zero; narrower ones underflow gradually.
    underflow = depth * 2.0 ** (form.min_exponent - (form.precision if sums == "fp16" else 0))
    bound = magnitude * ((depth + _EXTRA_PRODUCTS) * _ROUNDOFFS_PER_PRODUCT * form.roundoff) + underflow
    # Rounding to nearest adds errors as a random walk; truncation adds them all in one direction, so in proportion to
    # the depth. fp8 cores cut each product toward its own zero, and their running sum only when it grows.
    walk = math.sqrt(depth) + 2 * _EXTRA_PRODUCTS
    wandering, drifting = (walk / 2, walk + depth / 2) if sums == "fp22" else (walk + depth / 6, walk + depth / 4)
    # One huge product hides a drift within `norm`, and the others are all cut to its last place.
    hidden = norm * np.square(total / (magnitude + underflow)) * (depth / 4)
    return bound, form.roundoff * (norm * wandering + drift * drifting + hidden) + underflow


def _exact_below(largest_x: float, largest_w: float, arithmetic: Arithmetic) -> float:
    """The sum of magnitudes up to which integer operands give the same bits in any order."""
    limit = 2.0 ** _SUMS[arithmetic.accumulate].precision
    if arithmetic.operand_error and arithmetic.math in ("fp32", "fp64"):
        return 0.0  # the device's functions may miss an integer by an ulp
    if arithmetic.math == "tf32" and max(largest_x, largest_w) > _TF32_INTEGERS:
        return min(limit, _TF32_INTEGERS)
    if arithmetic.math == "fp32" and (min(largest_x, largest_w) > _TF32_INTEGERS or max(largest_x, largest_w) > 2**22):
        return min(limit, _TF32_INTEGERS**2)
    return limit

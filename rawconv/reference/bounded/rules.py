"""How each operation passes on its operands' errors, and what it adds when done in a kernel's working type."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rawconv.numerics.rounding import Floats, rounded, spacing
from rawconv.numerics.types import NumberType
from rawconv.reference.sums import drift_of, summation_error

# An operation's own error, in unit roundoffs. Each leaves room for a rounded constant, or for a compiler's reordering.
_BASIC = 2
_APPROXIMATE = 8  # a GPU's fast division, square root and exponential
_TYPICAL_SHARE = 0.3  # of those limits, as an RMS
# Errors are added as independent, but equal terms are rounded alike. This much of that case is allowed for.
_COHERENCE = 0.6
_RMS_OF_ROUNDING = 0.425  # in unit roundoffs, where the significands are spread evenly on a log scale
_INSTRUCTION_DEPTH = 16
_DRIFT_OF_EQUAL_TERMS = 0.2  # unit roundoffs of the sum for each term: over half of the most that they can drift
_PAIRED_TERMS = 128
_LIKELY = 6  # RMS errors, within which a kernel may well fall on the other side of a step

Axes = int | tuple[int, ...] | None


class Number(NamedTuple):
    """Arrays of one shape: the exact value, the bound on a kernel's error, and the square of its typical error."""

    value: Floats
    bound: Floats
    variance: Floats

    @classmethod
    def exact(cls, value: Any) -> "Number":
        zeros = np.broadcast_to(0.0, np.shape(value))
        return cls(np.asarray(value, np.float64), zeros, zeros)

    @property
    def is_exact(self) -> bool:
        """Cheap, so true only for those that `exact` made."""
        return not any(self.bound.strides) and not self.bound.flat[:1].any()

    def rearranged(self, function: Callable[[Floats], Any]) -> "Number":
        return Number.exact(function(self.value)) if self.is_exact else Number(*map(np.asarray, map(function, self)))


def _number(value: Any, bound: Any, variance: Any) -> Number:
    """Infinities and NaNs carry no error, so that a mask of minus infinity gives an exact zero after `exp`."""
    if not (finite := np.isfinite(value)).all():
        bound, variance = np.where(finite, bound, 0), np.where(finite, variance, 0)
    return Number(np.asarray(value), *(np.broadcast_to(error, np.shape(value)) for error in (bound, variance)))


def _result(value: Any, bound: Any, variance: Any, form: NumberType, roundoffs: Any = _BASIC) -> Number:
    own = (np.abs(value) + bound) * (roundoffs * form.roundoff)
    own += form.smallest_normal * (form.roundoff if form.name == "fp16" else 1)  # the others may be flushed to zero
    return _number(value, bound + own, variance + np.square(_TYPICAL_SHARE * own))


def add(a: Number, b: Number, form: NumberType) -> Number:
    return _result(a.value + b.value, a.bound + b.bound, a.variance + b.variance, form)


def subtract(a: Number, b: Number, form: NumberType) -> Number:
    return _result(a.value - b.value, a.bound + b.bound, a.variance + b.variance, form)


def multiply(a: Number, b: Number, form: NumberType) -> Number:
    bound, variance = a.bound * np.abs(b.value), a.variance * np.square(b.value)
    if not b.is_exact:
        bound = bound + (np.abs(a.value) + a.bound) * b.bound
        variance = variance + (np.square(a.value) + a.variance) * b.variance
    return _result(a.value * b.value, bound, variance, form)


def square(x: Number, form: NumberType) -> Number:
    value = np.square(x.value)
    return _result(value, (2 * np.abs(x.value) + x.bound) * x.bound, (4 * value + 3 * x.variance) * x.variance, form)


def divide(a: Number, b: Number, form: NumberType) -> Number:
    value, least = a.value / b.value, np.maximum(np.abs(b.value) - b.bound, 0)
    bound = (a.bound + np.abs(value) * b.bound) / least
    variance = (a.variance + np.square(value) * b.variance) / np.square(b.value)
    # Such a divisor has overflowed, or its reciprocal is flushed, and either way the quotient may be zero.
    if (huge := np.abs(b.value) + b.bound >= form.largest / (1 if form.name == "fp16" else 4)).any():
        bound, variance = bound + huge * np.abs(value), np.where(huge, np.square(value), variance)
    return _result(value, bound, variance, form, _APPROXIMATE)


def exp(x: Number, form: NumberType) -> Number:
    """GPUs raise 2 to the argument times log2(e), and that product is rounded."""
    x = _result(*x, form)
    value = np.exp(x.value)
    return _result(value, np.exp(x.value + x.bound) - value, np.square(value) * x.variance, form, _APPROXIMATE)


def monotonic(
    function: Callable[[Floats], Floats], lowest: float = -math.inf, absolute: bool = False
) -> Callable[[Number, NumberType], Number]:
    """The rule that tries both ends of an error's range. An `absolute` error is one that does not shrink near zero."""

    def rule(x: Number, form: NumberType) -> Number:
        value = function(x.value)

        def spread(error: Floats) -> Any:
            ends = (function(np.maximum(x.value - error, lowest)), function(x.value + error))
            return np.maximum(*(np.abs(end - value) for end in ends))

        bound, rms = (0.0, 0.0) if x.is_exact else (spread(x.bound), spread(np.sqrt(x.variance)))
        floor = absolute * _APPROXIMATE * form.roundoff
        return _result(value, bound + floor, np.square(rms) + (_TYPICAL_SHARE * floor) ** 2, form, _APPROXIMATE)

    return rule


def periodic(function: Callable[[Floats], Floats]) -> Callable[[Number, NumberType], Number]:
    """For sine and cosine, whose slope is at most 1, and whose argument is rounded as it is reduced."""

    def rule(x: Number, form: NumberType) -> Number:
        error = (np.abs(x.value) + 1) * _APPROXIMATE * form.roundoff
        return _number(function(x.value), x.bound + error, x.variance + np.square(_TYPICAL_SHARE * error))

    return rule


def stepwise(function: Callable[[Floats], Floats]) -> Callable[[Number, NumberType], Number]:
    """For a rising function that is computed exactly, so that only an error across one of its steps matters."""

    def rule(x: Number, form: NumberType) -> Number:
        value = function(x.value)

        def spread(error: Floats) -> Any:
            return np.maximum(function(x.value + error) - value, value - function(x.value - error))

        return _number(value, spread(x.bound), np.square(spread(np.minimum(_LIKELY * np.sqrt(x.variance), x.bound))))

    return rule


def comparison(test: np.ufunc) -> Callable[[Number, Number, NumberType], Number]:
    """One where it holds and zero elsewhere, with an error of one where a right kernel may find otherwise."""

    def rule(a: Number, b: Number, form: NumberType) -> Number:
        gap, bound = np.abs(a.value - b.value), a.bound + b.bound
        possible = (gap <= bound) & (bound > 0)
        likely = possible & (gap <= _LIKELY * np.sqrt(a.variance + b.variance))
        return _number(*(np.asarray(part, float) for part in (test(a.value, b.value), possible, likely)))

    return rule


def choice(condition: Number, a: Number, b: Number) -> Number:
    """`np.where`. Where the condition is in doubt, the other operand is as right."""
    holds = condition.value != 0
    chosen, other = (
        Number(*(np.where(side, *pair) for pair in zip(a, b, strict=True))) for side in (holds, np.logical_not(holds))
    )
    possible = (condition.bound >= np.abs(condition.value)) & (condition.bound > 0)
    jump = np.abs(chosen.value - other.value)
    bound = np.where(possible, np.maximum(chosen.bound, jump + other.bound), chosen.bound)
    likely = possible & (condition.variance > 0)
    return _number(chosen.value, bound, chosen.variance + np.where(likely, np.square(jump) + other.variance, 0))


def maximum(a: Number, b: Number, form: NumberType) -> Number:
    """Only an operand that may be the larger passes its error on."""
    value = np.maximum(a.value, b.value)
    a_counts, b_counts = a.value + a.bound >= b.value - b.bound, b.value + b.bound >= a.value - a.bound
    errors = (np.maximum(of_a * a_counts, of_b * b_counts) for of_a, of_b in zip(a[1:], b[1:], strict=True))
    return _number(value, *errors)


def negative(x: Number, form: NumberType | None = None) -> Number:
    return x._replace(value=-x.value)


def largest(x: Number, axis: Axes, keepdims: bool) -> Number:
    counts = x.value + x.bound >= (x.value - x.bound).max(axis, keepdims=True)
    errors = (error.max(axis, keepdims=keepdims, where=counts, initial=0) for error in x[1:])
    return _number(x.value.max(axis, keepdims=keepdims), *errors)


def total(x: Number, axis: Axes, keepdims: bool, form: NumberType) -> Number:
    """In any order, by additions that round to the nearest."""
    shape = x.value.shape
    axes = normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape))
    count, last = math.prod(shape[each] for each in axes), range(-len(axes), 0)
    kept = [1 if each in axes else extent for each, extent in enumerate(shape) if keepdims or each not in axes]
    rows = x.rearranged(lambda part: np.moveaxis(part, axes, last).reshape(*kept, count))
    peak = np.abs(rows.value.cumsum(-1)).max(-1, keepdims=True, initial=0)
    sums = _sums(rows, lambda terms: terms.sum(-1, keepdims=True), count, peak, form)
    return sums.rearranged(lambda part: part[..., 0])


def running_total(x: Number, axis: int, form: NumberType) -> Number:
    """Each result is a sum of the terms so far, in any order."""
    rows = x.rearranged(lambda part: np.moveaxis(part, axis, -1))
    peak = np.maximum.accumulate(np.abs(rows.value.cumsum(-1)), -1)
    sums = _sums(rows, lambda terms: terms.cumsum(-1), np.arange(1, peak.shape[-1] + 1), peak, form)
    return sums.rearranged(lambda part: np.moveaxis(part, -1, axis))


def _sums(x: Number, add_up: Callable[[Floats], Floats], count: Any, peak: Floats, form: NumberType) -> Number:
    """Along the last axis. `peak` is the largest partial sum when the terms are taken as they lie."""
    sizes = np.abs(x.value)
    value, magnitude, bound = add_up(x.value), add_up(sizes), add_up(x.bound)
    variance = add_up(x.variance) + np.square(_COHERENCE * add_up(_signed_rms(x)))
    # The size of the partial sums, with room for orders that gather the terms of one sign.
    running = np.sqrt(add_up(np.square(sizes))) + 2 * peak - np.abs(value) + magnitude / 8
    # Roundings are a random walk, except that equal terms are rounded alike and the smallest are lost whole.
    equal = _share_of_equal_pairs(x.value, form.roundoff * peak[..., -1:])
    steps = np.hypot(np.sqrt(count) / 2 + _BASIC, count * np.sqrt(equal) * _DRIFT_OF_EQUAL_TERMS)
    lost = add_up(x.value * (sizes < form.roundoff * peak))
    variance += np.square(form.roundoff * steps * running) + np.square(lost)
    return _number(value, bound + (count + _BASIC) * form.roundoff * (magnitude + bound), variance)


def _share_of_equal_pairs(rows: Floats, resolution: Floats) -> Floats:
    """Among a sample of each row's terms, zeros aside."""
    sample = rows[..., :: rows.shape[-1] // _PAIRED_TERMS | 1]
    ordered = np.sort(np.rint(sample / np.maximum(resolution, np.finfo(float).smallest_normal)))
    places = np.arange(1, count := ordered.shape[-1])
    starts = (ordered[..., 1:] != ordered[..., :-1]) | (ordered[..., 1:] == 0)
    pairs = (places - np.maximum.accumulate(places * starts, -1)).sum(-1, keepdims=True)
    share: Floats = pairs / max(math.comb(count, 2), 1)
    return share


def _signed_rms(x: Number) -> Floats:
    """The errors, if all were the same share of their values."""
    return np.copysign(np.sqrt(x.variance), x.value)


def _mean_and_peak(factor: Floats, axis: int) -> tuple[Floats, Floats]:
    """The sizes of its mean, and of its largest running sum."""
    depth = factor.shape[axis]
    running = np.abs(np.add.reduceat(factor, range(0, depth, _INSTRUCTION_DEPTH), axis).cumsum(axis))
    return running.take([-1], axis) / depth, running.max(axis, keepdims=True)


def matmul(a: Number, b: Number, form: NumberType) -> Number:
    """In any order, by matrix cores or otherwise."""
    sizes, squares = (np.abs(a.value), np.abs(b.value)), (np.square(a.value), np.square(b.value))
    value, norm = a.value @ b.value, np.sqrt(squares[0] @ squares[1])
    depth = a.value.shape[-1]
    (a_mean, a_peak), (b_mean, b_peak) = _mean_and_peak(a.value, -1), _mean_and_peak(b.value, -2)
    drift = drift_of(value, np.maximum(a_mean * b_peak, a_peak * b_mean), norm)
    bound, rms = summation_error(value, sizes[0] @ sizes[1], norm, drift, depth, form.name)
    variance = np.square(rms)
    if not a.is_exact:
        bound += a.bound @ (sizes[1] if b.is_exact else sizes[1] + b.bound)
        variance += a.variance @ squares[1] + np.square(_COHERENCE * (_signed_rms(a) @ b.value))
    if not b.is_exact:
        bound += sizes[0] @ b.bound
        variance += squares[0] @ b.variance + np.square(_COHERENCE * (a.value @ _signed_rms(b)))
    return _number(value, bound, variance)


def rounding(x: Number, form: NumberType, any_scale: bool) -> Number:
    """With `any_scale` the kernel rounds some multiple of x, so the error is the worst that x's size allows."""
    if x.is_exact and not any_scale and np.array_equal(rounded(x.value, form), x.value):
        return x
    value = np.clip(x.value, -form.largest, form.largest) if form.saturates else x.value
    size = np.abs(value) + x.bound
    if any_scale:
        half_step = form.roundoff * np.maximum(size, form.smallest_normal)
        rms = half_step * np.where(size < form.smallest_normal, 1 / math.sqrt(3), _RMS_OF_ROUNDING)
    else:
        half_step = spacing(size, form.name) / 2
        rms = half_step / math.sqrt(3)
    worst = 2 if form.name == "tf32" else 1  # matrix cores cut the low bits off, unless the kernel rounds first
    if (overflows := np.abs(value) - x.bound >= form.largest * (1 + form.roundoff)).any():
        value = np.where(overflows, value * np.inf, value)
    bound, rms = np.minimum(worst * half_step, size), np.minimum(worst * rms, size)
    return _number(value, x.bound + bound, x.variance + np.square(rms))


def flushing(x: Number, form: NumberType) -> Number:
    """What is subnormal in that type may count as zero."""
    lost = np.where(np.abs(x.value) - x.bound < form.smallest_normal, np.abs(x.value), 0)
    return _number(x.value, np.maximum(x.bound, lost), x.variance + np.square(lost))

"""Patterns in what the wrong elements hold. They only name a failure, so a sample is enough."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rawconv.numerics.rounding import spacing
from rawconv.numerics.types import FLOATS, type_name
from rawconv.verify import numbers
from rawconv.verify.compare.scan import Criterion
from rawconv.verify.findings import Finding
from rawconv.verify.numbers import Values

SAMPLE_SIZE = 1 << 14
SAMPLE_RUNS = 64
MIN_EVIDENCE = 4  # wrong elements; fewer fit any pattern
MAX_PERMUTED_RANK = 5
GOOD_FIT = 0.02  # the share of the error that an explanation may leave
WIDESPREAD = 0.05  # lost precision touches at least this share of the elements
EVEN_SPREAD = 0.05  # and the typical error of all elements is at least this share of that of the wrong ones
# The RMS error, as a share of the signal, that each shortcut can cause.
TF32_ERRORS = (2.0**-19, 2.0**-9.7)
BF16_ERRORS = (2.0**-9.7, 2.0**-6)
MAX_ROUNDING_ERROR = {"float16": 2.0**-4, "bfloat16": 2.0**-2}
BF16_DROPPED_BITS = 0xFFFF


@dataclass(frozen=True)
class Evidence:
    """Some of the wrong elements, and the arrays that they come from."""

    actual: Values
    reference: Values
    positions: NDArray[np.intp]  # flat
    wrong_share: float
    whole: bool  # false if the arrays are themselves a sample, so that neighbours and axes mean nothing

    def pick(self, array: Values, positions: NDArray[np.intp] | None = None) -> Values:
        chosen = array[np.unravel_index(self.positions if positions is None else positions, array.shape)]
        return numbers.widen(chosen, np.dtype(np.float64))


Test = Callable[[Evidence, Values, Values], Finding | None]


def sample_positions(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The flat positions of some set elements, from all over the mask."""
    flat = mask.reshape(-1)
    step = -(-flat.size // SAMPLE_RUNS)
    runs = []
    for start in range(0, flat.size, step):
        run = flat[start : start + step]
        first = int(run.argmax())
        runs.append(start + first + np.flatnonzero(run[first : first + SAMPLE_SIZE])[: SAMPLE_SIZE // SAMPLE_RUNS])
    return np.concatenate(runs)


def find(evidence: Evidence) -> Finding | None:
    """The first explanation of the wrong elements that fits."""
    if not _is_real(evidence):
        return None
    with np.errstate(all="ignore"):
        return _never_written(evidence) or _first_fit(evidence, _TESTS)


def precision(evidence: Evidence) -> Finding | None:
    """An explanation of small errors all over the result."""
    with np.errstate(all="ignore"):
        return _first_fit(evidence, (_precision,)) if _is_real(evidence) else None


def tight_tolerance(evidence: Evidence, criterion: Criterion) -> Finding | None:
    """Whether the tolerance is finer than the result's type can hold, at some of the wrong elements."""
    dtype = evidence.actual.dtype
    if not criterion.has_tolerance or criterion.ulps or not _is_real(evidence) or type_name(dtype) not in FLOATS:
        return None
    sizes = np.abs(evidence.pick(evidence.reference))
    sizes = sizes[np.isfinite(sizes)]
    half_units = spacing(sizes, type_name(dtype)) / 2
    tight = (criterion.atol or 0.0) + (criterion.rtol or 0.0) * sizes < half_units
    if not tight.any() or not (criterion.atol or criterion.rtol):
        return None
    size, half_unit = float(sizes[tight].max()), float(half_units[tight].max())
    return Finding(
        "tight-tolerance",
        f"the tolerance ({criterion}) is below half a unit of {dtype}, which is {half_unit:.3g} at {size:.3g}, so "
        "rounding alone can fail it: give ulps=, or compare with one of rc.reference",
    )


def _is_real(evidence: Evidence) -> bool:
    return {numbers.family(evidence.actual.dtype), numbers.family(evidence.reference.dtype)} <= {"integer", "float"}


def _first_fit(evidence: Evidence, tests: Sequence[Test]) -> Finding | None:
    finite = np.isfinite(evidence.pick(evidence.actual)) & np.isfinite(evidence.pick(evidence.reference))
    if np.count_nonzero(finite) < MIN_EVIDENCE:
        return None
    evidence = dataclasses.replace(evidence, positions=evidence.positions[finite])
    got, wanted = evidence.pick(evidence.actual), evidence.pick(evidence.reference)
    return next(filter(None, (test(evidence, got, wanted) for test in tests)), None)


def _rms(values: Values) -> float:
    return math.sqrt(float(np.mean(np.square(values))))


def _explains(guess: Values, got: Values, wanted: Values) -> bool:
    return _rms(got - guess) < GOOD_FIT * _rms(got - wanted)


def _never_written(evidence: Evidence) -> Finding | None:
    held = np.ascontiguousarray(evidence.actual[np.unravel_index(evidence.positions, evidence.actual.shape)])
    raw = held.view(np.uint8).reshape(len(held), -1)
    if not (raw == raw[0]).all():
        return None
    poisoned = held.itemsize > 1 and bool((raw == 0xFF).all())
    varied = len(np.unique(evidence.pick(evidence.reference))) > 1
    enough = len(held) >= MIN_EVIDENCE and (varied or not raw.any() or held[0] != held[0])
    if not (poisoned or enough):
        return None
    value = "the poison (all bits set)" if poisoned else str(held[0])
    return Finding("never-written", f"the wrong elements all hold {value}, as if never written")


def _factor(evidence: Evidence, got: Values, wanted: Values) -> Finding | None:
    factor = float(np.dot(got, wanted) / np.dot(wanted, wanted))
    if not _explains(factor * wanted, got, wanted) or factor == 0:
        return None
    return Finding("constant-factor", f"the wrong elements are off by a constant factor of {factor:.4g}")


def _offset(evidence: Evidence, got: Values, wanted: Values) -> Finding | None:
    offset = float(np.mean(got - wanted))
    if not _explains(wanted + offset, got, wanted):
        return None
    return Finding("constant-offset", f"the wrong elements are off by a constant offset of {offset:+.4g}")


def _transposed(evidence: Evidence, got: Values, wanted: Values) -> Finding | None:
    rank = evidence.reference.ndim
    if not evidence.whole or not 2 <= rank <= MAX_PERMUTED_RANK:
        return None
    for order in itertools.islice(itertools.permutations(range(rank)), 1, None):
        if _explains(evidence.pick(evidence.reference.transpose(order)), got, wanted):
            return Finding("transposed", f"the result is the reference transposed: its axes lie in the order {order}")
    return None


def _shifted(evidence: Evidence, got: Values, wanted: Values) -> Finding | None:
    if not evidence.whole:
        return None
    shape = evidence.reference.shape
    index = np.unravel_index(evidence.positions, shape)
    for axis, shift in itertools.product(range(len(shape)), (1, -1, 2, -2)):
        inside = (index[axis] >= shift) & (index[axis] - shift < shape[axis])
        if np.count_nonzero(inside) < max(MIN_EVIDENCE, len(got) // 2):
            continue
        moved = evidence.positions[inside] - shift * math.prod(shape[axis + 1 :])
        if _explains(evidence.pick(evidence.reference, moved), got[inside], wanted[inside]):
            return Finding("shifted", f"the result is the reference shifted by {shift:+d} along axis {axis}")
    return None


def _precision(evidence: Evidence, got: Values, wanted: Values) -> Finding | None:
    """Small errors everywhere: tell the narrow type from the results' trailing bits and the errors' size."""
    dtype = evidence.actual.dtype
    if evidence.wrong_share < WIDESPREAD or numbers.family(dtype) != "float":
        return None
    spread = np.linspace(0, evidence.actual.size - 1, min(SAMPLE_SIZE, evidence.actual.size)).astype(np.intp)
    everywhere, signal = evidence.pick(evidence.actual, spread), evidence.pick(evidence.reference, spread)
    finite = np.isfinite(everywhere) & np.isfinite(signal)
    if not signal[finite].any():
        return None
    relative = _rms((everywhere - signal)[finite]) / _rms(signal[finite])
    if not 0 < relative < max(MAX_ROUNDING_ERROR.values()):
        return None
    typical = np.median(np.abs(everywhere - signal)[finite & (signal != 0)])
    if relative > float(numbers.float_info(dtype).eps) and typical < EVEN_SPREAD * np.median(np.abs(got - wanted)):
        return None
    size = f"errors are everywhere and small (about {-math.log2(relative):.0f} good bits)"

    fits_bf16 = not (numbers.bits(got.astype(np.float32)) & BF16_DROPPED_BITS).any()
    fits_fp16 = np.array_equal(got.astype(np.float16), got)
    if dtype.itemsize > 1 and (fits_bf16 or fits_fp16):
        narrow, short = ("bfloat16", "bf16") if fits_bf16 else ("float16", "fp16")
        if relative > MAX_ROUNDING_ERROR[narrow]:
            return None
        if dtype.name != narrow:
            size += f" and every result fits {short}"
        elif relative < float(numbers.float_info(dtype).eps) / 2:
            return Finding("rounding", f"{size}: no more than rounding; is the tolerance meant to be this tight?")
        doubt = ", or a long sum lacks a term" if dtype.name == narrow else ""
        return Finding(f"{short}-sums", f"{size}: sums seem to be kept in {short}{doubt}")
    if dtype == np.float32 and TF32_ERRORS[0] < relative <= TF32_ERRORS[1]:
        return Finding("tf32", f"{size}: the operands seem rounded to tf32 (or fp16), not kept in fp32")
    if dtype == np.float32 and BF16_ERRORS[0] < relative <= BF16_ERRORS[1]:
        return Finding("low-precision", f"{size}, as with operands rounded to bf16, or a dropped term of a long sum")
    if relative < TF32_ERRORS[0]:
        return Finding("rounding", f"{size}, as from fp32 sums in another order")
    return None


_TESTS = (_factor, _offset, _transposed, _shifted)

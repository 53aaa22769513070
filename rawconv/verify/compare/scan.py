"""One pass over every element, in blocks that fit the cache, on several cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rawconv.verify import numbers
from rawconv.verify.numbers import Block, Values

BLOCK_ELEMENTS = 1 << 17
MAX_THREADS = 8
WORST_KEPT = 5
RMS_TILE = 256  # consecutive elements
RMS_LIMIT = 2.0  # times the model
RMS_STEADY_COUNT = 64  # the RMS of fewer elements scatters more, so their limit is wider


@dataclass(frozen=True)
class Criterion:
    """What counts as right. An element equal to `values` always does; the arrays all have one shape."""

    values: Values
    exact: Values | None = None
    bound: Values | None = None
    rms: Values | None = None
    ulps: float | None = None
    rtol: float | None = None
    atol: float | None = None
    hardware: str | None = None  # the chip whose bits `values` are

    @property
    def has_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def __str__(self) -> str:
        if self.hardware:
            return f"the bits of {self.hardware}"
        parts = [
            f"{name}={getattr(self, name):g}" for name in ("ulps", "rtol", "atol") if getattr(self, name) is not None
        ]
        if self.bound is not None:
            parts.append("the reference's error bound" + ("" if self.rms is None else " and RMS model"))
        return ", ".join(parts) or "exact equality"


@dataclass
class Tally:
    """What a pass has seen."""

    wrong: int = 0
    nans: int = 0  # where the reference has none
    infinities: int = 0
    unbounded: int = 0  # finite, but with neither a bound nor a model, so that any number passes
    noisy_tiles: int = 0
    only_noisy: int = 0  # wrong by the RMS model, though within the bound
    max_error: float = 0.0
    bound_ratio: float = 0.0
    rms_ratio: float = 0.0
    worst: list[tuple[float, int]] = field(default_factory=list)  # each one's error and flat position

    def add(self, other: "Tally") -> None:
        self.wrong += other.wrong
        self.nans += other.nans
        self.infinities += other.infinities
        self.unbounded += other.unbounded
        self.noisy_tiles += other.noisy_tiles
        self.only_noisy += other.only_noisy
        self.max_error = max(self.max_error, other.max_error)
        self.bound_ratio = max(self.bound_ratio, other.bound_ratio)
        self.rms_ratio = max(self.rms_ratio, other.rms_ratio)
        self.worst = sorted(self.worst + other.worst, key=lambda entry: (-entry[0], entry[1]))[:WORST_KEPT]


def scan(actual: Values, criterion: Criterion) -> tuple[Tally, NDArray[np.bool_]]:
    """The tally, and which elements are wrong. The mask takes memory only where some are."""
    mask = np.zeros(actual.shape, bool)

    def visit(start_and_block: tuple[int, Block]) -> Tally:
        with np.errstate(all="ignore"):
            return _scan_block(actual, criterion, mask, *start_and_block)

    work = list(numbers.blocks(actual.shape, BLOCK_ELEMENTS)) if actual.size else []
    threads = min(MAX_THREADS, os.cpu_count() or 1, len(work))
    total = Tally()
    if threads > 1:
        with ThreadPoolExecutor(threads) as pool:
            tallies = list(pool.map(visit, work))
    else:
        tallies = [visit(item) for item in work]
    for tally in tallies:
        total.add(tally)
    return total, mask


def _scan_block(actual: Values, criterion: Criterion, mask: NDArray[np.bool_], start: int, block: Block) -> Tally:
    got, wanted = actual[block].ravel(), criterion.values[block].ravel()
    tally = Tally()
    if (
        got.dtype == wanted.dtype
        and criterion.exact is None
        and np.array_equal(numbers.bits(got), numbers.bits(wanted))
    ):
        return tally
    if numbers.family(got.dtype) == "other":
        wrong = _records_differ(got, wanted)
        error = wrong.astype(np.float32)
    else:
        wrong, error = _judge(got, wanted, criterion, block, tally)
    tally.wrong = int(np.count_nonzero(wrong))
    if tally.wrong:
        mask.reshape(-1)[start : start + got.size] = wrong
        tally.worst = [(size, start + position) for size, position in _largest(error, wrong, tally.wrong)]
    return tally


def _records_differ(got: Values, wanted: Values) -> NDArray[np.bool_]:
    """Structs are compared field by field, so that their padding does not count."""
    if got.dtype.names is None:
        both_nan = (got != got) & (wanted != wanted)
        return np.asarray((got != wanted) & ~both_nan).reshape(len(got), -1).any(axis=1)  # type: ignore[return-value]
    return np.asarray(np.any([_records_differ(got[name], wanted[name]) for name in got.dtype.names], axis=0))


def _judge(got: Values, wanted: Values, criterion: Criterion, block: Block, tally: Tally) -> tuple[Values, Values]:
    """Which elements are wrong, and each one's error, which is infinite for a wrong NaN or infinity."""
    exact = None if criterion.exact is None else criterion.exact[block].ravel()
    wide = numbers.working_type(got.dtype, wanted.dtype, (wanted if exact is None else exact).dtype)
    got_wide, wanted_wide = numbers.widen(got, wide), numbers.widen(wanted, wide)
    integers = numbers.family(got.dtype) == numbers.family(wanted.dtype) == "integer"
    distance = numbers.integer_distance(got, wanted) if integers else np.abs(got_wide - wanted_wide)
    error = distance if exact is None else np.abs(got_wide - exact)
    right = distance == 0

    if criterion.ulps is not None:
        right |= (distance if integers else numbers.ulp_distance(got, wanted)) <= criterion.ulps
    if criterion.has_tolerance:
        right |= error <= (criterion.atol or 0.0) + (criterion.rtol or 0.0) * np.abs(wanted_wide)
    bound = None if criterion.bound is None else criterion.bound[block].ravel()
    if bound is not None:
        right |= (error <= bound) & (bound > 0)

    special = None
    if not np.isfinite(distance.max()):
        special = np.flatnonzero(~(np.isfinite(got_wide) & np.isfinite(wanted_wide)))
        right[special] = _judge_special(
            got_wide[special],
            wanted_wide[special],
            None if exact is None else exact[special],
            None if bound is None else bound[special],
            got.dtype,
        )
        unexpected = got_wide[special[~right[special]]]
        tally.nans, tally.infinities = int(np.isnan(unexpected).sum()), int(np.isinf(unexpected).sum())
        error[special] = 0
    tally.max_error = float(error.max())

    wrong = ~right
    if bound is not None:
        tally.bound_ratio = float(np.fmax.reduce(error / bound, where=bound > 0, initial=0.0))
        if np.isinf(bound.max()):
            modelled = criterion.rms is not None and criterion.rms[block].ravel() > 0
            tally.unbounded = int(
                np.count_nonzero(np.isinf(bound) & np.isfinite(wanted_wide) & np.logical_not(modelled))
            )
    if criterion.rms is not None:
        noisy = _judge_rms(error, criterion.rms[block].ravel(), tally)
        if noisy is not None:
            noisy &= distance != 0
            tally.only_noisy = int(np.count_nonzero(noisy & right))
            wrong |= noisy
    if special is not None:
        error[special] = np.inf
    return wrong, error


def _judge_special(
    got: Values, wanted: Values, exact: Values | None, bound: Values | None, dtype: np.dtype[np.generic]
) -> Values:
    """Judge pairs of which one at least is NaN or infinite. No tolerance applies to them."""
    right: Values = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    if bound is None or exact is None or numbers.family(dtype) != "float":
        return right
    # Infinities in one sum give infinity or NaN, depending on the order, but never the opposite infinity.
    right |= np.isinf(bound) & ~np.isfinite(got) & ~np.isfinite(wanted) & (got != -wanted)
    # A sum at the edge of the range may round to either side of it.
    largest = float(numbers.float_info(dtype).max)
    usable = np.isfinite(exact) & np.isfinite(bound) & (bound > 0)
    overflowed = np.isinf(got) & (np.sign(got) == np.sign(exact)) & (np.abs(exact) + bound > largest)
    right |= usable & (overflowed | (np.abs(got - exact) <= bound))
    return right


def _judge_rms(error: Values, model: Values, tally: Tally) -> Values | None:
    """The elements to blame in tiles whose RMS error is above the model, or None if there is no such tile."""
    modelled = (model > 0) & np.isfinite(model)
    if not modelled.all():
        error, model = np.where(modelled, error, 0), np.where(modelled, model, 0)
    starts = np.arange(max(1, error.size // RMS_TILE)) * RMS_TILE  # the last tile takes the remainder
    counts = np.add.reduceat(modelled, starts, dtype=np.int32)
    error_energy = np.add.reduceat(np.square(error, dtype=np.float64), starts)
    model_energy = np.add.reduceat(np.square(model, dtype=np.float64), starts)
    ratios = np.sqrt(np.divide(error_energy, model_energy, out=np.zeros(len(starts)), where=model_energy > 0))
    tally.rms_ratio = float(ratios.max())
    noisy = ratios > RMS_LIMIT * np.maximum(1.0, RMS_STEADY_COUNT / np.maximum(counts, 1)) ** 0.25
    tally.noisy_tiles = int(np.count_nonzero(noisy))
    if not tally.noisy_tiles:
        return None
    blamed: Values = np.repeat(noisy, np.diff(starts, append=error.size)) & (error > RMS_LIMIT * model)
    return blamed


def _largest(error: Values, wrong: Values, count: int) -> list[tuple[float, int]]:
    ranked = error if count == error.size else np.where(wrong, error, -1)
    found = []
    for _ in range(min(WORST_KEPT, count)):
        position = int(ranked.argmax())
        found.append((float(ranked[position]), position))
        ranked[position] = -1
    return found

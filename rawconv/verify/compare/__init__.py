"""Compare every element of a result with a reference, and say what the failures have in common."""

import dataclasses
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from rawconv.errors import ArgumentError, VerificationError
from rawconv.text import counted
from rawconv.verify import numbers, options
from rawconv.verify.compare import causes, places, scan
from rawconv.verify.compare.comparison import Comparison, Element
from rawconv.verify.compare.scan import Criterion, Tally
from rawconv.verify.compare.subset import subset
from rawconv.verify.findings import Finding
from rawconv.verify.numbers import Values

NEAR_SIGNAL = 0.25  # an allowance above this share of the typical value would let grossly wrong results pass
SIGNAL_SAMPLE = 1 << 14


def compare(
    actual: Any,
    expected: Any,
    *,
    ulps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    axes: Sequence[str] | None = None,
    where: Any = None,
) -> Comparison:
    """Check every element of `actual`. The report is true if all pass.

    What `rc.reference` gives has its own error bound and RMS model, and a plain array is compared exactly.
    `ulps`, or `rtol` and `atol`, replace either; given both kinds, an element may pass by either one.
    `axes` names the axes in messages, as in "nchw". `where` is a mask of the elements to check, if not all.
    """
    got = numbers.to_host(actual)
    if is_expected(expected) and hasattr(expected, "expected"):  # a Bounded, which has yet to meet the output's type
        expected = expected.expected(got.dtype)
    if where is not None:
        expected = subset(expected, is_expected(expected), where)
    criterion = _criterion(expected, ulps=ulps, rtol=rtol, atol=atol)
    indices = getattr(expected, "indices", None) if is_expected(expected) else None
    shape = criterion.values.shape if indices is None else tuple(expected.shape)
    if got.shape != shape:
        return _shapes_differ(got.shape, shape, criterion)
    names = axes or (getattr(expected, "axes", None) if is_expected(expected) else None)
    if names and not (isinstance(names, Sequence) and len(names) == len(shape)):
        raise ArgumentError(f"axes={names!r} must have a name for each of the arrays' {len(shape)} axes")

    got = np.atleast_1d(got) if indices is None else got[np.unravel_index(indices, shape)]
    criterion = _fit(criterion, got)
    tally, mask = scan.scan(got, criterion)
    doubts, inconclusive = _doubts(criterion, failed=bool(tally.wrong))
    if tally.unbounded:
        message = f"the reference bounds no error in {counted(tally.unbounded, 'element')}, so any number passes there"
        doubts += (Finding("unbounded", message),)
    report = Comparison(
        passed=not tally.wrong,
        count=tally.wrong,
        total=got.size,
        shape=shape,
        criterion=str(criterion),
        findings=doubts,
        max_error=tally.max_error,
        bound_ratio=None if criterion.bound is None else tally.bound_ratio,
        rms_ratio=None if criterion.rms is None else tally.rms_ratio,
        inconclusive=inconclusive and not tally.wrong,
    )
    if not tally.wrong:
        return report
    if criterion.bound is None and criterion.ulps is None and not criterion.has_tolerance:
        report = dataclasses.replace(report, findings=(*_why_exactness_is_suspect(actual, got, criterion), *doubts))
    return _diagnose(report, got, criterion, tally, mask, indices, names)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    ulps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    axes: Sequence[str] | None = None,
    picture: str | os.PathLike[str] | None = None,
    where: Any = None,
) -> Comparison:
    """`compare`, but a failure raises VerificationError and saves `picture`, and an inconclusive pass warns."""
    __tracebackhide__ = True
    report = compare(actual, expected, ulps=ulps, rtol=rtol, atol=atol, axes=axes, where=where)
    if not report:
        if picture is not None and report.mask is not None:
            report.save_picture(picture)
        raise failure(report)
    if report.inconclusive:
        warnings.warn(str(report), stacklevel=2)
    return report


def failure(report: object, kind: type[VerificationError] = VerificationError) -> VerificationError:
    """The error for a failed report, which it carries as `.report`."""
    error = kind(str(report))
    error.report = report  # type: ignore[attr-defined]
    return error


def is_expected(value: Any) -> bool:
    return hasattr(value, "bound") and hasattr(value, "values")


def weakness(expected: Any, **tolerances: float | None) -> Finding | None:
    """Why a useless result could pass a comparison with this reference, if one could."""
    criterion = _criterion(expected, **tolerances)
    doubts, inconclusive = _doubts(_fit(criterion, np.atleast_1d(criterion.values)))
    return doubts[0] if inconclusive else None


def _criterion(expected: Any, **tolerances: float | None) -> Criterion:
    options.check_amounts(**tolerances)
    given: dict[str, Any] = {name: float(value) for name, value in tolerances.items() if value is not None}
    if not is_expected(expected):
        return Criterion(numbers.to_host(expected), **given)
    values = numbers.to_host(expected.values)
    if given:
        return Criterion(values, **given)
    exact, rms, hardware = (getattr(expected, name, None) for name in ("exact", "rms", "hardware"))
    if hardware and not expected.bound.any():  # so that errors are counted from the bits
        exact = rms = None
    return Criterion(values, exact, expected.bound, rms, hardware=hardware)


def _fit(criterion: Criterion, got: Values) -> Criterion:
    """Give every array the result's shape, and refuse a comparison that means nothing for its type."""
    values = criterion.values.reshape(got.shape)
    families = {numbers.family(got.dtype), numbers.family(values.dtype)}
    if "other" in families and (got.dtype != values.dtype or criterion.has_tolerance or criterion.ulps is not None):
        raise ArgumentError(f"cannot compare {got.dtype} with {values.dtype}: what is no number compares only exactly")
    if criterion.ulps is not None and "complex" in families:
        raise ArgumentError("ulps= means nothing for complex numbers: give rtol= and atol=, or view them as floats")
    if criterion.ulps is not None and got.dtype != values.dtype and families != {"integer"}:
        if numbers.family(got.dtype) != "float":
            raise ArgumentError(f"ulps= cannot compare {got.dtype} with {values.dtype}: give atol=")
        with np.errstate(over="ignore"):
            values = values.astype(got.dtype)  # the last place is the result's
    spread: dict[str, Any] = {
        name: np.broadcast_to(array, got.shape)
        for name in ("exact", "bound", "rms")
        if (array := getattr(criterion, name)) is not None
    }
    return dataclasses.replace(criterion, values=values, **spread)


def _shapes_differ(got: tuple[int, ...], wanted: tuple[int, ...], criterion: Criterion) -> Comparison:
    findings = [Finding("shape", f"got shape {got}, expected {wanted}")]
    if sorted(got) == sorted(wanted):
        findings.append(Finding("transposed", "the same axes in another order: one side is transposed"))
    size = math.prod(wanted)
    return Comparison(False, size, size, wanted, str(criterion), tuple(findings))


def _why_exactness_is_suspect(actual: Any, got: Values, criterion: Criterion) -> tuple[Finding, ...]:
    if is_expected(actual):
        return (Finding("reference-first", "the reference came first, so its bound was not used: pass it second"),)
    wanted = criterion.values.dtype
    if got.dtype != wanted and numbers.family(got.dtype) == numbers.family(wanted) == "float":
        message = f"{got.dtype} was compared exactly with {wanted}: ulps=0 rounds the reference to {got.dtype} first"
        return (Finding("mixed-types", message),)
    return ()


def _doubts(criterion: Criterion, failed: bool = False) -> tuple[tuple[Finding, ...], bool]:
    """Reasons to distrust a pass, and whether they leave the check with no force."""
    values = criterion.values
    if not values.size:
        return (Finding("empty", "the arrays are empty, so nothing was checked"),), True
    if numbers.family(values.dtype) == "other":
        return (), False
    wide = numbers.working_type(values.dtype, np.dtype(np.float64))

    def is_signal(part: Values) -> Values:
        found: Values = (part != 0) & np.isfinite(part)
        return found

    runs = (numbers.widen(values[block], wide) for _, block in numbers.blocks(values.shape, scan.BLOCK_ELEMENTS))
    if not any(is_signal(run).any() for run in runs):
        if np.isfinite(numbers.widen(values[(slice(1),) * values.ndim], wide)).all():
            message = "the reference is all zero, so a kernel that does nothing could pass"
            return (Finding("zero-reference", message),), True
        return (Finding("nan-reference", "the reference holds only NaN, infinity and zero"),), True

    spread = np.linspace(0, values.size - 1, min(SIGNAL_SAMPLE, values.size)).astype(np.intp)
    index = np.unravel_index(spread, values.shape)
    sizes = np.abs(numbers.widen(values[index], wide))
    live = is_signal(sizes)
    if not live.any() or (criterion.bound is None and not criterion.has_tolerance):
        return (), False
    signal = float(np.mean(sizes[live]))
    if criterion.bound is None:
        what, allowance = "tolerance", (criterion.atol or 0.0) + (criterion.rtol or 0.0) * signal
    else:
        what, allowance = "error bound", float(np.median(criterion.bound[index][live]))
    if allowance <= NEAR_SIGNAL * signal:
        return (), False
    message = f"the {what} ({allowance:.3g}) is near or above the signal ({signal:.3g})"
    message += ", so more may be wrong" if failed else ", so it is inconclusive"
    noise = math.inf if criterion.rms is None else scan.RMS_LIMIT * float(np.median(criterion.rms[index][live]))
    if noise <= NEAR_SIGNAL * signal:
        return (Finding("loose-bound", f"{message}; only the RMS model has force"),), False
    return (Finding("loose-bound", f"{message}; check on small integers, whose sums are exact"),), True


def _diagnose(
    report: Comparison,
    got: Values,
    criterion: Criterion,
    tally: Tally,
    mask: places.Mask,
    indices: Values | None,
    names: Sequence[str] | None,
) -> Comparison:
    findings = []
    if tally.nans:
        findings.append(Finding("nan", f"unexpected NaN in {counted(tally.nans, 'element')}"))
    if tally.infinities:
        findings.append(Finding("infinity", f"unexpected infinity in {counted(tally.infinities, 'element')}"))
    if by_tiles := 2 * tally.only_noisy > tally.wrong:
        tiles = counted(tally.noisy_tiles, "tile")
        message = f"the RMS error of {tiles} is above the model, by up to {tally.rms_ratio:.3g} times"
        findings.append(Finding("rms", f"{message}, though most errors are within the worst-case bound"))
    reference = criterion.values if criterion.exact is None else criterion.exact
    evidence = causes.Evidence(got, reference, causes.sample_positions(mask), tally.wrong / got.size, indices is None)
    cause = causes.find(evidence)

    checked = None
    if indices is not None:
        checked, sampled, mask = np.zeros(report.shape, bool), mask, np.zeros(report.shape, bool)
        checked.reshape(-1)[indices] = True
        mask.reshape(-1)[indices] = sampled
    where = [] if cause and cause.kind == "transposed" else places.find(mask, tally.wrong, names, checked)
    where = [finding for finding in where if not (by_tiles and finding.kind == "some-slices")]
    if cause is None and not where:  # lost precision shows everywhere
        cause = causes.precision(evidence)
    if criterion.hardware and cause and cause.kind == "rounding":
        cause = Finding("rounding", "the errors are those of rounding: rc.reference.find_order looks for the order")
    elif criterion.bound is not None and cause and cause.kind == "rounding":
        message = "the errors are small, but more than the reference allows: a sum or another value on the way seems"
        cause = Finding("rounding", f"{message} to be rounded. If that is meant, say so by accumulate= or .rounded()")
    findings += [*filter(None, [cause, causes.tight_tolerance(evidence, criterion)]), *where]

    worst = []
    for error, position in tally.worst:
        index = np.unravel_index(position, got.shape)
        shown = np.unravel_index(position if indices is None else indices[position], report.shape or (1,))
        place = tuple(map(int, shown))[: len(report.shape)]
        worst.append(Element(place, got[index], criterion.values[index], error))
    return dataclasses.replace(report, findings=(*findings, *report.findings), worst=tuple(worst), mask=mask)

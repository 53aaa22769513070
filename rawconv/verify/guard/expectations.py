"""Match the caller's expected results to a case's buffers."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.errors import ArgumentError
from rawconv.verify import numbers
from rawconv.verify.case import Buffer, Bytes, Case, roles
from rawconv.verify.case.roles import Role
from rawconv.verify.compare import compare, is_expected
from rawconv.verify.compare.comparison import Comparison

Tolerances = Mapping[str, Any]


@dataclass(frozen=True)
class Expectation:
    """`buffers` has several numbers when the caller did not say which is meant: then it is the one that changes."""

    buffers: tuple[int, ...]
    expected: Any


def is_absent(expected: Any) -> bool:
    return expected is None or (isinstance(expected, Mapping) and not expected)


def on_host(expected: Any) -> Any:
    """The same, with device arrays downloaded, so that it can go to a worker and cannot change."""
    if isinstance(expected, Mapping):
        return {selector: on_host(value) for selector, value in expected.items()}
    return expected if expected is None or is_expected(expected) else numbers.to_host(expected)


def bind(case: Case, sources: Sequence[Any], cast: Sequence[Role], expected: Any) -> tuple[Expectation, ...]:
    if expected is None:
        return ()
    if isinstance(expected, Mapping):
        return tuple(Expectation(tuple(roles.select(case, sources, key)), value) for key, value in expected.items())
    passed = [number for number, buffer in enumerate(case.buffers) if buffer.position is not None]
    possible = [number for number in passed if cast[number] == "output"]
    possible = possible or [number for number in passed if cast[number] == "inout"]
    if not possible:
        raise ArgumentError(f"{case.name} has no output to compare with `expected`")
    fitting = [number for number in possible if case.buffers[number].view.shape == tuple(expected.shape)]
    return (Expectation(tuple(fitting or possible), expected),)


def poison_stale_answers(
    case: Case, cast: Sequence[Role], expectations: Sequence[Expectation], tolerances: Tolerances
) -> tuple[Role, ...]:
    """A buffer that holds the answer already would pass a kernel that does nothing, so make it a poisoned output."""
    changed = list(cast)
    for expectation in expectations:
        for number in expectation.buffers:
            view = case.buffers[number].view
            if cast[number] == "inout":
                stale = compare(view.over(case.regions[view.region].data), expectation.expected, **tolerances)
                changed[number] = "output" if stale and not stale.inconclusive else "inout"
    return tuple(changed)


def judge(
    case: Case,
    results: Sequence[Bytes],
    expectations: Sequence[Expectation],
    tolerances: Tolerances,
    written: Sequence[Bytes] | None = None,
) -> dict[str, Comparison]:
    """With `written`, only the elements that it marks."""
    comparisons = {}
    for expectation in expectations:
        buffers = [case.buffers[number] for number in expectation.buffers]
        if len(buffers) > 1:
            buffers = [buffer for buffer in buffers if has_changed(case, results, buffer)] or buffers[-1:]
        if len({buffer.view for buffer in buffers}) > 1:
            names = ", ".join(buffer.name for buffer in buffers)
            raise ArgumentError(f"{case.name} wrote to {names}: say which is meant, with expected={{name: ...}}")
        view = buffers[-1].view
        expected = expectation.expected
        if isinstance(expected, np.ndarray) and expected.dtype == f"V{view.dtype.itemsize}":
            expected = expected.view(view.dtype)  # how an ml_dtypes array comes back from a .npy file
        where = None if written is None else written_elements(buffers[-1], written)
        if where is not None and not where.any():
            raise ArgumentError(f"the chosen blocks wrote nothing of {buffers[-1].title}, so it cannot be compared")
        comparisons[buffers[-1].name] = compare(view.over(results[view.region]), expected, where=where, **tolerances)
    return comparisons


def written_elements(buffer: Buffer, written: Sequence[Bytes]) -> NDArray[np.bool_]:
    return dataclasses.replace(buffer.view, dtype=np.dtype(bool)).over(written[buffer.view.region])


def has_changed(case: Case, results: Sequence[Bytes], buffer: Buffer) -> bool:
    view = buffer.view
    before, after = view.over(case.regions[view.region].data), view.over(results[view.region])
    return not np.array_equal(numbers.bits(before), numbers.bits(after))

"""The guard's runs, and what their results show."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.text import counted
from rawconv.verify import numbers
from rawconv.verify.case import Buffer, Bytes
from rawconv.verify.case.roles import RESULT_ROLES, Role
from rawconv.verify.case.stage import Run, Stage
from rawconv.verify.compare import places
from rawconv.verify.emulated import ChosenBlocks
from rawconv.verify.findings import Finding
from rawconv.verify.guard.emulation import Request, Runs
from rawconv.verify.guard.expectations import written_elements

# NaN in every float type that has one, then a large finite number. An element that keeps both was never written.
POISONS = (0xFF, 0x7B)
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Outcome:
    findings: tuple[Finding, ...]
    results: tuple[Bytes, ...]  # each region after the first run
    runs: int
    notes: tuple[str, ...] = ()
    written: tuple[Bytes, ...] | None = None  # where only chosen blocks ran: nonzero for the bytes that they wrote


def examine(
    stage: Stage, roles: Sequence[Role], *, runs: int, deterministic: bool, request: Request | None = None
) -> Outcome:
    """Run the case about `runs` times; more where a suspicion needs it. `request` is for a CPU device."""
    return _Examination(stage, roles, request).conduct(runs, deterministic)


class _Examination:
    def __init__(self, stage: Stage, roles: Sequence[Role], request: Request | None) -> None:
        extents = {at: len(region.data) for at, region in zip(stage.addresses, stage.case.regions, strict=True)}
        self._emulation = Runs(request, extents) if request else None
        self._stage, self._case = stage, stage.case
        self._cast = list(zip(stage.case.buffers, roles, strict=True))
        self._outputs = [buffer for buffer, role in self._cast if role == "output"]
        self._results = [buffer for buffer, role in self._cast if role in RESULT_ROLES]
        self._trespasses: dict[tuple[str, str], Finding] = {}
        self._unwritten: dict[Buffer, Mask] = {}
        self._runs = 0

    def conduct(self, runs: int, deterministic: bool) -> Outcome:
        first = self._run()
        findings: list[Finding] = []
        suspects = {buffer: mask for buffer in self._outputs if (mask := _holds(buffer, first, POISONS[0])).any()}
        chosen = self._emulation.chosen if self._emulation else None
        if runs > 1 or suspects:
            second = self._run(poison=1, varied=range(len(self._case.regions)))
            for buffer, mask in suspects.items():
                if (mask := mask & _holds(buffer, second, POISONS[1])).any():
                    self._unwritten[buffer] = mask
            findings += () if chosen else self._report_unwritten()
            if deterministic:
                findings += self._report_differences(first, second, runs - 2)
        outcome = Outcome((*self._trespasses.values(), *findings), first, self._runs, self._stage.notes)
        if emulation := self._emulation:
            outcome = Outcome(
                (*outcome.findings, *emulation.findings), first, self._runs, (*outcome.notes, *emulation.notes)
            )
        return self._only_written(outcome, chosen) if chosen else outcome

    def _only_written(self, outcome: Outcome, chosen: ChosenBlocks) -> Outcome:
        """What the other blocks would have written keeps its old value, and not the poison."""
        regions = [region.data for region in self._case.regions]
        written = tuple(
            chosen.written_bytes(at, len(data)).view(np.uint8)
            for at, data in zip(self._stage.addresses, regions, strict=True)
        )
        results = tuple(np.where(*parts) for parts in zip(written, outcome.results, regions, strict=True))
        idle = [buffer for buffer in self._outputs if not written_elements(buffer, written).any()]
        findings = (Finding("unwritten", f"the chosen blocks wrote nothing of {buffer.title}") for buffer in idle)
        return Outcome((*outcome.findings, *findings), results, outcome.runs, outcome.notes, written)

    def _run(self, poison: int = 0, varied: Sequence[int] = ()) -> tuple[Bytes, ...]:
        """`varied` lists the regions that get the other set of canaries."""
        with self._emulation.watch(self._runs) if self._emulation else contextlib.nullcontext():
            run = self._stage.run([buffer.view for buffer in self._outputs], POISONS[poison], varied)
        self._runs += 1
        for number in range(len(self._case.regions)):
            for title, finding in (*self._outside(run, number), *self._inside(run, number)):
                self._trespasses.setdefault((finding.kind, title), finding)
        return run.after

    def _outside(self, run: Run, region: int) -> Iterator[tuple[str, Finding]]:
        here = [buffer for buffer, _ in self._cast if buffer.view.region == region]
        below, above = run.broken_canaries[region]
        if len(above):
            last = max(here, key=lambda buffer: buffer.view.extent[1])
            size, length = last.view.dtype.itemsize, int(np.prod(last.view.shape))
            reach = int(above[-1]) // size + 1
            message = (
                f"{last.title} was written past its end: {counted(len(np.unique(above // size)), 'element')}, "
                f"up to {counted(reach * size, 'byte')} beyond its {counted(length, 'element')}"
            )
            hint = "a bound is off by one" if reach == 1 else "the buffer is too short, or a bounds check is missing"
            yield last.title, Finding("overrun", f"{message}; {hint}")
        if len(below):
            first = min(here, key=lambda buffer: buffer.view.extent[0])
            size = first.view.dtype.itemsize
            message = (
                f"{first.title} was written before its start: {counted(len(np.unique(below // size)), 'element')}, "
                f"up to {counted((int(below.max()) // size + 1) * size, 'byte')} in front of it"
            )
            yield first.title, Finding("underrun", message)

    def _inside(self, run: Run, region: int) -> Iterator[tuple[str, Finding]]:
        """Changes within a region to bytes that no writable buffer covers."""
        here = [(buffer, role) for buffer, role in self._cast if buffer.view.region == region]
        before, after = run.before[region], run.after[region]
        writable = [buffer.view for buffer, role in here if role != "input"]
        if any(view.is_dense and view.extent == (0, len(after)) for view in writable) or np.array_equal(before, after):
            return
        after = after.copy()
        for view in writable:
            numbers.bits(view.over(after))[...] = numbers.bits(view.over(before))
        for buffer, role in here:
            changed = numbers.bits(buffer.view.over(after)) != numbers.bits(buffer.view.over(before))
            if role == "input" and changed.any():
                what = "is const" if buffer.const else "is not listed in outputs, inout or scratch"
                yield buffer.title, Finding("input-changed", f"{buffer.title} {what}, but {_extent(changed)} changed")
        for buffer, _ in here:
            numbers.bits(buffer.view.over(after))[...] = numbers.bits(buffer.view.over(before))
        if count := int(np.count_nonzero(before != after)):
            titles = " and ".join(buffer.title for buffer, _ in here)
            yield titles, Finding("gap-written", f"{counted(count, 'byte')} between the elements of {titles} changed")

    def _report_unwritten(self) -> Iterator[Finding]:
        changed = [title for kind, title in self._trespasses if kind == "input-changed"]
        for buffer, mask in self._unwritten.items():
            yield Finding("unwritten", f"{buffer.title} was never written in {_extent(mask)}")
            if mask.all() and changed:
                message = f"{changed[0]} was written instead of {buffer.title}: are the arguments swapped?"
                yield Finding("swapped-arguments", message)
            for pattern in places.find(np.atleast_1d(mask), int(np.count_nonzero(mask)), None):
                yield dataclasses.replace(pattern, message=f"{buffer.title}: {pattern.message}")

    def _report_differences(self, first: Sequence[Bytes], second: Sequence[Bytes], repeats: int) -> Iterator[Finding]:
        """The second run had other poison and canaries. If its results differ, change one thing at a time."""
        difference = self._difference(first, second)
        for _ in range(max(repeats, 2) if difference else repeats):
            if again := self._difference(first, self._run()):
                yield _nondeterministic(again)
                return
        if difference is None:
            return

        def is_the_cause(**change: Any) -> bool:
            trial = self._run(**change)
            return bool(self._difference(first, trial)) and not self._difference(trial, self._run(**change))

        causes = []
        if self._outputs and is_the_cause(poison=1):
            message = f"{difference} depend on what an output held before"
            causes.append(Finding("output-read", f"{message}; if the kernel is meant to read it, list it in inout"))
        for region in range(len(self._case.regions)):
            if is_the_cause(varied=[region]):
                titles = " and ".join(buffer.title for buffer, _ in self._cast if buffer.view.region == region)
                message = f"{difference} depend on memory outside {titles}: it is too short, or read out of bounds"
                causes.append(Finding("stray-read", message))
        yield from causes or [_nondeterministic(difference)]

    def _difference(self, first: Sequence[Bytes], second: Sequence[Bytes]) -> str | None:
        for buffer in self._results:
            differs = _bits(buffer, first) != _bits(buffer, second)
            if buffer in self._unwritten:
                differs &= ~self._unwritten[buffer]
            if differs.any():
                return f"{_extent(differs)} of {buffer.title}"
        return None


def _nondeterministic(difference: str) -> Finding:
    cause = "a race, such as a missing barrier; if atomics make that right, pass deterministic=False"
    return Finding("nondeterministic", f"{difference} differ between identical runs: {cause}")


def _bits(buffer: Buffer, regions: Sequence[Bytes]) -> NDArray[Any]:
    values = buffer.view.over(regions[buffer.view.region])
    if values.dtype.names:  # nobody writes a struct's padding
        from numpy.lib.recfunctions import repack_fields

        values = repack_fields(values, recurse=True)
    return numbers.bits(values)


def _holds(buffer: Buffer, regions: Sequence[Bytes], byte: int) -> Mask:
    held = _bits(buffer, regions)
    return np.asarray(held == np.full(held.itemsize, byte, np.uint8).view(held.dtype)[0], order="C")


def _extent(mask: Mask) -> str:
    first = [int(index) for index in np.unravel_index(int(np.argmax(mask)), np.shape(mask))]
    return f"{int(np.count_nonzero(mask)):,} of {counted(np.size(mask), 'element')} (the first at {first})"

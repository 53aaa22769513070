"""Run a capture again, here or on a new build, and compare."""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rawconv.errors import ArgumentError, LoadError
from rawconv.objects import reader
from rawconv.objects.diff import diff
from rawconv.objects.image import CodeObject, Image
from rawconv.runtime.device import Device
from rawconv.runtime.device_choice import device_for
from rawconv.runtime.module import Module
from rawconv.verify import capture_file, options
from rawconv.verify.case import Case, recording, roles
from rawconv.verify.compare import compare, failure
from rawconv.verify.guard import Job, expectations
from rawconv.verify.guard.checks import Outcome
from rawconv.verify.guard.report import LaunchReport

_GUARDED_RUNS = 3
_MOST_REPEATS = 8
_SECONDS_OF_REPEATS = 2.0
_VARIES = "two replays differ from each other too: the kernel's atomics, or a race, make its results vary"
_ONLY_THEN = (
    "replays agree with each other: at the capture, its atomics may have run in another order, or it read memory "
    "that was not saved, or another stream wrote to its memory"
)


def replay(
    path: str | os.PathLike[str],
    device: Device | str | None = None,
    module: Any = None,
    *,
    ulps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    isolate: bool = False,
    timeout: float | None = None,
    guard: bool = False,
    check: bool = True,
) -> LaunchReport:
    """Run a capture between canaries, and compare each buffer that changes, then or now, with what was saved.

    `module` is a new build to run instead: a Module, or anything that `Device.load` takes. With `guard` it runs as
    often as under `rc.guard`, which also finds races and stray reads.
    A difference raises VerificationError, unless `check` is false.
    """
    __tracebackhide__ = True
    options.check_path(path)
    options.check_amounts(ulps=ulps, rtol=rtol, atol=atol)
    saved = capture_file.read(path)
    case = dataclasses.replace(saved if module is None else _with_new_build(saved, module), results=None)
    requested = module.device if device is None and isinstance(module, Module) else device
    chosen = device_for([code.read() for code in case.codes], requested, case.target)
    job = Job(chosen, case, roles.assign(case, [None] * len(case.buffers)))
    if guard:
        job.runs, job.deterministic = _GUARDED_RUNS, True
    may_fault = bool(case.missing) and not chosen.info.emulated and sys.platform != "win32"
    run = functools.partial(job.run_isolated, timeout) if isolate or timeout is not None or may_fault else job.run
    outcome = run()

    notes = [*case.notes, *_abi_changes(saved, case)]
    comparisons = {}
    if saved.results is None:
        notes.append("the capture has no results to compare with: its launch faulted or never finished")
    else:
        is_raw = all(buffer.position is None for buffer in case.buffers)
        for buffer in case.buffers:
            changed = any(expectations.has_changed(case, side, buffer) for side in (saved.results, outcome.results))
            is_workspace = buffer.private and buffer.position is None and not is_raw
            if changed and not is_workspace:
                now, then = (buffer.view.over(side[buffer.view.region]) for side in (outcome.results, saved.results))
                comparisons[buffer.name] = compare(now, then, ulps=ulps, rtol=rtol, atol=atol)
        if not comparisons:
            notes.append("the launch changed no buffer, then or now, so there was nothing to compare")
        elif not all(comparisons.values()):
            if _varies(outcome, run):
                notes.append(_VARIES)
            elif module is None and case.device == chosen.info.name and not case.missing:
                notes.append(_ONLY_THEN)
    if case.device != chosen.info.name:
        notes.append(f"it was captured on {case.device}")
    report = job.report(outcome, comparisons, notes)
    if check and not report:
        raise failure(report)
    return report


def _varies(first: Outcome, run: Callable[[], Outcome]) -> bool:
    """Atomics often repeat their order, so it tries several times, unless that is slow."""
    deadline = time.monotonic() + _SECONDS_OF_REPEATS
    for _ in range(_MOST_REPEATS):
        if not all(map(np.array_equal, first.results, run().results)):
            return True
        if time.monotonic() > deadline:
            break
    return False


def read_with(path: str | os.PathLike[str], module: Any = None) -> Case:
    """The capture, with a new build's code if one is given."""
    saved = capture_file.read(path)
    return saved if module is None else _with_new_build(saved, module)


def _with_new_build(case: Case, module: Any) -> Case:
    """Replace each captured module whose kernels the new build has."""
    if isinstance(module, Module):
        new = module.code
    elif isinstance(module, CodeObject | Image | str | os.PathLike | bytes | bytearray | memoryview):
        new = reader.read(module)
    else:
        raise ArgumentError(f"module must be a Module, a code object, a path or bytes; got {type(module).__name__}")
    offered = {name for image in new.images for name in image.kernels}
    codes = list(case.codes)
    for number in range(len(codes)):
        needed = {step.kernel for step in case.steps if step.code == number}
        if needed <= offered:
            codes[number] = recording.code_of(new, needed)
    if all(new_code is old_code for new_code, old_code in zip(codes, case.codes, strict=True)):
        needed_names = ", ".join(dict.fromkeys(step.kernel for step in case.steps))
        raise LoadError(
            f"the capture launches {needed_names}, but {new.origin} has only {', '.join(sorted(offered)[:8])}"
        )
    return dataclasses.replace(case, codes=tuple(codes))


def _abi_changes(saved: Case, case: Case) -> Iterator[str]:
    """The saved bytes go to a new build unchanged, which misreads them if an argument has another type."""
    for number, symbol in dict.fromkeys((step.code, step.kernel) for step in case.steps):
        old, new = saved.codes[number], case.codes[number]
        if new is not old:
            for change in diff(old.read(), new.read(), kernel=symbol).changes:
                if change.breaking and change.kernel is not None:
                    yield f"in the new build, {change.message}"

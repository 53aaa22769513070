"""A launch on copies of its buffers, with canaries round them and poison in its outputs."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rawconv.cpu.machine import watch
from rawconv.errors import ArgumentError, KernelError, VerificationError
from rawconv.runtime.device import Device
from rawconv.runtime.kernel import Kernel
from rawconv.verify import capture, options, worker
from rawconv.verify.case import ALIGNMENT, Case, roles
from rawconv.verify.case.arguments import Launchable
from rawconv.verify.case.roles import RESULT_ROLES, Role, Selection
from rawconv.verify.case.stage import Stage
from rawconv.verify.compare import failure
from rawconv.verify.emulated import Blocks, FaultyKernelError
from rawconv.verify.guard import checks, expectations
from rawconv.verify.guard.checks import Outcome
from rawconv.verify.guard.emulation import Request
from rawconv.verify.guard.report import LaunchReport

FENCE_ALIGNMENT = 16  # the widest load needs it


def guard(
    launch: Launchable | str | os.PathLike[str],
    *args: Any,
    outputs: Selection = None,
    inout: Selection = None,
    scratch: Selection = None,
    deterministic: bool = True,
    isolate: bool = False,
    timeout: float | None = None,
    fence: bool | int = False,
    runs: int = 3,
    expected: Any = None,
    ulps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    check: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    waive: str | Iterable[str] = (),
    blocks: Blocks | None = None,
) -> LaunchReport:
    """Run `launch(*args, **kwargs)` under guard, and leave one run's results in the caller's arrays.

    `launch` may be a capture's path, with no arguments.

    Buffers are listed by name, by position, or as themselves. `outputs` must be written whole and not read, `inout`
    may be read too, and `scratch` may end as anything. A finding raises VerificationError, unless `check` is false.

    `isolate` runs it in a worker, where a fault or a hang of `timeout` seconds ends as a KernelError and leaves this
    process's context alone. `fence` ends each buffer at an unmapped page (NVIDIA), aligned to 16 bytes or to the number
    given. `timeout` and `fence` imply `isolate`. `expected` is a reference for the output, or a dict of them by name.

    A CPU device runs the checks of `sanitize` too, less those that `waive` names, and can run only the given `blocks`.
    """
    __tracebackhide__ = True
    options.check_count("runs", runs)
    tolerances = {"ulps": ulps, "rtol": rtol, "atol": atol}
    options.check_amounts(**tolerances)
    if expectations.is_absent(expected) and any(value is not None for value in tolerances.values()):
        raise ArgumentError("a tolerance was given, but no expected result to compare with")
    fence_alignment = FENCE_ALIGNMENT if fence is True else fence
    if not isinstance(fence_alignment, int) or fence_alignment < 0 or (fence and ALIGNMENT % fence_alignment):
        raise ArgumentError(f"fence must be true, or an alignment: a power of two up to {ALIGNMENT}; got {fence!r}")
    request = Request(watch.check_waivers(waive), None if blocks is None else watch.check_blocks(blocks))
    call, recorded = capture.recorded(launch, args, kwargs)
    is_emulated = call.device.info.emulated
    if request.blocks and not is_emulated:
        raise ArgumentError(f"only a CPU device can run chosen blocks, and this is {call.device.info.name}")
    case = recorded.case
    cast = roles.assign(case, recorded.sources, outputs, inout, scratch)
    wanted = expectations.bind(case, recorded.sources, cast, expectations.on_host(expected))
    cast, alias_notes = roles.spare_aliased_outputs(case, cast)

    job = Job(call.device, case, cast, int(runs), deterministic, fence_alignment, request if is_emulated else None)
    apart = isolate or fence or timeout is not None or case.missing
    outcome = job.run_isolated(timeout) if apart else job.run(recorded.kernels)
    recorded.write_back(outcome.results, cast)
    call.download([source for source, role in zip(recorded.sources, cast, strict=True) if role != "input"])

    for note in case.notes:
        warnings.warn(f"{case.name}: {note}", stacklevel=2)
    comparisons = expectations.judge(case, outcome.results, wanted, tolerances, outcome.written)
    report = job.report(outcome, comparisons, (*case.notes, *recorded.unjudged(), *alias_notes))
    if check and not report:
        raise failure(report, FaultyKernelError if set(report.kinds) & set(watch.KINDS) else VerificationError)
    if check and any(comparison.inconclusive for comparison in comparisons.values()):
        warnings.warn(str(report), stacklevel=2)
    return report


class Job:
    """A case and how to guard it: all that a worker needs."""

    def __init__(
        self,
        device: Device,
        case: Case,
        cast: Sequence[Role],
        runs: int = 1,
        deterministic: bool = False,
        fence: int = 0,
        request: Request | None = None,
    ) -> None:
        self.device, self.case, self.cast = device, case, cast
        self.runs, self.deterministic, self.fence, self.request = runs, deterministic, fence, request

    def run(self, kernels: Sequence[Kernel] | None = None) -> Outcome:
        """Here, with the given kernels or with freshly loaded ones."""
        with Stage(self.device, self.case, kernels, fence=self.fence) as stage:
            return checks.examine(
                stage, self.cast, runs=self.runs, deterministic=self.deterministic, request=self.request
            )

    def run_isolated(self, timeout: float | None) -> Outcome:
        seconds = worker.deadline(timeout)
        with worker.Worker() as process:
            try:
                return process.call(self.run, name=self.case.name, timeout=seconds)
            except KernelError as error:
                raise KernelError("\n  ".join([str(error), *self.case.lacks])) from None

    def report(self, outcome: Outcome, comparisons: Mapping[str, Any], notes: Sequence[str]) -> LaunchReport:
        results = [buffer for buffer, role in zip(self.case.buffers, self.cast, strict=True) if role in RESULT_ROLES]
        return LaunchReport(
            name=self.case.name,
            device=self.device.info.name,
            runs=outcome.runs,
            findings=outcome.findings,
            comparisons=comparisons,
            notes=(*notes, *self.case.lacks, *outcome.notes),
            outputs={buffer.name: buffer.view.over(outcome.results[buffer.view.region]) for buffer in results},
            positions={buffer.position: buffer.name for buffer in results if buffer.position is not None},
        )

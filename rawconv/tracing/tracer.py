"""Lists, checks and captures the launches that the hub announces."""

import functools
import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Protocol

from rawconv.abi import coverage
from rawconv.abi.signature import Signature
from rawconv.drivers.backend import Backend
from rawconv.errors import DeviceError, Error, KernelError
from rawconv.tracing import callers, hub
from rawconv.tracing.checks import Checker
from rawconv.tracing.function import Function, Lister, Request
from rawconv.tracing.record import TracedKernel, TracedLaunch
from rawconv.tracing.settings import Settings
from rawconv.tracing.summary import Kind, Remark

if TYPE_CHECKING:
    from rawconv.tracing.capturing import Snapshot

PATIENCE = 5.0  # seconds. A kernel may be waiting for one that the program has yet to launch
_MOST_REMARKS = 10_000
_NUMBERS = re.compile(r"(?<=[ (])(?<!argument )(?<!byte )-?#?\d[\w.+-]*")


class Report(Protocol):
    def recorder(self, kernel: TracedKernel) -> Callable[[TracedLaunch], None]:
        """What takes this kernel's launches, before each runs."""

    def lister(self, kernel: TracedKernel, numbers: Iterator[int]) -> Lister | None:
        """What does the same without making records, if the report can."""

    def remark(self, remark: Remark) -> None: ...

    def awaiting(self, what: str | None) -> None:
        """The launch that is running now, in case its fault ends the process."""


class Tracer:
    def __init__(self, settings: Settings, report: Report) -> None:
        self.settings, self.report, self.checks = settings, report, settings.check
        self.checker = Checker()
        self.numbers = itertools.count(1)
        self.captured: set[object] = set()
        self.faulted = False
        self._said: set[tuple[str, str | None, str]] = set()
        self._stuck: set[int] = set()  # streams that outlasted our patience

    def start_again(self) -> None:
        """In a forked process, whose launches are its own."""
        self.numbers = itertools.count(1)

    def watch(self, function: Function) -> "_Watcher | None":
        if self.settings.kernels and not self.settings.wants(function.name, function.short_name):
            return None
        return _Watcher(self, function, self._signature(function))

    def see_graph(
        self, number: int, nodes: Sequence[Request], stream: int, caller: FrameType | None
    ) -> hub.Finish | None:
        launches = []
        for node in nodes:
            for watcher in hub.watchers_of(node.function):
                if isinstance(watcher, _Watcher) and watcher.tracer is self:
                    launches.append(watcher.see_node(node, stream, caller))
        if not (self.checks and launches):
            return None
        span = f"graph {number} (launches #{launches[0].number} to #{launches[-1].number})"
        backend = nodes[0].function.backend

        def finish(refusal: str | None) -> None:
            if refusal and not self.faulted:
                self.say("problem", f"{span} failed: {refusal}")
            elif not self.faulted:
                self.report.awaiting(span)
                try:
                    self.wait(backend, stream)
                except KernelError as error:
                    self.fault(f"a kernel of {span} faulted: {_cause(error)}")
                self.report.awaiting(None)

        return finish

    def note(self, text: str) -> None:
        self.say("note", text)

    def refused(self, reason: str) -> None:
        if not self.faulted and not self.checks:
            self.say("note", f"a launch failed: {reason}.\nIf an earlier kernel faulted, --check names it.")

    def say(self, kind: Kind, text: str, launch: TracedLaunch | None = None, *, always: bool = False) -> None:
        """Once for each kernel, whatever the numbers in it: a loop would bury the rest."""
        kernel = launch.kernel if launch else None
        key = kind, kernel, _NUMBERS.sub("", text)
        if always or (key not in self._said and len(self._said) < _MOST_REMARKS):
            self._said.add(key)
            self.report.remark(Remark(kind, text, kernel, launch.number if launch else None))

    def fault(self, text: str, launch: TracedLaunch | None = None) -> None:
        self.faulted = not (launch and launch.of.function.backend.info.emulated)
        if launch:
            launch.problems += (text,)
        self.say("problem", text, launch, always=self.faulted)

    def wait(self, backend: Backend, stream: int) -> bool:
        """Whether the stream came to its end. KernelError if a kernel faulted."""
        start = time.monotonic()
        while not _is_done(backend, stream):
            waited = time.monotonic() - start
            if stream in self._stuck or waited > PATIENCE:
                self._stuck.add(stream)
                self.note(f"a stream was still busy after {PATIENCE:g} s, so its launches were not waited for")
                return False
            time.sleep(waited / 4)
        self._stuck.discard(stream)
        return True

    def _signature(self, function: Function) -> Signature:
        signature, settings = function.description.signature, self.settings
        if not settings.headers or all(param.type_source == "prototype" for param in signature.params):
            return signature
        from rawconv.runtime import headers  # which brings a compiler

        code = function.description.code
        target = code.images[0].target if code else function.backend.info.target
        try:
            given = headers.Headers.of(settings.headers, settings.include_dirs, settings.defines)
            return headers.if_defined(given, target, signature).as_stated()
        except Error as error:
            self.note(f"{function.short_name} is listed without the header's types: {error}")
            return signature


class _Watcher:
    def __init__(self, tracer: Tracer, function: Function, signature: Signature) -> None:
        self.tracer, self._kernel = tracer, TracedKernel(function, signature)
        self._record = tracer.report.recorder(self._kernel)
        self._is_judged = not tracer.checks or not coverage.unjudged(signature)
        self._only_lists = not tracer.checks and not tracer.settings.capture
        self.lister = tracer.report.lister(self._kernel, tracer.numbers) if self._only_lists else None

    @functools.cached_property
    def _identity(self) -> object:
        """The same for a kernel that is loaded again, and another for each of Triton's specialisations."""
        code = self._kernel.function.description.code
        return self._kernel.function.name, code and hash(code.images[0].data)

    def _launch(self, request: Request, stream: int, caller: FrameType | None) -> TracedLaunch:
        _, shape, values, extras = request
        number = next(self.tracer.numbers)
        return TracedLaunch(number, self._kernel, shape, stream, values, extras, callers.source_line(caller))

    def see(self, request: Request, stream: int, caller: FrameType | None) -> hub.Finish | None:
        launch = self._launch(request, stream, caller)
        if self._only_lists or self.tracer.faulted:
            self._record(launch)
            return None
        with hub.undisturbed():
            self._check_and_record(launch)
            return self._prepare(launch)

    def see_node(self, request: Request, stream: int, caller: FrameType | None) -> TracedLaunch:
        launch = self._launch(request, stream, caller)
        self._check_and_record(launch)
        if self.tracer.settings.capture and self._identity not in self.tracer.captured:
            self.tracer.say("not captured", "it ran in a graph, where its memory cannot be read beforehand", launch)
        return launch

    def _check_and_record(self, launch: TracedLaunch) -> None:
        tracer = self.tracer
        if not tracer.checks or tracer.faulted:
            self._record(launch)
            return
        try:
            tracer.checker.examine(launch)
        finally:
            self._record(launch)
        if not self._is_judged:
            self._is_judged = True
            tracer.say("unjudged", coverage.in_words(coverage.unjudged(launch.signature)), launch)
        for problem in launch.problems:
            tracer.say("problem", problem, launch)
        for warning in launch.warnings:
            tracer.say("warning", warning, launch)

    def _prepare(self, launch: TracedLaunch) -> hub.Finish | None:
        """Under a check every launch is copied first, since nothing can be read once a kernel has faulted."""
        tracer, backend = self.tracer, self._kernel.function.backend
        is_first = bool(tracer.settings.capture) and self._identity not in tracer.captured
        if not (is_first or tracer.checks):
            return None
        try:
            is_idle = tracer.wait(backend, launch.stream)
        except KernelError as error:
            tracer.fault(f"work before #{launch.number} that was not watched faulted: {_cause(error)}")
            return None
        snapshot = None
        if tracer.settings.capture and is_idle:
            tracer.captured.add(self._identity)
            snapshot = self._snapshot(launch)
        if snapshot and is_first:
            self._save(launch, snapshot, finished=False)
        tracer.report.awaiting(str(launch))
        return functools.partial(self._finish, launch, snapshot)

    def _finish(self, launch: TracedLaunch, snapshot: "Snapshot | None", refusal: str | None) -> None:
        tracer = self.tracer
        failure = refusal and f"it failed: {refusal}"
        try:
            if (
                not refusal
                and tracer.wait(self._kernel.function.backend, launch.stream)
                and snapshot
                and launch.capture
            ):
                self._save(launch, snapshot, finished=True)
        except KernelError as error:
            failure = f"it faulted: {_cause(error)}"
        tracer.report.awaiting(None)
        if not failure:
            return
        if snapshot and not launch.capture:
            self._save(launch, snapshot, finished=False)
        failure += f"\n{launch}" + (f"\nIts capture is {launch.capture}" if launch.capture else "")
        if refusal:
            launch.problems += (failure,)
            tracer.say("problem", failure, launch)
        else:
            tracer.fault(failure, launch)

    def _snapshot(self, launch: TracedLaunch) -> "Snapshot | None":
        from rawconv.tracing import capturing  # which brings NumPy, that a listing does without

        _, code, lack = self._kernel.function.description
        try:
            if code is not None:
                return capturing.take(launch, code, self.tracer.settings.capture_limit)
        except (Error, MemoryError) as error:
            lack = str(error) or "the host is out of memory"
        self.tracer.say("not captured", lack, launch)
        return None

    def _save(self, launch: TracedLaunch, snapshot: "Snapshot", *, finished: bool) -> None:
        from rawconv.verify import capture_file

        path = capture_file.path_in(self.tracer.settings.capture or "", launch.number, launch.kernel)
        try:
            case = snapshot.finished() if finished else snapshot.case
            capture_file.write(path, case)
        except Error as error:
            self.tracer.say("note" if finished else "not captured", f"{path} was not written whole: {error}", launch)
            return
        launch.capture = str(path)
        if not finished:
            lacks = "".join(f"\nincomplete: {reason}" for reason in case.missing)
            self.tracer.say("captured", f"{path}{lacks}", launch, always=True)


def _is_done(backend: Backend, stream: int) -> bool:
    try:
        return backend.stream_done(stream)
    except KernelError:
        raise
    except DeviceError:  # it is no stream, and the driver will refuse the launch
        return True


def _cause(error: KernelError) -> str:
    """Without the name of our own call that met it."""
    return str(error).partition(": ")[2] or str(error)

"""The tracer in one process of a traced program."""

import contextlib
import fcntl
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from rawconv.tracing import attaching, hub, trace_file
from rawconv.tracing.callers import source_line
from rawconv.tracing.function import PLAIN, Lister, Values
from rawconv.tracing.program import ledger
from rawconv.tracing.record import TracedKernel, TracedLaunch
from rawconv.tracing.settings import Settings
from rawconv.tracing.summary import Remark
from rawconv.tracing.tracer import Tracer

STARTED = "RAWCONV_TRACE_STARTED"  # tells the native shim that this process needs no help
_LOWEST_DESCRIPTOR = 200  # out of the way of those that a program counts on


class _Report:
    def __init__(self, folder: Path, run: dict[str, Any]) -> None:
        self._folder, self._quiet = folder, run["quiet"]
        self._tally = ledger.Tally(folder)
        self._prefix = "rawconv: " if run["command"] == os.getppid() else f"rawconv[{os.getpid()}]: "
        # Output that a program reads from its child must not change, so lines go there only if it is the command's.
        is_shared = _identity(2) == run["stderr"]
        self._lines = _kept(2) if is_shared else _opened(folder / ledger.LINES)
        self._json = run["json"] and _opened(run["json"])

    def recorder(self, kernel: TracedKernel) -> Callable[[TracedLaunch], None]:
        place = self._tally.place_of(kernel.function.short_name)
        counts, prefix, lines, write = self._tally.counts, self._prefix, self._lines, os.write

        def record(launch: TracedLaunch) -> None:
            counts[place] += 1
            if not self._quiet:
                write(lines, f"{prefix}{launch}\n".encode())  # unbuffered, as the program may be about to crash
            if self._json:
                write(self._json, trace_file.line("launch", launch.to_json()))

        return record

    def lister(self, kernel: TracedKernel, numbers: Iterator[int]) -> Lister | None:
        if self._json or self._quiet:
            return None
        place = self._tally.place_of(kernel.function.short_name)
        counts, prefix, lines, line = self._tally.counts, self._prefix, self._lines, kernel.format.line

        def list_it(shape: Sequence[int], stream: int, values: Values, caller: FrameType | None) -> None:
            counts[place] += 1
            text, source = f"{prefix}#{next(numbers)} {line(shape, stream, values, PLAIN)}", source_line(caller)
            os.write(lines, (f"{text} at {source}\n" if source else f"{text}\n").encode())

        return list_it

    def remark(self, remark: Remark) -> None:
        ledger.append(self._folder / ledger.REMARKS, remark)
        if self._json and remark.kind in ("problem", "note", "unjudged"):
            os.write(self._json, trace_file.line(remark.kind, {"number": remark.number, "text": remark.text}))
        if remark.kind != "unjudged":
            with contextlib.suppress(OSError):
                os.write(self._lines, f"{self._prefix}{remark}\n".encode())

    def awaiting(self, what: str | None) -> None:
        self._tally.awaiting(what)

    def after_fork(self) -> None:
        self._tally, self._prefix = ledger.Tally(self._folder), f"rawconv[{os.getpid()}]: "


def start() -> None:
    """Once in each process, as early as can be."""
    if hub.listeners:
        return
    folder = Path(os.environ[ledger.VARIABLE])
    try:
        run = json.loads((folder / ledger.SETTINGS).read_bytes())
    except FileNotFoundError:  # this process has outlived the command
        return
    os.environ[STARTED] = str(os.getpid())
    report = _Report(folder, run)
    tracer = Tracer(Settings(**run["settings"]), report)

    def after_fork() -> None:
        os.environ[STARTED] = str(os.getpid())
        report.after_fork()
        tracer.start_again()
        hub.ask_again()

    os.register_at_fork(after_in_child=after_fork)
    attaching.attach(tracer)


def _identity(descriptor: int) -> list[int] | None:
    with contextlib.suppress(OSError):
        status = os.fstat(descriptor)
        return [status.st_dev, status.st_ino]
    return None


def _kept(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _LOWEST_DESCRIPTOR)


def _opened(path: str | Path) -> int:
    with open(path, "ab") as file:
        return _kept(file.fileno())

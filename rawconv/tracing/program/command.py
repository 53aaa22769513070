"""Runs a program with the tracer in each of its processes."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rawconv.drivers.hip import library as hip_library
from rawconv.errors import ArgumentError, Error
from rawconv.tracing.program import ledger, native
from rawconv.tracing.settings import Settings
from rawconv.tracing.summary import Remark, summarise

_STARTUP = Path(__file__).with_name("startup")
_SECONDS_BETWEEN_RELAYS = 0.1


class Ending(NamedTuple):
    status: int  # the program's; minus a signal's number if that ended it
    summary: str
    has_problems: bool


def run(command: Sequence[str], settings: Settings, *, json_path: str | None, quiet: bool) -> Ending:
    if sys.platform != "linux":
        raise ArgumentError("another program can be traced only on Linux")
    if not shutil.which(command[0]):
        advice = f"\n  For a script, give its interpreter: python {command[0]}" if os.path.isfile(command[0]) else ""
        raise ArgumentError(f"cannot run {command[0]}: there is no such program{advice}")
    if json_path:
        Path(json_path).write_bytes(b"")
    with tempfile.TemporaryDirectory(prefix="rawconv-trace-", ignore_cleanup_errors=True) as name:
        folder, error_stream = Path(name), os.fstat(2)
        run = {
            "settings": dataclasses.asdict(settings),
            "json": json_path and os.path.abspath(json_path),
            "quiet": quiet,
            "command": os.getpid(),
            "stderr": [error_stream.st_dev, error_stream.st_ino],
        }
        (folder / ledger.SETTINGS).write_text(json.dumps(run), encoding="ascii")
        process = subprocess.Popen(command, env=_environment(folder, settings), close_fds=False)
        with _signals_passed_to(process):
            status = _relay_until_its_end(process, folder / ledger.LINES)
        counts, remarks = ledger.read(folder, crashed=-status in (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS))
    has_problems = any(remark.kind == "problem" for remark in remarks)
    return Ending(status, summarise(counts, remarks, checked=settings.check), has_problems)


def _environment(folder: Path, settings: Settings) -> dict[str, str]:
    variables = dict(os.environ)
    variables[ledger.VARIABLE] = str(folder)
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
    packages = [path for path in sys.path if path.endswith("-packages")]
    variables["RAWCONV_TRACE_PATH"] = os.pathsep.join([str(Path(__file__).parents[3]), *packages])
    if settings.capture:  # JAX would otherwise put every array in one allocation, of most of the GPU's memory
        variables.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    try:
        variables |= native.environment(folder, for_hip=hip_library.may_be_used())
    except Error as error:
        ledger.append(folder / ledger.REMARKS, Remark("note", f"processes other than Python's are not traced: {error}"))
    return variables


@contextlib.contextmanager
def _signals_passed_to(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    """The terminal sends its own to the program as well, so those are only outlived."""
    handlers = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGINT, signal.SIGQUIT)}
    for number in (signal.SIGTERM, signal.SIGHUP):
        handlers[number] = signal.signal(number, lambda got, _: process.send_signal(got))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _relay_until_its_end(process: "subprocess.Popen[bytes]", path: Path) -> int:
    path.touch()
    with open(path, "rb") as lines, open(2, "wb", buffering=0, closefd=False) as error_stream:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_BETWEEN_RELAYS)
            with contextlib.suppress(BrokenPipeError):
                shutil.copyfileobj(lines, error_stream)
            if process.returncode is not None:
                return process.returncode

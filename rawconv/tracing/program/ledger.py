"""The folder through which a run's processes report to the command. What is in it outlives a crash.

For each process: PID.kernels has a line of JSON for each kernel, and PID.counts a shared page of their launches, behind
the text of the launch that is being waited for. `remarks` has a line of JSON for each, and `lines` is for the processes
whose standard error is not the command's.
"""

import collections
import contextlib
import json
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rawconv.tracing.summary import Remark

VARIABLE = "RAWCONV_TRACE_FOLDER"
SETTINGS, REMARKS, LINES = "settings.json", "remarks", "lines"
_AWAITING = 2048  # bytes
_MOST_KERNELS = 1 << 20  # the file is sparse
_COUNT = 8


def append(path: Path, record: object) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "ab", buffering=0) as file:  # the command may have ended
        file.write(json.dumps(record).encode() + b"\n")


class Tally:
    """One process's part. Its files are made with its first kernel."""

    def __init__(self, folder: Path) -> None:
        self._stem = folder / f"{os.getpid()}-{os.urandom(4).hex()}"
        self._places: dict[str, int] = {}
        self._lock = threading.Lock()
        self._page = memoryview(bytearray())
        self.counts = self._page.cast("Q")

    def place_of(self, name: str) -> int:
        with self._lock:
            if not self._places:
                self._map()
            if name not in self._places:
                self._places[name] = len(self._places)
                append(self._stem.with_suffix(".kernels"), name)
            return self._places[name]

    def awaiting(self, what: str | None) -> None:
        if self._places:
            text = (what or "").encode()[: _AWAITING - 1] + b"\0"
            self._page[: len(text)] = text

    def _map(self) -> None:
        size = _AWAITING + _MOST_KERNELS * _COUNT
        try:
            with open(self._stem.with_suffix(".counts"), "w+b") as file:
                file.truncate(size)
                self._page = memoryview(mmap.mmap(file.fileno(), size))
        except FileNotFoundError:
            self._page = memoryview(mmap.mmap(-1, size))
        self.counts = self._page[_AWAITING:].cast("Q")


def read(folder: Path, *, crashed: bool) -> tuple[collections.Counter[str], list[Remark]]:
    counts: collections.Counter[str] = collections.Counter()
    remarks = [Remark(*record) for record in _records(folder / REMARKS)]
    for path in sorted(folder.glob("*.kernels"), key=os.path.getmtime):
        names = list(_records(path))
        with open(path.with_suffix(".counts"), "rb") as file:
            page = file.read(_AWAITING + len(names) * _COUNT)
        counts.update(dict(zip(names, memoryview(page)[_AWAITING:].cast("Q"), strict=True)))
        if running := page[:_AWAITING].partition(b"\0")[0].decode(errors="replace"):
            remarks.append(
                Remark("problem" if crashed else "note", f"a process ended while this was running: {running}")
            )
    return counts, remarks


def _records(path: Path) -> Iterator[Any]:
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []  # a last line may be cut short
    return map(json.loads, lines)

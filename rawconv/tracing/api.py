"""`rc.trace`."""

import collections
import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rawconv.errors import ArgumentError
from rawconv.tracing import attaching
from rawconv.tracing.record import TracedKernel, TracedLaunch
from rawconv.tracing.settings import DEFAULT_CAPTURE_LIMIT, Settings
from rawconv.tracing.summary import Remark, summarise
from rawconv.tracing.tracer import Tracer

StrPath = str | os.PathLike[str]


class Trace(list[TracedLaunch]):
    """The launches in their order. It fills as the block runs."""

    def __init__(self, checked: bool = False) -> None:
        super().__init__()
        self._checked = checked
        self._remarks: list[Remark] = []

    @property
    def problems(self) -> list[str]:
        """What a check is certain of, each kind once for each kernel."""
        return self._said("problem")

    @property
    def warnings(self) -> list[str]:
        return self._said("warning")

    @property
    def notes(self) -> list[str]:
        """What could not be seen, or not be captured."""
        return self._said("note", "not captured")

    def summary(self) -> str:
        return summarise(collections.Counter(launch.kernel for launch in self), self._remarks, checked=self._checked)

    def _said(self, *kinds: str) -> list[str]:
        return [str(remark) for remark in self._remarks if remark.kind in kinds]

    def __str__(self) -> str:
        return "\n".join([*map(str, self), *self.warnings, self.summary()])


class _IntoTrace:
    def __init__(self, launches: Trace) -> None:
        self._launches = launches

    def recorder(self, kernel: TracedKernel) -> Callable[[TracedLaunch], None]:
        return self._launches.append

    def lister(self, kernel: TracedKernel, numbers: Iterator[int]) -> None:
        return None

    def remark(self, remark: Remark) -> None:
        self._launches._remarks.append(remark)

    def awaiting(self, what: str | None) -> None:
        pass


@contextlib.contextmanager
def trace(
    kernel: str | Iterable[str] | None = None,
    *,
    check: bool = False,
    capture: StrPath | None = None,
    capture_limit: int = DEFAULT_CAPTURE_LIMIT,
    header: StrPath | Iterable[StrPath] | None = None,
    include_dirs: Iterable[StrPath] = (),
    defines: Mapping[str, Any] | None = None,
) -> Iterator[Trace]:
    """List every launch in this process while the block runs, whichever library or thread makes it.

    `kernel` keeps those whose names match a pattern. `check` looks at each launch's arguments and waits for it, and
    fills `.problems` and `.warnings`. `capture` is a folder for the first launch of each kernel, with at most
    `capture_limit` bytes of memory. `header` gives structs their fields. What could not be seen becomes a warning.
    """
    settings = settings_for(kernel, check, capture, capture_limit, header, include_dirs, defines)
    launches = Trace(check)
    tracer = Tracer(settings, _IntoTrace(launches))
    attaching.attach(tracer)
    try:
        attaching.attach_ours()
        yield launches
    finally:
        attaching.detach(tracer)
    for note in launches.notes:
        warnings.warn(f"rc.trace: {note.removeprefix('note: ')}", stacklevel=3)


def _paths(given: StrPath | Iterable[StrPath] | None) -> tuple[str, ...]:
    return tuple(map(os.path.abspath, [given] if isinstance(given, str | os.PathLike) else given or ()))


def settings_for(
    kernel: str | Iterable[str] | None,
    check: bool,
    capture: StrPath | None,
    capture_limit: int,
    header: StrPath | Iterable[StrPath] | None,
    include_dirs: Iterable[StrPath],
    defines: Mapping[str, Any] | None,
) -> Settings:
    """With absolute paths, since the program may change its folder. The capture's folder is made."""
    patterns = tuple(kernel) if isinstance(kernel, Iterable) and not isinstance(kernel, str) else (kernel,)
    if kernel is not None and not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentError(f"got {kernel!r} as the kernel, expected a name, a pattern or a list of them")
    if not isinstance(capture_limit, int) or capture_limit < 1:
        raise ArgumentError(f"got {capture_limit!r} as the capture's limit, expected a number of bytes")
    headers, folders = _paths(header), _paths(include_dirs)
    if absent := [path for path in headers if not os.path.isfile(path)]:
        raise ArgumentError(f"there is no header {absent[0]}")
    if capture is not None:
        try:
            Path(capture).mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(f"cannot make the folder {os.fspath(capture)}: {error.strerror}") from None
    return Settings(
        kernels=tuple(filter(None, patterns)),
        check=bool(check),
        capture=None if capture is None else os.path.abspath(capture),
        capture_limit=capture_limit,
        headers=headers,
        include_dirs=folders,
        defines=dict(defines or {}),
    )

"""Starts the drivers' sources for the first tracer, and ends them with the last, so that a profiler can follow."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from typing import Any, Protocol

from rawconv.drivers.hip import library as hip_library
from rawconv.errors import DeviceError, NoDeviceError
from rawconv.tracing import hub


class Source(Protocol):
    def end(self) -> None: ...


_MAY_LOAD_OR_FOLLOW = frozenset({"import", "exec", "ctypes.dlopen", "ctypes.dlsym"})
_sources: dict[str, Source | None] = {}
_lock = threading.RLock()


def attach(listener: hub.Listener) -> None:
    with _lock:
        hub.add(listener)
        if sys.platform != "linux":
            listener.note("only rawconv's own launches can be seen on this system")
        elif "cuda" not in _sources:
            from rawconv.tracing.sources.cuda import CudaSource

            try:
                with contextlib.suppress(NoDeviceError):
                    _sources["cuda"] = CudaSource()
            except DeviceError as error:
                listener.note(f"other libraries' launches on NVIDIA GPUs cannot be seen: {error}")
        if sys.platform == "linux" and hip_library.may_be_used() and not _attach_hip():
            _watch_for_hip()


def _attach_hip() -> bool:
    """Whether HIP is loaded. We never load it: a framework brings a copy of its own, which must be the only one."""
    if "hip" not in _sources and hip_library.already_loaded("amdhip64"):
        _sources["hip"] = None
        from rawconv.tracing.sources.hip import HipSource

        try:
            _sources["hip"] = HipSource()
        except DeviceError as error:
            hub.note(f"other libraries' launches on AMD GPUs cannot be seen: {error}")
    return "hip" in _sources


@functools.cache
def _watch_for_hip() -> None:
    """It comes with an extension module or through ctypes, so look at the first import or call after each of those."""
    is_due = False

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal is_due
        if event in _MAY_LOAD_OR_FOLLOW and hub.listeners and "hip" not in _sources:
            was_due, is_due = is_due, False
            try:
                if was_due:
                    _attach_hip()
            except Exception:
                hub.report_error()
            is_due = event == "ctypes.dlopen" or (event == "import" and arguments[1] is not None)

    sys.addaudithook(audit)


def attach_ours() -> None:
    """Apart from the rest, since the runtime brings NumPy, which a traced program may want to set up itself."""
    from rawconv.tracing.sources.ours import OurSource

    with _lock:
        if hub.listeners and "ours" not in _sources:
            _sources["ours"] = OurSource(lambda kind: _sources.get(kind) is not None)


def detach(listener: hub.Listener) -> None:
    with _lock:
        hub.remove(listener)
        if not hub.listeners:
            _end_all()


def _end_all() -> None:
    while _sources:
        if source := _sources.popitem()[1]:
            source.end()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


atexit.register(_end_all)  # libraries unload their modules after Python has ended, where a callback would crash
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

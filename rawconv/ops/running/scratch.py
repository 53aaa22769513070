"""Scratch memory, and who owns it: a plan, a graph that is being captured, or a thread for one of its streams.

A framework's allocator comes before these where it can serve; see `Framework.workspace`.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device

_THREAD_SHARE = 1 / 16  # of a device's memory, for all the streams of a thread
_MOST_STREAMS = 64
_LEAST_COUNTERS = 1 << 16  # bytes; more than most problems ask, so that they seldom grow


class Scratch:
    """Memory for launches that run in turn. It grows to the most that any has asked for."""

    def __init__(self, device: Device, kept: list[object] | None = None) -> None:
        self.device = device
        self.kept = kept  # in a graph, what it keeps alive
        self.workspace: DeviceArray | None = None
        self.counters: DeviceArray | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.workspace, self.counters) if array is not None)

    def workspace_address(self, size: int) -> int:
        if self.workspace is None or self.workspace.nbytes < size:
            self.workspace = None  # first, so that both need not fit; freeing waits for the launches that use it
            self.workspace = self._allocate(size)
        return self.workspace.address

    def counters_address(self, size: int, stream: int) -> int:
        """They are zeroed once, since every kernel leaves them as it found them."""
        if self.counters is None or self.counters.nbytes < size:
            counters = self._allocate(max(size, _LEAST_COUNTERS))
            self.device.backend.fill(counters.address, 0, counters.nbytes, stream)
            self.counters = counters
        return self.counters.address

    def _allocate(self, size: int) -> DeviceArray:
        array = self.device.empty(size, "uint8")
        if self.kept is not None:
            self.kept.append(array)
        return array


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.streams: dict[tuple[Device, int], Scratch] = {}


class _ForeignGraph(NamedTuple):
    is_destroyed: Callable[[], bool]
    streams: dict[int, Scratch]


_thread = _PerThread()
_foreign_graphs: dict[tuple[Device, int], _ForeignGraph] = {}  # by the capture's number


def of_thread(device: Device, stream: int, workspace_size: int = 0) -> Scratch:
    """This thread's for a stream, which ends with the thread. Its other streams make room for a workspace so large."""
    streams = _thread.streams
    found = streams.get((device, stream))
    if found is not None and (not workspace_size or workspace_size <= getattr(found.workspace, "nbytes", 0)):
        return found
    found = streams.pop((device, stream), None) or Scratch(device)
    others = [key for key in streams if key[0] is device]
    room = _THREAD_SHARE * device.info.memory - workspace_size
    while others and (len(others) >= _MOST_STREAMS or sum(streams[key].nbytes for key in others) > room):
        del streams[others.pop(0)]
    streams[device, stream] = found
    return found


def of_graph(device: Device, stream: int) -> Scratch | None:
    """That of the graph which the stream is capturing, or None. Branches run side by side, so each has its own."""
    if (kept := device.captures.get(stream)) is not None:
        found = next((item for item in kept if type(item) is Scratch), None)
        if found is None:
            kept.insert(0, found := Scratch(device, []))
        return found
    if not (capture := device.backend.capture_id(stream)):
        return None
    if (device, capture) not in _foreign_graphs:
        _release_destroyed()
        _foreign_graphs[device, capture] = _ForeignGraph(device.backend.watch_capture(stream), {})
    return _foreign_graphs[device, capture].streams.setdefault(stream, Scratch(device, []))


def any_foreign_graph() -> bool:
    """Whether a graph that another library captured still holds launches of ours."""
    if _foreign_graphs and all(graph.is_destroyed() for graph in list(_foreign_graphs.values())):
        _release_destroyed()
    return bool(_foreign_graphs)


def _release_destroyed() -> None:
    for key, graph in list(_foreign_graphs.items()):
        if graph.is_destroyed():
            _foreign_graphs.pop(key, None)

"""What every emulator's back end has: memory, streams, events and graphs.

Work runs when it is submitted, which is one legal order of streams.
"""

import ctypes
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable
from typing import TypeVar

from rawconv.cpu.machine.heap import Heap
from rawconv.drivers.backend import Backend, LaunchConfig, PreparedLaunch
from rawconv.errors import DeviceError

Work = Callable[[], object]
Item = TypeVar("Item")


@functools.cache
def _process_heap() -> Heap:
    """One for the process, as a GPU's memory is one however often the device is opened."""
    return Heap()


def live(table: dict[int, Item], handle: int, kind: str) -> Item:
    if handle not in table:
        raise DeviceError(f"{handle:#x} is not a live {kind} of the CPU device")
    return table[handle]


class EmulatedBackend(Backend):
    """An emulator adds `info`, `load`, `unload`, `variable`, `function` and `prepare`."""

    def __init__(self) -> None:
        self.heap = _process_heap()
        self.handles = itertools.count(0x100)
        self._events: dict[int, float | None] = {}
        self._captures: dict[int, list[Work]] = {}  # by stream
        self._captured_events: dict[int, list[Work]] = {}  # waiting for one of these joins its capture
        self._graphs: dict[int, list[Work]] = {}

    def submit(self, stream: int, work: Work) -> None:
        if stream in self._captures:
            self._captures[stream].append(work)
        else:
            work()

    def free_memory(self) -> int:
        return self.heap.capacity - self.heap.used

    def allocate(self, size: int) -> int:
        return self.heap.allocate(size).start

    def free(self, address: int) -> None:
        self.heap.free(address)

    def allocation_at(self, address: int) -> tuple[int, int] | None:
        found = self.heap.find(address)
        return (found.start, found.size) if found else None

    def allocate_pinned(self, size: int) -> int:
        return self.allocate(size)

    def free_pinned(self, address: int) -> None:
        self.free(address)

    def allocate_fenced(self, size: int) -> int:
        return self.allocate(size)  # every access is checked here

    def map_host(self, address: int, size: int) -> int:
        return self.heap.allocate(size, host=address).start

    def unmap_host(self, address: int) -> None:
        self.free(address)

    def _host(self, address: int, size: int) -> int:
        allocation = self.heap.find(address)
        if allocation is None or address + size > allocation.end:
            raise DeviceError(f"{size} bytes at {address:#x} are not within a live allocation of the CPU device")
        return allocation.host + address - allocation.start

    def upload(self, to: int, host: int, size: int, stream: int) -> None:
        self.submit(stream, lambda: ctypes.memmove(self._host(to, size), host, size))

    def download(self, host: int, source: int, size: int, stream: int) -> None:
        self.submit(stream, lambda: ctypes.memmove(host, self._host(source, size), size))

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        self.submit(stream, lambda: ctypes.memmove(self._host(to, size), self._host(source, size), size))

    def fill(self, to: int, byte: int, size: int, stream: int) -> None:
        self.submit(stream, lambda: ctypes.memset(self._host(to, size), byte, size))

    def synchronize(self) -> None:
        pass

    def create_stream(self) -> int:
        return next(self.handles)

    def destroy_stream(self, stream: int) -> None:
        self._captures.pop(stream, None)

    def synchronize_stream(self, stream: int) -> None:
        if stream in self._captures:
            raise DeviceError("cannot wait for a stream while it is being captured")

    def wait_event(self, stream: int, event: int) -> None:
        live(self._events, event, "event")
        if event in self._captured_events:
            self._captures.setdefault(stream, self._captured_events[event])

    def create_event(self) -> int:
        event = next(self.handles)
        self._events[event] = None
        return event

    def destroy_event(self, event: int) -> None:
        self._events.pop(event, None)
        self._captured_events.pop(event, None)

    def record_event(self, event: int, stream: int) -> None:
        live(self._events, event, "event")
        if stream in self._captures:
            self._captured_events[event] = self._captures[stream]
        else:
            self._captured_events.pop(event, None)
            self._events[event] = time.perf_counter()

    def synchronize_event(self, event: int) -> None:
        live(self._events, event, "event")

    def event_done(self, event: int) -> bool:
        live(self._events, event, "event")
        return True

    def elapsed_ms(self, start: int, stop: int) -> float:
        began, ended = live(self._events, start, "event"), live(self._events, stop, "event")
        if began is None or ended is None:
            raise DeviceError("cannot time an event that has not been recorded")
        return (ended - began) * 1e3

    def begin_capture(self, stream: int) -> None:
        if stream == 0 or stream in self._captures:
            raise DeviceError("cannot capture the default stream, or one that is being captured")
        self._captures[stream] = []

    def end_capture(self, stream: int) -> int:
        work = live(self._captures, stream, "capturing stream")
        for table in (self._captures, self._captured_events):
            for handle in [handle for handle, capture in table.items() if capture is work]:
                del table[handle]
        graph = next(self.handles)
        self._graphs[graph] = work
        return graph

    def launch_graph(self, graph: int, stream: int) -> None:
        for work in live(self._graphs, graph, "graph"):
            self.submit(stream, work)

    def destroy_graph(self, graph: int) -> None:
        self._graphs.pop(graph, None)


class EmulatedLaunch(PreparedLaunch):
    """`fire` raises a kernel's fault itself, and leaves the device usable. `run` takes the packed arguments."""

    def __init__(
        self, backend: EmulatedBackend, run: Callable[[LaunchConfig, bytes], None], config: LaunchConfig, size: int
    ) -> None:
        self.buffer = (ctypes.c_char * size)()
        self.fire = self._fire
        self._backend = backend
        self._run = run
        self._config = config
        self._stream = 0

    def _fire(self) -> int:
        self._backend.submit(self._stream, functools.partial(self._run, self._config, self.buffer.raw))
        return 0

    def set_grid(self, x: int, y: int, z: int) -> None:
        self._config = dataclasses.replace(self._config, grid=(x, y, z))

    def set_stream(self, stream: int) -> None:
        self._stream = stream

    def recover(self, status: int) -> None:
        raise DeviceError(f"a launch on the CPU device has no status {status}")

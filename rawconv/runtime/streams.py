"""Streams, events and graphs."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any, Self

from rawconv.errors import ArgumentError, Error
from rawconv.runtime.core.base import BaseDevice
from rawconv.runtime.core.resources import Resource
from rawconv.runtime.launching import observers

StreamLike = Any  # None, a Stream, a framework's stream, or a raw handle

_LARGEST_HANDLE = 2**64 - 1
_SPECIAL_HANDLES = 3  # the default stream, and the driver's names for the legacy and the per-thread one
_LOWEST_POINTER = 2**16


class Stream:
    """A queue of work. It is ordered with the default stream, and runs beside other streams."""

    def __init__(self, device: BaseDevice) -> None:
        self.device = device
        self.handle = device.backend.create_stream()
        self._resource = Resource(device, self.handle, device.backend.destroy_stream)

    def synchronize(self) -> None:
        self.device.backend.synchronize_stream(self.handle)

    def record(self, event: "Event | None" = None) -> "Event":
        if event is not None and not isinstance(event, Event):
            raise ArgumentError(f"got {type(event).__name__} to record, expected an event from dev.event()")
        return (event or Event(self.device)).record(self)

    def wait(self, other: "Event | StreamLike") -> None:
        """Hold later work on this stream until an event, or what another stream holds now, is done."""
        if not isinstance(other, Event):
            other = Event(other.device if isinstance(other, Stream) else self.device).record(other)
        self.device.backend.wait_event(self.handle, other.handle)

    @contextlib.contextmanager
    def capture(self) -> Iterator["Graph"]:
        """Record what the block puts on this stream, without running it, as a graph to launch afterwards."""
        graph, backend = Graph(self), self.device.backend

        def keep_alive(launch: observers.Launch) -> None:
            if launch.kernel.device is self.device:
                graph._kept += launch.kernel.dependencies(launch.args)
                if launch.stream == self.handle or self._shares_capture(launch.stream):
                    graph._launches.append(dataclasses.replace(launch, args=None))

        with self.device.capturing(self.handle, graph._kept), observers.observing(keep_alive):
            backend.begin_capture(self.handle)
            try:
                yield graph
            except BaseException:
                with contextlib.suppress(Error):
                    backend.destroy_graph(backend.end_capture(self.handle))
                raise
            graph._resource = Resource(self.device, backend.end_capture(self.handle), backend.destroy_graph)

    def _shares_capture(self, other: int) -> bool:
        """A stream joins a capture by waiting for one of its events."""
        number = self.device.backend.capture_id(other) if other >= _SPECIAL_HANDLES else 0
        return bool(number) and number == self.device.backend.capture_id(self.handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<Stream {self.handle:#x} on {self.device}>"


class Event:
    """A point in a stream, to wait for or to time from."""

    def __init__(self, device: BaseDevice) -> None:
        self.device = device
        self.handle = device.backend.create_event()
        self._resource = Resource(device, self.handle, device.backend.destroy_event)
        self._recorded = False

    def record(self, stream: StreamLike = None) -> Self:
        self.device.backend.record_event(self.handle, stream_handle(stream, self.device))
        self._recorded = True
        return self

    def synchronize(self) -> None:
        self.device.backend.synchronize_event(self.handle)

    @property
    def done(self) -> bool:
        return self.device.backend.event_done(self.handle)

    def elapsed_ms(self, stop: "Event") -> float:
        """The time from this event to `stop`. It waits for both."""
        if not isinstance(stop, Event) or stop.device is not self.device:
            raise ArgumentError(f"got {stop!r} to time up to, expected an event of {self.device}")
        if not (self._recorded and stop._recorded):
            raise ArgumentError("record both events before asking for the time between them")
        self.synchronize()
        stop.synchronize()
        return self.device.backend.elapsed_ms(self.handle, stop.handle)


class Graph:
    """Captured work, made by `Stream.capture`. It keeps the kernels and the arrays that it was given alive."""

    def __init__(self, stream: Stream) -> None:
        self.device, self.stream = stream.device, stream
        self._resource: Resource | None = None
        self._kept: list[object] = []
        self._launches: list[observers.Launch] = []

    def launch(self, stream: StreamLike = None) -> None:
        """Run it again, on the stream that captured it unless given another."""
        if self._resource is None:
            raise ArgumentError("this graph cannot be launched: its capture failed, or has not ended")
        handle = self.stream.handle if stream is None else stream_handle(stream, self.device)
        if self._launches and observers.graph_observers:
            with observers.graph_observers[0](self, self._launches, handle):
                self.device.backend.launch_graph(self._resource.handle, handle)
        else:
            self.device.backend.launch_graph(self._resource.handle, handle)


def stream_handle(stream: StreamLike, device: BaseDevice) -> int:
    """The driver's handle for a stream of ours, of PyTorch, of CuPy or of cuda.core; 0 for None."""
    if stream is None:
        return 0
    if isinstance(stream, Stream):
        if stream.device is not device:
            raise ArgumentError(f"got a stream of {stream.device}, expected one of {device}")
        return stream.handle
    handle = stream if type(stream) is int else _foreign_handle(stream, device)
    # The driver follows a handle as a pointer, so a small number (shared bytes in the wrong place) would crash it.
    follows_pointers = device.info.kind == "cuda"
    if not 0 <= handle <= _LARGEST_HANDLE or (follows_pointers and _SPECIAL_HANDLES <= handle < _LOWEST_POINTER):
        raise ArgumentError(f"{handle} is not a stream's handle")
    return handle


def _foreign_handle(stream: Any, device: BaseDevice) -> int:
    index = getattr(stream, "device_index", getattr(stream, "device_id", None))
    if isinstance(index, int) and index >= 0 and (index != device.info.index or device.info.emulated):
        raise ArgumentError(f"got a stream of GPU {index}, expected one of {device}")
    if isinstance(stream, numbers.Integral) and not isinstance(stream, bool):
        return int(stream)
    if protocol := getattr(stream, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    for attribute in ("cuda_stream", "ptr"):  # PyTorch, CuPy
        if isinstance(handle := getattr(stream, attribute, None), int):
            return handle
    if type(stream).__name__ == "c_void_p":
        return stream.value or 0
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):  # cuda.bindings
        return int(stream)
    raise ArgumentError(
        f"got {type(stream).__name__} as a stream, expected dev.stream(), a PyTorch or CuPy stream, or a handle"
    )

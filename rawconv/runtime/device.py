"""A device: where arrays live and modules load."""

import contextlib
import ctypes
import importlib
import math
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from rawconv.drivers.backend import Backend, DeviceInfo
from rawconv.errors import ArgumentError, DeviceError, OutOfMemoryError
from rawconv.numerics import dtypes
from rawconv.objects.image import CodeObject, Image
from rawconv.runtime.array import DeviceArray, to_host
from rawconv.runtime.core import discovery, memory
from rawconv.runtime.core.resources import Resource
from rawconv.runtime.core.shapes import Shape, check_shape
from rawconv.runtime.interop import foreign
from rawconv.runtime.launching.site import Site
from rawconv.runtime.module import Module
from rawconv.runtime.streams import Event, Stream, StreamLike

_devices: dict[str, "Device"] = {}
_opening = threading.RLock()
_found_default: list[str] = []  # what the search for a GPU gave, once it has run


class Device:
    """`Device()`, or one named "cuda", "cuda:1", "hip" or "cpu". Each device has one such object.

    With no name it is RAWCONV_DEVICE, else the first GPU, else the CPU device, with a warning.
    """

    info: DeviceInfo
    spec: str  # the name that opens it again: "cuda:0"
    forked: bool
    allocations: dict[int, int]  # address -> size
    captures: dict[int, list[object]]  # a capturing stream's handle -> what its graph must keep alive
    sites: "weakref.WeakSet[Site]"
    _backend: Backend
    _postponed: list[tuple[Callable[..., None], tuple[Any, ...]]]
    _tags: dict[str, object]

    def __new__(cls, name: "str | Device | None" = None) -> "Device":
        if isinstance(name, Device):
            return name
        with _opening:
            chosen = _default_name() if name is None else str(name)  # str() also takes a torch.device
            if chosen not in _devices:
                kind, index = discovery.parse_name(chosen)
                chosen = discovery.spec_of(kind, index)
                if chosen not in _devices:
                    cls._register(discovery.open_backend(kind, index), chosen)
            return _devices[chosen]

    @classmethod
    def from_backend(cls, backend: Backend) -> Self:
        """A device over a back end of your own."""
        with _opening:
            return cls._register(backend, f"{backend.info.kind}:{backend.info.index}#{len(_devices)}")

    @classmethod
    def _register(cls, backend: Backend, spec: str) -> Self:
        device = object.__new__(cls)
        device.info, device.spec, device.forked, device._backend = backend.info, spec, False, backend
        device.allocations, device.captures, device._postponed, device._tags = {}, {}, [], {}
        device.sites = weakref.WeakSet()
        _devices[spec] = device
        if len(_devices) == 1 and (os.environ.get("RAWCONV_TRACE") or os.environ.get("RAWCONV_CAPTURE")):
            importlib.import_module("rawconv.verify.tracing").install()
        return device

    @property
    def backend(self) -> Backend:
        if self.forked:
            raise DeviceError(
                f"{self.spec} was opened before this process forked, and a GPU driver does not survive that.\n"
                "  Start workers with spawn: multiprocessing.get_context('spawn')."
            )
        return self._backend

    def empty(self, shape: Shape, dtype: Any = "float32", *, fenced: bool = False) -> DeviceArray:
        """With `fenced` (NVIDIA only), the array ends at an unmapped page, so that an access past it faults."""
        shape, dtype = check_shape(shape), dtypes.resolve(dtype)
        allocation = memory.allocate(self, math.prod(shape) * dtype.itemsize, fenced=fenced)
        return DeviceArray(self, allocation.handle if allocation else 0, shape, dtype, None, allocation)

    def zeros(self, shape: Shape, dtype: Any = "float32", *, stream: StreamLike = None) -> DeviceArray:
        return self.empty(shape, dtype).fill_bytes(0, stream=stream)

    def array(self, values: Any, dtype: Any = None, *, stream: StreamLike = None) -> DeviceArray:
        """A copy of anything that NumPy takes, or of a device array."""
        found = foreign.describe(values)
        if found and found.device == self.spec and (dtype is None or dtypes.resolve(dtype) == found.dtype):
            return self.empty(found.shape, found.dtype).copy_from(values, stream=stream)
        host = to_host(values, None if dtype is None else dtypes.resolve(dtype))
        return self.empty(host.shape, host.dtype).copy_from(host, stream=stream)

    def pinned(self, shape: Shape, dtype: Any = "float32") -> npt.NDArray[Any]:
        """An uninitialised NumPy array in page-locked memory, which copies to and from the device without waiting."""
        shape, dtype = check_shape(shape), dtypes.resolve(dtype)
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return np.empty(shape, dtype)
        if size > memory.LARGEST_SIZE:
            raise OutOfMemoryError(f"cannot pin {memory.readable(size)} of host memory")
        resource = Resource(self, self.backend.allocate_pinned(size), self.backend.free_pinned)
        storage: Any = (ctypes.c_char * size).from_address(resource.handle)
        storage.resource = resource
        array: npt.NDArray[Any] = np.frombuffer(storage, np.uint8).view(dtype).reshape(shape)
        return array

    def load(self, source: str | os.PathLike[str] | bytes | CodeObject | Image) -> Module:
        """Load the best image for this device from a path, bytes, or what `rc.read` or `rc.compile` returned."""
        return Module(self, source)

    def stream(self) -> Stream:
        return Stream(self)

    def event(self) -> Event:
        return Event(self)

    def synchronize(self) -> None:
        self.backend.synchronize()

    def free_memory(self) -> int:
        return self.backend.free_memory()

    def allocation_at(self, address: int) -> tuple[int, int] | None:
        """The start and size of the allocation of ours that holds the address."""
        for start, size in self.allocations.copy().items():
            if start <= address < start + size:
                return start, size
        return None

    def tag(self, dtype_name: str) -> object:
        """One object for each element type on this device, so that a launcher checks both with one `is`."""
        return self._tags.get(dtype_name) or self._tags.setdefault(dtype_name, object())

    @contextlib.contextmanager
    def capturing(self, stream: int, kept: list[object]) -> Iterator[None]:
        if stream in self.captures:
            raise ArgumentError("this stream is capturing a graph already")
        self.captures[stream] = kept
        try:
            yield
        finally:
            del self.captures[stream]
            while self._postponed and not self.captures:
                action, args = self._postponed.pop()
                action(*args)

    def when_not_capturing(self, action: Callable[..., None], *args: Any) -> None:
        """Freeing memory waits for the device, which would spoil a capture."""
        if self.captures:
            self._postponed.append((action, args))
        else:
            action(*args)

    def __reduce__(self) -> tuple[type["Device"], tuple[str]]:
        return Device, (self.spec,)

    def __str__(self) -> str:
        return self.spec

    def __repr__(self) -> str:
        return f"<Device {self.spec}: {self.info.name}, {self.info.target}>"


def _default_name() -> str:
    if chosen := os.environ.get("RAWCONV_DEVICE", "").strip():
        return chosen
    if not _found_default:
        kind, reasons = discovery.first_gpu_kind()
        _found_default.append(kind or "cpu")
        if kind is None:
            why = "; ".join(reason.rstrip(".") for reason in reasons)
            message = f"Using the CPU device, which emulates a GPU slowly: {why}. RAWCONV_DEVICE=cpu silences this."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    return _found_default[0]


def _after_fork() -> None:
    global _opening
    _opening = threading.RLock()
    for device in _devices.values():
        if not device.info.emulated:
            device.forked = True
            for site in list(device.sites):
                site.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

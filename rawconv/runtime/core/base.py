"""The part of a device that its arrays, streams and modules use, and the registry through which they find it."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

from rawconv import _first_device_opened
from rawconv.drivers.backend import Backend, DeviceInfo
from rawconv.errors import ArgumentError, DeviceError

opened: dict[str, "BaseDevice"] = {}  # by name
opening = threading.RLock()
open_device: Callable[[str], "BaseDevice"] = opened.__getitem__  # the package puts `Device` here


class Resettable(Protocol):
    def reset(self) -> None: ...


class BaseDevice:
    """Every instance is a `Device`, which adds the methods that make arrays, streams and modules."""

    info: DeviceInfo
    spec: str  # the name that opens it again: "cuda:0"
    forked: bool
    allocations: dict[int, int]  # address -> size
    captures: dict[int, list[object]]  # a capturing stream's handle -> what its graph must keep alive
    sites: weakref.WeakSet[Resettable]
    _backend: Backend
    _postponed: list[tuple[Callable[..., None], tuple[Any, ...]]]
    _tags: dict[str, object]

    @classmethod
    def _register(cls, backend: Backend, spec: str) -> Self:
        device = object.__new__(cls)
        device.info, device.spec, device.forked, device._backend = backend.info, spec, False, backend
        device.allocations, device.captures, device._postponed, device._tags = {}, {}, [], {}
        device.sites = weakref.WeakSet()
        opened[spec] = device
        if len(opened) == 1:
            _first_device_opened()
        return device

    @property
    def backend(self) -> Backend:
        if self.forked:
            raise DeviceError(
                f"{self.spec} was opened before this process forked, and a GPU driver does not survive that.\n"
                "  Start workers with spawn: multiprocessing.get_context('spawn')."
            )
        return self._backend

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

    def __str__(self) -> str:
        return self.spec

    def __repr__(self) -> str:
        return f"<Device {self.spec}: {self.info.name}, {self.info.target}>"


def device_named(name: str) -> BaseDevice:
    """The device that another library's array lies on, opened if need be."""
    return opened.get(name) or open_device(name)


def _after_fork() -> None:
    global opening
    opening = threading.RLock()
    for device in opened.values():
        if not device.info.emulated:
            device.forked = True
            for site in list(device.sites):
                site.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

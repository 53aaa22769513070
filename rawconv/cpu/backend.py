"""The CPU device behind the common interface. Work runs when it is submitted, which is one legal order of streams."""

import ctypes
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from rawconv.abi.signature import Signature
from rawconv.cpu.machine.heap import Heap
from rawconv.cpu.machine.values import WARP
from rawconv.cpu.ptx.launch import run_grid, shared_bytes
from rawconv.cpu.ptx.linker import LinkedKernel, Module
from rawconv.cpu.ptx.special import MULTIPROCESSORS
from rawconv.drivers.backend import Backend, DeviceInfo, FunctionInfo, LaunchConfig, PreparedLaunch
from rawconv.errors import ArgumentError, DeviceError, LoadError, NoDeviceError
from rawconv.objects.image import Image
from rawconv.text import from_c

_MAX_THREADS = 1024
_MAX_SHARED = 163 << 10  # as on sm_80
_MAX_REGISTERS = 255
_NOMINAL_L2 = 1 << 20

Work = Callable[[], object]
Item = TypeVar("Item")


def device_count() -> int:
    return 1


def open_device(index: int) -> "CpuBackend":
    if index != 0:
        raise NoDeviceError(f"there is no cpu:{index}; there is one CPU device")
    return CpuBackend()


def describe(index: int) -> DeviceInfo:
    return open_device(index).info


def open_target(target: str) -> Backend:
    raise NoDeviceError(f"the CPU device does not emulate {target}")


@functools.cache
def _heap() -> Heap:
    """One for the process, as a GPU's memory is one however often the device is opened."""
    return Heap()


def _get(table: dict[int, Item], handle: int, kind: str) -> Item:
    if handle not in table:
        raise DeviceError(f"{handle:#x} is not a live {kind} of the CPU device")
    return table[handle]


class CpuBackend(Backend):
    def __init__(self) -> None:
        self._heap = _heap()
        self.info = DeviceInfo(
            kind="cpu",
            index=0,
            name="CPU (emulated sm_80)",
            target="sm_80",
            driver=f"NumPy {np.__version__}",
            memory=self._heap.capacity,
            multiprocessors=MULTIPROCESSORS,
            warp_size=WARP,
            max_threads=_MAX_THREADS,
            max_block=(_MAX_THREADS, _MAX_THREADS, 64),
            max_grid=(2**31 - 1, 65535, 65535),
            max_shared=_MAX_SHARED,
            l2_size=_NOMINAL_L2,
        )
        self._handles = itertools.count(0x100)
        self._events: dict[int, float | None] = {}
        self._captures: dict[int, list[Work]] = {}  # by stream
        self._captured_events: dict[int, list[Work]] = {}  # waiting for one of these joins its capture
        self._graphs: dict[int, list[Work]] = {}
        self._modules: dict[int, Module] = {}
        self._kernels: dict[int, LinkedKernel] = {}

    def submit(self, stream: int, work: Work) -> None:
        if stream in self._captures:
            self._captures[stream].append(work)
        else:
            work()

    def free_memory(self) -> int:
        return self._heap.capacity - self._heap.used

    def allocate(self, size: int) -> int:
        return self._heap.allocate(size).start

    def free(self, address: int) -> None:
        self._heap.free(address)

    def allocate_pinned(self, size: int) -> int:
        return self.allocate(size)

    def free_pinned(self, address: int) -> None:
        self.free(address)

    def allocate_fenced(self, size: int) -> int:
        return self.allocate(size)  # every access is checked here

    def map_host(self, address: int, size: int) -> int:
        return self._heap.allocate(size, host=address).start

    def unmap_host(self, address: int) -> None:
        self.free(address)

    def _host(self, address: int, size: int) -> int:
        allocation = self._heap.find(address)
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
        return next(self._handles)

    def destroy_stream(self, stream: int) -> None:
        self._captures.pop(stream, None)

    def synchronize_stream(self, stream: int) -> None:
        if stream in self._captures:
            raise DeviceError("cannot wait for a stream while it is being captured")

    def wait_event(self, stream: int, event: int) -> None:
        _get(self._events, event, "event")
        if event in self._captured_events:
            self._captures.setdefault(stream, self._captured_events[event])

    def create_event(self) -> int:
        event = next(self._handles)
        self._events[event] = None
        return event

    def destroy_event(self, event: int) -> None:
        self._events.pop(event, None)
        self._captured_events.pop(event, None)

    def record_event(self, event: int, stream: int) -> None:
        _get(self._events, event, "event")
        if stream in self._captures:
            self._captured_events[event] = self._captures[stream]
        else:
            self._captured_events.pop(event, None)
            self._events[event] = time.perf_counter()

    def synchronize_event(self, event: int) -> None:
        _get(self._events, event, "event")

    def event_done(self, event: int) -> bool:
        _get(self._events, event, "event")
        return True

    def elapsed_ms(self, start: int, stop: int) -> float:
        began, ended = _get(self._events, start, "event"), _get(self._events, stop, "event")
        if began is None or ended is None:
            raise DeviceError("cannot time an event that has not been recorded")
        return (ended - began) * 1e3

    def begin_capture(self, stream: int) -> None:
        if stream == 0 or stream in self._captures:
            raise DeviceError("cannot capture the default stream, or one that is being captured")
        self._captures[stream] = []

    def end_capture(self, stream: int) -> int:
        work = _get(self._captures, stream, "capturing stream")
        for table in (self._captures, self._captured_events):
            for handle in [handle for handle, capture in table.items() if capture is work]:
                del table[handle]
        graph = next(self._handles)
        self._graphs[graph] = work
        return graph

    def launch_graph(self, graph: int, stream: int) -> None:
        for work in _get(self._graphs, graph, "graph"):
            self.submit(stream, work)

    def destroy_graph(self, graph: int) -> None:
        self._graphs.pop(graph, None)

    def load(self, image: Image) -> int:
        if image.format != "ptx":
            raise LoadError(f"the CPU device runs only PTX, and this is a {image.format} for {image.target}")
        module = next(self._handles)
        self._modules[module] = Module(self._heap, from_c(image.data))
        return module

    def unload(self, module: int) -> None:
        loaded = _get(self._modules, module, "module")
        del self._modules[module]
        for handle, kernel in list(self._kernels.items()):
            if kernel.module is loaded:
                self._kernels.pop(handle, None)
        loaded.unload()

    def variable(self, module: int, name: str) -> tuple[int, int]:
        for variable, allocation in _get(self._modules, module, "module").allocations.items():
            if variable.name == name:
                return allocation.start, allocation.size
        raise LoadError(f"the module has no __device__ or __constant__ variable named {name!r}")

    def function(self, module: int, name: str) -> tuple[int, FunctionInfo]:
        kernel = LinkedKernel(_get(self._modules, module, "module"), name)
        program = kernel.program
        handle = next(self._handles)
        self._kernels[handle] = kernel
        return handle, FunctionInfo(
            max_threads=min(program.function.max_threads or _MAX_THREADS, _MAX_THREADS),
            static_shared=kernel.static_shared,
            registers=min(program.registers, _MAX_REGISTERS),
            layout=tuple((offset, param.size) for param, offset in program.layout.argument_offsets.items()),
        )

    def prepare(self, function: int, signature: Signature, config: LaunchConfig, size: int) -> PreparedLaunch:
        kernel, name = _get(self._kernels, function, "kernel"), signature.short_name
        offsets = kernel.program.layout.argument_offsets
        needed = max((offset + param.size for param, offset in offsets.items()), default=0)
        if size < needed:
            raise ArgumentError(f"{name}: its arguments take {needed} bytes, not {size}")
        if config.cluster and math.prod(config.cluster) > 1:
            raise ArgumentError(f"{name}: the CPU device emulates sm_80, which has no clusters")
        if not 0 < math.prod(config.block) <= _MAX_THREADS:
            raise ArgumentError(f"{name}: a block has 1 to {_MAX_THREADS} threads, not {config.block}")
        if (shared := shared_bytes(kernel, config)) > _MAX_SHARED:
            raise ArgumentError(f"{name}: {shared} bytes of shared memory exceed the limit of {_MAX_SHARED}")
        return _Launch(self, kernel, signature, config, size)


class _Launch(PreparedLaunch):
    """`fire` raises a kernel's fault itself, and leaves the device usable."""

    def __init__(
        self, backend: CpuBackend, kernel: LinkedKernel, signature: Signature, config: LaunchConfig, size: int
    ) -> None:
        self.buffer = (ctypes.c_char * size)()
        self.fire = self._fire
        self._backend = backend
        self._run = functools.partial(run_grid, kernel, signature)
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

"""A back end straight over the interpreter, for any of the five targets. It needs no HIP library."""

import contextlib
import ctypes
import functools
import itertools
import struct
import time

from rawconv.drivers.backend import Backend, DeviceInfo, FunctionInfo, PreparedLaunch
from rawconv.errors import KernelError, LoadError, OutOfMemoryError
from tests.amd.isa.dispatch import Descriptor, Machine, Packet
from tests.amd.isa.errors import Fault

# The compute units and the LDS of the MI100, MI210, MI300X, MI355X and RX 7900 XTX, since plans depend on them.
CARDS = {
    "gfx908": (120, 64 << 10),
    "gfx90a": (104, 64 << 10),
    "gfx942": (304, 64 << 10),
    "gfx950": (256, 160 << 10),
    "gfx1100": (48, 64 << 10),
}
_HIDDEN_SIZE = 256  # of the block of hidden arguments in code object version 5


def describe(target):
    compute_units, lds = CARDS[target]
    return DeviceInfo(
        kind="hip",
        index=0,
        name=f"{target} interpreter",
        target=target if target == "gfx1100" else f"{target}:sramecc+:xnack-",
        driver="0.0",
        memory=16 << 30,
        multiprocessors=compute_units,
        warp_size=32 if target == "gfx1100" else 64,
        max_threads=1024,
        max_block=(1024, 1024, 1024),
        max_grid=(2**31 - 1, 65536, 65536),
        max_shared=lds,
        l2_size=4 << 20,
    )


class InterpretedLaunch(PreparedLaunch):
    def __init__(self, backend, function, config, size, explicit_size):
        self.backend, self.function, self.config, self.grid = backend, function, config, config.grid
        self.buffer = ctypes.create_string_buffer(size)
        self.explicit_size, self.stream = explicit_size, 0

    def set_grid(self, x, y, z):
        self.grid = (x, y, z)

    def set_stream(self, stream):
        self.stream = stream

    def fire(self):
        arguments = self.buffer.raw[: self.explicit_size]
        work = functools.partial(self.backend.run, self.function, self.grid, self.config, arguments)
        self.backend.submit(self.stream, work)
        return 0

    def recover(self, status):
        raise AssertionError("fire() never fails with a status")


class InterpreterBackend(Backend):
    """Work is done as soon as it is submitted, unless its stream is being captured."""

    def __init__(self, target):
        self.info = describe(target)
        self.machine = Machine(self.info.memory)
        self._handles = itertools.count(1)
        self._event_times, self._captures, self._graphs = {}, {}, {}

    def submit(self, stream, work):
        if stream in self._captures:
            self._captures[stream].append(work)
        else:
            work()

    def run(self, function, grid, config, arguments):
        descriptor = Descriptor(function)
        hidden = struct.pack("<3I3H46xH54xI", *grid, *config.block, 3, config.shared)
        segment = arguments + bytes(-len(arguments) % 8) + hidden.ljust(_HIDDEN_SIZE, b"\0")
        items = tuple(blocks * threads for blocks, threads in zip(grid, config.block, strict=True))
        address = self.allocate(len(segment))
        ctypes.memmove(address, segment, len(segment))
        lds_size = descriptor.lds_size + config.shared
        try:
            with _as_kernel_error():
                self.machine.dispatch(Packet(config.block, items, descriptor.scratch_size, lds_size, function, address))
        finally:
            self.free(address)

    def free_memory(self):
        return self.machine.memory.free_bytes

    def allocate(self, size):
        try:
            return self.machine.memory.allocate(size).start
        except MemoryError:
            raise OutOfMemoryError(f"the interpreter has no {size} bytes to spare") from None

    def free(self, address):
        self.machine.memory.free(address)

    allocate_pinned, free_pinned = allocate, free

    def _move(self, to, source, size, stream, on_device):
        with _as_kernel_error():
            for address in on_device:
                self.machine.memory.find(address, size, "copies")
        self.submit(stream, lambda: ctypes.memmove(to, source, size))

    def upload(self, to, host, size, stream):
        self._move(to, host, size, stream, [to])

    def download(self, host, source, size, stream):
        self._move(host, source, size, stream, [source])

    def copy(self, to, source, size, stream):
        self._move(to, source, size, stream, [to, source])

    def fill(self, to, byte, size, stream):
        self._move(to, bytes([byte]) * size, size, stream, [to])

    def _new_handle(self):
        return next(self._handles)

    def _nothing_to_do(self, *handles):
        pass

    create_stream = create_event = _new_handle
    synchronize = synchronize_stream = synchronize_event = wait_event = _nothing_to_do
    destroy_stream = destroy_event = _nothing_to_do

    def record_event(self, event, stream):
        self._event_times[event] = time.perf_counter()

    def event_done(self, event):
        return True

    def elapsed_ms(self, start, stop):
        return 1e3 * (self._event_times[stop] - self._event_times[start])

    def begin_capture(self, stream):
        self._captures[stream] = []

    def end_capture(self, stream):
        graph = self._new_handle()
        self._graphs[graph] = self._captures.pop(stream)
        return graph

    def launch_graph(self, graph, stream):
        for work in self._graphs[graph]:
            self.submit(stream, work)

    def destroy_graph(self, graph):
        del self._graphs[graph]

    def load(self, image):
        return self.machine.load(image.data).base

    def unload(self, module):
        self.machine.unload(module)

    def variable(self, module, name):
        if name not in self.machine.objects[module].symbols:
            raise LoadError(f"there is no symbol {name!r}")
        return self.machine.objects[module].symbols[name]

    def function(self, module, name):
        address, _ = self.variable(module, f"{name}.kd")
        return address, FunctionInfo(self.info.max_threads, Descriptor(address).lds_size, registers=0)

    def prepare(self, function, signature, config, size):
        return InterpretedLaunch(self, function, config, size, signature.size)


@contextlib.contextmanager
def _as_kernel_error():
    try:
        yield
    except Fault as fault:
        raise KernelError(str(fault)) from None


@functools.cache
def emulated_device(target):
    from rawconv.runtime.device import Device

    return Device.from_backend(InterpreterBackend(target))

"""Joins the stand-in HSA runtime to the CPU device's emulator. After `attach`, the real libamdhip64 finds GPUs."""

import atexit
import ctypes
import functools
import gc
import os
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_uint64, c_void_p

import rawconv as rc
from rawconv.cpu.amdgpu import launch
from rawconv.cpu.amdgpu.backend import LoadedObject
from rawconv.cpu.amdgpu.chips import CHIPS
from rawconv.cpu.machine.heap import Allocation, Heap
from rawconv.drivers.backend import LaunchConfig
from tests.amd.rig.installation import stand_in_library


class Hooks(ctypes.Structure):
    """As in hsa/stand_in.h."""

    _fields_ = (
        ("target", c_char_p),
        ("gpus", c_uint64),
        ("free_memory", CFUNCTYPE(c_uint64)),
        ("allocate", CFUNCTYPE(c_uint64, c_uint64)),
        ("free", CFUNCTYPE(None, c_uint64)),
        ("pin", CFUNCTYPE(None, c_uint64, c_uint64)),
        ("unpin", CFUNCTYPE(None, c_uint64)),
        ("load", CFUNCTYPE(c_uint64, c_void_p, c_uint64)),
        ("unload", CFUNCTYPE(None, c_uint64)),
        ("find_symbol", CFUNCTYPE(c_uint64, c_uint64, c_char_p, POINTER(c_uint64))),
        ("dispatch", CFUNCTYPE(None, c_void_p, c_uint64)),
    )


class HeapWithPins(Heap):
    """HIP also lets kernels use the host's own memory, at the host's addresses."""

    def __init__(self):
        super().__init__()
        self.capacity, self.pinned = 4 << 30, {}

    def pin(self, address, size):
        pinned = self.pinned[address] = Allocation(size, "pinned memory", address)
        pinned.start, pinned.end = address, address + size

    def around(self, address):
        pinned = (each for each in list(self.pinned.values()) if each.start <= address < each.end)
        return next(pinned, None) or super().around(address)


class StandIn:
    """An exception cannot pass through HIP, so each is kept in `failures` until `raise_failures`, or exit."""

    def __init__(self, target, gpus):
        self.chip, self.heap, self.objects = CHIPS[target], HeapWithPins(), {}
        self.failures, self.last_gpu = [], None
        self._library = ctypes.CDLL(str(stand_in_library()), ctypes.RTLD_GLOBAL)
        self._hooks = Hooks.in_dll(self._library, "stand_in_hooks")
        self._hooks.target, self._hooks.gpus = f"{target}:sramecc+:xnack-".encode(), gpus
        self._functions = {name: kind(self._guarded(getattr(self, name))) for name, kind in Hooks._fields_[2:]}
        for name, function in self._functions.items():
            setattr(self._hooks, name, function)
        atexit.register(self._detach)

    def _guarded(self, method):
        def call(*args):
            try:
                return method(*args)
            except BaseException as failure:
                self.failures.append(failure)
                return 0

        return call

    def _detach(self):
        for name, function in self._functions.items():
            setattr(self._hooks, name, type(function)())
        if self.failures:
            traceback.print_exception(self.failures[0])
            os._exit(1)

    def raise_failures(self):
        failures, self.failures = self.failures, []
        if failures:
            raise failures[0]

    def free_memory(self):
        return self.heap.capacity - self.heap.used

    def allocate(self, size):
        return self.heap.allocate(size).start if size <= self.free_memory() else 0

    def free(self, address):
        if address:
            self.heap.free(address)

    def pin(self, address, size):
        self.heap.pin(address, size)

    def unpin(self, address):
        self.heap.pinned.pop(address, None)

    def load(self, image, size):
        data = ctypes.string_at(image, size)
        loaded = LoadedObject.load(data, self.chip, self.heap)
        self.objects[loaded.base] = loaded, rc.read(data).images[0].kernels
        return loaded.base

    def unload(self, base):
        del self.objects[base]
        self.heap.free(base)

    def find_symbol(self, base, name, size):
        symbol = self.objects[base][0].code.symbols.get(name.decode())
        size[0] = symbol.size if symbol else 0
        return base + symbol.address if symbol else 0

    def _kernel_at(self, descriptor):
        allocation = self.heap.find(descriptor)
        assert allocation, "a kernel was started after its code object was unloaded"
        loaded, kernels = self.objects[allocation.start]
        name = next(name for name in kernels if loaded.base + loaded.code.kernel(name).address == descriptor)
        return loaded, name, kernels[name]

    def dispatch(self, address, gpu):
        self.last_gpu = gpu
        packet = ctypes.string_at(address, launch.PACKET.size)
        _, _, *sizes, scratch_size, lds_size, descriptor, arguments = launch.PACKET.unpack(packet)
        block, items = tuple(sizes[:3]), tuple(sizes[3:])
        config = LaunchConfig(tuple(-(-total // size) for total, size in zip(items, block, strict=True)), block)
        loaded, name, signature = self._kernel_at(descriptor)
        segment = ctypes.string_at(arguments, signature.segment_size or 0)
        visible = self.allocate(len(packet))
        ctypes.memmove(visible, packet, len(packet))
        try:
            places = loaded.base, visible, arguments
            dispatch = launch.Dispatch(loaded.program(name), *places, segment, items, lds_size, scratch_size)
            launch.run_dispatch(self.heap, dispatch, signature, config)
        finally:
            self.free(visible)


@functools.cache
def attach():
    # A collection inside a hook could free an array, and so call HIP from within HIP.
    gc.disable()
    return StandIn(os.environ.get("RAWCONV_RIG_TARGET", "gfx942"), int(os.environ.get("RAWCONV_RIG_GPUS", "1")))

"""Joins the stand-in HSA runtime to the interpreter. After `attach`, the real libamdhip64 finds GPUs."""

import atexit
import ctypes
import functools
import gc
import os
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_uint64, c_void_p

from tests.amd.isa.dispatch import Machine, Packet
from tests.amd.isa.memory import PinnedRange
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


class StandIn:
    """An exception cannot pass through HIP, so each is kept in `failures` until `raise_failures`, or exit."""

    def __init__(self, target, gpus):
        self.machine, self.failures, self.last_gpu = Machine(), [], None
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
        return self.machine.memory.free_bytes

    def allocate(self, size):
        return self.machine.memory.allocate(size).start if size <= self.free_memory() else 0

    def free(self, address):
        if address:
            self.machine.memory.free(address)

    def pin(self, address, size):
        self.machine.memory.pinned[address] = PinnedRange(address, size)

    def unpin(self, address):
        self.machine.memory.pinned.pop(address, None)

    def load(self, image, size):
        return self.machine.load(ctypes.string_at(image, size)).base

    def unload(self, base):
        self.machine.unload(base)

    def find_symbol(self, base, name, size):
        address, size[0] = self.machine.objects[base].symbols.get(name.decode(), (0, 0))
        return address

    def dispatch(self, packet, gpu):
        self.last_gpu = gpu
        self.machine.dispatch(Packet.read(packet))


@functools.cache
def attach():
    # A collection inside a hook could free an array, and so call HIP from within HIP.
    gc.disable()
    return StandIn(os.environ.get("RAWCONV_RIG_TARGET", "gfx942"), int(os.environ.get("RAWCONV_RIG_GPUS", "1")))

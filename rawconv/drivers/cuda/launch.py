"""cuLaunchKernelEx with its four arguments made ready once."""

import ctypes
import functools
import math
import struct
import weakref
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_void_p

from rawconv.drivers.backend import LaunchConfig, PreparedLaunch
from rawconv.drivers.cuda import api
from rawconv.drivers.cuda.api import LaunchAttributeId, Status
from rawconv.drivers.cuda.context import Context
from rawconv.errors import ArgumentError

_WRONG_CONTEXT = (Status.INVALID_CONTEXT, Status.INVALID_HANDLE, Status.CONTEXT_IS_DESTROYED)
_LAUNCHES_BETWEEN_LOOKS = 64
_pack_grid = struct.Struct("3I").pack_into


class CudaLaunch(PreparedLaunch):
    """Launches straight away while our context is current, and between a push and a pop while it is not."""

    def __init__(
        self, context: Context, function: int, name: str, config: LaunchConfig, size: int, multiprocessors: int
    ) -> None:
        self._context, self._function, self._name = context, function, name
        self._requested, self._multiprocessors = config, multiprocessors
        self.buffer = ctypes.create_string_buffer(size)
        self._size = c_size_t(size)
        attributes = _attributes(config)
        self._config = api.CUlaunchConfig(*config.grid, *config.block, config.shared, None, attributes, len(attributes))
        self._config_bytes = memoryview(self._config).cast("B")
        extra = (c_void_p * 5)(
            api.CU_LAUNCH_PARAM_BUFFER_POINTER,
            ctypes.addressof(self.buffer),
            api.CU_LAUNCH_PARAM_BUFFER_SIZE,
            ctypes.addressof(self._size),
            api.CU_LAUNCH_PARAM_END,
        )
        # A function with no argtypes, given the results of byref and from_param, converts nothing when called.
        self._direct: Callable[[], int] = functools.partial(
            context.driver.library["cuLaunchKernelEx"],
            byref(self._config),
            c_void_p.from_param(function),
            None,
            byref(extra) if size else None,
        )
        self.fire = self._direct if context.is_current() else self._pushing()

    def set_grid(self, x: int, y: int, z: int) -> None:
        _pack_grid(self._config_bytes, 0, x, y, z)

    def set_stream(self, stream: int) -> None:
        self._config.hStream = stream

    def recover(self, status: int) -> None:
        if status in _WRONG_CONTEXT and not self._context.is_current():
            self.fire = self._pushing()
            status = self.fire()
        if status == Status.COOPERATIVE_LAUNCH_TOO_LARGE:
            raise ArgumentError(self._too_many_blocks())
        if status == Status.INVALID_CLUSTER_SIZE:
            raise ArgumentError(f"{self._name}: the device cannot run it in clusters of {self._requested.cluster}")
        if status:
            self._context.driver.fail(status, f"launching {self._name}")

    def _pushing(self) -> Callable[[], int]:
        context, direct, owner = self._context, self._direct, weakref.proxy(self)
        library = context.driver.library
        push = functools.partial(library["cuCtxPushCurrent_v2"], c_void_p.from_param(context.handle))
        pop = functools.partial(library["cuCtxPopCurrent_v2"], byref(c_void_p()))
        countdown = _LAUNCHES_BETWEEN_LOOKS

        def fire() -> int:
            nonlocal countdown
            countdown -= 1
            if not countdown:
                countdown = _LAUNCHES_BETWEEN_LOOKS
                if context.is_current():
                    owner.fire = direct
            refused: int = push()
            if refused:
                return refused
            try:
                return direct()
            finally:
                pop()

        return fire

    def _too_many_blocks(self) -> str:
        threads, shared = math.prod(self._requested.block), self._requested.shared
        each = self._context.get(c_int, "cuOccupancyMaxActiveBlocksPerMultiprocessor", self._function, threads, shared)
        blocks = self._config.gridDimX * self._config.gridDimY * self._config.gridDimZ
        return (
            f"{self._name}: got a cooperative grid of {blocks} blocks, expected at most "
            f"{each * self._multiprocessors}, as many as the device runs at once."
        )


def _attributes(config: LaunchConfig) -> ctypes.Array[api.CUlaunchAttribute]:
    wanted: dict[int, tuple[int, ...]] = {}
    if config.cluster:
        wanted[LaunchAttributeId.CLUSTER_DIMENSION] = config.cluster
    if config.cooperative:
        wanted[LaunchAttributeId.COOPERATIVE] = (1,)
    if config.overlap:
        wanted[LaunchAttributeId.PROGRAMMATIC_STREAM_SERIALIZATION] = (1,)
    attributes = (api.CUlaunchAttribute * len(wanted))()
    for attribute, (identifier, words) in zip(attributes, wanted.items(), strict=True):
        attribute.id = identifier
        attribute.value[: len(words)] = words
    return attributes

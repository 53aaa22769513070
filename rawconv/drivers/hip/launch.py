"""hipModuleLaunchKernel with its arguments made ready once."""

import ctypes
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from ctypes import c_size_t, c_uint, c_void_p

from rawconv.abi.signature import Signature
from rawconv.drivers.backend import LaunchConfig, PreparedLaunch
from rawconv.drivers.hip.api import Api, Constant
from rawconv.errors import ArgumentError

# A dispatch packet counts work-items in 32 bits, and some versions of HIP let the product wrap.
MAX_WORK_ITEMS = 2**32 - 1


class HipLaunch(PreparedLaunch):
    """`current` makes the device current for a call. It is None where there is only one device."""

    def __init__(
        self,
        api: Api,
        function: int,
        signature: Signature,
        config: LaunchConfig,
        size: int,
        current: Callable[[], AbstractContextManager[None]] | None,
    ) -> None:
        self._api, self._name, self._block = api, signature.name, config.block
        self._grid = (c_uint(), c_uint(), c_uint())
        self._stream = c_void_p()
        self.set_grid(*config.grid)

        # HIP ignores the size that it is told and reads what the object declares, so that much must be there.
        segment = ctypes.create_string_buffer(max(size, signature.size or 0, signature.segment_size or 0, 1))
        self.buffer = (ctypes.c_char * size).from_buffer(segment)
        self._size = c_size_t(size)
        start = ctypes.addressof(segment)

        shared = c_uint(config.shared)
        common = (c_void_p(function), *self._grid, *map(c_uint, config.block), shared, self._stream)
        # Indexing a library gives a function with no argtypes, which passes ready ctypes objects faster.
        if config.cooperative:
            # The cooperative entry point takes no packed buffer, so it gets a pointer to each slot of ours.
            slots = [start + (param.offset or 0) for param in signature.explicit]
            pointers = (c_void_p * (len(slots) + 1))(*slots)
            launch = functools.partial(api.library["hipModuleLaunchCooperativeKernel"], *common, pointers)
        else:
            extra = (c_void_p * 5)(
                Constant.HIP_LAUNCH_PARAM_BUFFER_POINTER,
                start,
                Constant.HIP_LAUNCH_PARAM_BUFFER_SIZE,
                ctypes.addressof(self._size),
                Constant.HIP_LAUNCH_PARAM_END,
            )
            launch = functools.partial(api.library["hipModuleLaunchKernel"], *common, None, extra)
        self.fire = launch if current is None else functools.partial(_launch_within, current, launch)

    def set_grid(self, x: int, y: int, z: int) -> None:
        for axis, blocks, threads in zip("xyz", (x, y, z), self._block, strict=True):
            if blocks * threads > MAX_WORK_ITEMS:
                raise ArgumentError(
                    f"{self._name}: {blocks} blocks of {threads} threads along {axis} are more than the "
                    f"{MAX_WORK_ITEMS} threads that HIP allows in one dimension"
                )
        self._grid[0].value, self._grid[1].value, self._grid[2].value = x, y, z

    def set_stream(self, stream: int) -> None:
        self._stream.value = stream

    def recover(self, status: int) -> None:
        self._api.fail(status, f"launching {self._name}")


def _launch_within(current: Callable[[], AbstractContextManager[None]], launch: Callable[[], int]) -> int:
    with current():
        return launch()

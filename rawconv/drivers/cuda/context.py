"""A device's primary context, current only for as long as a call needs it."""

import contextlib
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p
from typing import Any

from rawconv.drivers.cuda.api import CU_STREAM_CAPTURE_MODE_RELAXED, Driver


class Context:
    """The context that PyTorch, CuPy and the CUDA runtime use too, so that memory and streams are shared with them."""

    def __init__(self, driver: Driver, device: int, handle: int = 0) -> None:
        """`handle` is for a traced program's context, which may be another."""
        self.driver = driver
        self.handle = handle or driver.get(c_void_p, "cuDevicePrimaryCtxRetain", device)

    def is_current(self) -> bool:
        return self.driver.get(c_void_p, "cuCtxGetCurrent") == self.handle

    def status(self, name: str, *args: Any) -> int:
        driver = self.driver
        if self.is_current():
            return driver.status(name, *args)
        driver.call("cuCtxPushCurrent_v2", self.handle)
        try:
            return driver.status(name, *args)
        finally:
            driver.status("cuCtxPopCurrent_v2", byref(c_void_p()))

    def call(self, name: str, *args: Any) -> None:
        if status := self.status(name, *args):
            self.driver.fail(status, name)

    def get(self, kind: Any, name: str, *args: Any) -> int:
        """Call a function whose first parameter receives its result."""
        result = kind()
        self.call(name, byref(result), *args)
        return result.value or 0

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Allocate or release without spoiling a graph that a framework is capturing, as the collector might."""
        mode = c_int(CU_STREAM_CAPTURE_MODE_RELAXED)
        self.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self.status("cuThreadExchangeStreamCaptureMode", byref(mode))

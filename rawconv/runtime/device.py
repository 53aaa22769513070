"""A device: where arrays live and modules load."""

import ctypes
import math
import os
from typing import Any, Self, cast

import numpy as np
import numpy.typing as npt

from rawconv.drivers import registry
from rawconv.drivers.backend import Backend
from rawconv.errors import OutOfMemoryError
from rawconv.numerics import dtypes
from rawconv.objects.image import CodeObject, Image
from rawconv.runtime.array import DeviceArray, new_array, to_host
from rawconv.runtime.core import base, discovery, memory
from rawconv.runtime.core.base import BaseDevice
from rawconv.runtime.core.resources import Resource
from rawconv.runtime.core.shapes import Shape, check_shape
from rawconv.runtime.interop import foreign
from rawconv.runtime.module import Module
from rawconv.runtime.streams import Event, Stream, StreamLike


class Device(BaseDevice):
    """`Device()`, or one named "cuda", "cuda:1", "hip" or "cpu". Each device has one such object.

    With no name it is RAWCONV_DEVICE, else the first GPU, else the CPU device, with a warning.
    """

    def __new__(cls, name: "str | BaseDevice | None" = None) -> "Device":
        if isinstance(name, Device):
            return name
        with base.opening:
            chosen = discovery.default_name() if name is None else str(name)  # str() also takes a torch.device
            if chosen not in base.opened:
                parsed = registry.parse(chosen)
                chosen = str(parsed)
                if chosen not in base.opened:
                    cls._register(registry.open_backend(parsed), chosen)
            return cast(Device, base.opened[chosen])

    @classmethod
    def from_backend(cls, backend: Backend) -> Self:
        """A device over a back end of your own."""
        with base.opening:
            return cls._register(backend, f"{backend.info.kind}:{backend.info.index}#{len(base.opened)}")

    def empty(self, shape: Shape, dtype: Any = "float32", *, fenced: bool = False) -> DeviceArray:
        """With `fenced` (NVIDIA only), the array ends at an unmapped page, so that an access past it faults."""
        return new_array(self, check_shape(shape), dtypes.resolve(dtype), fenced=fenced)

    def zeros(self, shape: Shape, dtype: Any = "float32", *, stream: StreamLike = None) -> DeviceArray:
        return self.empty(shape, dtype).fill_bytes(0, stream=stream)

    def array(self, values: Any, dtype: Any = None, *, stream: StreamLike = None) -> DeviceArray:
        """A copy of anything that NumPy takes, or of a device array."""
        found = foreign.describe(values)
        if found and found.is_on(self) and (dtype is None or dtypes.resolve(dtype) == found.dtype):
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

    def __reduce__(self) -> tuple[type["Device"], tuple[str]]:
        return Device, (self.spec,)

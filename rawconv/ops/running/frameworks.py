"""Reading and making the arrays of each framework that the operations take."""

import contextlib
import functools
import math
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from rawconv.errors import ArgumentError
from rawconv.numerics.dtypes import resolve
from rawconv.numerics.types import TYPES
from rawconv.ops.strides import Layout, memory_order, short_type_name
from rawconv.runtime.array import DeviceArray, as_device_array
from rawconv.runtime.device import Device
from rawconv.runtime.interop import foreign
from rawconv.runtime.pointers import ptr

NO_CONTEXT = contextlib.nullcontext()


class Framework:
    """Our own arrays, and any that the runtime can view. Subclasses make results of their own kind."""

    must_wait = False  # the framework could free an array while a kernel still reads it

    def read(self, array: Any) -> tuple[Any, int, Hashable]:
        """What keeps the array's address valid, that address, and a key that changes with all else about it."""
        view = as_device_array(array)
        if view.freed:
            raise ArgumentError("the array was freed")
        return view, view.address, (view.shape, view.strides, view.dtype, view.device)

    def empty(self, layout: Layout, device: Device) -> tuple[Any, Any, int]:
        """A new array, what keeps its address valid, and that address."""
        order, back = memory_order(layout.strides)
        array = device.empty(tuple(layout.shape[axis] for axis in order), layout.dtype).transpose(*back)
        return array, None, array.address

    def current_stream(self, array: Any) -> int:
        return foreign.current_stream((array,)) or 0

    def allocating_on(self, stream: int, device: Device) -> Any:
        """A context in which new arrays belong to a stream, so that a pool does not hand them on too early."""
        return NO_CONTEXT

    def workspace(self, size: int, device: Device) -> tuple[Any, int]:
        """Bytes from the framework's pool for the current stream, and their address; 0 if it has no pool."""
        return None, 0

    def may_be_capturing(self, device: Device) -> bool:
        """False where the framework can tell, more quickly than the driver, that its stream is not capturing."""
        return True

    def pool_knows_graph(self, device: Device, stream: int) -> bool:
        """Whether memory that goes back to the pool during this capture stays with the graph."""
        return False

    def adopt(self, result: Any) -> Any:
        """A finished result as an array of the framework's own."""
        return result


class Torch(Framework):
    """Tensors on a GPU, read through the attributes that cost least."""

    def __init__(self) -> None:
        self.torch = torch = sys.modules["torch"]
        self.dtypes = {name: getattr(torch, row.numpy) for name, row in TYPES.items() if row.c and name != "tf32"}
        self._tensor, self._stream_of = torch.Tensor, foreign.stream_reader("torch")
        # The allocator that compiled graphs use skips the dispatcher, but serves only the current GPU.
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self._quick_empty = getattr(guards, "_empty_strided_cuda", None)
        self._current_gpu = getattr(torch._C, "_cuda_getDevice", lambda: None)
        self._is_capturing = torch.cuda.is_current_stream_capturing
        self.allocator = functools.cache(self._allocator)

    def read(self, array: Any) -> tuple[Any, int, Hashable]:
        if isinstance(array, self._tensor) and array.is_cuda and not array.is_neg():
            return array, array.data_ptr(), (array.shape, array.stride(), array.dtype, array.get_device())
        return super().read(array)

    def _allocator(self, device: Device) -> Callable[[Any, Any, Any], Any]:
        """A function from a shape, strides and a type to a new tensor on a GPU."""
        index, quick, current, slow = device.info.index, self._quick_empty, self._current_gpu, self.torch.empty_strided
        if quick is not None and self.torch.cuda.device_count() == 1:
            return quick  # type: ignore[no-any-return]

        def empty(shape: Any, strides: Any, dtype: Any) -> Any:
            if quick is not None and current() == index:
                return quick(shape, strides, dtype)
            return slow(shape, strides, dtype=dtype, device=index)

        return empty

    def empty(self, layout: Layout, device: Device) -> tuple[Any, Any, int]:
        shape, strides, dtype = layout
        info = device.info
        if info.kind == "cpu":
            tensor = self.torch.empty_strided(shape, strides, dtype=self.dtypes[dtype], device="cpu")
            return tensor, *super().read(tensor)[:2]
        tensor = self.allocator(device)(shape, strides, self.dtypes[dtype])
        return tensor, None, tensor.data_ptr()

    def current_stream(self, array: Any) -> int:
        return self._stream_of(array.get_device()) if array.is_cuda else 0

    def allocating_on(self, stream: int, device: Device) -> Any:
        if device.info.emulated:
            return NO_CONTEXT
        cuda, index = self.torch.cuda, device.info.index
        return cuda.stream(cuda.ExternalStream(stream, index) if stream else cuda.default_stream(index))

    def workspace(self, size: int, device: Device) -> tuple[Any, int]:
        if device.info.kind == "cpu":
            return None, 0
        tensor = self.allocator(device)((size,), (1,), self.torch.uint8)
        return tensor, tensor.data_ptr()

    def may_be_capturing(self, device: Device) -> bool:
        info = device.info
        return info.kind == "cpu" or self._current_gpu() != info.index or self._is_capturing()

    def pool_knows_graph(self, device: Device, stream: int) -> bool:
        if stream in device.captures:
            return False
        # Another library may be capturing a stream that is not PyTorch's own, whose id is its handle.
        return bool(self.torch.cuda.current_stream(device.info.index).stream_id != stream)


class CuPy(Framework):
    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]

    def empty(self, layout: Layout, device: Device) -> tuple[Any, Any, int]:
        size = TYPES[layout.dtype].size
        with self.cupy.cuda.Device(device.info.index):
            memory = self.cupy.cuda.alloc(math.prod(layout.shape) * size)
            strides = tuple(stride * size for stride in layout.strides)
            return self.cupy.ndarray(layout.shape, resolve(layout.dtype), memory, strides), None, memory.ptr

    def workspace(self, size: int, device: Device) -> tuple[Any, int]:
        with self.cupy.cuda.Device(device.info.index):
            memory = self.cupy.cuda.alloc(size)
        return memory, memory.ptr

    def allocating_on(self, stream: int, device: Device) -> Any:
        cuda = self.cupy.cuda
        if not stream:
            return cuda.Stream.null
        if hasattr(cuda.Stream, "from_external"):
            return cuda.Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
        return cuda.ExternalStream(stream)


class Jax(Framework):
    must_wait = True

    def read(self, array: Any) -> tuple[Any, int, Hashable]:
        keeper, address, key = super().read(array)
        return keeper, address, (key, "jax")  # so that a call that writes to one is never taken for a known one

    def adopt(self, result: Any) -> Any:
        return sys.modules["jax"].dlpack.from_dlpack(result)


OURS = Framework()
_BY_TYPE: dict[type, Framework | None] = {DeviceArray: OURS, np.ndarray: None, ptr: None}


def framework_of(array: Any) -> Framework | None:
    """None for anything but an array on a device: NumPy arrays, lists and numbers."""
    try:
        return _BY_TYPE[type(array)]
    except KeyError:
        pass
    if isinstance(array, np.ndarray | np.generic | list | tuple | int | float):
        found = None
    elif (info := foreign.describe(array)) is None:
        return None
    else:
        found = {"torch": Torch, "cupy": CuPy, "jax": Jax}.get(info.framework, Framework)()
        if info.framework not in ("torch", "cupy"):
            return found  # other arrays of this type may be on the host
    _BY_TYPE[type(array)] = found
    return found


def layout_of(name: str, array: Any, device: Device) -> Layout:
    try:
        view = as_device_array(array, device)
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None
    if any(stride % view.itemsize for stride in view.strides):
        raise ArgumentError(f"{name} has strides {view.strides}, which are not whole elements of {view.dtype}")
    return Layout(view.shape, tuple(stride // view.itemsize for stride in view.strides), short_type_name(view.dtype))

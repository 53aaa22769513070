"""Arrays of any library, described alike. No framework is ever imported here: its array proves that it is loaded."""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from rawconv.errors import ArgumentError
from rawconv.numerics import dtypes
from rawconv.runtime.core import shapes
from rawconv.runtime.core.base import BaseDevice, device_named
from rawconv.runtime.core.resources import Resource
from rawconv.runtime.interop import dlpack

_LEGACY_STREAM = 1  # how the array protocols name CUDA's default stream

# id of a CPU tensor's storage -> where it lay when it was mapped, and the mapping
_mapped_storages: dict[int, tuple[tuple[int, int], Resource]] = {}


class ArrayInfo(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]
    framework: str  # "rawconv", "torch", "cupy", "jax" or "other"
    device: str  # as `Device` takes it, where it is one of ours
    stream: int | None  # the framework's current stream
    source: Any
    read_only: bool = False  # by its exporter's word

    def is_on(self, device: BaseDevice) -> bool:
        """A host tensor serves every CPU device, whichever chip it presents: they share one memory."""
        is_host_tensor = self.device == "cpu" and self.framework != "rawconv"
        return self.device == device.spec or (is_host_tensor and device.info.emulated)

    @property
    def contiguous(self) -> bool:
        return shapes.is_dense(self.shape, self.strides, self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class OwnArray:
    """The base of DeviceArray, which describes itself."""

    __slots__ = ()

    def _describe(self) -> ArrayInfo:
        raise NotImplementedError


def describe(value: Any) -> ArrayInfo | None:
    """None for a NumPy array, any other in host memory but PyTorch's, and whatever is no array."""
    reader = _reader(type(value))  # type: ignore[arg-type]
    if reader is None:
        return None
    try:
        return reader(value)
    except ArgumentError:
        raise
    except (RuntimeError, BufferError, TypeError, ValueError, KeyError, AttributeError) as error:
        raise ArgumentError(f"the memory of this {type(value).__name__} cannot be used: {error}") from None


def is_device_array(value: Any) -> bool:
    return isinstance(value, OwnArray) or describe(value) is not None


def current_stream(values: Iterable[Any]) -> int | None:
    """The stream that a launch on these values takes when it is given none."""
    for value in values:
        if not isinstance(value, OwnArray) and (found := describe(value)) and found.stream is not None:
            return found.stream
    return None


@functools.lru_cache(maxsize=1024)
def _reader(kind: type) -> Callable[[Any], ArrayInfo | None] | None:
    if issubclass(kind, OwnArray):
        return kind._describe
    if issubclass(kind, np.ndarray | np.generic | int | float | bytes | dict | tuple | list | type(None)):
        return None
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _torch
    if issubclass(kind, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return _cupy
    return _jax if hasattr(kind, "unsafe_buffer_pointer") and "jax" in sys.modules else _by_protocol


@functools.cache
def stream_reader(framework: str) -> Callable[[int], int]:
    """A quick function from a GPU's index to the framework's current stream there."""
    module = sys.modules[framework]
    if framework == "cupy":
        return lambda index: module.cuda.get_current_stream(index).ptr
    # PyTorch's public way builds a Stream object, and takes longer than a launch.
    quick: Callable[[int], int] | None = getattr(module._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda index: module.cuda.current_stream(index).cuda_stream)


_torch_dtype = functools.cache(dtypes.resolve)


def _torch(tensor: Any) -> ArrayInfo:
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("it is a lazily conjugated or negated view; call .resolve_conj() and .resolve_neg()")
    dtype, address, stream = _torch_dtype(tensor.dtype), tensor.data_ptr(), None
    if tensor.is_cuda:
        index = tensor.get_device()
        device = f"{'hip' if sys.modules['torch'].version.hip else 'cuda'}:{index}"
        stream = stream_reader("torch")(index)
    else:
        device = tensor.device.type
    if not address and tensor.numel():
        raise ValueError("it has no storage")
    if device == "cpu" and address:
        address = _on_cpu_device(tensor.untyped_storage(), address)
    strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    return ArrayInfo(address, tuple(tensor.shape), strides, dtype, "torch", device, stream, tensor)


def _on_cpu_device(storage: Any, address: int) -> int:
    """Map a CPU tensor's whole storage into the CPU device, once, so that its views alias there as they do here."""
    key, place = id(storage), (storage.data_ptr(), storage.nbytes())
    known = _mapped_storages.get(key)
    if known is None or known[0] != place:
        if _mapped_storages.pop(key, None) is None:
            weakref.finalize(storage, _mapped_storages.pop, key, None)
        del known
        device = device_named("cpu")
        known = place, Resource(device, device.backend.map_host(*place), device.backend.unmap_host)
        _mapped_storages[key] = known
    return known[1].handle + address - int(place[0])


def host_address(address: int) -> int:
    """Where an address of the CPU device really lies. Only those of mapped tensors are not the host's own."""
    for (start, size), mapping in list(_mapped_storages.values()):
        if 0 <= address - mapping.handle < size:
            return start + address - mapping.handle
    return address


def _cupy(array: Any) -> ArrayInfo:
    index = array.data.device_id
    if index < 0:  # an empty array has no memory
        index = sys.modules["cupy"].cuda.runtime.getDevice()
    device = f"{'hip' if sys.modules['cupy'].cuda.runtime.is_hip else 'cuda'}:{index}"
    stream = stream_reader("cupy")(index)
    return ArrayInfo(array.data.ptr, array.shape, array.strides, array.dtype, "cupy", device, stream, array)


def _jax(array: Any) -> ArrayInfo | None:
    """JAX does not show its streams, so this waits for the array, and a launch on it waits for the kernel."""
    places = array.devices()
    if len(places) != 1:
        raise ValueError(f"it is sharded over {len(places)} devices")
    (place,) = places
    if place.platform == "cpu":
        return None
    array.block_until_ready()
    kind = "hip" if "rocm" in f"{place.platform} {place.client.platform_version}".lower() else "cuda"
    dtype, shape = dtypes.resolve(array.dtype), tuple(array.shape)
    layout = getattr(getattr(array, "format", None), "layout", None)
    order = getattr(layout, "major_to_minor", None) or range(len(shape))
    dense = dict(zip(order, shapes.dense_strides([shape[axis] for axis in order], dtype.itemsize), strict=True))
    strides = tuple(dense[axis] for axis in range(len(shape)))
    device = f"{kind}:{place.local_hardware_id}"
    return ArrayInfo(array.unsafe_buffer_pointer(), shape, strides, dtype, "jax", device, None, array)


def _says_read_only(array: Any) -> bool:
    """DLPack's plain capsule has no such flag, so an array with both protocols is asked by the other."""
    try:
        return bool(array.__cuda_array_interface__["data"][1])
    except (AttributeError, RuntimeError, TypeError, ValueError, KeyError):  # that protocol lacks some types
        return False


def _by_protocol(array: Any) -> ArrayInfo | None:
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        kinds = {dlpack.DEVICE_TYPES["cuda"]: "cuda", dlpack.CUDA_MANAGED: "cuda", dlpack.DEVICE_TYPES["hip"]: "hip"}
        device_type, index = array.__dlpack_device__()
        if (kind := kinds.get(int(device_type))) is None:
            return None
        # The producer makes the default stream wait for its own work.
        tensor = dlpack.read(array.__dlpack__(stream=_LEGACY_STREAM if kind == "cuda" else 0))
        place, read_only = f"{kind}:{index}", _says_read_only(array)
        return ArrayInfo(
            tensor.address, tensor.shape, tensor.strides, tensor.dtype, "other", place, 0, array, read_only
        )
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        return None
    if interface.get("mask") is not None:
        raise ValueError("it is masked")
    from rawconv.drivers.cuda import backend as cuda

    address, shape = interface["data"][0], tuple(interface["shape"])
    is_record = any(field[0] for field in interface.get("descr") or ())
    dtype = dtypes.resolve(interface["descr"] if is_record else interface["typestr"])
    strides = tuple(interface.get("strides") or shapes.dense_strides(shape, dtype.itemsize))
    device = f"cuda:{cuda.device_of(address) if address else 0}"
    return ArrayInfo(
        address, shape, strides, dtype, "other", device, interface.get("stream"), array, bool(interface["data"][1])
    )

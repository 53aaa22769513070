"""An array in device memory."""

import math
import operator
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from rawconv.abi.packing.refusal import mention
from rawconv.errors import ArgumentError
from rawconv.numerics import dtypes
from rawconv.runtime.core import memory, shapes
from rawconv.runtime.core.base import BaseDevice, device_named
from rawconv.runtime.core.shapes import Shape
from rawconv.runtime.interop import dlpack, foreign
from rawconv.runtime.streams import StreamLike, stream_handle

_ADDRESS_SPACE = 2**64
_STAND_IN_ADDRESS = 2**46  # where NumPy is told that an array lies, while it works out a view of it


class _BadIndex(ArgumentError, IndexError):
    """An IndexError too, which is what ends a loop over the array."""


class DeviceArray(foreign.OwnArray):
    """Made by `Device.array`, `empty` and `zeros`. Its memory is released when it and its views are gone.

    A method given no stream has finished when it returns. Given one, it is queued there.
    """

    __slots__ = (
        *("__weakref__", "_address", "_exported", "_home", "_relatives", "_tag"),
        *("contiguous", "device", "dtype", "freed", "owner", "shape", "strides"),
    )

    def __init__(
        self,
        device: BaseDevice,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None,
        owner: object,
    ) -> None:
        self.device, self._address, self.shape, self.dtype, self.owner = device, address, shape, dtype, owner
        self.strides = shapes.dense_strides(shape, dtype.itemsize) if strides is None else strides
        self.contiguous = strides is None or shapes.is_dense(shape, strides, dtype.itemsize)
        self.freed = self._exported = False
        self._relatives: weakref.WeakSet[DeviceArray] | None = None  # all views of the memory, once there are two
        # A launcher's quick checks: these are None unless the array may be passed as it is.
        self._home = device if self.contiguous else None
        self._tag = device.tag(dtypes.name_of(dtype)) if self.contiguous and not address % dtype.itemsize else None

    @classmethod
    def at(
        cls,
        device: BaseDevice,
        address: int,
        shape: Shape,
        dtype: Any,
        *,
        strides: Sequence[int] | None = None,
        owner: object = None,
    ) -> Self:
        """An array over memory that something else owns. `strides` are in bytes, and `owner` is kept alive."""
        (address,), shape = shapes.integers(address, "an address"), shapes.check_shape(shape)
        strides = None if strides is None else shapes.integers(strides, "strides")
        if not 0 <= address < _ADDRESS_SPACE:
            raise ArgumentError(f"{address} is not an address")
        if strides is not None and len(strides) != len(shape):
            raise ArgumentError(f"the shape {shape} needs {len(shape)} strides, not {strides}")
        return cls(device, address, shape, dtypes.resolve(dtype), strides, owner)

    @property
    def address(self) -> int:
        if self.freed:
            raise ArgumentError(f"this {self.dtype} array of shape {self.shape} was freed")
        return self._address

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def extent(self) -> tuple[int, int]:
        """The lowest address of any element, and the end of the highest."""
        return shapes.extent(self.address, self.shape, self.strides, self.itemsize)

    def _describe(self) -> foreign.ArrayInfo:
        spec = self.device.spec
        return foreign.ArrayInfo(self.address, self.shape, self.strides, self.dtype, "rawconv", spec, None, self)

    def free(self) -> None:
        """Give up the memory now, views included. A graph or a framework that shares it keeps it until it is done."""
        for array in list(self._relatives or [self]):
            array.freed, array._home, array._tag = True, None, None
            if not array._exported:
                array.owner = None

    # Copies

    def numpy(self, *, stream: StreamLike = None, out: npt.NDArray[Any] | None = None) -> npt.NDArray[Any]:
        """A copy on the host, made after the work on `stream`, or with none, after all work on the device."""
        out = np.empty(self.shape, self.dtype) if out is None else out
        self.copy_to(out, stream=stream)
        if stream is not None:
            self.device.backend.synchronize_stream(stream_handle(stream, self.device))
        return out

    def copy_to(self, host: npt.NDArray[Any], *, stream: StreamLike = None) -> None:
        """Copy into a NumPy array. With a stream and a pinned array this does not wait."""
        if not isinstance(host, np.ndarray) or (host.shape, host.dtype) != (self.shape, self.dtype):
            got = f"{host.dtype} {host.shape}" if isinstance(host, np.ndarray) else type(host).__name__
            raise ArgumentError(f"got {got} to copy into, expected a NumPy array of {self.dtype} {self.shape}")
        if not host.flags.writeable:
            raise ArgumentError("the array to copy into is read-only")
        if stream is None:
            self.device.synchronize()
        if self.contiguous and host.flags.c_contiguous:
            self._queue("download", host.ctypes.data, self.address, stream, host)
        elif self.size:
            host[...] = self._within(self._span().numpy(stream=stream))

    def copy_from(self, source: Any, *, stream: StreamLike = None) -> Self:
        """Copy in a host or device array of the same shape. Host values are converted as NumPy would assign them."""
        found = foreign.describe(source)
        alike = found and found.is_on(self.device) and (found.dtype, found.shape) == (self.dtype, self.shape)
        if found and alike and found.contiguous and self.contiguous:
            if stream is None:
                self.device.synchronize()
            owner = source.owner if isinstance(source, DeviceArray) else source
            self._queue("copy", self.address, found.address, stream, owner)
            return self
        if self._takes_bytes_of(source):
            source = np.frombuffer(source if isinstance(source, bytes) else source.tobytes(), np.uint8)
        host = to_host(source, self.dtype)
        if host.shape != self.shape:
            raise ArgumentError(f"got an array of shape {host.shape} to copy from, expected {self.shape}")
        if self.contiguous:
            host = np.asarray(host, order="C")
            self._queue("upload", self.address, host.ctypes.data, stream, host)
        else:
            span = self._span()
            staged = span.numpy(stream=stream)
            self._within(staged)[...] = host
            span.copy_from(staged, stream=stream)
        return self

    def _takes_bytes_of(self, source: Any) -> bool:
        """A row of bytes, as a module's variable is until given a type, takes any host array of as many bytes."""
        if self.dtype != np.uint8 or self.ndim != 1:
            return False
        if isinstance(source, np.ndarray | np.generic):
            return source.shape != self.shape and source.nbytes == self.size and not source.dtype.hasobject
        return isinstance(source, bytes)

    def copy(self, *, stream: StreamLike = None) -> "DeviceArray":
        """A contiguous copy. That of a strided view goes through the host."""
        return new_array(self.device, self.shape, self.dtype).copy_from(self, stream=stream)

    def astype(self, dtype: Any) -> "DeviceArray":
        """A converted copy, made on the host."""
        dtype = dtypes.resolve(dtype)
        return new_array(self.device, self.shape, dtype).copy_from(self.numpy().astype(dtype))

    def fill_bytes(self, byte: int, *, stream: StreamLike = None) -> Self:
        if not isinstance(byte, int | np.integer) or not 0 <= byte <= 0xFF:
            raise ArgumentError(f"got {byte!r} to fill with, expected a byte from 0 to 255")
        if not self.contiguous:
            element = np.full(self.itemsize, byte, np.uint8).view(self.dtype)[0]
            return self.copy_from(np.broadcast_to(element, self.shape), stream=stream)
        self._queue("fill", self.address, operator.index(byte), stream, None)
        return self

    def fill(self, value: Any, *, stream: StreamLike = None) -> Self:
        element = to_host(value, self.dtype)
        if element.ndim:
            raise ArgumentError(f"got an array of shape {element.shape} to fill with, expected one value")
        if len(pattern := set(element.tobytes())) == 1:
            return self.fill_bytes(pattern.pop(), stream=stream)
        return self.copy_from(np.broadcast_to(element, self.shape), stream=stream)

    def _queue(self, operation: str, to: int, source: int, stream: StreamLike, other: object) -> None:
        backend, handle = self.device.backend, stream_handle(stream, self.device)
        if size := self.nbytes:
            getattr(backend, operation)(to, source, size, handle)
            if stream is None:
                backend.synchronize_stream(handle)
            elif handle in self.device.captures:
                self.device.captures[handle] += (self.owner, other)

    def _span(self) -> "DeviceArray":
        """The bytes from the lowest element to the highest."""
        low, high = self.extent
        return DeviceArray(self.device, low, (high - low,), np.dtype(np.uint8), None, self.owner)

    def _within(self, span: npt.NDArray[Any]) -> npt.NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, span, self.address - self.extent[0], self.strides)

    # Views

    def __getitem__(self, index: Any) -> "DeviceArray":
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            basic = part is None or part is Ellipsis or isinstance(part, slice | int | np.integer)
            if not basic or isinstance(part, bool):
                raise ArgumentError(f"a DeviceArray takes integers and slices as indices, not {type(part).__name__}")
        # With an ellipsis NumPy gives a view even of a single element, and so reads nothing.
        try:
            stand_in = self._stand_in()[parts if any(part is Ellipsis for part in parts) else (*parts, ...)]
        except (IndexError, TypeError, ValueError) as error:
            raise _BadIndex(f"cannot index the shape {self.shape}: {error}") from None
        return self._like(stand_in)

    def __setitem__(self, index: Any, values: Any) -> None:
        view = self[index]
        if np.isscalar(values) and not view._takes_bytes_of(values):
            view.fill(values)
        else:
            view.copy_from(values)

    def reshape(self, *shape: Shape) -> "DeviceArray":
        if not self.contiguous:
            raise ArgumentError("a strided array cannot be reshaped in place; reshape its .copy()")
        sizes = shapes.integers(shape[0] if len(shape) == 1 else shape, "a shape")  # type: ignore[arg-type]
        try:
            return self._like(self._stand_in().reshape(sizes))
        except ValueError as error:
            raise ArgumentError(str(error)) from None

    def view(self, dtype: Any) -> "DeviceArray":
        """The same bytes as elements of another type."""
        dtype = dtypes.resolve(dtype)
        try:
            return self._like(self._stand_in().view(f"V{dtype.itemsize}"), dtype)
        except ValueError as error:
            raise ArgumentError(f"cannot view {self.dtype} {self.shape} as {dtype}: {error}") from None

    def transpose(self, *axes: Any) -> "DeviceArray":
        try:
            return self._like(self._stand_in().transpose(*axes))
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"cannot transpose the shape {self.shape} by {axes}: {error}") from None

    @property
    def T(self) -> "DeviceArray":
        return self.transpose()

    def _stand_in(self) -> npt.NDArray[Any]:
        """A NumPy array with this one's layout. It must never be read."""
        interface = {"version": 3, "data": (_STAND_IN_ADDRESS, True), "typestr": f"|V{self.itemsize}"}
        return np.asarray(
            SimpleNamespace(__array_interface__=interface | {"shape": self.shape, "strides": self.strides})
        )

    def _like(self, stand_in: npt.NDArray[Any], dtype: np.dtype[Any] | None = None) -> "DeviceArray":
        address = self.address + (stand_in.ctypes.data - _STAND_IN_ADDRESS if stand_in.size else 0)
        dtype = self.dtype if dtype is None else dtype
        view = DeviceArray(self.device, address, stand_in.shape, dtype, stand_in.strides, self.owner)
        if self._relatives is None:
            self._relatives = weakref.WeakSet([self])
        self._relatives.add(view)
        view._relatives = self._relatives
        return view

    # Other libraries. Launches do not track which streams wrote an array, so an export waits for the device.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if copy is False:
            raise ArgumentError("a DeviceArray cannot become a NumPy array without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device.info.emulated:
            raise AttributeError("an array of the CPU device has no __cuda_array_interface__")
        address = self.address if self.size else 0
        self.device.synchronize()
        # The protocol has no names for ml_dtypes' types, so those go out as bytes of their size.
        exported = np.dtype(f"V{self.itemsize}") if self.dtype.type.__module__ == "ml_dtypes" else self.dtype
        self._exported = True  # the consumer holds this object and never says when it is done
        return {
            "version": 3,
            "data": (address, False),
            "shape": self.shape,
            "strides": None if self.contiguous else self.strides,
            "typestr": exported.str,
            "descr": exported.descr,
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.DEVICE_TYPES[self.device.info.kind], self.device.info.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        place = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
        if place == dlpack.HOST and not self.device.info.emulated:
            if copy is False:
                raise BufferError("a DeviceArray reaches the host only as a copy")
            host = self.numpy()
            return dlpack.export(
                dlpack.Tensor(host.ctypes.data, self.shape, host.strides, self.dtype, dlpack.HOST), host
            )
        if place != self.__dlpack_device__():
            raise BufferError(f"an array on {self.device} cannot be exported to the DLPack device {place}")
        array = self.copy() if copy else self
        if stream != dlpack.NO_SYNCHRONISATION:
            self.device.synchronize()
        address = foreign.host_address(array.address) if self.device.info.emulated else array.address
        tensor = dlpack.Tensor(address, array.shape, array.strides, array.dtype, self.__dlpack_device__())
        return dlpack.export(tensor, array.owner)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of no dimensions has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        """One element, as in `if flags[0]`, is read. Any other array is true, without a wait."""
        return True if self.shape else bool(self.numpy())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies carry the values, never the address."""
        return operator.methodcaller("array", self.numpy()), (self.device,)

    def __repr__(self) -> str:
        state = "freed" if self.freed else f"at {self._address:#x}{'' if self.contiguous else ', strided'}"
        return f"<DeviceArray {self.dtype} {self.shape} on {self.device}, {state}>"


def new_array(device: BaseDevice, shape: tuple[int, ...], dtype: np.dtype[Any], *, fenced: bool = False) -> DeviceArray:
    allocation = memory.allocate(device, math.prod(shape) * dtype.itemsize, fenced=fenced)
    return DeviceArray(device, allocation.handle if allocation else 0, shape, dtype, None, allocation)


def new_bytes(device: BaseDevice, size: int) -> DeviceArray:
    return new_array(device, (size,), np.dtype(np.uint8))


def as_device_array(value: Any, device: BaseDevice | None = None) -> DeviceArray:
    """A view that shares the array's memory and keeps it alive."""
    if isinstance(value, DeviceArray) and device in (None, value.device):
        return value
    found = foreign.describe(value)
    if found is None:
        raise ArgumentError(f"got {mention(value)}, expected an array on a device.\n  Copy it there with dev.array().")
    device = device or device_named(found.device)
    if not found.is_on(device):
        raise ArgumentError(f"got an array on {found.device}, expected one on {device}")
    return DeviceArray(device, found.address, found.shape, found.dtype, found.strides, value)


def to_host(value: Any, dtype: np.dtype[Any] | None = None) -> npt.NDArray[Any]:
    """The values of any array, or of anything that NumPy takes, as a NumPy array."""
    if foreign.describe(value):
        value = as_device_array(value).numpy()
    try:
        host: npt.NDArray[Any] = np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"cannot make an array of {mention(value)}: {error}") from None
    return host.astype(dtypes.resolve(host.dtype), copy=False)

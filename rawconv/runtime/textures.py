"""Texture and surface objects, which a kernel takes as `cudaTextureObject_t` and `cudaSurfaceObject_t`."""

import numbers
from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np
import numpy.typing as npt

from rawconv.drivers.backend import Sampling, Texels
from rawconv.errors import ArgumentError
from rawconv.runtime.array import as_device_array, to_host
from rawconv.runtime.core.resources import Resource
from rawconv.runtime.device import Device
from rawconv.runtime.interop import foreign

Filter = Literal["point", "linear"]
Address = Literal["clamp", "border", "wrap", "mirror"]

_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float16", "float32")
_BASE_ALIGNMENT, _ROW_ALIGNMENT = 512, 32  # of plain memory under a texture, in bytes


class _Object:
    """A handle that keeps what it reads alive. Kernels take it as the integer that it is."""

    def __init__(self, device: Device, texels: Texels, handle: int, destroy: Callable[[int], None], data: Any) -> None:
        def release(handle: int, kept: Any = data) -> None:
            device.backend.synchronize()  # the driver, which waits before it frees memory, does not for these
            destroy(handle)

        self.device, self.handle, self._texels, self._data = device, handle, texels, data
        self._resource = Resource(device, handle, release)

    def __index__(self) -> int:
        return self.handle

    def __repr__(self) -> str:
        texels = self._texels
        return f"<{type(self).__name__} of {texels.shape} x {texels.channels} {texels.dtype} on {self.device}>"


numbers.Integral.register(_Object)


class Texture(_Object):
    """Made by `rc.texture`. `handle` is the `cudaTextureObject_t`."""


class Surface(_Object):
    """Made by `rc.surface`. `handle` is the `cudaSurfaceObject_t`."""

    def numpy(self) -> npt.NDArray[Any]:
        """What it holds once the device's work is done."""
        texels = self._texels
        host = np.empty(texels.shape + (texels.channels,) * (texels.channels > 1), texels.dtype)
        self.device.synchronize()
        self.device.backend.textures().copy_array(self._data.handle, texels, host.ctypes.data, to_array=False)
        return host


def texture(
    x: Any,
    *,
    channels: int = 1,
    filter: Filter = "point",
    address: Address = "clamp",
    unit_coordinates: bool = False,
    unit_values: bool = False,
    in_place: bool = False,
    device: Device | str | None = None,
) -> Texture:
    """A texture over a copy of `x`, which has one to three dimensions and then, if there are 2 or 4, its channels.

    Over a `Surface` it makes no copy, nor with `in_place` over a device array of one (for `tex1Dfetch`) or two.
    `unit_coordinates` run from 0 to 1, and `unit_values` reads integers of 8 or 16 bits as floats up to 1.
    """
    sampling = Sampling(filter, address, bool(unit_coordinates), bool(unit_values))
    if isinstance(x, Surface):
        home, texels, data = x.device, x._texels, x._data
    elif in_place:
        data = as_device_array(x)
        home, texels = Device(data.device), _texels(data, channels)
        _check_in_place(x, data.address, texels, sampling)
    else:
        home, texels, data = _copied(x, channels, device, sampling)
    _check_sampling(texels, sampling)
    maker = home.backend.textures()
    place = {"array": data.handle} if isinstance(data, Resource) else {"address": data.address}
    return Texture(home, texels, maker.create_texture(texels, sampling, **place), maker.destroy_texture, data)


def surface(x: Any, *, channels: int = 1, device: Device | str | None = None) -> Surface:
    """A surface, which kernels read and write, that starts as a copy of `x`. The shape is as for `texture`."""
    home, texels, array = _copied(x, channels, device)
    maker = home.backend.textures()
    return Surface(home, texels, maker.create_surface(array.handle), maker.destroy_surface, array)


def _copied(
    x: Any, channels: int, device: Device | str | None, sampling: Sampling | None = None
) -> tuple[Device, Texels, Resource]:
    found = foreign.describe(x)
    on_device = found is not None and found.device != "cpu"
    host = np.ascontiguousarray(as_device_array(x).numpy() if on_device else to_host(x, None))
    texels = _texels(host, channels)
    if sampling:
        _check_sampling(texels, sampling)
    home = Device(as_device_array(x).device if on_device and device is None else device)
    maker = home.backend.textures()
    array = Resource(home, maker.create_array(texels), maker.destroy_array)
    maker.copy_array(array.handle, texels, host.ctypes.data, to_array=True)
    home.synchronize()  # a copy from pageable memory may return before it lands
    return home, texels, array


def _texels(x: Any, channels: int) -> Texels:
    if channels not in (1, 2, 4):
        raise ArgumentError(f"got channels={channels!r}, expected 1, 2 or 4")
    if str(x.dtype) not in _DTYPES:
        raise ArgumentError(f"got {x.dtype} texels, expected one of {', '.join(_DTYPES)}")
    shape = tuple(x.shape[:-1] if channels > 1 else x.shape)
    if not 1 <= len(shape) <= 3 or 0 in shape or (channels > 1 and x.shape[-1] != channels):
        last = f", and then one of {channels} channels" * (channels > 1)
        raise ArgumentError(f"got the shape {x.shape}, expected one to three dimensions that are not empty{last}")
    return Texels(shape, str(x.dtype), channels, channels * x.dtype.itemsize)


def _check_sampling(texels: Texels, sampling: Sampling) -> None:
    """The driver takes most of these, and samples in some other way."""
    for name, value, choices in (("filter", sampling.filter, Filter), ("address", sampling.address, Address)):
        if value not in get_args(choices):
            raise ArgumentError(f"got {name}={value!r}, expected one of {', '.join(map(repr, get_args(choices)))}")
    if sampling.address in ("wrap", "mirror") and not sampling.unit_coordinates:
        raise ArgumentError(f"address={sampling.address!r} needs unit_coordinates=True")
    if sampling.unit_values and texels.dtype not in _DTYPES[:4]:
        raise ArgumentError(f"unit_values is for integers of 8 or 16 bits, and these texels are {texels.dtype}")
    if sampling.filter == "linear" and "int" in texels.dtype and not sampling.unit_values:
        raise ArgumentError('filter="linear" needs floats, or integers with unit_values=True')


def _check_in_place(x: Any, address: int, texels: Texels, sampling: Sampling) -> None:
    found = foreign.describe(x)
    if not (found and found.contiguous) or len(texels.shape) > 2 or address % _BASE_ALIGNMENT:
        raise ArgumentError(
            f"in_place needs a contiguous array of 1 or 2 dimensions, aligned to {_BASE_ALIGNMENT} bytes"
        )
    if len(texels.shape) == 2 and texels.shape[1] * texels.size % _ROW_ALIGNMENT:
        raise ArgumentError(f"in_place needs rows of a multiple of {_ROW_ALIGNMENT} bytes")
    if len(texels.shape) == 1 and sampling[:3] != ("point", "clamp", False):
        raise ArgumentError(
            "a texture in place over one dimension is for tex1Dfetch, and has no filter or address mode"
        )

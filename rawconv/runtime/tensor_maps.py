"""Tensor maps, which tell Hopper's TMA unit how to copy tiles of an array."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rawconv.drivers.backend import TensorMapSpec
from rawconv.errors import ArgumentError
from rawconv.numerics import dtypes
from rawconv.runtime.array import DeviceArray, as_device_array
from rawconv.runtime.core import shapes
from rawconv.runtime.core.base import BaseDevice

Fill = Literal["zero", "nan"]

_ALIGNMENT = 16  # of the address, the pitches and a box's row, in bytes
_MOST_DIMENSIONS = 5
_LARGEST_SIZE = 2**32
_PITCH_LIMIT = 2**40
_LARGEST_BOX = 256
_MOST_PIXELS = 1024
_LARGEST_ELEMENT_STRIDE = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by the number of spatial dimensions
_CHOICES = {"swizzle": (0, 32, 64, 128), "l2_promotion": (0, 64, 128, 256), "fill": ("zero", "nan")}
_NATIVE_ELEMENTS = ("int32", "int64", "float16", "bfloat16", "float32", "float64")

_live: "weakref.WeakValueDictionary[bytes, TensorMap]" = weakref.WeakValueDictionary()


class TensorMap:
    """The 128 bytes of a CUtensorMap, with the array and the recipe that they were made from."""

    def __init__(self, array: Any, options: Mapping[str, Any]) -> None:
        view = as_device_array(array)
        layout = {"shape": list(view.shape), "strides": list(view.strides), "dtype": dtypes.name_of(view.dtype)}
        self.array, self.device, self.address = array, view.device, view.address
        self.extent = view.extent[1] - view.address  # the bytes that it spans
        self.recipe: dict[str, Any] = {**options, **layout}
        try:
            self.spec = _specify(view, options)
        except ArgumentError as error:
            raise ArgumentError(f"{options['kind']} tensor map of {view.dtype} {view.shape}: {error}") from None
        self.data = self.device.backend.encode_tensor_map(self.spec)
        _live[self.data] = self

    def over(self, array: Any) -> "TensorMap":
        """The same recipe over another array."""
        return TensorMap(array, self.recipe)

    def __bytes__(self) -> bytes:
        return self.data

    def __repr__(self) -> str:
        return f"<TensorMap at {self.address:#x}: {self.recipe}>"


def tensor_map(
    x: Any,
    box: int | Sequence[int],
    *,
    swizzle: int = 0,
    element_strides: int | Sequence[int] | None = None,
    l2_promotion: int = 128,
    fill: Fill = "zero",
    tf32: bool = False,
) -> TensorMap:
    """A map that copies boxes of `x`. Dimensions are in the array's own order, and the last must be dense."""
    sizes = list(shapes.integers(box, "box"))
    options = {"kind": "tiled", "box": sizes, "element_strides": _each(element_strides, len(sizes), "element_strides")}
    if isinstance(element_strides, int):
        options["element_strides"] = [element_strides] * (len(sizes) - 1) + [1]
    return TensorMap(x, options | {"swizzle": swizzle, "l2_promotion": l2_promotion, "fill": fill, "tf32": bool(tf32)})


def im2col_map(
    x: Any,
    *,
    channels: int,
    pixels: int,
    lower: int | Sequence[int],
    upper: int | Sequence[int],
    element_strides: int | Sequence[int] | None = None,
    swizzle: int = 0,
    l2_promotion: int = 128,
    fill: Fill = "zero",
    tf32: bool = False,
) -> TensorMap:
    """A map that gathers `pixels` rows of `channels` elements from `x`, whose axes are N, *size, C.

    `lower`, `upper` and `element_strides` have a number for each spatial dimension, in the order D, H, W. For a
    convolution they are -pad_left, pad_right - (filter - 1) * dilation, and the stride.
    """
    spatial = max(as_device_array(x).ndim - 2, 0)
    options = {
        "kind": "im2col",
        "box": list(shapes.integers((pixels, channels), "pixels and channels")),
        "lower": _each(lower, spatial, "lower"),
        "upper": _each(upper, spatial, "upper"),
        "element_strides": _each(element_strides, spatial, "element_strides"),
    }
    return TensorMap(x, options | {"swizzle": swizzle, "l2_promotion": l2_promotion, "fill": fill, "tf32": bool(tf32)})


def rebuild(device: BaseDevice, address: int, recipe: Mapping[str, Any]) -> TensorMap:
    """The map that a recipe describes, over memory at another address."""
    return TensorMap(
        DeviceArray.at(device, address, recipe["shape"], recipe["dtype"], strides=recipe["strides"]), recipe
    )


def find(data: bytes) -> TensorMap | None:
    """The live map with these bytes."""
    return _live.get(bytes(data))


def _each(values: int | Sequence[int] | None, count: int, what: str) -> list[int]:
    found = list(shapes.integers(1 if values is None else values, what))
    return found if hasattr(values, "__len__") else found * count


def _specify(x: DeviceArray, options: Mapping[str, Any]) -> TensorMapSpec:
    for name, choices in _CHOICES.items():
        if options[name] not in choices:
            raise ArgumentError(f"got {name}={options[name]!r}, expected one of {', '.join(map(repr, choices))}")
    box, steps, corners = tuple(options["box"]), tuple(options["element_strides"]), None
    if options["kind"] == "im2col":
        corners = _corners(x, options["lower"], options["upper"])
        _check_range("pixels", box[:1], 1, 1, _MOST_PIXELS)
        _check_range("channels", box[1:], 1, 1, _LARGEST_BOX)
        _check_range("element_strides", steps, x.ndim - 2, 1, _LARGEST_ELEMENT_STRIDE)
        steps = (1, *steps, 1)
    else:
        if not 1 <= x.ndim <= _MOST_DIMENSIONS:
            raise ArgumentError(f"got {x.ndim} dimensions, expected 1 to {_MOST_DIMENSIONS}")
        _check_range("box", box, x.ndim, 1, _LARGEST_BOX)
        _check_range("element_strides", steps, x.ndim, 1, _LARGEST_ELEMENT_STRIDE)
        if steps[-1] != 1:
            raise ArgumentError(f"got an element stride of {steps[-1]} for the last dimension, where TMA takes only 1")
    _check_range("the shape", x.shape, x.ndim, 1, _LARGEST_SIZE)
    row = box[-1] * x.itemsize
    if row % _ALIGNMENT:
        raise ArgumentError(f"a row of the box is {row} bytes, expected a multiple of {_ALIGNMENT}")
    if 0 < options["swizzle"] < row:
        raise ArgumentError(f"a row of the box is {row} bytes, expected at most the swizzle's {options['swizzle']}")
    if x.address % _ALIGNMENT:
        raise ArgumentError(f"the array is at {x.address:#x}, expected an address aligned to {_ALIGNMENT} bytes")
    return TensorMapSpec(
        address=x.address,
        span=x.extent[1] - x.address,
        element=_element(x, options),
        shape=x.shape[::-1],
        pitches=_pitches(x),
        box=box[::-1],
        element_strides=steps[::-1],
        swizzle=options["swizzle"],
        l2_promotion=options["l2_promotion"],
        fill_nan=options["fill"] == "nan",
        corners=corners,
    )


def _check_range(what: str, values: Sequence[int], count: int, lowest: int, highest: int) -> None:
    if len(values) != count:
        raise ArgumentError(f"got {len(values)} numbers for {what}, expected {count}")
    if not all(lowest <= value <= highest for value in values):
        raise ArgumentError(f"got {tuple(values)} for {what}, expected numbers from {lowest} to {highest}")


def _corners(x: DeviceArray, lower: Sequence[int], upper: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    spatial = x.ndim - 2
    if spatial not in _CORNER_BITS:
        raise ArgumentError(f"got {x.ndim} dimensions, expected 3 to 5: N, *size, C")
    reach = 2 ** (_CORNER_BITS[spatial] - 1)
    _check_range("lower", lower, spatial, -reach, reach - 1)
    _check_range("upper", upper, spatial, -reach, reach - 1)
    if any(size + high - low < 1 for size, low, high in zip(x.shape[1:-1], lower, upper, strict=True)):
        raise ArgumentError(f"lower={tuple(lower)} and upper={tuple(upper)} leave no pixel between them")
    return tuple(lower)[::-1], tuple(upper)[::-1]


def _pitches(x: DeviceArray) -> tuple[int, ...]:
    if x.shape[-1] > 1 and x.strides[-1] != x.itemsize:
        raise ArgumentError(f"the last dimension has a stride of {x.strides[-1]} bytes, expected it to be dense")
    pitches = []
    for axis in reversed(range(x.ndim - 1)):
        pitch = x.strides[axis]
        if pitch % _ALIGNMENT or not 0 <= pitch < _PITCH_LIMIT:
            if x.shape[axis] > 1:
                raise ArgumentError(
                    f"dimension {axis} has a stride of {pitch} bytes, expected a multiple of {_ALIGNMENT} "
                    "that is not negative.\n  Pad the last dimension, and pass a slice of the padded array."
                )
            pitch = _ALIGNMENT  # never stepped along
        pitches.append(pitch)
    return tuple(pitches)


def _element(x: DeviceArray, options: Mapping[str, Any]) -> str:
    name = dtypes.name_of(x.dtype)
    if options["tf32"] and name != "float32":
        raise ArgumentError("tf32=True is for float32 arrays")
    if options["fill"] == "nan" and not (name in _NATIVE_ELEMENTS and dtypes.is_float(name)):
        raise ArgumentError('fill="nan" is for floats of 16 bits or more')
    if x.itemsize not in (1, 2, 4, 8):
        raise ArgumentError(f"an element is {x.itemsize} bytes, expected 1, 2, 4 or 8")
    return "tfloat32" if options["tf32"] else name if name in _NATIVE_ELEMENTS else f"uint{8 * x.itemsize}"

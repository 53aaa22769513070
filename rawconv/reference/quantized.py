"""Block-scaled formats: narrow elements, with one scale for each short block along the axis that is summed over."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rawconv.errors import ProblemError
from rawconv.numerics.dtypes import resolve
from rawconv.numerics.rounding import Array, Floats, round_to
from rawconv.numerics.types import FLOATS, type_name
from rawconv.problems import fields
from rawconv.reference.arrays import host_array, number_type, one_number


class BlockFormat(NamedTuple):
    element: str
    scale: str
    block: int


FORMATS = {
    "mxfp8": BlockFormat("e4m3", "e8m0", 32),
    "mxfp8_e5m2": BlockFormat("e5m2", "e8m0", 32),
    "mxfp6_e2m3": BlockFormat("e2m3", "e8m0", 32),
    "mxfp6_e3m2": BlockFormat("e3m2", "e8m0", 32),
    "mxfp4": BlockFormat("e2m1", "e8m0", 32),
    "nvfp4": BlockFormat("e2m1", "e4m3", 16),
}
_TILE_ROWS, _TILE_BLOCKS, _ROW_GROUP = 128, 4, 32  # of the scales' tiled layout


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Each number is its element, times its block's scale, times `tensor_scale`.

    Elements and scales may be given as raw bytes, and fp4 elements then lie two to a byte along `axis`.
    """

    elements: Array
    scales: Array
    format: str
    axis: int = -1
    tensor_scale: float = 1.0

    def __post_init__(self) -> None:
        name = fields.choice("format", self.format, FORMATS)
        form, elements = FORMATS[name], host_array(self.elements)
        axis = _axis(self.axis, elements)
        if form.element == "e2m1" and elements.dtype == np.uint8:
            elements = unpack_fp4(elements, axis)
        elements = _typed("elements", elements, form.element)
        scales = _typed("scales", host_array(self.scales), form.scale)
        wanted = (*elements.shape[:axis], -(-elements.shape[axis] // form.block), *elements.shape[axis + 1 :])
        if scales.shape != wanted:
            raise ProblemError(
                f"{name} has a scale for each {form.block} elements along axis {axis}, so elements of shape "
                f"{elements.shape} need scales of shape {wanted}; got {scales.shape}"
            )
        tensor_scale = one_number("tensor_scale", self.tensor_scale)
        self.__dict__.update(elements=elements, scales=scales, format=name, axis=axis, tensor_scale=tensor_scale)

    def __repr__(self) -> str:
        return f"Quantized({self.format}, shape={self.shape}, axis={self.axis})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def T(self) -> "Quantized":
        return Quantized(self.elements.T, self.scales.T, self.format, -1 - self.axis, self.tensor_scale)

    def dequantize(self) -> Floats:
        """The numbers, exactly."""
        scales = _spread(self.scales.astype(np.float64), FORMATS[self.format].block, self.shape[self.axis], self.axis)
        return self.elements.astype(np.float64) * scales * self.tensor_scale

    def packed(self) -> Array:
        """The elements' bytes, as kernels read them. fp6 elements keep a byte each."""
        return (
            pack_fp4(self.elements, self.axis) if FORMATS[self.format].element == "e2m1" else self.elements.view("u1")
        )

    def tiled_scales(self) -> Array:
        """A matrix's scales as bytes in the layout of cuBLAS and tcgen05: padded tiles of 128 rows by 4 blocks."""
        if self.scales.ndim != 2:
            raise ProblemError(f"only a matrix has tiled scales, and this has shape {self.shape}")
        scales = np.moveaxis(self.scales.view(np.uint8), self.axis, 1)
        scales = np.pad(scales, ((0, -len(scales) % _TILE_ROWS), (0, -scales.shape[1] % _TILE_BLOCKS)))
        tiles = scales.reshape(len(scales) // _TILE_ROWS, _TILE_ROWS // _ROW_GROUP, _ROW_GROUP, -1, _TILE_BLOCKS)
        return tiles.transpose(0, 3, 2, 1, 4).reshape(-1)


def quantize(
    x: Any, format: str, axis: int = -1, *, scale_rounding: str = "down", tensor_scale: float | None = None
) -> Quantized:
    """x in a format such as "mxfp8" or "nvfp4", in blocks along `axis`. A block with NaN or infinity is all NaN.

    An MX scale is the OCP specification's, under which a block's largest elements may saturate; `scale_rounding="up"`
    takes the power of two under which none does. NVFP4's `tensor_scale` by default fits the largest block's scale.
    """
    name, host = fields.choice("format", format, FORMATS), host_array(x)
    number_type("x's type", host.dtype)
    rounds_up = fields.choice("scale_rounding", scale_rounding, ("down", "up")) == "up"
    form, values, axis = FORMATS[name], host.astype(np.float64), _axis(axis, host)
    element, length = FLOATS[form.element], values.shape[axis]
    if not values.size:
        raise ProblemError(f"x is empty: its shape is {values.shape}")
    if tensor_scale is not None and not 0 < (tensor_scale := one_number("tensor_scale", tensor_scale)) < np.inf:
        raise ProblemError(f"tensor_scale must be positive and finite, got {tensor_scale}")
    largest = np.maximum.reduceat(np.abs(values), np.arange(0, length, form.block), axis)
    finite = np.isfinite(largest)
    if tensor_scale is None and form.scale != "e8m0":
        tensor_scale = largest.max(where=finite, initial=0) / (element.largest * FLOATS[form.scale].largest)
    outer = float(np.float32(tensor_scale or 1.0)) or 1.0
    largest = np.where(finite, largest / outer, np.nan)
    if form.scale != "e8m0":
        scales = round_to(largest / element.largest, form.scale)
    elif rounds_up:
        scales = round_to(largest / element.largest, form.scale, "rp")
    else:
        scales = round_to(largest / 2.0**element.max_exponent, form.scale, "rz")
    divisors = _spread(scales.astype(np.float64), form.block, length, axis) * outer
    elements = np.divide(values, divisors, out=np.zeros_like(values), where=divisors > 0)
    return Quantized(round_to(elements, form.element), scales, name, axis, outer)


def pack_fp4(elements: Any, axis: int = -1) -> Array:
    """Two fp4 elements to a byte, the first in the low half."""
    host = _typed("elements", host_array(elements), "e2m1")
    axis = _axis(axis, host)
    if host.shape[axis] % 2:
        raise ProblemError(f"fp4 elements are packed in pairs, but axis {axis} has {host.shape[axis]}")
    codes = np.moveaxis(host.view(np.uint8) & 0xF, axis, -1)
    return np.moveaxis(codes[..., ::2] | codes[..., 1::2] << 4, -1, axis)


def unpack_fp4(packed: Any, axis: int = -1) -> Array:
    """The float4_e2m1fn elements that bytes hold."""
    host = host_array(packed)
    if host.dtype != np.uint8:
        raise ProblemError(f"packed fp4 elements must be uint8, got {host.dtype}")
    axis = _axis(axis, host)
    pairs = np.stack([host & 0xF, host >> 4], axis + 1)
    return pairs.reshape(*host.shape[:axis], 2 * host.shape[axis], *host.shape[axis + 1 :]).view(resolve("e2m1"))


def _axis(axis: int, array: Array) -> int:
    if not isinstance(axis, int | np.integer) or not -array.ndim <= axis < array.ndim:
        raise ProblemError(f"an array of shape {array.shape} has no axis {fields.quote(axis)}")
    return normalize_axis_index(axis, array.ndim)


def _typed(what: str, array: Array, name: str) -> Array:
    if array.dtype != np.uint8 and type_name(array.dtype) != name:
        raise ProblemError(f"{what} must be {FLOATS[name].numpy} or its bytes, got {array.dtype}")
    return array.view(resolve(name))


def _spread(scales: Floats, block: int, length: int, axis: int) -> Floats:
    return scales.take(np.arange(length) // block, axis)

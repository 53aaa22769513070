"""TMA's im2col mode: what it can gather, its maps, and when a tensor needs no gathering."""

import math
from functools import lru_cache
from typing import Any

from rawconv.kernels.arguments import ceil_div, divisor, round_up
from rawconv.kernels.family import Buffers
from rawconv.kernels.hopper import common
from rawconv.kernels.hopper.common import BLOCK_PIXELS, CHUNK
from rawconv.kernels.hopper.operands import Operands
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.runtime.tensor_maps import TensorMap, im2col_map, tensor_map

_MOST_STRIDE = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}


def corners(problem: ConvProblem) -> tuple[list[int], list[int], list[int]]:
    """The lower and upper corners of the box that windows start in, and how far each window reaches."""
    reach = [(taps - 1) * dilation for taps, dilation in zip(problem.filter, problem.dilation, strict=True)]
    upper = [pad - far for pad, far in zip(problem.pad_right, reach, strict=True)]
    return [-pad for pad in problem.pad_left], upper, reach


def can_read_planes(problem: ConvProblem) -> bool:
    plane = math.prod(problem.size)
    aligned = problem.itemsize == 2 and plane * problem.itemsize % CHUNK == 0
    countable = problem.n * round_up(plane, BLOCK_PIXELS) < common.PIXEL_LIMIT  # tiles count planes in whole blocks
    return problem.layout == "nchw" and aligned and countable and common.is_pointwise(problem)


def fits_tma(problem: ConvProblem) -> bool:
    lower, upper, reach = corners(problem)
    limit = 2 ** (_CORNER_BITS[problem.dims] - 1)
    corners_fit = all(-limit <= corner < limit for corner in lower + upper)
    return corners_fit and max(problem.stride) <= _MOST_STRIDE and max(reach) < 2 * limit


def with_groups_as_images(problem: ConvProblem) -> ConvProblem:
    """One group's channels, with the batch as a depth that the filter does not move along. Not for three dimensions."""
    deep, groups = problem.as_3d(), problem.groups
    return deep.restated(
        n=groups, c=problem.c // groups, k=problem.k // groups, groups=1, size=(problem.n, *deep.size[1:])
    )


def needs_groups_apart(problem: ConvProblem, row: int) -> bool:
    """Whether a step would read the next group's channels, whose infinities a weight of zero does not cancel."""
    return problem.groups > 1 and problem.c // problem.groups * problem.itemsize % row != 0


@lru_cache(maxsize=16)
def can_read_groups_apart(problem: ConvProblem) -> bool:
    aligned = problem.c // problem.groups * problem.itemsize % CHUNK == 0
    return aligned and problem.dims < 3 and fits_tma(with_groups_as_images(problem))


def as_gathered(problem: ConvProblem, row: int) -> ConvProblem:
    """As TMA sees it."""
    return with_groups_as_images(problem) if needs_groups_apart(problem, row) else problem


def groups_fields(problem: ConvProblem, tile_k: int, row: int) -> dict[str, Any]:
    """The `Groups` struct."""
    filters = problem.k // problem.groups
    return {
        "tiles": divisor(ceil_div(filters, tile_k)),
        "filters": filters,
        "channels": problem.c // problem.groups,
        "apart": int(needs_groups_apart(problem, row)),
    }


def _by_groups(array: DeviceArray, problem: ConvProblem) -> DeviceArray:
    """The channels-last input, whose first axis is 1, with the groups along that."""
    channels = problem.c // problem.groups
    shape, strides = (problem.groups, *array.shape[1:-1], channels), (channels * problem.itemsize, *array.strides[1:])
    return DeviceArray.at(array.device, array.address, shape, array.dtype, strides=strides)


def gathering_map(
    operands: Operands, device: Device, buffers: Buffers, pixels: int, row: int, *, apart: bool
) -> TensorMap:
    """A map whose boxes hold `row` bytes of channels of what one tap reads for so many output pixels."""
    problem = with_groups_as_images(operands.problem) if apart else operands.problem
    array = operands.input_array(device, buffers, 1 if apart else problem.n, *problem.size)
    lower, upper, _ = corners(problem)
    return im2col_map(
        _by_groups(array, operands.problem) if apart else array,
        channels=row // problem.itemsize,
        pixels=pixels,
        lower=lower,
        upper=upper,
        element_strides=problem.stride,
        swizzle=row,
        tf32=problem.math == "tf32",
    )


def input_map(
    operands: Operands, device: Device, buffers: Buffers, pixels: int, row: int, *, apart: bool = False
) -> TensorMap:
    """The same, but a pointwise convolution's input is a plain matrix, which TMA starts on sooner."""
    problem = operands.problem
    if not common.is_pointwise(problem):
        return gathering_map(operands, device, buffers, pixels, row, apart=apart)
    matrix = operands.input_array(device, buffers, 1, common.output_pixels(problem))
    matrix = _by_groups(matrix, problem) if apart else matrix
    return tensor_map(matrix, (1, pixels, row // problem.itemsize), swizzle=row, tf32=problem.math == "tf32")

"""What TMA's im2col mode can gather, and when a channels-first tensor needs no gathering."""

import math

from rawconv.kernels.arguments import round_up
from rawconv.kernels.hopper import common
from rawconv.kernels.hopper.common import BLOCK_PIXELS, CHUNK
from rawconv.problems.conv import ConvProblem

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

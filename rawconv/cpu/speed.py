"""How long the CPU device takes, roughly, for callers that would rather refuse a problem than wait for it."""

from rawconv.objects.formats.binary import align_up
from rawconv.problems.base import Problem
from rawconv.problems.conv import ConvProblem

# Fitted to the prebuilt kernels. `tools/bench_cpu.py --estimates` shows how well.
_STEP_SECONDS = 3e-4  # a step of a sum, which no number of threads shortens
_TILE_PIXELS = 128  # a block costs the same however few of them it has
_PIXEL_SECONDS = 2e-7  # fetching a group's pixel for one step
_PRODUCT_SECONDS = 6e-9
_TENSOR_PRODUCT_SECONDS = 2e-9
_BYTE_SECONDS = 5e-8


def emulation_seconds(problem: Problem) -> float:
    groups = problem.groups if isinstance(problem, ConvProblem) else 1
    channels = problem.out_channels
    pixels = align_up(problem.output.size // channels, _TILE_PIXELS)
    product = _PRODUCT_SECONDS if problem.math == "fp32" else _TENSOR_PRODUCT_SECONDS
    step = _STEP_SECONDS + pixels * (groups * _PIXEL_SECONDS + channels * product)
    return problem.depth * step + problem.min_bytes * _BYTE_SECONDS

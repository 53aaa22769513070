"""How long the CPU device takes, roughly, for callers that would rather refuse a problem than wait for it."""

import math

from rawconv.objects.formats.binary import align_up
from rawconv.problems.base import Problem
from rawconv.problems.conv import ConvProblem

# Fitted to the prebuilt kernels on cpu and cpu:sm_90. `tools/bench_cpu.py --estimates` shows how well.
_LAUNCH_SECONDS = 5e-3
_BYTE_SECONDS = 1e-8
_STEP_SECONDS = 8e-5  # a step of a sum, which no number of threads shortens
_DIRECT_PRODUCT_SECONDS = 2.5e-8
_UNROLLED_PRODUCT_SECONDS = 5e-9  # the direct kernels that ship for 16-bit floats and small filters
_TILED_PRODUCT_SECONDS = {"fp32": 7e-9, "tf32": 7e-9, "int8": 1e-9}
_HALF_PRODUCT_SECONDS = 4e-9

_TILE_ROWS, _TILE_COLUMNS, _TILE_DEPTH_BYTES = 128, 64, 64  # a block costs the same however little of that it needs
_SPLITTING_BLOCKS = 8  # a sum is split until so many blocks share the problem
_GRADIENT_THREADS = 256  # that share one sum of a thin layer's weight gradient
_FEW_FILTERS = 8  # of one plane, for which a direct kernel is the usual choice
_FEW_COLUMNS = 4
_WIDEST_UNROLLED = 7


def emulation_seconds(problem: Problem) -> float:
    count, rows, columns = _as_matrices(problem)
    seconds = _tiled_seconds(problem, count, rows, columns)
    if isinstance(problem, ConvProblem) and problem.c == problem.groups and columns <= _FEW_FILTERS:
        seconds = _direct_seconds(problem)
    elif min(rows, columns) <= _FEW_COLUMNS:  # the planner may choose either kind
        seconds = math.sqrt(seconds * min(seconds, _direct_seconds(problem)))
    return _LAUNCH_SECONDS + seconds + problem.min_bytes * _BYTE_SECONDS


def _is_weight_gradient(problem: Problem) -> bool:
    return problem.written == "w"


def _as_matrices(problem: Problem) -> tuple[int, int, int]:
    """How many products of matrices it is, and the rows and columns of each."""
    if not isinstance(problem, ConvProblem):
        return 1, problem.output.size // problem.out_channels, problem.out_channels
    channels = problem.c if problem.direction == "data" else problem.k
    phases = math.prod(map(min, problem.stride, problem.size)) if problem.direction == "data" else 1
    return problem.groups * phases, problem.output.size // channels // phases, channels // problem.groups


def _tiled_seconds(problem: Problem, count: int, rows: int, columns: int) -> float:
    outputs = count * align_up(rows, _TILE_ROWS) * align_up(columns, _TILE_COLUMNS)
    depth = align_up(problem.depth, _TILE_DEPTH_BYTES // problem.itemsize)
    splits = max(1, _SPLITTING_BLOCKS * _TILE_ROWS * _TILE_COLUMNS // outputs)
    product = _TILED_PRODUCT_SECONDS.get(problem.math, _HALF_PRODUCT_SECONDS)
    return depth * (outputs * product + _STEP_SECONDS / splits)


def _direct_seconds(problem: Problem) -> float:
    sharing = _GRADIENT_THREADS if _is_weight_gradient(problem) else 1
    products = problem.output.size * align_up(problem.depth, sharing)
    is_small = isinstance(problem, ConvProblem) and max(problem.filter) <= _WIDEST_UNROLLED
    is_unrolled = is_small and problem.itemsize == 2 and sharing == 1
    return (
        products * (_UNROLLED_PRODUCT_SECONDS if is_unrolled else _DIRECT_PRODUCT_SECONDS)
        + problem.depth / sharing * _STEP_SECONDS
    )

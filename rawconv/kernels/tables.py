"""Pointer steps and padding masks, with which a kernel walks a convolution's windows without knowing its shape."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from rawconv.errors import ProblemError
from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.pitches import input_pitches
from rawconv.problems.conv import ConvProblem

MAX_TILE_DEPTH = 64  # the bits of a mask
MAX_TABLE_BYTES = 64 << 20

Integers = npt.NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Tables:
    """A window's elements are taken in the order of the weights, `tile_depth` at a time, one to a lane.

    Lane j starts at the window's corner, which may lie in the padding, and adds `steps[t, j]` elements to reach its
    element of tile t. For the output at (d, h, w), that element is in the image if bit j is set in all of
    `masks[rows[0][d], t]`, `masks[rows[1][h], t]` and `masks[rows[2][w], t]`. Bits past the window's end are clear.
    """

    steps: Integers  # tiles x tile_depth
    masks: npt.NDArray[np.uint64]  # one row for each way that the image cuts a window along one axis, x tiles
    rows: tuple[npt.NDArray[np.uint32], ...]  # for each spatial axis, the row of `masks` for each output


def table_bytes(problem: ConvProblem, tile_depth: int) -> int:
    """At most what `build_tables` returns, without building it."""
    tiles = ceil_div(problem.depth, tile_depth)
    cuts = sum(min(outputs, 2 * taps + 1) for outputs, taps in zip(problem.out_size, problem.filter, strict=True))
    return 8 * tiles * (tile_depth + cuts) + 4 * sum(problem.out_size)


def build_tables(problem: ConvProblem, *, tile_depth: int = 32) -> Tables:
    """The tables for one group of one image of x, in the problem's layout."""
    if not isinstance(problem, ConvProblem):
        raise ProblemError(f"tables are built for a ConvProblem, not for a {type(problem).__name__}")
    if not isinstance(tile_depth, int) or not 1 <= tile_depth <= MAX_TILE_DEPTH:
        raise ProblemError(f"tile_depth must be an integer from 1 to {MAX_TILE_DEPTH}, got {tile_depth!r}")
    if (size := table_bytes(problem, tile_depth)) > MAX_TABLE_BYTES:
        raise ProblemError(f"the tables would take {size >> 20} MiB, and the limit is {MAX_TABLE_BYTES >> 20} MiB")

    pitches = input_pitches(problem)
    depths = np.arange(ceil_div(problem.depth, tile_depth) * tile_depth, dtype=np.int64).reshape(-1, tile_depth)
    exists = depths < problem.depth
    outer_channels = problem.c // problem.groups // pitches.inner
    outer, *taps, inner = np.unravel_index(depths * exists, (outer_channels, *problem.filter, pitches.inner))
    offsets = outer * pitches.outer + inner
    lane_bits = exists.astype(np.uint64) << np.arange(tile_depth, dtype=np.uint64)

    masks: list[npt.NDArray[np.uint64]] = []
    rows = []
    for axis, tap in enumerate(taps):
        offsets += tap * (problem.dilation[axis] * pitches.spatial[axis])
        cuts, cut_of_output = _cuts(problem, axis)
        rows.append((cut_of_output + len(masks)).astype(np.uint32))
        masks += [(lane_bits * ((first <= tap) & (tap < stop))).sum(axis=1, dtype=np.uint64) for first, stop in cuts]
    return Tables(np.diff(offsets, axis=0, prepend=0).astype(np.int64), np.stack(masks), tuple(rows))


def _cuts(problem: ConvProblem, axis: int) -> tuple[list[tuple[int, int]], Integers]:
    """The different ranges of taps that fall inside the image along an axis, and which of them each output has."""
    taps, dilation = problem.filter[axis], problem.dilation[axis]
    corners = np.arange(problem.out_size[axis], dtype=np.int64) * problem.stride[axis] - problem.pad_left[axis]
    first = np.clip(-(corners // dilation), 0, taps)
    stop = np.clip(-((corners - problem.size[axis]) // dilation), 0, taps)
    distinct, which = np.unique(first * (taps + 1) + stop, return_inverse=True)
    return [divmod(int(key), taps + 1) for key in distinct], which

"""How the gather kernel packs taps into the reduction, and lays its patch out. See ptx/src/direct/{taps,patch}.h."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.direct.base import CHUNK
from rawconv.kernels.direct.shape import Shape
from rawconv.problems.conv import ConvProblem

STEP_BYTES = 32  # of reduction in one matrix instruction
_WORD = 4
_BANK_ROW = 128


class Reduction(NamedTuple):
    """Taps that lie side by side form a run, and a run is cut into the aligned pieces that one load gathers."""

    piece_bytes: int
    runs: int
    row_runs: int
    run_length: int
    run_lead: int
    run_pieces: int

    @property
    def steps(self) -> int:
        return ceil_div(self.runs * self.run_pieces * self.piece_bytes, STEP_BYTES)


def step_weight_bytes(problem: ConvProblem, channel_tiles: int) -> int:
    """What a step's weights take in shared memory, where fp32 is kept split in two."""
    return 8 * channel_tiles * STEP_BYTES * (2 if problem.math == "fp32" else 1)


def pixel_length(problem: ConvProblem, shape: Shape) -> int:
    """Elements from one pixel of a row to the next."""
    return shape.c if problem.layout == "nhwc" else 1


def reductions(problem: ConvProblem, shape: Shape) -> Iterator[Reduction]:
    """One for each size of piece that stays aligned from pixel to pixel and from row to row."""
    pixel = pixel_length(problem, shape)
    row_runs = 1 if shape.dilation_w == 1 else shape.filter_w
    run_length = pixel * shape.filter_w // row_runs
    moves = [shape.stride_w, shape.in_w] + [shape.dilation_w] * (row_runs > 1)
    for length in (1, 2, 4):
        if length * problem.itemsize > _WORD or any(move * pixel % length for move in moves):
            return
        lead = -shape.pad_w * pixel % length
        runs = shape.c * shape.taps // run_length
        yield Reduction(
            length * problem.itemsize, runs, row_runs, run_length, lead, ceil_div(lead + run_length, length)
        )


class Patch(NamedTuple):
    planes: int
    row_chunks: int
    row_pitch: int
    slice_pitch: int
    plane_pitch: int

    @property
    def bytes(self) -> int:
        """With room for the origin to move within its chunk."""
        return (ceil_div(self.planes * self.plane_pitch, CHUNK) + 1) * CHUNK


def patch_for(problem: ConvProblem, shape: Shape, out_rows: int, out_columns: int) -> Patch:
    pixel_bytes = pixel_length(problem, shape) * problem.itemsize
    row_bytes = shape.in_w * pixel_bytes
    row_chunks = ceil_div(shape.columns_under(out_columns) * pixel_bytes + CHUNK - problem.itemsize, CHUNK)
    row_pitch = spread_pitch(row_chunks * CHUNK, row_bytes, _BANK_ROW * 3 // 8)
    rows = shape.rows_under(out_rows, shape.filter_h)
    slice_pitch = _congruent(rows * row_pitch, shape.dilation_d * shape.in_h * row_bytes)
    plane_pitch = _congruent(shape.filter_d * slice_pitch, shape.in_d * shape.in_h * row_bytes)
    return Patch(1 if problem.layout == "nhwc" else shape.c, row_chunks, row_pitch, slice_pitch, plane_pitch)


@lru_cache(maxsize=256)
def spread_pitch(least: int, like: int, bank_shift: int) -> int:
    """A pitch congruent to `like` that moves each row about `bank_shift` bytes along the banks, either way."""
    first = _congruent(least, like)
    return min(
        range(first, first + _BANK_ROW // 2 + CHUNK, CHUNK),
        key=lambda pitch: abs(min(pitch % _BANK_ROW, -pitch % _BANK_ROW) - bank_shift),
    )


def _congruent(least: int, like: int) -> int:
    return least + (like - least) % CHUNK

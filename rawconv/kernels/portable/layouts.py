"""Values for the structs of ptx/src/portable/arguments.h."""

import itertools
import math
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

from rawconv.kernels.arguments import ceil_div, divisor
from rawconv.kernels.family import Buffers
from rawconv.kernels.pitches import group_pitch, input_pitches, output_pitches
from rawconv.problems.conv import ConvProblem

Fields = dict[str, Any]

CHUNK_BYTES = 16
WORD_BYTES = 4
BAND_ROWS = 8  # that Pattern.ACROSS loads at once
WIDE_STORE = 4  # outputs
MOST_ROWS = 2**31 - 1024  # of one launch: the last tile's rows must be under 2^31 too
MOST_OUTPUT_BITS = 39  # past any device's memory; it bounds the number of slabs, which planning lists
ALIGNED = Buffers(x=0, w=0, y=0)  # stands for any buffers that are aligned to CHUNK_BYTES
UNSPLIT = {"parts": divisor(1), "tiles": MOST_ROWS, "pitch": 0}


class Pattern(IntEnum):
    """How an operand is loaded; see ptx/src/portable/loader.h."""

    ELEMENTS = 0
    WORDS = 1
    CHUNKS = 2
    ACROSS = 3


def access(address: int, itemsize: int, *, run: int, pitches: Iterable[int], row_run: int, rows_nearer: bool) -> Fields:
    """The widest loads for an operand with `run` contiguous elements of depth, or `row_run` contiguous rows.

    `pitches` are the steps between runs of depth.
    """
    alignment = math.gcd(address, run * itemsize, *(pitch * itemsize for pitch in pitches))
    if alignment % CHUNK_BYTES == 0:
        pattern = Pattern.CHUNKS
    elif row_run % BAND_ROWS == 0 and address % min(CHUNK_BYTES, BAND_ROWS * itemsize) == 0:
        pattern = Pattern.ACROSS
    else:
        pattern = Pattern.WORDS if itemsize < WORD_BYTES and alignment % WORD_BYTES == 0 else Pattern.ELEMENTS
    return {"pattern": int(pattern), "lanes_along_rows": int(rows_nearer)}


def by_elements(loads: Fields) -> Fields:
    """As a user's expression needs them."""
    return loads | {"pattern": int(Pattern.ELEMENTS)}


def product(rows: int, columns: int, depth: int, groups: int, column_tiles: int, split: Fields = UNSPLIT) -> Fields:
    return {
        "rows": rows,
        "columns": columns,
        "depth": depth,
        "column_tiles": divisor(column_tiles),
        "groups": divisor(groups),
        "split": split,
    }


def weights(problem: ConvProblem, address: int) -> Fields:
    """A `Filter`."""
    if problem.filter_layout == "crsk":
        run, run_pitch = problem.vector, problem.k * problem.vector
    else:
        run, run_pitch = problem.depth, 0
    row_run = problem.k // problem.groups if run == 1 else 1
    loads = access(address, problem.itemsize, run=run, pitches=(), row_run=row_run, rows_nearer=run < CHUNK_BYTES)
    loads = by_elements(loads) if problem.weight_op else loads
    return {"row_pitch": run, "run_pitch": run_pitch, "run": divisor(run), "access": loads}


class Slab(NamedTuple):
    """The outputs of one launch: a box over N, D, H and W whose pixels are consecutive."""

    origin: tuple[int, ...]
    extent: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.extent)


def slabs(extent: tuple[int, ...], most_rows: int) -> list[Slab]:
    """Cut along the outermost axis that gives few enough rows. Nearly every problem is one slab."""
    if math.prod(extent) <= most_rows:
        return [Slab((0,) * len(extent), extent)]
    axis = next(axis for axis in range(len(extent)) if math.prod(extent[axis + 1 :]) <= most_rows)
    inside = extent[axis + 1 :]
    step = most_rows // math.prod(inside)
    return [
        Slab((*outer, start) + (0,) * len(inside), (1,) * axis + (min(step, extent[axis] - start), *inside))
        for *outer, start in itertools.product(*map(range, extent[:axis]), range(0, extent[axis], step))
    ]


class ConvLayout(NamedTuple):
    """A three-dimensional convolution as the kernels see it. A GEMM's y may have another layout than its x."""

    problem: ConvProblem
    out_layout: str

    def slabs(self, block_rows: int, blocks_across: int, most_blocks: int) -> list[Slab]:
        most_rows = min(MOST_ROWS, most_blocks // blocks_across * block_rows)
        return slabs((self.problem.n, *self.problem.out_size), most_rows)

    def within(self, slab: Slab, buffers: Buffers) -> Buffers:
        """The buffers, with x moved to the slab's first image and y to its first output."""
        problem, output = self.problem, output_pitches(self.problem, self.out_layout)
        y_offset = sum(start * pitch for start, pitch in zip(slab.origin, (output.image, *output.spatial), strict=True))
        x_offset = slab.origin[0] * input_pitches(problem).image
        return buffers._replace(
            x=buffers.x + x_offset * problem.itemsize,
            y=buffers.y + y_offset * problem.out_itemsize,
            residual=buffers.residual and buffers.residual + y_offset * problem.out_itemsize,
        )

    def shape(self, slab: Slab, buffers: Buffers, column_tiles: int, split: Fields = UNSPLIT) -> Fields:
        """A `ConvShape`, for buffers that are `within` the slab."""
        problem, columns = self.problem, self.problem.k // self.problem.groups
        return {
            "product": product(slab.rows, columns, problem.depth, problem.groups, column_tiles, split),
            "image": self.image(slab, buffers.x),
            "filter": weights(problem, buffers.w),
            "output": self._output(slab, buffers.y | buffers.residual),
        }

    def column_tiles(self, tile_columns: int) -> int:
        return ceil_div(self.problem.k // self.problem.groups, tile_columns)

    def image(self, slab: Slab, address: int) -> Fields:
        """An `Image`."""
        problem, pitches = self.problem, input_pitches(self.problem)
        axes = {
            name: {
                "pitch": pitches.spatial[axis],
                "outputs": divisor(slab.extent[axis + 1]),
                "taps": divisor(problem.filter[axis]),
                "size": problem.size[axis],
                "stride": problem.stride[axis],
                "dilation": problem.dilation[axis],
                "padding": (problem.pad_left[axis] - slab.origin[axis + 1] * problem.stride[axis]) % 2**32,
            }
            for axis, name in enumerate("dhw")
        }
        return axes | {
            "image_pitch": pitches.image,
            "group_pitch": group_pitch(problem),
            "outer_pitch": pitches.outer,
            "inner": divisor(pitches.inner),
            "access": self.image_access(slab, address),
        }

    def image_access(self, slab: Slab, address: int) -> Fields:
        problem, pitches = self.problem, input_pitches(self.problem)
        loads = access(
            address,
            problem.itemsize,
            run=pitches.inner,
            pitches=pitches.spatial,
            row_run=self.contiguous_pixels(slab) if pitches.spatial[-1] == 1 else 1,
            rows_nearer=pitches.spatial[-1] * problem.itemsize <= CHUNK_BYTES,
        )
        return by_elements(loads) if problem.input_op else loads

    def contiguous_pixels(self, slab: Slab) -> int:
        """How many outputs in a row read consecutive inputs: the last axes, as far as they map one to one."""
        problem, pixels = self.problem, 1
        for axis in reversed(range(problem.dims)):
            pointwise = problem.filter[axis] == 1 and not problem.pad_left[axis] and not problem.pad_right[axis]
            if not pointwise or slab.extent[axis + 1] != problem.size[axis]:
                break
            pixels *= problem.size[axis]
        return pixels

    def _output(self, slab: Slab, address: int) -> Fields:
        problem, pitches = self.problem, output_pitches(self.problem, self.out_layout)
        pixels = math.prod(slab.extent[1:])
        along_rows = pitches.inner == 1
        runs = (pixels, pitches.outer) if along_rows else (pitches.inner, problem.k // problem.groups)
        return {
            "image_pitch": pitches.image,
            "pixel_pitch": pitches.inner,
            "outer_pitch": pitches.outer,
            "pixels": divisor(pixels),
            "inner": divisor(pitches.inner),
            "along_rows": int(along_rows),
            "wide": int(math.gcd(address // problem.out_itemsize, *runs) % WIDE_STORE == 0),
        }

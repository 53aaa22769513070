"""The shapes that a tile of the patch kernel can take, and the input that each needs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rawconv.kernels.arguments import ceil_div, round_up
from rawconv.kernels.hopper.common import MOST_BOX, output_pixels
from rawconv.problems.conv import ConvProblem


class PatchShape(NamedTuple):
    """A tile of `rows` by `columns` output pixels, whose input is `runs` stretches of up to `run_length` pixels."""

    flat: bool  # the tile is consecutive pixels, through the ends of rows and images, and so is its one run
    rows: int
    columns: int
    runs: int
    run_length: int
    tiles_across: int
    tiles_down: int
    tiles: int
    images: int  # how many a run may touch

    @property
    def piece(self) -> int:
        """The pixels of a run that one copy brings. Pieces of a flat run start where the swizzle does."""
        if not self.flat:
            return self.run_length
        return round_up(ceil_div(self.run_length, ceil_div(self.run_length, MOST_BOX)), 8)

    @property
    def stored_pixels(self) -> int:
        return self.runs * round_up(self.run_length, self.piece)


def _most_crossings(length: int, period: int) -> int:
    """How often a stretch of `length` that starts at a multiple of `length` can pass a multiple of `period`."""
    return (period - math.gcd(length, period) + length - 1) // period


def _flat(deep: ConvProblem, pixels: int) -> PatchShape | None:
    """None if a later output pixel's window can start before an earlier one's, as with very wide padding."""
    _, height, width = deep.size
    layers_out, height_out, width_out = deep.out_size
    layer_stride, row_stride, column_stride = deep.stride
    advances = (column_stride, row_stride * width, layer_stride * height * width, math.prod(deep.size))
    counts = (width_out, height_out, layers_out)
    length = (deep.filter[1] - 1) * deep.dilation[1] * width + (deep.filter[2] - 1) * deep.dilation[2] + 1
    length += (pixels - 1) * column_stride
    # Each time an axis wraps, the window jumps by what the next axis advances less what this one had covered.
    covered, period, previous_jump = 0, 1, column_stride
    for count, advance, next_advance in zip(counts, advances, advances[1:], strict=False):
        covered, period = covered + (count - 1) * advance, period * count
        jump = next_advance - covered
        if jump < 0 and period < output_pixels(deep):
            return None
        if period < output_pixels(deep):
            length += _most_crossings(pixels, period) * max(0, jump - previous_jump)
            previous_jump = max(jump, previous_jump)
    tiles = ceil_div(output_pixels(deep), pixels)
    return PatchShape(True, 1, pixels, 1, length, 1, 1, tiles, ceil_div(length, math.prod(deep.size)) + 1)


def _rectangle(deep: ConvProblem, pixels: int, columns: int) -> PatchShape | None:
    layers_out, height_out, width_out = deep.out_size
    down = ceil_div(height_out, pixels // columns)
    rows, across = ceil_div(height_out, down), ceil_div(width_out, columns)
    runs, length = (
        (extent - 1) * deep.stride[axis] + (deep.filter[axis] - 1) * deep.dilation[axis] + 1
        for axis, extent in ((1, rows), (2, columns))
    )
    if max(runs, length) > MOST_BOX:
        return None
    images = ceil_div(length, math.prod(deep.size)) + 1
    return PatchShape(False, rows, columns, runs, length, across, down, deep.n * layers_out * down * across, images)


def shape_with(deep: ConvProblem, pixels: int, columns: int) -> PatchShape | None:
    """The tile of up to `pixels` with this many columns, or the flat one for 0. `deep` has three dimensions."""
    return _rectangle(deep, pixels, columns) if columns else _flat(deep, pixels)


def shapes(deep: ConvProblem, pixels: int) -> Iterator[PatchShape]:
    """The flat tile, and the rectangles that waste little of `pixels` and bring in less input than it does."""
    flat = _flat(deep, pixels)
    if flat:
        yield flat
        if flat.run_length <= pixels:  # no rectangle brings in less
            return
    width = deep.out_size[2]
    widths = {columns for columns in (16, 32, 64, 128) if columns < width}
    widths |= {ceil_div(width, ceil_div(width, columns)) for columns in (24, 32, 48, 64, 128)}
    for columns in sorted(columns for columns in widths if columns <= pixels):
        shape = _rectangle(deep, pixels, columns)
        if shape is None:
            continue
        if not flat or shape.tiles * (shape.stored_pixels + pixels) < 0.9 * flat.tiles * (flat.stored_pixels + pixels):
            yield shape

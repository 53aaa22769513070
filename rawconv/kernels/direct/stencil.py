"""The window of a thread's tile. See ptx/src/direct/stencil.h."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.direct.shape import Shape
from rawconv.problems.conv import ConvProblem

MOST_UNROLLED = 2500  # multiply-adds in a band; more overflow the instruction cache and take long to compile
_REGISTER_CAPS = (40, 64, 80, 128, 168)
_WIDEST_WHOLE_ROW = 16
_WIDEST_WINDOW = 256  # padding takes no registers but is unrolled too; far wider ones fall into local memory
_MOST_INT8_DEPTH = 1024  # so many products of int8 still sum exactly in fp32


class Window(NamedTuple):
    """All of a stencil's geometry that is compiled in."""

    tile_h: int
    tile_w: int
    band_h: int
    filter_w: int
    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1
    pad_w: int = 0
    whole_row: int = 0
    any_filter: int = 0

    def serves(self, shape: Shape, load: int = 1) -> bool:
        """With sizes at run time. Rows are loaded `load` aligned elements at a time, which ties them to a padding."""
        if self.any_filter:
            return True
        across = (shape.filter_w, shape.stride_w, shape.dilation_w, shape.stride_h, shape.dilation_h)
        is_same = across == (self.filter_w, self.stride_w, self.dilation_w, self.stride_h, self.dilation_h)
        covers_rows = self.band_h == shape.filter_h or self.band_h == self.tile_h == 1
        return is_same and covers_rows and (shape.pad_w - self.pad_w) % load == 0

    def bands(self, shape: Shape) -> int:
        """How often it is loaded for one tile and one input channel."""
        return shape.taps // (self.band_h * self.filter_w)

    def config(self) -> dict[str, int]:
        """What a configuration says of it. One that takes any filter has a band of 0 rows there."""
        return {"tile_h": self.tile_h, "tile_w": self.tile_w, "band_h": 0 if self.any_filter else self.band_h}

    @property
    def height(self) -> int:
        return (self.tile_h - 1) * self.stride_h + (self.band_h - 1) * self.dilation_h + 1

    @property
    def width(self) -> int:
        return (self.tile_w - 1) * self.stride_w + (self.filter_w - 1) * self.dilation_w + 1

    @property
    def loaded_width(self) -> int:
        return min(self.width, self.whole_row or self.width)

    @property
    def outputs(self) -> int:
        return self.tile_h * self.tile_w

    @property
    def products(self) -> int:
        """In one band, for one pair of channels."""
        if not self.whole_row:
            return self.outputs * self.band_h * self.filter_w
        corners = (output * self.stride_w - self.pad_w for output in range(self.tile_w))
        inside = sum(self._taps_before(self.whole_row - corner) - self._taps_before(-corner) for corner in corners)
        return self.tile_h * self.band_h * inside

    def _taps_before(self, column: int) -> int:
        return min(max(ceil_div(column, self.dilation_w), 0), self.filter_w)

    @property
    def tag(self) -> str:
        if self.any_filter:
            return f"t{self.tile_h}x{self.tile_w}_any"
        tag = f"t{self.tile_h}x{self.tile_w}_f{self.band_h}x{self.filter_w}_s{self.stride_h}x{self.stride_w}"
        tag += f"_d{self.dilation_h}x{self.dilation_w}" * (self.dilation_h * self.dilation_w > 1)
        return tag + f"_p{self.pad_w}" + f"_row{self.whole_row}" * bool(self.whole_row)

    def defines(self) -> dict[str, int]:
        return {name.upper(): value for name, value in self._asdict().items()}


def square(taps: int, *, tile: tuple[int, int], stride: int = 1, dilation: int = 1) -> Window:
    """For a whole square filter, padded so that it keeps the size at a stride of 1."""
    return Window(*tile, taps, taps, stride, stride, dilation, dilation, pad_w=taps // 2 * dilation)


def row(taps: int, *, tile_w: int) -> Window:
    """For filters of that width and any height, one row at a time."""
    return Window(1, tile_w, 1, taps, pad_w=taps // 2)


def any_filter(*, tile: tuple[int, int]) -> Window:
    return Window(*tile, 1, 1, any_filter=1)


def windows(shape: Shape, heights: Sequence[int], widths: Sequence[int], whole_rows: bool = True) -> Iterator[Window]:
    """Tiles of the given sizes, and of a whole row if that is short."""
    whole = {shape.out_w} if whole_rows and shape.out_w <= _WIDEST_WHOLE_ROW else set()
    geometry = (shape.filter_w, shape.stride_h, shape.stride_w, shape.dilation_h, shape.dilation_w, shape.pad_w)
    for tile_w in sorted({width for width in widths if width <= shape.out_w} | whole):
        whole_row = shape.in_w if whole_rows and tile_w == shape.out_w else 0
        if shape.columns_under(tile_w) > _WIDEST_WINDOW:
            continue
        for tile_h in (height for height in heights if height <= shape.out_h):
            for band_h in sorted({shape.filter_h, 1} if tile_h == 1 else {shape.filter_h}):
                yield Window(tile_h, tile_w, band_h, *geometry, whole_row)


def register_cap(needed: float, caps: Sequence[int] = _REGISTER_CAPS) -> int | None:
    return next((cap for cap in caps if cap >= needed), None)


def depth_refusal(problem: ConvProblem) -> str | None:
    if problem.dtype == "int8" and problem.depth > _MOST_INT8_DEPTH:
        return f"it sums int8 in fp32, which is exact only up to {_MOST_INT8_DEPTH} products"
    return None

"""Few output channels, on the matrix units: ptx/src/direct/scatter.cu."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div, round_up
from rawconv.kernels.direct.base import CHUNK, SHIPPED_TYPES, By, DirectFamily, Layout, Variant, specializations
from rawconv.kernels.direct.cost import SECTOR, WARP, Work, in_flight_penalty, launch_bounds, resident_blocks
from rawconv.kernels.direct.reduction import STEP_BYTES, step_weight_bytes
from rawconv.kernels.direct.shape import Shape
from rawconv.kernels.family import Source
from rawconv.problems.conv import ConvProblem

_MOST_COLUMNS = 40  # filters times taps
_FEWEST_CHANNELS = 8
_PARTIAL_BYTES = 4
_PATCH_WIDTHS = (16, 32, 64, 128, 512)
_PATCH_PIXELS = (256, 384, 512, 768, 1024, 1536)


class _Kernel(NamedTuple):
    channels_last: bool
    channel_tiles: int
    warps: int
    loads_at_once: int = 2

    def lane_pixels(self, itemsize: int) -> int:
        return 4 if self.channels_last else CHUNK // itemsize

    def registers(self, math: str) -> int:
        wide = math == "fp32" or (not self.channels_last and math != "tf32")
        return 168 if wide and (self.channel_tiles > 4 or self.loads_at_once > 2 or math == "fp32") else 128

    def variant(self, math: str) -> Variant:
        tag = (
            f"{'nhwc' if self.channels_last else 'nchw'}_n{8 * self.channel_tiles}_w{self.warps}_l{self.loads_at_once}"
        )
        defines = launch_bounds(self.warps * WARP, self.registers(math)) | {
            "CHANNELS_LAST": int(self.channels_last),
            "CHANNEL_TILES": self.channel_tiles,
            "LOADS_AT_ONCE": self.loads_at_once,
        }
        return Variant("scatter", tag, tuple(defines.items()))


# For three filters of 3 x 3, which make an image.
_SHIPPED = (_Kernel(True, 4, 4, 4), _Kernel(False, 4, 12, 4))


class Scatter(DirectFamily):
    name = "direct_scatter"
    tiling_struct = "ScatterTiling"

    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        if shape.groups > 1 or shape.k * shape.taps > _MOST_COLUMNS or shape.c < _FEWEST_CHANNELS:
            return f"it is for one group, {_FEWEST_CHANNELS} channels or more, and at most {_MOST_COLUMNS} taps in all"
        if (shape.in_d, shape.out_d, shape.filter_d, shape.pad_d) != (1, 1, 1, 0):
            return "it takes one or two dimensions"
        if problem.layout == "nchw" and problem.dtype == "int8":
            return "it takes int8 only with channels last"
        if problem.x_shape[-1] * problem.itemsize % CHUNK:
            return f"the input's last axis is not a multiple of {CHUNK} bytes"
        return None

    def layouts(self, problem: ConvProblem, shape: Shape, info: DeviceInfo) -> Iterator[Layout]:
        channels_last = problem.layout == "nhwc"
        aligned = 1 if channels_last else CHUNK // problem.itemsize
        for tile, warps, at_once in itertools.product(_tiles(shape, aligned), (4, 8, 12, 16), (2, 4)):
            kernel = _Kernel(channels_last, ceil_div(shape.k * shape.taps, 8), warps, at_once)
            for specialize in specializations(kernel in _SHIPPED):
                if layout := _layout(problem, shape, info, kernel, tile, specialize):
                    yield layout

    def prebuilt(self) -> Sequence[Source]:
        return [kernel.variant(math).source(math, math) for kernel in _SHIPPED for math in SHIPPED_TYPES]


class _Tile(NamedTuple):
    height: int
    width: int
    lead: int
    patch_w: int


def _tiles(shape: Shape, aligned: int) -> list[_Tile]:
    """Tiles whose patches nearly fill round sizes, evened out over the image. Patches start on `aligned` columns."""
    lead = -shape.pad_w % aligned
    tiles = set()
    for patch_w, pixels in itertools.product(_PATCH_WIDTHS, _PATCH_PIXELS):
        width = ((patch_w - shape.columns_under(1)) // shape.stride_w + 1) if aligned == 1 else patch_w
        width = round_up(_evened(width, shape.out_w), aligned)
        patch_w = round_up(lead + shape.columns_under(width), aligned)
        height = (pixels // patch_w - shape.rows_under(1, shape.filter_h)) // shape.stride_h + 1
        tiles.add(_Tile(_evened(height, shape.out_h), width, lead, patch_w))
    return sorted(tiles)


def _evened(most: int, size: int) -> int:
    return ceil_div(size, ceil_div(size, max(most, 1)))


def _layout(
    problem: ConvProblem, shape: Shape, info: DeviceInfo, kernel: _Kernel, tile: _Tile, specialize: int
) -> Layout | None:
    threads, unit = kernel.warps * WARP, 8 * kernel.lane_pixels(problem.itemsize)
    load_steps = 2 if kernel.channels_last else 1
    loads = round_up(ceil_div(shape.c * problem.itemsize, load_steps * STEP_BYTES), kernel.loads_at_once)
    patch_h = shape.rows_under(tile.height, shape.filter_h)
    units = ceil_div(patch_h * tile.patch_w, unit)
    column_pitch = units * unit * _PARTIAL_BYTES + CHUNK  # the spare chunk spreads a quad's columns over the banks
    partials_at = loads * load_steps * step_weight_bytes(problem, kernel.channel_tiles)
    shared = partials_at + shape.k * shape.taps * column_pitch
    resident = resident_blocks(info, threads, kernel.registers(problem.math), shared)
    if not resident:
        return None
    tiles_h, tiles_w = ceil_div(shape.out_h, tile.height), ceil_div(shape.out_w, tile.width)
    count = problem.n * tiles_h * tiles_w
    blocks = min(count, resident * info.multiprocessors)
    resident = ceil_div(blocks, info.multiprocessors)
    tiling = {
        "tile_w": By(tile.width),
        "tile_h": By(tile.height),
        "tiles_w": By(tiles_w),
        "tiles_h": By(tiles_h),
        "patch_w": By(tile.patch_w),
        "taps": By(shape.taps),
        "patch_pixels": patch_h * tile.patch_w,
        "lead": tile.lead,
        "loads": loads,
        "column_pitch": column_pitch,
        "partials_at": partials_at,
    }
    config = {
        "tile_h": tile.height,
        "tile_w": tile.width,
        "warps": kernel.warps,
        "loads_at_once": kernel.loads_at_once,
        "specialize": specialize,
    }

    matrix = loads * load_steps * unit // 16 * kernel.channel_tiles * (3 if problem.math == "fp32" else 1)
    partials = unit * kernel.channel_tiles / 4
    sums = ceil_div(shape.k * tile.height * tile.width, WARP)
    row_bytes = tile.patch_w * problem.itemsize + (0 if kernel.channels_last else SECTOR)
    instructions = units * (matrix * (4 if problem.dtype == "fp32" else 2) + loads * 50 + 2 * partials + 60)
    instructions += sums * ((25 + 2 * shape.taps) if specialize else (60 + 7 * shape.taps))
    wavefronts = units * (loads * (32 + 2 * load_steps * kernel.channel_tiles) + partials) + sums * (shape.taps + 3)
    round_trips = ceil_div(count, blocks) * (ceil_div(units, kernel.warps) * loads // kernel.loads_at_once + 1)
    work = Work(
        memory_bytes=problem.min_bytes * in_flight_penalty(resident * shared),
        cache_bytes=count * patch_h * row_bytes * shape.c,
        instructions=count * instructions,
        wavefronts=count * wavefronts,
        matrix_instructions=count * units * matrix,
        pieces=count,
        warps=resident * kernel.warps,
        serial_cycles=2500 + 700 * round_trips,
    )
    return Layout(config, kernel.variant(problem.math), shape, tiling, count, (blocks, 1), threads, shared, work)

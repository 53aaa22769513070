"""Few input channels, on the matrix units: ptx/src/direct/gather.cu."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div, round_up
from rawconv.kernels.direct.base import CHUNK, SHIPPED_TYPES, By, DirectFamily, Layout, Variant, specializations
from rawconv.kernels.direct.cost import (
    LINE,
    QUAD,
    QUADS,
    SECTOR,
    WARP,
    Work,
    bank_passes,
    launch_bounds,
    resident_blocks,
    store_traffic,
)
from rawconv.kernels.direct.reduction import (
    STEP_BYTES,
    Patch,
    Reduction,
    patch_for,
    pixel_length,
    reductions,
    spread_pitch,
    step_weight_bytes,
)
from rawconv.kernels.direct.shape import Shape
from rawconv.kernels.family import Config, Source
from rawconv.problems.conv import ConvProblem

_MOST_CHANNELS = 64  # beyond, and from _ALIGNED_CHANNELS on if rows are aligned, a tiled product is always faster
_ALIGNED_CHANNELS = 32
_PATCH_LIMIT = 2**16  # a tap's offset has 16 bits
_WEIGHT_BUDGET = 48 * 1024  # of a block that keeps more than one slab
_MOST_STEP = 48  # matrix instructions; the sums of more do not fit in registers
_MOST_UNROLLED = 400  # matrix instructions
_AFFINE_BYTES = 8
_FEWEST_ROW_THREADS = 12
_MOST_THREAD_CHUNKS = 4
_PASSES = (1, 2, 4, 8)


class _Kernel(NamedTuple):
    channels_last: bool
    piece_bytes: int
    pixel_tiles: int
    channel_tiles: int
    staged: int  # 0, or how many channels go to shared memory in one store
    warps: int = 8
    unrolled_steps: int = 1

    @property
    def slab(self) -> int:
        return 8 * self.channel_tiles

    @property
    def unit(self) -> int:
        return 16 * self.pixel_tiles

    def registers(self, math: str) -> int:
        sums = 4 * self.pixel_tiles * self.channel_tiles * (2 if math == "fp32" else 1)
        return 248 if sums > 64 else 128 if sums > 32 or math == "fp32" else 96

    def variant(self, math: str) -> Variant:
        threads = self.warps * WARP
        tag = f"{'nhwc' if self.channels_last else 'nchw'}_{self.unit}x{self.slab}_p{self.piece_bytes}_w{self.warps}"
        tag += f"_staged{self.staged}" * bool(self.staged) + f"_u{self.unrolled_steps}" * (self.unrolled_steps > 1)
        defines: dict[str, int | str] = {
            **launch_bounds(threads, self.registers(math)),
            "CHANNELS_LAST": int(self.channels_last),
            "PIECE_BYTES": self.piece_bytes,
            "PIXEL_TILES": self.pixel_tiles,
            "CHANNEL_TILES": self.channel_tiles,
            "STAGED": self.staged,
            "UNROLL_STEPS": f"({self.unrolled_steps})",
        }
        return Variant("gather", tag, tuple(defines.items()))


_SHIPPED = tuple(
    _Kernel(channels_last, piece_bytes, *design)
    for channels_last, staged_designs in ((True, ((2, 8, 1), (2, 8, 2))), (False, ((4, 4, 1), (2, 8, 1))))
    for design in ((4, 2, 0), (4, 4, 0), (2, 8, 0), *staged_designs)
    for piece_bytes in (2, 4)
)


class _Tiles(NamedTuple):
    """A tile is consecutive pixels of a sheet, which is an output plane or one of its rows."""

    sheet_pixels: int
    pixels: int
    overlap: int
    patch: Patch
    mean_rows: float  # of output, that a tile touches

    @property
    def in_sheet(self) -> int:
        return ceil_div(self.sheet_pixels, self.pixels)


class Gather(DirectFamily):
    name = "direct_gather"
    tiling_struct = "GatherTiling"

    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        if shape.c > _MOST_CHANNELS or (shape.c >= _ALIGNED_CHANNELS and shape.c * problem.itemsize % CHUNK == 0):
            return f"it is for few input channels, not {shape.c}"
        if shape.groups > 1 and problem.layout == "nhwc":
            return "it takes groups only with channels first"
        return None

    def layouts(self, problem: ConvProblem, shape: Shape, info: DeviceInfo) -> Iterator[Layout]:
        return _layouts(problem, shape, info, (0, 1))

    def layouts_like(
        self, problem: ConvProblem, shape: Shape, info: DeviceInfo, like: Config | None
    ) -> Iterator[Layout]:
        return _layouts(problem, shape, info, (1,) if like and like.get("specialize") else (0,))

    def prebuilt(self) -> Sequence[Source]:
        return [kernel.variant(math).source(math, math) for kernel in _SHIPPED for math in SHIPPED_TYPES]


def _layouts(problem: ConvProblem, shape: Shape, info: DeviceInfo, wanted: Sequence[int]) -> Iterator[Layout]:
    for reduction in reductions(problem, shape):
        for kernel in _kernels(problem, shape, reduction):
            modes = [mode for mode in specializations(kernel in _SHIPPED) if mode in wanted]
            for tiles, specialize in itertools.product(_tilings(problem, shape, kernel) if modes else (), modes):
                if layout := _layout(problem, shape, info, kernel, reduction, tiles, specialize):
                    yield layout


def _kernels(problem: ConvProblem, shape: Shape, reduction: Reduction) -> Iterator[_Kernel]:
    channels_last, products = problem.layout == "nhwc", 3 if problem.math == "fp32" else 1
    fitting_tiles = min(1 << (ceil_div(shape.k, 8) - 1).bit_length(), 8)
    for pixel_tiles, channel_tiles, warps in itertools.product((2, 4), (1, 2, 4, 8), (4, 8)):
        if channels_last:
            aligned = shape.k % min(2 * channel_tiles, CHUNK // problem.out_itemsize) == 0
            whole_sectors = shape.k * problem.out_itemsize % SECTOR == 0
            stagings = (0,) * aligned + (2 - shape.k % 2,) * (not (aligned and whole_sectors))
        else:
            plane = shape.out_h * shape.out_w
            stagings = (0,) * (plane % 4 == 0) + (1,) * (plane * problem.out_itemsize % SECTOR != 0)
        step = pixel_tiles * channel_tiles * products
        unrollings = {1, reduction.steps if step * reduction.steps <= _MOST_UNROLLED else 2}
        for staged, unrolled in itertools.product(stagings, sorted(unrollings)):
            kernel = _Kernel(channels_last, reduction.piece_bytes, pixel_tiles, channel_tiles, staged, warps, unrolled)
            suits = fitting_tiles // 2 <= channel_tiles <= fitting_tiles and step <= _MOST_STEP
            if suits or kernel in _SHIPPED:
                yield kernel


def _tilings(problem: ConvProblem, shape: Shape, kernel: _Kernel) -> Iterator[_Tiles]:
    """For each number of passes, tiles that run on from row to row, and tiles within a row."""
    plane, pass_pixels = shape.out_h * shape.out_w, kernel.unit * kernel.warps
    rows_aligned = kernel.channels_last or kernel.staged or shape.out_w % 4 == 0
    off_sectors = kernel.staged and not kernel.channels_last and plane * problem.out_itemsize % SECTOR
    overlap = SECTOR // problem.out_itemsize if off_sectors else 0
    for passes in _PASSES:
        pixels = passes * (pass_pixels - overlap)
        reach = pixels + overlap
        if shape.out_h > 1 and (passes == 1 or pixels < 2 * plane):
            starts_mid_row = pixels % shape.out_w != 0
            rows = min(ceil_div(reach + starts_mid_row * (shape.out_w - 1), shape.out_w), shape.out_h)
            mean_rows = min(reach / shape.out_w + starts_mid_row, rows)
            yield _Tiles(plane, pixels, overlap, patch_for(problem, shape, rows, shape.out_w), mean_rows)
        if rows_aligned and (passes == 1 or pixels < 2 * shape.out_w):
            yield _Tiles(shape.out_w, pixels, overlap, patch_for(problem, shape, 1, min(reach, shape.out_w)), 1)


def _row_threads(patch: Patch) -> int:
    """A thread fetches several chunks of a long row, to locate it only once."""
    return ceil_div(patch.row_chunks, min(max(patch.row_chunks // _FEWEST_ROW_THREADS, 1), _MOST_THREAD_CHUNKS))


def _stage(problem: ConvProblem, shape: Shape, kernel: _Kernel) -> tuple[int, int]:
    """The pitch and the size of the buffer that staged results pass through."""
    if not kernel.staged:
        return 0, 0
    size, pass_pixels = problem.out_itemsize, kernel.unit * kernel.warps
    if not kernel.channels_last:
        pitch, lines = spread_pitch(pass_pixels * size, shape.out_pixels * size, CHUNK), kernel.slab
    elif shape.k <= kernel.slab:
        pitch, lines = shape.k * size, pass_pixels
    else:
        pitch, lines = spread_pitch(kernel.slab * size, shape.k * size, CHUNK), pass_pixels
    return pitch, round_up(pitch * lines, CHUNK) + CHUNK


def _layout(
    problem: ConvProblem,
    shape: Shape,
    info: DeviceInfo,
    kernel: _Kernel,
    reduction: Reduction,
    tiles: _Tiles,
    specialize: int,
) -> Layout | None:
    patch, steps, threads = tiles.patch, reduction.steps, kernel.warps * WARP
    slab_bytes = steps * step_weight_bytes(problem, kernel.channel_tiles)
    slabs = ceil_div(shape.k, kernel.slab)
    group_blocks = ceil_div(slabs, max(1, _WEIGHT_BUDGET // slab_bytes))
    block_slabs = ceil_div(slabs, group_blocks)
    stage_pitch, stage_bytes = _stage(problem, shape, kernel)
    taps_at = block_slabs * slab_bytes
    affine_at = taps_at + steps * STEP_BYTES // reduction.piece_bytes * 4
    stage_at = affine_at + block_slabs * kernel.slab * _AFFINE_BYTES
    patches_at = stage_at + stage_bytes
    shared = patches_at + 2 * patch.bytes
    resident = resident_blocks(info, threads, kernel.registers(problem.math), shared)
    if patch.bytes > _PATCH_LIMIT or not resident:
        return None

    plane_sheets = shape.out_h * shape.out_w // tiles.sheet_pixels
    count = problem.n * shape.out_d * plane_sheets * tiles.in_sheet
    grid_y = shape.groups * group_blocks
    grid_x = min(count, max(1, resident * info.multiprocessors // grid_y))
    row_bytes = shape.in_w * pixel_length(problem, shape) * problem.itemsize
    tiling = {
        "tile_pixels": tiles.pixels,
        "overlap": tiles.overlap,
        "sheet_pixels": tiles.sheet_pixels,
        "sheet_tiles": By(tiles.in_sheet),
        "plane_sheets": By(plane_sheets),
        "out_d": By(shape.out_d),
        "out_w": By(shape.out_w),
        "row_chunks": patch.row_chunks,
        "row_threads": By(_row_threads(patch)),
        "filter_d": By(shape.filter_d),
        "planes": By(patch.planes),
        "row_pitch": patch.row_pitch,
        "slice_pitch": patch.slice_pitch,
        "plane_pitch": patch.plane_pitch,
        "patch_bytes": patch.bytes,
        "clear_margin": int(shape.pad_w > 0 and row_bytes % CHUNK != 0),
        "run_length": reduction.run_length,
        "run_lead": reduction.run_lead,
        "run_pieces": By(reduction.run_pieces),
        "row_runs": By(reduction.row_runs),
        "filter_h": By(shape.filter_h),
        "runs": reduction.runs,
        "steps": steps,
        "block_slabs": block_slabs,
        "group_blocks": By(group_blocks),
        "stage_pitch": stage_pitch,
        "taps_at": taps_at,
        "affine_at": affine_at,
        "stage_at": stage_at,
        "patches_at": patches_at,
    }
    config = {
        "piece_bytes": reduction.piece_bytes,
        "pixel_tiles": kernel.pixel_tiles,
        "channel_tiles": kernel.channel_tiles,
        "warps": kernel.warps,
        "staged": kernel.staged,
        "unrolled_steps": kernel.unrolled_steps,
        "tile_pixels": tiles.pixels,
        "within_rows": int(tiles.sheet_pixels == shape.out_w),
        "specialize": specialize,
    }
    blocks = min(resident, ceil_div(grid_x * grid_y, info.multiprocessors))
    work = _work(problem, shape, kernel, reduction, tiles, count * grid_y, block_slabs, blocks, specialize)
    return Layout(config, kernel.variant(problem.math), shape, tiling, count, (grid_x, grid_y), threads, shared, work)


def _work(
    problem: ConvProblem,
    shape: Shape,
    kernel: _Kernel,
    reduction: Reduction,
    tiles: _Tiles,
    pieces: int,
    block_slabs: int,
    blocks: int,
    specialize: int,
) -> Work:
    """Instruction counts are read off the disassembly."""
    steps = reduction.steps
    granule = kernel.unit * (kernel.warps if kernel.staged else 1)
    units = pieces * ceil_div(tiles.sheet_pixels, granule - tiles.overlap) * granule / tiles.in_sheet / kernel.unit
    products = units * block_slabs
    matrix_tiles = kernel.pixel_tiles * kernel.channel_tiles
    matrix = steps * matrix_tiles * (3 if problem.math == "fp32" else 1)
    gathers = steps * kernel.pixel_tiles * 16 // kernel.piece_bytes
    results = 4 * matrix_tiles
    result_bytes = results * WARP * problem.out_itemsize

    rows = (tiles.mean_rows - 1) * shape.stride_h + shape.rows_under(1, shape.filter_h)
    fetches = pieces * rows * shape.filter_d * tiles.patch.planes * tiles.patch.row_chunks / WARP

    per_product = (
        matrix
        + gathers * {"tf32": 6, "fp32": 9}.get(problem.math, 3)
        + steps * 12
        + (2.5 if problem.itemsize > 1 else 4) * results
    )
    if problem.math == "fp32":
        per_product += steps * results
    wavefronts = gathers * _conflicts(problem, shape, kernel, reduction, tiles.patch) + steps * (
        step_weight_bytes(problem, kernel.channel_tiles) / LINE + 2
    )
    wavefronts += result_bytes / 64
    if kernel.staged:
        per_product += results / kernel.staged + 20 * result_bytes / (WARP * CHUNK) + 60
        wavefronts += results / kernel.staged + result_bytes / 128
    overhead = (
        units * (20 + 14 * kernel.pixel_tiles)
        + fetches * (14 + 40 * _row_threads(tiles.patch) / tiles.patch.row_chunks)
        + pieces * kernel.warps * 150
    )
    busy_warps = min(kernel.warps, ceil_div(tiles.sheet_pixels, kernel.unit))  # a short row leaves some idle
    weight_rounds = ceil_div(block_slabs * steps, kernel.warps)
    return Work(
        memory_bytes=problem.min_bytes,
        cache_bytes=fetches * WARP * CHUNK + store_traffic(problem, *_segment(problem, shape, kernel)),
        instructions=products * per_product * (0.9 if specialize else 1) + overhead * (0.6 if specialize else 1),
        wavefronts=products * wavefronts + fetches * 8,
        matrix_instructions=products * matrix,
        pieces=pieces,
        warps=blocks * busy_warps * (1.5 if kernel.unrolled_steps > 1 else 1),
        serial_cycles=1500 + 900 * weight_rounds + 2 * per_product * block_slabs * units / pieces / busy_warps,
    )


def _segment(problem: ConvProblem, shape: Shape, kernel: _Kernel) -> tuple[int, bool]:
    """How many consecutive bytes a store writes, and whether they are whole sectors."""
    size = problem.out_itemsize
    if not kernel.channels_last:
        return (kernel.unit * size, True) if kernel.staged else (32 * size, shape.out_pixels * size % SECTOR == 0)
    if shape.k <= (kernel.slab if kernel.staged else QUAD * min(2 * kernel.channel_tiles, CHUNK // size)):
        return shape.k * size * (kernel.unit * kernel.warps if kernel.staged else QUADS), not kernel.staged
    return min(kernel.slab * size, QUAD * CHUNK), shape.k * size % SECTOR == 0


def _conflicts(problem: ConvProblem, shape: Shape, kernel: _Kernel, reduction: Reduction, patch: Patch) -> float:
    """Passes that a gather takes, from how its eight pixels fall on the banks."""
    pixel_run = 1 if kernel.channels_last or kernel.staged else 4
    apart = pixel_run * shape.stride_w * pixel_length(problem, shape) * problem.itemsize
    return 0.1 + _gather_passes(apart, reduction.run_pieces, patch.row_pitch, kernel.piece_bytes)


@lru_cache(maxsize=256)
def _gather_passes(apart: int, run_pieces: int, row_pitch: int, piece_bytes: int) -> int:
    lanes = (divmod(lane, run_pieces) for lane in range(QUAD))
    offsets = [run * row_pitch + piece * piece_bytes for run, piece in lanes]
    return bank_passes(pixel * apart + offset for pixel in range(QUADS) for offset in offsets)

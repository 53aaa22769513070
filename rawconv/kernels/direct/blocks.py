"""Blocks of about 16 channels, dense or in groups, on the matrix units: ptx/src/direct/blocks.cu."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.direct import stencil
from rawconv.kernels.direct.base import CHUNK, By, Layout, Variant
from rawconv.kernels.direct.cost import (
    LINE,
    QUAD,
    QUADS,
    SECTOR,
    WARP,
    Work,
    launch_bounds,
    resident_blocks,
    store_traffic,
)
from rawconv.kernels.direct.reduction import step_weight_bytes
from rawconv.kernels.direct.shape import Shape
from rawconv.kernels.direct.stencil import Window, square
from rawconv.kernels.direct.tabled import TabledFamily
from rawconv.numerics.types import TYPES
from rawconv.problems.conv import ConvProblem

_WARPS = 4
_ROUNDS = (0, 1, 2, 4)  # tiles for each quad; 0 stands for as many as leave one wave of blocks
_LANE_WORDS = (1, 2, 4)
_FEWEST_DENSE_CHANNELS = 5
_MOST_FILTERS = 64
_MOST_UNROLLED = 450  # matrix instructions in a band
_REGISTER_CAPS = (64, 96, 128, 168, 248)


class _Kernel(NamedTuple):
    channels_last: bool
    window: Window
    lane_words: int
    channel_tiles: int
    load: int = 1  # elements, as is `store`; both are for channels first
    store: int = 1
    mixed: bool = False
    one_band: bool = True

    @property
    def band_steps(self) -> int:
        return ceil_div(self.window.band_h * self.window.filter_w * self.lane_words, 2)

    def matrix_instructions(self, math: str) -> int:
        return self.band_steps * self.window.outputs * self.channel_tiles // 2 * (3 if math == "fp32" else 1)

    def registers(self, math: str) -> int | None:
        window = self.window
        if self.matrix_instructions(math) > _MOST_UNROLLED:
            return None
        sums = 2 * window.outputs * self.channel_tiles * (2 if math == "fp32" else 1)
        transposed = not self.channels_last and TYPES[math].size < 4
        held = window.height * (window.width + 2 * transposed * (window.filter_w > 1)) * self.lane_words
        operands = held * {"fp32": 1, "tf32": 0.5}.get(math, 2 * transposed / window.height)
        return stencil.register_cap(sums + held + operands + 2 * self.channel_tiles + 28, _REGISTER_CAPS)

    def variant(self, registers: int) -> Variant:
        tag = (
            f"{'nhwc' if self.channels_last else 'nchw'}_w{self.lane_words}_k{8 * self.channel_tiles}_{self.window.tag}"
        )
        tag += f"_v{self.load}x{self.store}" * (not self.channels_last)
        tag += "_mixed" * self.mixed + "_bands" * (not self.one_band)
        defines = self.window.defines() | launch_bounds(_WARPS * WARP, registers)
        defines |= {name.upper(): int(value) for name, value in self._asdict().items() if name != "window"}
        return Variant("blocks", tag, tuple(defines.items()))


# Chosen with tools/choose_prebuilt.py.
_SHIPPED = (
    _Kernel(True, square(1, tile=(4, 1)), lane_words=2, channel_tiles=2),
    _Kernel(True, square(3, tile=(8, 1)), lane_words=2, channel_tiles=2),
    _Kernel(False, square(1, tile=(1, 8)), lane_words=2, channel_tiles=2, load=8, store=8),
    _Kernel(False, square(3, tile=(2, 8)), lane_words=2, channel_tiles=2, load=8, store=8),
    _Kernel(True, square(3, tile=(4, 2)), lane_words=2, channel_tiles=2, mixed=True),
    _Kernel(True, square(3, tile=(4, 2), stride=2), lane_words=2, channel_tiles=2, mixed=True),
    _Kernel(True, square(3, tile=(4, 2), stride=2), lane_words=2, channel_tiles=2),
    _Kernel(False, square(3, tile=(7, 1)), lane_words=2, channel_tiles=2),
    _Kernel(False, square(3, tile=(7, 1)), lane_words=2, channel_tiles=2, mixed=True),
    _Kernel(False, square(3, tile=(4, 2)), lane_words=2, channel_tiles=2, load=2, store=2),
    _Kernel(False, square(3, tile=(4, 4)), lane_words=2, channel_tiles=2, load=4, store=4, mixed=True),
    _Kernel(False, square(3, tile=(2, 1), stride=2), lane_words=2, channel_tiles=2),
    _Kernel(False, square(3, tile=(4, 1), stride=2), lane_words=2, channel_tiles=2, mixed=True),
)


class Blocks(TabledFamily[_Kernel]):
    name = "direct_blocks"
    tiling_struct = "BlocksTiling"
    table = _SHIPPED

    def flipped(self, layout: Layout) -> Layout:
        return layout

    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        if problem.layout == "nchw" and problem.dtype == "int8":
            return "it takes int8 only with channels last"
        if next(_channel_blocks(problem, shape), None) is None:
            return "it is for up to 64 bytes of aligned channels, or groups that divide them with as many in as out"
        return None

    def kernels(self, problem: ConvProblem, shape: Shape) -> Iterator[_Kernel]:
        return _kernels(problem, _in_rows(problem, shape))

    def serves(self, kernel: _Kernel, problem: ConvProblem, shape: Shape) -> bool:
        shape = _in_rows(problem, shape)
        if kernel.channels_last != (problem.layout == "nhwc") or not kernel.window.serves(shape, kernel.load):
            return False
        is_aligned = shape.in_w % kernel.load == shape.out_w % kernel.store == 0
        if max(kernel.load * problem.itemsize, kernel.store * problem.out_itemsize) > CHUNK:
            return False
        has_bands = not kernel.one_band or kernel.window.bands(shape) == 1
        has_channels = (kernel.lane_words, kernel.channel_tiles) in _channel_blocks(problem, shape)
        return (
            is_aligned and has_bands and has_channels and kernel.mixed == _is_mixed(problem, shape, kernel.lane_words)
        )

    def variant(self, kernel: _Kernel, math: str) -> Variant | None:
        registers = kernel.registers(math)
        return kernel.variant(registers) if registers else None

    def kernel_layouts(
        self, problem: ConvProblem, shape: Shape, info: DeviceInfo, kernel: _Kernel, specialize: int
    ) -> Iterator[Layout]:
        if registers := kernel.registers(problem.math):
            shape = _in_rows(problem, shape)
            can_stack = shape.filter_h > 1 and shape.out_w > QUADS * kernel.window.tile_w
            for stacked, rounds in itertools.product((0, 1) if can_stack else (0,), _ROUNDS):
                if layout := _layout(problem, shape, info, kernel, registers, stacked, rounds, specialize):
                    yield layout


def _in_rows(problem: ConvProblem, shape: Shape) -> Shape:
    return shape.in_rows_of(QUADS) if problem.layout == "nhwc" else shape


def _is_mixed(problem: ConvProblem, shape: Shape, lane_words: int) -> bool:
    return shape.groups > 1 and shape.c < _inputs(problem, lane_words)


def _inputs(problem: ConvProblem, lane_words: int) -> int:
    """The input channels in a block."""
    return QUAD * lane_words * 4 // problem.itemsize


def _channel_blocks(problem: ConvProblem, shape: Shape) -> Iterator[tuple[int, int]]:
    """The words that a lane loads for a pixel, with the tiles of 8 output channels."""
    for lane_words in _LANE_WORDS:
        inputs = _inputs(problem, lane_words)
        if shape.groups > 1:
            tiles = inputs // 8
            suits = shape.c == shape.k and inputs % shape.c == 0 and 2 <= tiles <= 4
        else:
            tiles = 2 << (ceil_div(shape.k, 16) - 1).bit_length()
            suits = max(inputs // 2 + 1, _FEWEST_DENSE_CHANNELS) <= shape.c <= inputs and shape.k <= _MOST_FILTERS
        if suits and problem.layout == "nhwc":
            suits = problem.c % (inputs // QUAD) == 0 and problem.k % _lane_outputs(problem, tiles) == 0
        if suits:
            yield lane_words, tiles


def _lane_outputs(problem: ConvProblem, channel_tiles: int) -> int:
    return min(channel_tiles, CHUNK // problem.out_itemsize)


def _kernels(problem: ConvProblem, shape: Shape) -> Iterator[_Kernel]:
    channels_last = problem.layout == "nhwc"
    for window, (lane_words, tiles) in itertools.product(
        stencil.windows(shape, (1, 2, 4, 7, 8), (1, 2, 4, 8), whole_rows=False), _channel_blocks(problem, shape)
    ):
        if window.height >= WARP:
            continue
        load = 1 if channels_last else math.gcd(shape.in_w, window.tile_w * shape.stride_w, CHUNK // problem.itemsize)
        store = 1 if channels_last else math.gcd(shape.out_w, window.tile_w, CHUNK // problem.out_itemsize)
        mixed = _is_mixed(problem, shape, lane_words)
        one_band = shape.filter_d * shape.filter_h == window.band_h
        yield _Kernel(channels_last, window, lane_words, tiles, load, store, mixed, one_band)


def _layout(
    problem: ConvProblem,
    shape: Shape,
    info: DeviceInfo,
    kernel: _Kernel,
    registers: int,
    stacked: int,
    rounds: int,
    specialize: int,
) -> Layout | None:
    window, threads = kernel.window, _WARPS * WARP
    channel_blocks = ceil_div(problem.c, _inputs(problem, kernel.lane_words))
    warp_blocks = math.gcd(channel_blocks, _WARPS) if kernel.channels_last else 1
    bands = shape.filter_d * shape.filter_h // window.band_h
    shared = warp_blocks * bands * kernel.band_steps * step_weight_bytes(problem, kernel.channel_tiles)
    resident = resident_blocks(info, threads, registers, shared)
    if not resident or (stacked and warp_blocks == _WARPS):
        return None
    tiles_h, tiles_w = ceil_div(shape.out_h, window.tile_h), ceil_div(shape.out_w, window.tile_w)
    strip_tiles, stack_strips = (QUADS, _WARPS // warp_blocks) if stacked else (tiles_w, 1)
    stacks_h, stacks_w = ceil_div(tiles_h, stack_strips), ceil_div(tiles_w, strip_tiles)
    tiles = problem.n * shape.out_d * stacks_h * stacks_w * stack_strips * strip_tiles
    slab_pieces, slabs = ceil_div(tiles, QUADS * _WARPS // warp_blocks), channel_blocks // warp_blocks
    one_wave = ceil_div(slab_pieces, max(1, resident * info.multiprocessors // slabs))
    if rounds >= one_wave:
        return None
    blocks = slabs * ceil_div(slab_pieces, rounds or one_wave)
    tiling = {
        "strip_tiles": By(strip_tiles),
        "stack_strips": By(stack_strips),
        "stacks_w": By(stacks_w),
        "stacks_h": By(stacks_h),
        "out_d": By(shape.out_d),
        "slice_bands": By(shape.filter_h // window.band_h),
        "warp_blocks": By(warp_blocks),
        "slabs": By(slabs),
        "group_filters": By(shape.k),
    }
    config = {
        **window.config(),
        "lane_words": kernel.lane_words,
        "stacked": stacked,
        "rounds": rounds,
        "specialize": specialize,
    }
    warps = _WARPS * min(resident, ceil_div(blocks, info.multiprocessors))
    work = _work(
        problem, shape, info, kernel, slab_pieces * slabs, blocks, stack_strips, warp_blocks, warps, specialize
    )
    return Layout(config, kernel.variant(registers), shape, tiling, tiles, (blocks, 1), threads, shared, work)


def _work(
    problem: ConvProblem,
    shape: Shape,
    info: DeviceInfo,
    kernel: _Kernel,
    pieces: int,
    blocks: int,
    stack_strips: int,
    warp_blocks: int,
    warps: int,
    specialize: int,
) -> Work:
    """Instruction counts are read off the disassembly."""
    window, units = kernel.window, pieces * _WARPS
    bands = shape.filter_d * shape.filter_h // window.band_h
    words = window.height * window.width * kernel.lane_words
    results = 2 * window.outputs * kernel.channel_tiles
    if kernel.channels_last:
        loads, run = window.height * window.width, _lane_outputs(problem, kernel.channel_tiles)
        load_passes = min(QUADS, 0.5 + QUADS * window.tile_w * shape.stride_w * problem.c * problem.itemsize / LINE)
        store_passes = min(QUAD, max(1, QUAD * window.tile_w * problem.k * problem.out_itemsize / LINE))
        segment = QUADS * run * problem.out_itemsize * (QUAD if window.tile_w == shape.groups == 1 else 1)
        aligned = problem.k * problem.out_itemsize % SECTOR == 0 or segment >= LINE
    else:
        lane_inputs, run = _inputs(problem, kernel.lane_words) // QUAD, kernel.store
        lead = -window.pad_w % kernel.load
        loads = window.height * lane_inputs * ceil_div(lead + window.width, kernel.load)
        # Memory takes wide accesses a quarter of a warp at a time, and each quarter reaches four planes.
        wide = ceil_div(window.tile_w * shape.stride_w, kernel.load) * window.height * lane_inputs
        load_passes = QUAD * (1 + min(wide / loads, 1) * max(kernel.load * problem.itemsize / 4 - 1, 0.5))
        store_passes = QUADS
        segment = run * problem.out_itemsize * (QUAD if run == window.tile_w else 1)
        aligned = shape.out_w * problem.out_itemsize % SECTOR == 0 or (stack_strips == 1 and shape.out_w < 64)
    stores = results // run
    matrix = kernel.matrix_instructions(problem.math)
    weight_words = kernel.band_steps * step_weight_bytes(problem, kernel.channel_tiles) / LINE
    per_band = matrix + loads * (3 if specialize else 6) + weight_words / 4
    per_band += words * ({"tf32": 2, "fp32": 5}.get(problem.math, 0) + (not kernel.channels_last))
    if problem.math == "fp32":
        per_band += 4 * matrix / 3
    per_unit = bands * per_band + results * (1.5 + kernel.mixed) + stores * 3 + (90 if specialize else 200)
    rounds = ceil_div(pieces, blocks)
    kept_steps = warp_blocks * bands * kernel.band_steps
    # With next to no weights to keep, short blocks balance better. Otherwise each wave of blocks waits for them.
    waves = ceil_div(blocks * _WARPS, warps * info.multiprocessors)
    waits = 300 * min(rounds - 1, 3) if kept_steps <= _WARPS // 2 else 500 * min(waves - 1, 4)
    waits += 700 * (bands - 1) * min(rounds, 2)
    stack_rows = window.tile_h * stack_strips
    rereads = shape.filter_d * shape.rows_under(stack_rows, shape.filter_h) / (stack_rows * shape.stride_h)
    return Work(
        memory_bytes=problem.min_bytes,
        cache_bytes=math.prod(problem.x_shape) * problem.itemsize * rereads + store_traffic(problem, segment, aligned),
        instructions=units * per_unit + blocks * (_WARPS * 80 + kept_steps * 25 * kernel.channel_tiles),
        wavefronts=units * (bands * (loads * load_passes + weight_words) + stores * store_passes),
        matrix_instructions=units * bands * matrix,
        pieces=pieces,
        warps=warps,
        serial_cycles=500 + 150 * kernel.channel_tiles * ceil_div(kept_steps, _WARPS) + per_unit + waits,
    )

"""Depthwise convolution of small 16-bit planes, on the matrix units: ptx/src/direct/banded.cu."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div, round_up
from rawconv.kernels.direct.base import CHUNK, By, Layout, Variant
from rawconv.kernels.direct.cost import (
    LINE,
    QUAD,
    QUADS,
    SECTOR,
    WARP,
    Work,
    bank_passes,
    in_flight_penalty,
    launch_bounds,
    resident_blocks,
    store_traffic,
)
from rawconv.kernels.direct.shape import Shape
from rawconv.kernels.direct.stencil import Window, square
from rawconv.kernels.direct.tabled import TabledFamily
from rawconv.problems.conv import ConvProblem

_ITEM = 2  # bytes
_TILE_H = 8
_WIDEST_TILE = 16
_MOST_STEPS = 16  # each takes two registers of weights
_MOST_LOADED = 64  # registers of input
_BLOCK_CHANNELS = (1, 2, 4, 8, 16, 32, 64)
_SHARED_LIMIT = 112 * 1024  # leaves two blocks on a multiprocessor
_REGISTERS = 96  # enough where sizes are compiled in


class _Kernel(NamedTuple):
    channels_last: bool
    window: Window
    load: int
    store: int
    warps: int
    registers: int = _REGISTERS

    def variant(self) -> Variant:
        tag = f"{'nhwc' if self.channels_last else 'nchw'}_{self.window.tag}_v{self.load}x{self.store}_w{self.warps}"
        tag += f"_r{self.registers}" * (self.registers != _REGISTERS)
        defines = self.window.defines() | launch_bounds(self.warps * WARP, self.registers)
        defines |= {"CHANNELS_LAST": int(self.channels_last), "LOAD": self.load, "STORE": self.store}
        return Variant("banded", tag, tuple(defines.items()))


# Chosen with tools/choose_prebuilt.py.
_SHIPPED = (
    _Kernel(False, square(5, tile=(_TILE_H, 14)), load=1, store=1, warps=4, registers=168),
    _Kernel(False, square(5, tile=(_TILE_H, 8), dilation=2), load=1, store=1, warps=4, registers=168),
    _Kernel(False, square(7, tile=(_TILE_H, 14)), load=2, store=2, warps=4, registers=168),
    _Kernel(False, square(7, tile=(_TILE_H, 8)), load=1, store=1, warps=4, registers=168),
    _Kernel(True, square(7, tile=(_TILE_H, 8)), load=1, store=1, warps=8),
)


class Banded(TabledFamily[_Kernel]):
    name = "direct_banded"
    tiling_struct = "BandedTiling"
    table = _SHIPPED

    def flipped(self, layout: Layout) -> Layout:
        return layout

    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        if (shape.c, shape.k, problem.itemsize, problem.out_itemsize) != (1, 1, _ITEM, _ITEM):
            return "it is for depthwise convolution in fp16 or bf16"
        if (shape.in_d, shape.out_d, shape.filter_d, shape.pad_d) != (1, 1, 1, 0) or shape.filter_h == 1:
            return "it takes two dimensions"
        if math.prod(_steps(shape)) > _MOST_STEPS:
            return "the filter's band does not fit in registers"
        return None

    def kernels(self, problem: ConvProblem, shape: Shape) -> Iterator[_Kernel]:
        for window, warps in itertools.product(_windows(shape), (4, 8, 16)):
            yield _Kernel(problem.layout == "nhwc", window, math.gcd(shape.in_w, 2), math.gcd(shape.out_w, 2), warps)

    def serves(self, kernel: _Kernel, problem: ConvProblem, shape: Shape) -> bool:
        window = kernel.window
        is_aligned = shape.in_w % kernel.load == shape.out_w % kernel.store == 0
        has_filter = window.serves(shape) and (window.band_h, window.pad_w) == (shape.filter_h, shape.pad_w)
        return kernel.channels_last == (problem.layout == "nhwc") and is_aligned and has_filter

    def variant(self, kernel: _Kernel, math: str) -> Variant:
        return kernel.variant()

    def kernel_layouts(
        self, problem: ConvProblem, shape: Shape, info: DeviceInfo, kernel: _Kernel, specialize: int
    ) -> Iterator[Layout]:
        fewest = CHUNK // _ITEM if kernel.channels_last else 1
        slabs = [channels for channels in _BLOCK_CHANNELS if channels >= fewest and problem.c % channels == 0]
        plane_tiles = ceil_div(shape.out_h, _TILE_H) * ceil_div(shape.out_w, kernel.window.tile_w)
        filling = {max(1, QUADS // plane_tiles), QUADS // math.gcd(QUADS, plane_tiles)}
        batches = sorted({min(n * rounds, problem.n) for n in filling for rounds in (1, 2)})
        for channels, samples in itertools.product(slabs, batches):
            if layout := _layout(problem, shape, info, kernel, channels, samples, specialize):
                yield layout


def _steps(shape: Shape) -> tuple[int, int]:
    """The matrix instructions that cover the window of 4 x 2 outputs, down and across."""
    return ceil_div(shape.rows_under(QUAD, shape.filter_h), QUAD), ceil_div(shape.columns_under(2), 4)


def _windows(shape: Shape) -> Iterator[Window]:
    geometry = (shape.filter_w, shape.stride_h, shape.stride_w, shape.dilation_h, shape.dilation_w, shape.pad_w)
    evened = (ceil_div(shape.out_w, ceil_div(shape.out_w, most)) for most in (_WIDEST_TILE // 2, _WIDEST_TILE))
    for tile_w in sorted({round_up(width, 2) for width in evened}):
        window = Window(_TILE_H, tile_w, shape.filter_h, *geometry, shape.in_w if tile_w >= shape.out_w else 0)
        if _loads(shape, window) <= _MOST_LOADED:
            yield window


def _loads(shape: Shape, window: Window) -> int:
    row = window.loaded_width if shape.in_w % 2 else window.loaded_width // 2 + 1
    return (_steps(shape)[0] + shape.stride_h) * row


@functools.lru_cache(maxsize=1024)
def _sample_pitch(first: int, step: int, row_bytes: int, tiles: tuple[tuple[int, int], ...]) -> tuple[int, int]:
    """The pitch, from `first` on, with the fewest bank conflicts for a warp on `tiles` (sample, offset); and those."""

    def passes(pitch: int) -> int:
        return bank_passes(sample * pitch + at + row * row_bytes for sample, at in tiles for row in range(QUAD))

    best = min(range(first, first + LINE, step), key=passes)
    return best, passes(best)


class _Planes(NamedTuple):
    """A block's inputs or outputs in shared memory."""

    plane_pitch: int
    sample_pitch: int
    passes: int


def _planes(
    shape: Shape, kernel: _Kernel, channels: int, size: tuple[int, int], stride: tuple[int, int] = (1, 1)
) -> _Planes:
    tile_w, plane_bytes, row_bytes = kernel.window.tile_w, math.prod(size) * _ITEM, size[1] * _ITEM
    if kernel.channels_last:
        plane_pitch = plane_bytes + (8 - plane_bytes) % CHUNK  # puts two chunks of channels half the banks apart
        first, step = channels * plane_pitch, 4
    else:
        plane_pitch = plane_bytes
        least = channels * plane_bytes + 2 * CHUNK  # a run's first and last chunks are fetched whole
        first, step = least + (shape.groups * plane_bytes - least) % CHUNK, CHUNK
    corners = itertools.product(range(QUADS), range(0, shape.out_h, _TILE_H), range(0, shape.out_w, tile_w))
    tiles = tuple(
        (sample, row * stride[0] * row_bytes + column * stride[1] * _ITEM)
        for sample, row, column in itertools.islice(corners, QUADS)
    )
    shift, passes = _sample_pitch(first % LINE, step, row_bytes, tiles)
    return _Planes(plane_pitch, first - first % LINE + shift, passes)


def _layout(
    problem: ConvProblem, shape: Shape, info: DeviceInfo, kernel: _Kernel, channels: int, samples: int, specialize: int
) -> Layout | None:
    if samples * channels * (shape.in_pixels + shape.out_pixels) * _ITEM > _SHARED_LIMIT or channels < kernel.warps / 2:
        return None
    window, threads = kernel.window, kernel.warps * WARP
    inputs = _planes(shape, kernel, channels, (shape.in_h, shape.in_w), (shape.stride_h, shape.stride_w))
    outputs = _planes(shape, kernel, channels, (shape.out_h, shape.out_w))
    output_at = round_up(samples * inputs.sample_pitch, CHUNK) + CHUNK
    weights_at = output_at + round_up(samples * outputs.sample_pitch, CHUNK) + CHUNK
    shared = weights_at + round_up(channels * shape.taps * _ITEM, CHUNK) + CHUNK
    tiles_h, tiles_w = ceil_div(shape.out_h, _TILE_H), ceil_div(shape.out_w, window.tile_w)
    blocks = problem.c // channels * ceil_div(problem.n, samples)
    tiling = {
        "slabs": By(problem.c // channels),
        "block_channels": channels,
        "block_samples": samples,
        "tiles_w": By(tiles_w),
        "tiles_h": By(tiles_h),
        "team_threads": By(threads // math.gcd(samples, kernel.warps)),
        "chunks": By(ceil_div(channels * _ITEM, CHUNK)),
        "in_pairs": By(ceil_div(shape.in_pixels, 2)),
        "out_pairs": By(ceil_div(shape.out_pixels, 2)),
        "in_plane_pitch": inputs.plane_pitch,
        "in_sample_pitch": inputs.sample_pitch,
        "out_plane_pitch": outputs.plane_pitch,
        "out_sample_pitch": outputs.sample_pitch,
        "output_at": output_at,
        "weights_at": weights_at,
    }
    config = {
        "tile_w": window.tile_w,
        "channels": channels,
        "samples": samples,
        "warps": kernel.warps,
        "specialize": specialize,
    }

    steps, loads, stores = math.prod(_steps(shape)), _loads(shape, window), 2 * window.tile_w // kernel.store
    rounds, matrix = ceil_div(samples * tiles_h * tiles_w, QUADS), steps * window.tile_w // 2
    per_channel = 12 * steps + rounds * (4 * matrix + (2 * loads + 3 * stores + 50) * (1 if specialize else 1.6))
    wavefronts = 4 * steps + rounds * (loads * inputs.passes + stores * outputs.passes)
    copies = problem.tensor_bytes / (WARP * CHUNK)
    segment = channels * _ITEM * (1 if kernel.channels_last else shape.out_pixels)
    copy_passes = 4 + WARP * CHUNK / min(segment, LINE)
    input_traffic = math.prod(problem.x_shape) * _ITEM * max(1, SECTOR / segment)
    resident = min(resident_blocks(info, threads, kernel.registers, shared), ceil_div(blocks, info.multiprocessors))
    work = Work(
        memory_bytes=problem.min_bytes * (in_flight_penalty(resident * shared) if kernel.channels_last else 1),
        cache_bytes=input_traffic + store_traffic(problem, segment, segment % SECTOR == 0),
        instructions=blocks * (channels * per_channel + kernel.warps * (60 + 40 * samples)) + 25 * copies,
        wavefronts=blocks * channels * wavefronts + copies * copy_passes,
        matrix_instructions=blocks * channels * rounds * matrix,
        pieces=blocks,
        warps=max(resident, 1) * min(kernel.warps, channels),
        serial_cycles=700 + shared / 12 / max(resident, 1) + 2 * per_channel * ceil_div(channels, kernel.warps),
    )
    return Layout(config, kernel.variant(), shape, tiling, problem.n, (blocks, 1), threads, shared, work)

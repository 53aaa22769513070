"""Channels-last depthwise convolution and small groups, by multiply-adds: ptx/src/direct/depthwise.cu."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.direct import stencil
from rawconv.kernels.direct.base import CHUNK, By, Layout, Variant
from rawconv.kernels.direct.cost import LINE, SECTOR, WARP, Work, launch_bounds, resident_blocks
from rawconv.kernels.direct.shape import Shape
from rawconv.kernels.direct.stencil import Window, any_filter, row, square
from rawconv.kernels.direct.tabled import TabledFamily
from rawconv.numerics.types import TYPES
from rawconv.problems.conv import ConvProblem

_VECTORS = (1, 2, 4, 8)
_THREADS = 128
_ROUNDS = (1, 2, 4)  # tiles for each thread
_WEIGHTS_AT_ONCE = 4  # vectors that a thread loads


class _Kernel(NamedTuple):
    window: Window
    vector: int
    group: int = 1  # a group's outputs
    inputs: int = 1

    @property
    def loaded_vector(self) -> int:
        return self.vector // self.group * self.inputs

    def registers(self, itemsize: int) -> int | None:
        window = self.window
        if self.vector * self.inputs * window.products > stencil.MOST_UNROLLED:
            return None
        loaded = window.height * window.loaded_width * ceil_div(self.loaded_vector * itemsize, 4)
        widened = window.loaded_width * self.vector // self.group
        return stencil.register_cap(self.vector * (window.outputs + 2) + 0.7 * loaded + widened + 20)

    @lru_cache(maxsize=1024)  # noqa: B019
    def variant(self, registers: int) -> Variant:
        defines = self.window.defines() | launch_bounds(_THREADS, registers)
        defines |= {"VECTOR": self.vector, "GROUP": self.group, "INPUTS": self.inputs}
        defines |= {"WEIGHTS_AT_ONCE": _WEIGHTS_AT_ONCE}
        group = f"{self.inputs}to" * (self.inputs != self.group) + str(self.group)
        return Variant("depthwise", f"g{group}_{self.window.tag}_v{self.vector}", tuple(defines.items()))


# Chosen with tools/choose_prebuilt.py. Those for rows and for any filter are for what image networks lack.
_SHIPPED = (
    _Kernel(square(3, tile=(4, 2)), vector=4),
    _Kernel(square(3, tile=(2, 7)), vector=2),
    _Kernel(square(3, tile=(2, 2), stride=2), vector=4),
    _Kernel(square(3, tile=(1, 7), stride=2), vector=2),
    _Kernel(square(5, tile=(2, 7)), vector=2),
    _Kernel(square(5, tile=(2, 4), stride=2), vector=2),
    _Kernel(Window(1, 8, band_h=1, filter_w=5, dilation_h=2, dilation_w=2, pad_w=4), vector=4),
    _Kernel(row(4, tile_w=8), vector=4),
    _Kernel(row(7, tile_w=8), vector=4),
    *(_Kernel(any_filter(tile=(1, 4)), vector) for vector in (8, 2, 1)),
)


class Depthwise(TabledFamily[_Kernel]):
    name = "direct_depthwise"
    tiling_struct = "DepthwiseTiling"
    table = _SHIPPED

    def flipped(self, layout: Layout) -> Layout:
        return layout

    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        if problem.layout != "nhwc":
            return "it needs channels last"
        if not {shape.c, shape.k} <= set(_VECTORS) or max(shape.c, shape.k) > _widest_vector(problem):
            return f"it is for groups of 1, 2, 4 or 8 channels, in and out, in at most {CHUNK} bytes"
        return stencil.depth_refusal(problem)

    def kernels(self, problem: ConvProblem, shape: Shape) -> Iterator[_Kernel]:
        vectors = [vector for vector in _VECTORS if _suits(vector, problem, shape)]
        for window, vector in itertools.product(stencil.windows(shape, (1, 2, 4), (1, 2, 4, 7, 8)), vectors[-3:]):
            yield _Kernel(window, vector, shape.k, shape.c)

    def general_kernels(self, shape: Shape) -> Iterable[_Kernel]:
        """Square groups have those of `direct_blocks`."""
        if shape.c == shape.k:
            return self.table if shape.c == 1 else ()
        return (kernel._replace(group=shape.k, inputs=shape.c) for kernel in self.table)

    def serves(self, kernel: _Kernel, problem: ConvProblem, shape: Shape) -> bool:
        return _suits(kernel.vector, problem, shape) and kernel.window.serves(shape)

    def variant(self, kernel: _Kernel, math: str) -> Variant | None:
        registers = kernel.registers(TYPES[math].size)
        return kernel.variant(registers) if registers else None

    def kernel_layouts(
        self, problem: ConvProblem, shape: Shape, info: DeviceInfo, kernel: _Kernel, specialize: int
    ) -> Iterator[Layout]:
        if registers := kernel.registers(problem.itemsize):
            for lanes, rounds in itertools.product(_lanes(problem.k // kernel.vector), _ROUNDS):
                yield _layout(problem, shape, info, kernel, registers, lanes, rounds, specialize)


def _widest_vector(problem: ConvProblem) -> int:
    return CHUNK // max(problem.itemsize, problem.out_itemsize)


def _suits(vector: int, problem: ConvProblem, shape: Shape) -> bool:
    """A thread takes whole groups, in one load and one store."""
    is_whole = vector % shape.k == problem.k % vector == 0
    return is_whole and max(vector, vector // shape.k * shape.c) <= _widest_vector(problem)


@lru_cache(maxsize=256)
def _lanes(vectors: int) -> list[int]:
    """Slabs must divide the channels evenly. These are the widest that fit half a warp, a warp and two."""
    widest = (max(n for n in range(1, most + 1) if vectors % n == 0) for most in (WARP // 2, WARP, 2 * WARP))
    return sorted(set(widest))


def _layout(
    problem: ConvProblem,
    shape: Shape,
    info: DeviceInfo,
    kernel: _Kernel,
    registers: int,
    lanes: int,
    rounds: int,
    specialize: int,
) -> Layout:
    window = kernel.window
    tiles_w, tiles_h = ceil_div(shape.out_w, window.tile_w), ceil_div(shape.out_h, window.tile_h)
    tiles = problem.n * shape.out_d * tiles_h * tiles_w
    slabs, block_tiles = problem.k // (lanes * kernel.vector), rounds * (_THREADS // lanes)
    blocks = slabs * ceil_div(tiles, block_tiles)
    shared = shape.taps * kernel.inputs * (lanes + 1) * kernel.vector * 4
    tiling = {
        "lanes": By(lanes),
        "slabs": By(slabs),
        "tiles_w": By(tiles_w),
        "tiles_h": By(tiles_h),
        "out_d": By(shape.out_d),
        "filter_weights": By(shape.taps * kernel.inputs),
        "block_tiles": block_tiles,
    }
    config = {
        **window.config(),
        "vector": kernel.vector,
        "lanes": lanes,
        "rounds": rounds,
        "specialize": specialize,
    }
    resident = min(resident_blocks(info, _THREADS, registers, shared), ceil_div(blocks, info.multiprocessors))
    work = _work(problem, shape, kernel, lanes, rounds, blocks, max(resident, 1), specialize)
    return Layout(config, kernel.variant(registers), shape, tiling, tiles, (blocks, 1), _THREADS, shared, work)


def _work(
    problem: ConvProblem,
    shape: Shape,
    kernel: _Kernel,
    lanes: int,
    rounds: int,
    blocks: int,
    resident: int,
    specialize: int,
) -> Work:
    """Instruction counts are read off the disassembly."""
    window, vector, loaded = kernel.window, kernel.vector, kernel.loaded_vector
    warp_tiles = blocks * rounds * ceil_div(_THREADS // lanes * lanes, WARP)
    bands = window.bands(shape)
    loads = window.height * window.loaded_width
    weight_loads = window.band_h * window.filter_w * kernel.inputs
    per_band: float = vector * kernel.inputs * window.products + weight_loads * window.tile_h + 15
    per_band += loads * (loaded + ceil_div(loaded * problem.itemsize, 4) + (1.5 if specialize else 4))
    per_tile = bands * per_band + window.outputs * (vector / 2 + (2 if specialize else 4)) + (50 if specialize else 90)
    kept = blocks * ceil_div(lanes * vector * shape.taps * kernel.inputs, WARP)

    slab_bytes = lanes * loaded * problem.itemsize
    passes = WARP / lanes * ceil_div(slab_bytes, LINE)
    weight_passes = window.tile_h * max(1, min(lanes, WARP) * vector * 4 / LINE)
    sector_waste = 1 if slab_bytes % SECTOR == 0 or lanes * vector == problem.k else 1 + SECTOR / slab_bytes
    input_bytes = math.prod(problem.x_shape) * problem.itemsize
    rereads = (shape.filter_d * shape.rows_under(window.tile_h, shape.filter_h) / window.tile_h / shape.stride_h) ** 0.5
    return Work(
        memory_bytes=problem.min_bytes,
        cache_bytes=sector_waste * (problem.tensor_bytes + input_bytes * max(rereads - 1, 0)),
        instructions=warp_tiles * per_tile + 12 * kept + 200 * blocks,
        wavefronts=warp_tiles * (bands * (loads * passes + weight_loads * weight_passes) + 2 * window.outputs * passes)
        + 4 * kept,
        pieces=blocks,
        warps=resident * _THREADS // WARP,
        serial_cycles=800 + rounds * (200 * bands + 0.4 * per_tile),
    )

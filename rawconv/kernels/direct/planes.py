"""Channels-first planes with few filters each, by multiply-adds: ptx/src/direct/planes.cu."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div, round_up
from rawconv.kernels.direct import stencil
from rawconv.kernels.direct.base import CHUNK, SHIPPED_TYPES, By, Layout, Variant
from rawconv.kernels.direct.cost import LINE, SECTOR, WARP, Work, launch_bounds, resident_blocks, store_traffic
from rawconv.kernels.direct.shape import Shape
from rawconv.kernels.direct.stencil import Window, any_filter, row, square
from rawconv.kernels.direct.tabled import TabledFamily
from rawconv.kernels.family import Source
from rawconv.numerics.types import TYPES
from rawconv.problems.conv import ConvProblem

_MOST_CHANNELS = 8  # of a group, in or out
_MOST_FILTERS = 4  # that a thread computes with channels first
_THREADS = 128
_STAGED_ROUNDS = (1, 2, 4)  # items for each thread of a staged block
_STAGED_LIMIT = 56 * 1024  # leaves four blocks on a multiprocessor, to overlap loading, summing and storing


class _Kernel(NamedTuple):
    window: Window
    filters: int
    load: int
    store: int
    channels_last: bool = False
    staged: bool = False

    def row_words(self, itemsize: int) -> int:
        return self.window.loaded_width if self.load == 1 else ceil_div(self.window.loaded_width * itemsize, 4) + 1

    def registers(self, itemsize: int) -> int | None:
        window = self.window
        if self.filters * window.products > stencil.MOST_UNROLLED:
            return None
        held = self.filters * (window.outputs + window.band_h * window.filter_w) + window.loaded_width
        return stencil.register_cap(
            held + window.height * self.row_words(itemsize) * (0.3 if self.staged else 0.7) + 17
        )

    def variant(self, registers: int) -> Variant:
        tag = f"{'nhwc' if self.channels_last else 'nchw'}_k{self.filters}_{self.window.tag}_v{self.load}x{self.store}"
        defines = self.window.defines() | launch_bounds(_THREADS, registers)
        defines |= {
            "FILTERS": self.filters,
            "LOAD": self.load,
            "STORE": self.store,
            "CHANNELS_LAST": int(self.channels_last),
            "STAGED": int(self.staged),
            "FLIPPED": 0,
        }
        return Variant("planes", tag + "_staged" * self.staged, tuple(defines.items()))


# Chosen with tools/choose_prebuilt.py. Those for rows and for any filter are for what image networks lack.
_SHIPPED = (
    _Kernel(square(3, tile=(8, 2)), filters=4, load=2, store=2, channels_last=True),
    _Kernel(square(3, tile=(4, 4)), filters=4, load=4, store=4),
    _Kernel(square(3, tile=(4, 4)), filters=1, load=4, store=4),
    _Kernel(square(3, tile=(7, 1)), filters=1, load=1, store=1),
    _Kernel(square(3, tile=(4, 2), stride=2), filters=1, load=4, store=2),
    _Kernel(square(3, tile=(7, 1), stride=2), filters=1, load=1, store=1),
    _Kernel(square(5, tile=(7, 1)), filters=1, load=1, store=1),
    _Kernel(square(5, tile=(7, 1), stride=2), filters=1, load=1, store=1),
    _Kernel(square(7, tile=(4, 1)), filters=1, load=1, store=1),
    _Kernel(row(4, tile_w=4), filters=1, load=1, store=1, staged=True),
    _Kernel(any_filter(tile=(4, 1)), filters=1, load=1, store=1),
    _Kernel(any_filter(tile=(1, 4)), filters=1, load=1, store=1),
)


class Planes(TabledFamily[_Kernel]):
    name = "direct_planes"
    tiling_struct = "PlanesTiling"
    table = _SHIPPED

    def flipped(self, layout: Layout) -> Layout | None:
        """Reversing the taps at run time would spill registers, so that is a kernel of its own."""
        variant = _flipped(layout.variant)
        return layout._replace(variant=variant) if variant and layout.shape.c == 1 else None

    def prebuilt(self) -> Sequence[Source]:
        plain = ((self.variant(kernel, dtype), dtype) for kernel in self.table for dtype in SHIPPED_TYPES)
        flipped = ((variant and _flipped(variant), dtype) for variant, dtype in plain)
        return [*super().prebuilt(), *(variant.source(dtype, dtype) for variant, dtype in flipped if variant)]

    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        if max(shape.c, shape.k) > _MOST_CHANNELS:
            return f"it is for groups of at most {_MOST_CHANNELS} channels"
        if problem.layout == "nhwc" and problem.c > 1:
            return "with channels last it takes one input channel"
        return stencil.depth_refusal(problem)

    def kernels(self, problem: ConvProblem, shape: Shape) -> Iterator[_Kernel]:
        channels_last = problem.layout == "nhwc" and shape.k > 1
        filters = shape.k if channels_last else max(n for n in range(1, _MOST_FILTERS + 1) if shape.k % n == 0)
        if channels_last and CHUNK % (filters * problem.out_itemsize):
            return
        widest_store = CHUNK // (problem.out_itemsize * (filters if channels_last else 1))
        for window in stencil.windows(shape, (1, 2, 4, 7, 8), (1, 2, 4, 8)):
            between_tiles = 0 if window.whole_row else window.tile_w * shape.stride_w
            load = math.gcd(shape.in_w, between_tiles, CHUNK // problem.itemsize)
            store = math.gcd(shape.out_w, window.tile_w, widest_store)
            for staged in (False, True):
                yield _Kernel(window, filters, load, store, channels_last, staged)

    def serves(self, kernel: _Kernel, problem: ConvProblem, shape: Shape) -> bool:
        if kernel.channels_last != (problem.layout == "nhwc" and shape.k > 1):
            return False
        has_filters = shape.k == kernel.filters if kernel.channels_last else shape.k % kernel.filters == 0
        is_aligned = shape.in_w % kernel.load == shape.out_w % kernel.store == 0
        stored = kernel.store * (kernel.filters if kernel.channels_last else 1) * problem.out_itemsize
        is_narrow = max(kernel.load * problem.itemsize, stored) <= CHUNK
        return has_filters and is_aligned and is_narrow and kernel.window.serves(shape, kernel.load)

    def variant(self, kernel: _Kernel, math: str) -> Variant | None:
        registers = kernel.registers(TYPES[math].size)
        return kernel.variant(registers) if registers else None

    def kernel_layouts(
        self, problem: ConvProblem, shape: Shape, info: DeviceInfo, kernel: _Kernel, specialize: int
    ) -> Iterator[Layout]:
        if registers := kernel.registers(problem.itemsize):
            for rounds in _STAGED_ROUNDS if kernel.staged else (1,):
                if layout := _layout(problem, shape, info, kernel, registers, rounds, specialize):
                    yield layout


@lru_cache(maxsize=256)
def _flipped(variant: Variant) -> Variant | None:
    defines = dict(variant.defines)
    if defines["CHANNELS_LAST"] or max(int(defines["STRIDE_H"]), int(defines["STRIDE_W"])) > 1:
        return None
    return Variant(variant.file, f"{variant.tag}_flipped", tuple((defines | {"FLIPPED": 1}).items()))


def _layout(
    problem: ConvProblem, shape: Shape, info: DeviceInfo, kernel: _Kernel, registers: int, rounds: int, specialize: int
) -> Layout | None:
    window = kernel.window
    tiles_w, tiles_h = ceil_div(shape.out_w, window.tile_w), ceil_div(shape.out_h, window.tile_h)
    filter_sets, group_weights = shape.k // kernel.filters, shape.k * shape.c * shape.taps
    images, image_items = problem.n * shape.groups, tiles_w * tiles_h * shape.out_d * filter_sets
    block_groups = input_at = output_at = shared = 0
    blocks = ceil_div(images * image_items, _THREADS)
    warp_items = ceil_div(images * image_items, WARP)
    if kernel.staged:
        block_groups = max(1, rounds * _THREADS // image_items)
        input_at = round_up(4 * block_groups * group_weights, CHUNK)
        output_at = input_at + round_up(block_groups * shape.c * shape.in_pixels * problem.itemsize, CHUNK) + CHUNK
        shared = output_at + block_groups * shape.k * shape.out_pixels * problem.out_itemsize + CHUNK
        blocks = ceil_div(images, block_groups)
        warp_items = blocks * ceil_div(block_groups * image_items, WARP)
        if shared > _STAGED_LIMIT or (rounds > 1 and block_groups == 1):
            return None
    if images * image_items >= 2**31:
        return None
    tiling = {
        "tiles_w": By(tiles_w),
        "tiles_h": By(tiles_h),
        "out_d": By(shape.out_d),
        "filter_sets": By(filter_sets),
        "groups": By(shape.groups),
        "group_weights": By(group_weights),
        "block_groups": block_groups,
        "input_at": input_at,
        "output_at": output_at,
    }
    config = {
        **window.config(),
        "staged_rounds": rounds * kernel.staged,
        "specialize": specialize,
    }
    resident = min(resident_blocks(info, _THREADS, registers, shared), ceil_div(blocks, info.multiprocessors))
    work = _work(problem, shape, kernel, warp_items, blocks, max(resident, 1), specialize)
    return Layout(config, kernel.variant(registers), shape, tiling, images, (blocks, 1), _THREADS, shared, work)


def _work(
    problem: ConvProblem, shape: Shape, kernel: _Kernel, warp_items: int, blocks: int, resident: int, specialize: int
) -> Work:
    """Instruction counts are read off the disassembly."""
    window = kernel.window
    bands = shape.c * window.bands(shape)
    loads = window.height * (ceil_div(window.loaded_width - 1, kernel.load) + 1)
    weights = kernel.filters * window.band_h * window.filter_w
    results = kernel.filters * window.outputs
    store_length = kernel.store * (kernel.filters if kernel.channels_last else 1)
    stores = results // store_length

    per_band: float = kernel.filters * window.products + window.height * window.loaded_width
    per_band += loads * (2.5 if specialize else 3.5) + weights * (1 if kernel.staged else 2) + 15
    per_item = bands * per_band + results / 2 + stores * (2 if specialize else 4) + (50 if specialize else 110)

    # Lanes sit side by side along a row, and then on the rows and planes that follow.
    row_lanes = min(ceil_div(shape.out_w, window.tile_w), WARP)
    in_apart = window.tile_w * shape.stride_w * problem.itemsize
    out_apart = window.tile_w * problem.out_itemsize * (kernel.filters if kernel.channels_last else 1)
    store_bytes = store_length * problem.out_itemsize
    if kernel.staged:
        load_passes = _bank_passes(in_apart, kernel.load * problem.itemsize, row_lanes)
        store_passes = _bank_passes(out_apart, store_bytes, row_lanes)
        copies = problem.tensor_bytes / (WARP * CHUNK)
        cache_bytes = float(problem.tensor_bytes)
    else:
        load_passes = _line_passes(in_apart, row_lanes)
        store_passes = 2 * _line_passes(out_apart, row_lanes)
        copies = 0
        segment = store_bytes * (row_lanes if store_bytes == out_apart else 1)
        row_bytes = shape.out_w * out_apart // window.tile_w
        stored = store_traffic(problem, segment, row_bytes % SECTOR == 0)
        cache_bytes = 1.3 * math.prod(problem.x_shape) * problem.itemsize + stored
    return Work(
        memory_bytes=problem.min_bytes,
        cache_bytes=cache_bytes,
        instructions=warp_items * per_item + 10 * copies + kernel.staged * blocks * 500,
        wavefronts=warp_items * (bands * (loads * load_passes + weights) + stores * store_passes) + 8 * copies,
        pieces=blocks,
        warps=resident * _THREADS // WARP,
        serial_cycles=200 * bands + 1000 * kernel.staged + per_item * (0.4 if specialize else 1.5),
    )


def _line_passes(apart: int, row_lanes: int) -> float:
    return WARP / row_lanes * (0.5 + max(row_lanes * apart / LINE, 0.5))


def _bank_passes(apart: int, width: int, row_lanes: int) -> float:
    words = max(1, apart // 4)
    return max(math.gcd(words, WARP), width / 4) * (1 if row_lanes == WARP else 1.5)

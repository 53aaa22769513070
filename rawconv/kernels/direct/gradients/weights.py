"""The weight gradient of thin layers, on the matrix units: ptx/src/direct/gradients/weights.cu."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import overlap, sources
from rawconv.kernels.arguments import ceil_div, pointer
from rawconv.kernels.direct.base import By, Layout, Variant, tiling_fields
from rawconv.kernels.direct.cost import Work, resident_blocks
from rawconv.kernels.direct.gradients import staging
from rawconv.kernels.direct.gradients.base import GradientFamily
from rawconv.kernels.direct.gradients.staging import CHUNK_CHANNELS, THREADS, WARPS, Box, Loads, Tensor, Tiles
from rawconv.kernels.direct.shape import Shape
from rawconv.kernels.family import Buffers, Candidate, Program, Source, Step
from rawconv.kernels.portable import split_sum, targets
from rawconv.kernels.portable.bias_gradient import with_bias_gradient
from rawconv.kernels.portable.split_sum import SUM_BYTES
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

_MOST_CHANNELS = 64  # of a group, on its thinner side
_STEP_PIXELS = 16
_FOLDED_SLOT_BYTES = 8

# The sums that a warp keeps, as pairs of units by chunks of y, and the blocks that then fit a multiprocessor.
_RESIDENT = {(2, 1): 4, (5, 1): 3, (13, 1): 2, (5, 2): 2, (1, 4): 3, (3, 4): 2}


class _Cut(NamedTuple):
    unit_pairs: int
    warp_chunks: int
    unit_warps: int
    filter_warps: int
    bundle_warps: int
    tile_h: int
    tile_w: int


class _Sides(NamedTuple):
    """A problem's channels in bundles, and the units that they make."""

    x: Tensor
    y: Tensor
    bundles: int
    folded: bool
    taps: int  # with a unit of their own
    x_chunks: int  # of a bundle


class _Slab(NamedTuple):
    """A block's chunks of each bundle, and its bundles."""

    x_chunks: int
    y_chunks: int
    bundles: int


class ThinWeights(GradientFamily):
    name = "direct_weight_gradient"
    directions = ("weights",)
    tiling_struct = "WeightsTiling"
    cut_type = _Cut

    def shape_refusal(self, problem: ConvProblem, shape: Shape) -> str | None:
        if min(shape.c, shape.k) > _MOST_CHANNELS:
            return f"it is for groups of at most {_MOST_CHANNELS} channels, in or out"
        return None

    def cuts(self, problem: ConvProblem, shape: Shape, info: DeviceInfo) -> Iterator[_Cut]:
        sides = _sides(problem, shape)
        sizeless = {side: getattr(sides, side)._replace(depth=1, height=1, width=1) for side in ("x", "y")}
        for share in _likely_shares(sides._replace(**sizeless)):
            slab = _slab(sides, share)
            assert slab
            room = staging.stage_room(info, _RESIDENT[share[:2]], _stages_at(sides))

            def stage_bytes(height: int, width: int, slab: _Slab = slab) -> int:
                return sum(box.nbytes for box in _boxes(shape, sides, slab, height, width))

            for part in (room, room // 3):
                if tile := staging.thriftiest_tile(shape.out_h, shape.out_w, part, stage_bytes):
                    yield share._replace(tile_h=tile[0], tile_w=tile[1])

    def layout(self, problem: ConvProblem, shape: Shape, info: DeviceInfo, cut: _Cut) -> Layout | None:
        sides = _sides(problem, shape)
        slab = _slab(sides, cut)
        if slab is None:
            return None
        x, y = _boxes(shape, sides, slab, cut.tile_h, cut.tile_w)
        tiles = Tiles((problem.n, shape.out_d, shape.out_h, shape.out_w), cut.tile_h, cut.tile_w)
        sums_bytes = WARPS * 2 * cut.unit_pairs * cut.warp_chunks * CHUNK_CHANNELS**2 * SUM_BYTES
        shared = max(_stages_at(sides) + 2 * (x.nbytes + y.nbytes), sums_bytes)
        resident = max(min(resident_blocks(info, THREADS, 1, shared), _RESIDENT[cut[:2]]), 1)
        slabs = _slab_counts(sides, slab)
        splits = tiles.splits(math.prod(slabs), resident * info.multiprocessors)
        blocks = splits * math.prod(slabs)
        row_bytes = x.columns * x.pitch
        tiling = {
            "tiles": tiles.fields(_stages_at(sides), x.nbytes + y.nbytes),
            "x": x.fields(0),
            "y": y.fields(x.nbytes),
            "lead": _lead(shape, x.loads),
            "x_slabs": By(slabs.x_chunks),
            "y_slabs": By(slabs.y_chunks),
            "bundle_sets": By(slabs.bundles),
            "splits": splits,
            "unit_warps": By(cut.unit_warps),
            "filter_warps": By(cut.filter_warps),
            "bundle_warps": By(cut.bundle_warps),
            "pixel_warps": _pixel_warps(cut),
            "units": sides.taps * slab.x_chunks,
            "taps_w": By(1 if sides.folded else shape.filter_w),
            "taps_h": By(shape.filter_h),
            "tap_w_step": shape.dilation_w * x.pitch,
            "tap_h_step": shape.dilation_h * row_bytes,
            "tap_d_step": x.rows * row_bytes,
            "column_step": (1 if sides.folded else shape.stride_w) * x.pitch,
            "row_step": shape.stride_h * row_bytes,
            "slab_channels": By(min(shape.c, slab.x_chunks * CHUNK_CHANNELS)),
            "filter_w": By(shape.filter_w),
            "filter_rows": By(shape.filter_d * shape.filter_h),
            "slab_filters": By(min(sides.y.bundle_channels, slab.y_chunks * CHUNK_CHANNELS)),
            "group_filters": By(shape.k),
            "part_pitch": split_sum.part_pitch(math.prod(problem.w_shape)),
            "tap_pitch": shape.c if problem.layout == "nhwc" else 1,
            "channel_pitch": 1 if problem.layout == "nhwc" else shape.taps,
        }
        work = _work(problem, info, cut, tiles, (x, y), blocks, splits)
        return Layout(cut._asdict(), _variant(*cut[:2]), shape, tiling, tiles.total, (blocks, 1), THREADS, shared, work)

    def variants(self) -> Sequence[Variant]:
        return [_variant(*sums) for sums in _RESIDENT]

    def source_of(self, problem: ConvProblem, layout: Layout, info: DeviceInfo) -> Source:
        """The parts are fp32 whatever the result is, so one kernel serves both."""
        return overlap.twin(layout.variant.source(problem.dtype, problem.dtype), sources.sm_number(info))

    def candidate(self, problem: ConvProblem, layout: Layout, info: DeviceInfo, estimate: float) -> Candidate:
        first = super().candidate(problem, layout, info, estimate)
        return replace(first, sources=(*first.sources, split_sum.source_for(targets.NVIDIA)))

    def program(self, problem: ConvProblem, device: Device, layout: Layout) -> Program:
        source = self.source_of(problem, layout, device.info)
        parameters = "const void* x, void* parts, const void* y, unsigned tiles, Shape shape, WeightsTiling tiling"
        kernel = sources.load(device, source, sources.declarations(*self.headers) + parameters)
        launcher = kernel.launcher(layout.grid, THREADS, layout.shared, overlap=overlap.is_twin(source))
        sizes = (layout.extent, layout.shape.fields(), tiling_fields(layout.tiling))

        def bind(buffers: Buffers) -> Sequence[Step]:
            return [Step(launcher, (*map(pointer, (buffers.x, buffers.w, buffers.y)), *sizes))]

        whole = split_sum.added_up(problem, device, layout.tiling["splits"], Program(source.name, bind))
        return with_bias_gradient(problem, device, whole)


def _variant(unit_pairs: int, warp_chunks: int) -> Variant:
    defines = {"UNIT_PAIRS": unit_pairs, "WARP_CHUNKS": warp_chunks, "MIN_BLOCKS": _RESIDENT[unit_pairs, warp_chunks]}
    return Variant("gradients/weights", f"{unit_pairs}x{warp_chunks}", tuple(defines.items()))


def _sides(problem: ConvProblem, shape: Shape) -> _Sides:
    together = min(max(CHUNK_CHANNELS // max(shape.c, shape.k), 1), shape.groups)
    last = problem.layout == "nhwc"
    x = Tensor(problem.c, shape.in_d, shape.in_h, shape.in_w, last, together * shape.c)
    y = Tensor(problem.k, shape.out_d, shape.out_h, shape.out_w, last, together * shape.k)
    folded_chunks = ceil_div(shape.c * shape.filter_w, CHUNK_CHANNELS)
    if shape.groups == 1 and shape.c < CHUNK_CHANNELS and 3 * folded_chunks <= 2 * shape.filter_w:
        return _Sides(x, y, 1, True, shape.filter_d * shape.filter_h, folded_chunks)
    return _Sides(x, y, ceil_div(shape.groups, together), False, shape.taps, x.bundle_chunks)


def _pixel_warps(cut: _Cut) -> int:
    return WARPS // (cut.unit_warps * cut.filter_warps * cut.bundle_warps)


def _slab(sides: _Sides, cut: _Cut) -> _Slab | None:
    most_x = 2 * cut.unit_pairs * cut.unit_warps // sides.taps
    if cut[:2] not in _RESIDENT or not _pixel_warps(cut) or most_x < (sides.x_chunks if sides.folded else 1):
        return None
    x_slabs = ceil_div(sides.x_chunks, most_x)
    y_slabs = ceil_div(sides.y.bundle_chunks, cut.filter_warps * cut.warp_chunks)
    return _Slab(ceil_div(sides.x_chunks, x_slabs), ceil_div(sides.y.bundle_chunks, y_slabs), cut.bundle_warps)


def _slab_counts(sides: _Sides, slab: _Slab) -> _Slab:
    return _Slab(*map(ceil_div, (sides.x_chunks, sides.y.bundle_chunks, sides.bundles), slab))


def _shares(sides: _Sides) -> Iterator[_Cut]:
    """The ways to share a slab out between warps, none of which has nothing to do. Their tiles are yet to be chosen."""
    units = sides.taps * sides.x_chunks
    for (pairs, chunks), filter_warps, bundle_warps in itertools.product(_RESIDENT, (1, 2, 4, 8), (1, 2, 4, 8)):
        if filter_warps // 2 * chunks < sides.y.bundle_chunks and bundle_warps // 2 < sides.bundles:
            unit_warps = min(ceil_div(units, 2 * pairs), WARPS // (filter_warps * bundle_warps))
            cut = _Cut(pairs, chunks, unit_warps, filter_warps, bundle_warps, 1, 1)
            if unit_warps and _slab(sides, cut):
                yield cut


def _step_cost(sides: _Sides, cut: _Cut) -> float:
    """A rough count of the cycles that all slabs take for 16 pixels, by which to drop the hopeless shares."""
    slab = _slab(sides, cut)
    assert slab
    products = (4 * cut.unit_pairs + 2 * cut.warp_chunks + cut.unit_pairs * cut.warp_chunks + 4) * WARPS
    broken_rows = sides.x.channels_last and slab.bundles < sides.bundles
    fetched = (slab.x_chunks + slab.y_chunks) * slab.bundles + 2 * broken_rows
    return math.prod(_slab_counts(sides, slab)) * (products / _pixel_warps(cut) + 12 * fetched)


@lru_cache(maxsize=256)
def _likely_shares(sides: _Sides) -> list[_Cut]:
    shares = sorted((_step_cost(sides, cut), cut) for cut in _shares(sides))
    return [share for cost, share in shares[:5] if cost < 1.6 * shares[0][0]]


def _stages_at(sides: _Sides) -> int:
    return staging.TABLE_AT + sides.folded * sides.x_chunks * CHUNK_CHANNELS * _FOLDED_SLOT_BYTES


def _lead(shape: Shape, loads: Loads) -> int:
    return shape.pad_w % 2 if loads == Loads.PAIRS else 0


def _boxes(shape: Shape, sides: _Sides, slab: _Slab, height: int, width: int) -> tuple[Box, Box]:
    if sides.folded:
        loads, columns, step = Loads.FOLDED, width, shape.stride_w
    else:
        loads, step = sides.x.loads(width * shape.stride_w), 1
        columns = _lead(shape, loads) + shape.columns_under(width)
        columns += columns % 2 * (loads == Loads.PAIRS)
    rows = shape.rows_under(height, shape.filter_h)
    x = Box(sides.x, loads, slab.bundles, slab.x_chunks, shape.filter_d, rows, columns, shape.dilation_d, step)
    return x, Box(sides.y, sides.y.loads(width), slab.bundles, slab.y_chunks, 1, height, width)


def _work(
    problem: ConvProblem, info: DeviceInfo, cut: _Cut, tiles: Tiles, boxes: Sequence[Box], blocks: int, splits: int
) -> Work:
    turns = ceil_div(tiles.total, splits)
    instructions, wavefronts, fetched = map(sum, zip(*(box.cost() for box in boxes), strict=True))
    steps = ceil_div(cut.tile_h * cut.tile_w, _STEP_PIXELS * _pixel_warps(cut))
    products = cut.unit_pairs * cut.warp_chunks
    instructions += WARPS * (steps * (20 + 2 * cut.unit_pairs + cut.warp_chunks + products) + 80)
    wavefronts += WARPS * steps * (4 * cut.unit_pairs + 2 * cut.warp_chunks)
    part_bytes = math.prod(problem.w_shape) * SUM_BYTES
    slab_weights = part_bytes / SUM_BYTES * splits / blocks
    resident = min(ceil_div(blocks, info.multiprocessors), _RESIDENT[cut[:2]])
    waits = 700 * turns * max(sum(box.round_trips for box in boxes), 1)
    return Work(
        memory_bytes=problem.min_bytes,
        cache_bytes=blocks * turns * fetched + 2 * splits * part_bytes,
        instructions=blocks * (turns * instructions + 2.5 * slab_weights + 200 * WARPS),
        wavefronts=blocks * (turns * wavefronts + 8 * WARPS * products),
        matrix_instructions=blocks * turns * WARPS * steps * products,
        pieces=blocks,
        warps=resident * WARPS,
        serial_cycles=1200 + (waits + 60 * turns * steps) / resident + 0.5 * slab_weights,
    )

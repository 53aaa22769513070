"""The family of ptx/src/hopper/im2col.cu: TMA gathers each filter tap's pixels."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import sources
from rawconv.kernels.arguments import divisor, pointer, round_up
from rawconv.kernels.family import Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.hopper import common, cost, order, shipped
from rawconv.kernels.hopper.common import BLOCK_PIXELS, CHUNK, WARPGROUP, Format
from rawconv.kernels.hopper.im2col_schedule import GROUPS, Schedule, Tiling
from rawconv.kernels.hopper.operands import Operands, repack_source
from rawconv.numerics.order import Order
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.runtime.tensor_maps import TensorMap, im2col_map, tensor_map

_MOST_STRIDE = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}
_MOST_SUMS = {1: 160, 2: 192, 4: 160}  # a thread, by the size of an output: the stores need registers too
_BLOCKS = (1, 2, 3, 4)
_SPLITS = (2, 3, 4, 6, 8, 12, 16)
_PARAMETERS = "CUtensorMap x, CUtensorMap w, Im2colShape shape, Output output"


def _corners(problem: ConvProblem) -> tuple[list[int], list[int], list[int]]:
    """The lower and upper corners of the box that windows start in, and how far each window reaches."""
    reach = [(taps - 1) * dilation for taps, dilation in zip(problem.filter, problem.dilation, strict=True)]
    upper = [pad - far for pad, far in zip(problem.pad_right, reach, strict=True)]
    return [-pad for pad in problem.pad_left], upper, reach


def _can_read_planes(problem: ConvProblem) -> bool:
    plane = math.prod(problem.size)
    aligned = problem.itemsize == 2 and plane * problem.itemsize % CHUNK == 0
    countable = problem.n * round_up(plane, BLOCK_PIXELS) < common.PIXEL_LIMIT  # tiles count planes in whole blocks
    return problem.layout == "nchw" and aligned and countable and common.is_pointwise(problem)


def _fits_tma(problem: ConvProblem) -> bool:
    lower, upper, reach = _corners(problem)
    limit = 2 ** (_CORNER_BITS[problem.dims] - 1)
    corners_fit = all(-limit <= corner < limit for corner in lower + upper)
    return corners_fit and max(problem.stride) <= _MOST_STRIDE and max(reach) < 2 * limit


def _ways_in(problem: ConvProblem) -> dict[tuple[int, int], Operands]:
    """The operands for each possible (pixel_major, folded)."""
    ways = {
        (0, 0): Operands.channels_last(problem),
        (1, 0): Operands.planar(problem) if _can_read_planes(problem) else None,
        (0, 1): Operands.folded(problem),
    }
    return {way: operands for way, operands in ways.items() if operands and _fits_tma(operands.problem)}


def _fits(problem: ConvProblem, tiling: Tiling) -> bool:
    """Whether its sums fit in the registers, and its pixels in one box."""
    split_products = problem.math == "fp32"
    adds_outside = split_products or tiling.splits > 1
    sums = (tiling.blocks + split_products) * tiling.tile_k // 2
    most_sums = 128 if adds_outside else _MOST_SUMS[problem.out_itemsize]
    return sums <= most_sums and tiling.pixels <= common.MOST_BOX and not (tiling.pingpong and adds_outside)


def _runs(problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> bool:
    """Whether it gives the right result, however slowly."""
    if tiling.blocks not in _BLOCKS or tiling.pingpong not in (0, 1) or tiling.splits not in (1, *_SPLITS):
        return False
    group_bytes, group_filters = problem.c // problem.groups * problem.itemsize, problem.k // problem.groups
    if problem.groups > 1 and (group_bytes % tiling.row or group_filters % tiling.tile_k):
        return False
    can_pair = tiling.tile_k >= 96 and problem.groups == 1 and tiling.splits == 1
    if tiling.cluster not in ((1, 2) if can_pair else (1,)) or tiling.store_bytes not in common.store_widths(problem):
        return False
    return _fits(problem, tiling) and Schedule(problem, tiling, info).steps >= tiling.splits


def _tilings(problem: ConvProblem, pixel_major: int, folded: int, info: DeviceInfo) -> Iterator[Tiling]:
    group_bytes, group_filters = problem.c // problem.groups * problem.itemsize, problem.k // problem.groups
    rows = [row for row in common.ROWS if round_up(group_bytes, row) <= 1.34 * round_up(group_bytes, common.SLICE)][:2]
    widths = common.tile_widths(group_filters, problem)
    if problem.groups > 1:
        rows = [row for row in common.ROWS if group_bytes % row == 0][:1]
        widths = [width for width in widths if group_filters % width == 0]
    elif group_bytes % rows[0] == 0:
        rows = rows[:1]
    for tile_k, blocks, row, pingpong in itertools.product(widths, _BLOCKS, rows, (0, 1)):
        tiling = Tiling(tile_k, blocks, row, pingpong, pixel_major=pixel_major, folded=folded)
        if not _fits(problem, tiling):
            continue
        schedule = Schedule(problem, tiling, info)
        for store_bytes in common.store_widths(problem):
            single = tiling._replace(store_bytes=store_bytes)
            yield single
            if tile_k >= 96 and problem.groups == 1 and schedule.tiles > info.multiprocessors // 2:
                yield single._replace(cluster=2)
            for splits in _SPLITS:
                worthwhile = schedule.tiles * splits <= 3 * info.multiprocessors and schedule.steps >= 4 * splits
                if worthwhile and _fits(problem, split := single._replace(splits=splits)):
                    yield split


@lru_cache(maxsize=16)  # a long filter makes it slow, and many tilings have the same pixels
def _share_of_taps_run(problem: ConvProblem, tile_pixels: int) -> float:
    """Roughly what remains once tiles skip the slowest axis's taps that would read only padding."""
    outputs, taps, stride, dilation = problem.out_size[0], problem.filter[0], problem.stride[0], problem.dilation[0]
    spanned = tile_pixels / math.prod(problem.out_size[1:])
    skipped = 0.0
    for tap in range(taps):
        for padding in (problem.pad_left[0], problem.pad_right[0]):
            skipped += min(outputs, max(0, (padding - tap * dilation) / stride - spanned))
    return max(1 / taps, 1 - skipped / (outputs * taps))


def _work(problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> cost.Work:
    schedule = Schedule(problem, tiling, info)
    steps = schedule.steps / tiling.splits * _share_of_taps_run(problem, tiling.pixels)
    return cost.Work(
        kernel="im2col",
        tiles=schedule.items * tiling.cluster,
        blocks=schedule.clusters * tiling.cluster,
        tile_pixels=tiling.pixels,
        tile_k=tiling.tile_k,
        row=tiling.row,
        steps=steps,
        input_rows=steps * tiling.pixels,
        independent=GROUPS if tiling.pingpong else 1,
        stages=tiling.stages(Format.of(problem, tiling.store_bytes)),
        stages_a_tile=steps,
        splits=tiling.splits,
        paired=tiling.cluster > 1,
        pixel_major=bool(tiling.pixel_major),
        rereads_far_apart=math.prod(problem.filter) > 1 and _outgrows_l2(problem, tiling, info),
    )


def _candidate(operands: Operands, tiling: Tiling, info: DeviceInfo) -> Candidate:
    numbers, work = Format.of(operands.problem, tiling.store_bytes), _work(operands.problem, tiling, info)
    return cost.candidate(tiling._asdict(), tiling.source(numbers), operands, numbers, work)


def _outgrows_l2(problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> bool:
    """Whether the input under the tiles in progress could leave L2, each half of which keeps its own copy."""
    under_tiles = info.multiprocessors * tiling.pixels * math.prod(problem.stride)
    pixels = min(under_tiles, problem.n * math.prod(problem.size))
    return pixels * problem.c * problem.itemsize > info.l2_size // 4


def _shape(problem: ConvProblem, tiling: Tiling, schedule: Schedule, info: DeviceInfo) -> dict[str, Any]:
    """The `Im2colShape` struct, but for its pointers."""
    axes = common.axes(problem)
    slice_taps = math.prod(problem.filter[1:])
    skips_taps = (
        bool(problem.pad_left[0] or problem.pad_right[0]) and slice_taps * schedule.channel_blocks >= tiling.splits
    )
    return {
        "axis": axes,
        "rank": problem.dims,
        "items": schedule.items,
        "splits": divisor(tiling.splits),
        "channel_tiles": divisor(schedule.channel_tiles),
        "tiles_per_group": divisor(schedule.channel_tiles // problem.groups),
        "channel_blocks": schedule.channel_blocks,
        "taps": math.prod(problem.filter),
        "taps_inside": int(_outgrows_l2(problem, tiling, info)),
        "group_channels": problem.c // problem.groups,
        "outer": axes[problem.dims - 1],
        "slice": divisor(math.prod(problem.out_size[1:])),
        "slice_taps": slice_taps if skips_taps else 0,
        "padded_plane": divisor(schedule.plane),
    }


def _input_map(operands: Operands, tiling: Tiling, device: Device, buffers: Buffers) -> TensorMap:
    problem = operands.problem
    channels = tiling.row // problem.itemsize
    if tiling.pixel_major:
        planes = DeviceArray.at(device, buffers.x, (problem.n, problem.c, math.prod(problem.size)), problem.dtype)
        return tensor_map(planes, (1, channels, BLOCK_PIXELS), swizzle=BLOCK_PIXELS * problem.itemsize)
    lower, upper, _ = _corners(problem)
    return im2col_map(
        operands.input_array(device, buffers, problem.n, *problem.size),
        channels=channels,
        pixels=tiling.pixels,
        lower=lower,
        upper=upper,
        element_strides=problem.stride,
        swizzle=tiling.row,
        tf32=problem.math == "tf32",
    )


class Im2colFamily(Family[ConvProblem]):
    name = "hopper_im2col"
    algorithm = "implicit_gemm"
    problem_type = ConvProblem
    takes_residual = True

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if reason := common.refusal(problem, info):
            return reason
        ways = _ways_in(problem)
        if not ways:
            return "the stride, the padding or the filter's reach is past TMA's limits"
        if not any(next(_tilings(operands.problem, *way, info), None) for way, operands in ways.items()):
            return "its tiles do not divide the groups' channels"
        return None

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        found = []
        for way, operands in _ways_in(problem).items():
            for tiling in _tilings(operands.problem, *way, info):
                found.append(_candidate(operands, tiling, info))
        return cost.best_first(found)

    def configured(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Candidate | None:
        tiling = common.tiling_of(Tiling, config, problem)
        operands = _ways_in(problem).get((tiling.pixel_major, tiling.folded)) if tiling else None
        if tiling is None or operands is None or not _runs(operands.problem, tiling, info):
            return None
        return _candidate(operands, tiling, info)

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        tiling = Tiling(**{name: int(value) for name, value in config.items()})
        operands = _ways_in(problem)[tiling.pixel_major, tiling.folded]
        remaining, numbers = operands.problem, Format.of(problem, tiling.store_bytes)
        schedule = Schedule(remaining, tiling, device.info)
        source = tiling.source(numbers)
        kernel = sources.load(device, source, common.prototype(_PARAMETERS))
        launcher = kernel.launcher(
            schedule.clusters * tiling.cluster, (GROUPS + 1) * WARPGROUP, tiling.shared_bytes(numbers), overlap=True
        )
        repacker = operands.launcher(device)
        shape = _shape(remaining, tiling, schedule, device.info)
        partial_bytes = 4 * schedule.items * tiling.pixels * tiling.tile_k if tiling.splits > 1 else 0
        arrival_bytes = 4 * schedule.tiles * GROUPS if tiling.splits > 1 else 0

        def bind(buffers: Buffers) -> Sequence[Step]:
            x = _input_map(operands, tiling, device, buffers)
            w = operands.weight_map(device, buffers, tiling.tile_k // tiling.cluster, tiling.row)
            partials = buffers.workspace + operands.workspace_size if partial_bytes else 0
            splitting = {"partials": pointer(partials), "arrivals": pointer(buffers.counters)}
            main = Step(launcher, (x, w, shape | splitting, common.output(remaining, buffers)))
            return [*operands.steps(repacker, buffers), main]

        return Program(source.name, bind, operands.workspace_size + partial_bytes, arrival_bytes)

    def order(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Order:
        tiling = Tiling(**{name: int(value) for name, value in config.items()})
        remaining = _ways_in(problem)[tiling.pixel_major, tiling.folded].problem
        shape = _shape(remaining, tiling, Schedule(remaining, tiling, info), info)
        steps = order.in_steps(remaining, tiling.row, taps_inside=bool(shape["taps_inside"]))
        steps = dataclasses.replace(steps, splits=tiling.splits, division="even")
        if tiling.splits > 1 and shape["slice_taps"]:
            steps = order.skipping_padding(steps, remaining, tiling.pixels)
        return order.unfolded(steps, problem, remaining) if tiling.folded else steps

    def prebuilt(self) -> Sequence[Source]:
        tiles = [tiling.source(numbers) for numbers, tiling in shipped.rows(shipped.IM2COL)]
        return [*map(repack_source, (1, 2, 4)), *tiles]

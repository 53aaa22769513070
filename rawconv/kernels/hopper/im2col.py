"""The family of ptx/src/hopper/im2col.cu: TMA gathers each filter tap's pixels."""

import dataclasses
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import sources
from rawconv.kernels.arguments import divisor, pointer, round_up
from rawconv.kernels.family import Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.hopper import common, cost, directions, order, shipped
from rawconv.kernels.hopper.common import BLOCK_PIXELS, WARPGROUP, Format
from rawconv.kernels.hopper.gathering import (
    as_gathered,
    can_read_planes,
    fits_tma,
    groups_fields,
    input_map,
    needs_groups_apart,
)
from rawconv.kernels.hopper.im2col_schedule import (
    GROUPS,
    Schedule,
    Tiling,
    can_run,
    keeps_weights,
    resized,
    rough_cost,
    tilings,
)
from rawconv.kernels.hopper.operands import Operands, repack_source
from rawconv.numerics.order import Order
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.runtime.tensor_maps import TensorMap, tensor_map

_ESTIMATED_QUICKLY = 3
_MOST_WASTE = 2.1
_PARAMETERS = "CUtensorMap x, CUtensorMap w, Im2colShape shape, Output output"


def _planar(problem: ConvProblem) -> Operands | None:
    return Operands.planar(problem) if can_read_planes(problem) else None


@lru_cache(maxsize=16)
def _ways_in(problem: ConvProblem) -> dict[tuple[int, int, int], Operands]:
    """The operands for each possible (pixel_major, folded, transposed)."""
    ways: dict[tuple[int, int, int], Operands | None] = {}
    for transposed in directions.transpositions(problem):
        ways[0, 0, transposed] = directions.operands(problem, transposed, Operands.channels_last)
        ways[1, 0, transposed] = directions.operands(problem, transposed, _planar)
    if problem.direction == "forward":
        ways[0, 1, 0] = Operands.folded(problem)
    return {way: operands for way, operands in ways.items() if operands and fits_tma(operands.problem)}


@lru_cache(maxsize=16)  # a long filter makes it slow, and many tilings have the same pixels
def _share_of_taps_run(problem: ConvProblem, tile_pixels: int) -> float:
    """Roughly what remains once tiles skip the slowest axis's taps that would read only padding."""
    outputs, taps, stride, dilation = problem.out_size[0], problem.filter[0], problem.stride[0], problem.dilation[0]
    spanned = tile_pixels / math.prod(problem.out_size[1:])
    if max(problem.pad_left[0], problem.pad_right[0]) <= spanned * stride:
        return 1.0
    skipped = 0.0
    for tap in range(taps):
        for padding in (problem.pad_left[0], problem.pad_right[0]):
            skipped += min(outputs, max(0, (padding - tap * dilation) / stride - spanned))
    return max(1 / taps, 1 - skipped / (outputs * taps))


def _work(problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> cost.Work:
    schedule = Schedule(problem, tiling, info)
    resident = keeps_weights(problem, tiling, schedule)
    steps = schedule.steps / tiling.splits * (1 if resident else _share_of_taps_run(problem, tiling.pixels))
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
        resident=resident,
        gathers=not common.is_pointwise(problem),
        spare_registers=tiling.spare_registers(),
        splits=tiling.splits,
        paired=tiling.cluster > 1,
        pixel_major=bool(tiling.pixel_major),
        rereads_far_apart=math.prod(problem.filter) > 1 and _outgrows_l2(problem, tiling, info),
    )


def _candidate(operands: Operands, tiling: Tiling, info: DeviceInfo) -> Candidate | None:
    if (numbers := operands.numbers(tiling.store_bytes, tiling.tile_k // tiling.cluster)) is None:
        return None
    work = _work(operands.problem, tiling, info)
    return cost.candidate(tiling._asdict(), tiling.source(numbers), operands, numbers, work)


@lru_cache(maxsize=256)
def _suitable(kernels: tuple[Tiling, ...], way: tuple[int, int, int], channel_bytes: int, filters: int) -> list[Tiling]:
    """At no size does a tile win if another stores alike, and is far closer to the channels and the filters."""
    pixel_major, folded, transposed = way
    own = [each._replace(folded=folded, transposed=transposed) for each in kernels if each.pixel_major == pixel_major]

    def waste(tiling: Tiling) -> float:
        return round_up(filters, tiling.tile_k) * round_up(channel_bytes, tiling.row) * (1 + 32 / tiling.row)

    def is_beaten(tiling: Tiling) -> bool:
        rivals = (each for each in own if each.store_bytes == tiling.store_bytes and each.splits <= tiling.splits)
        return waste(tiling) > _MOST_WASTE * min(map(waste, rivals))

    return [tiling for tiling in own if not is_beaten(tiling)]


def _outgrows_l2(problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> bool:
    """Whether the input under the tiles in progress could leave L2, each half of which keeps its own copy."""
    under_tiles = info.multiprocessors * tiling.pixels * math.prod(problem.stride)
    pixels = min(under_tiles, problem.n * math.prod(problem.size))
    return pixels * problem.c * problem.itemsize > info.l2_size // 4


def _shape(problem: ConvProblem, tiling: Tiling, schedule: Schedule, info: DeviceInfo) -> dict[str, Any]:
    """The `Im2colShape` struct, but for its pointers."""
    gathered = as_gathered(problem, tiling.row)
    axes = common.axes(gathered)
    slice_taps = math.prod(problem.filter[1:])
    resident, padded = keeps_weights(problem, tiling, schedule), bool(problem.pad_left[0] or problem.pad_right[0])
    skips_taps = padded and not resident and slice_taps * schedule.channel_blocks >= tiling.splits
    return {
        "axis": axes,
        "rank": 0 if common.is_pointwise(problem) else gathered.dims,
        "transposed": tiling.transposed,
        "resident": int(resident),
        "items": schedule.items,
        "splits": divisor(tiling.splits),
        "channel_tiles": divisor(schedule.channel_tiles),
        "groups": groups_fields(problem, tiling.tile_k, tiling.row),
        "channel_blocks": schedule.channel_blocks,
        "taps": math.prod(problem.filter),
        "taps_inside": int(_outgrows_l2(problem, tiling, info)),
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
    return input_map(
        operands, device, buffers, tiling.pixels, tiling.row, apart=needs_groups_apart(problem, tiling.row)
    )


class Im2colFamily(Family[ConvProblem]):
    name = "hopper_im2col"
    algorithm = "implicit_gemm"
    problem_type = ConvProblem
    takes_residual = True
    directions = directions.DIRECTIONS
    later_keys: ClassVar[Config] = {"transposed": 0}

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if reason := common.refusal(problem, info):
            return reason
        if directions.forward(problem) is None:
            return directions.STRIDED
        ways = _ways_in(problem)
        if not ways:
            return "the stride, the padding or the filter's reach is past TMA's limits"
        if not any(next(tilings(operands.problem, info, *way), None) for way, operands in ways.items()):
            return "its tiles do not divide the groups' channels"
        return None

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        found = []
        for way, operands in _ways_in(problem).items():
            for tiling in tilings(operands.problem, info, *way):
                found.append(_candidate(operands, tiling, info))
        return cost.best_first(filter(None, found))

    def quick(self, problem: ConvProblem, info: DeviceInfo, like: Config | None = None) -> Sequence[Candidate]:
        if common.refusal(problem, info) or directions.forward(problem) is None:
            return []
        kernels = (common.tiling_from(Tiling, like),) if like else shipped.for_problem(shipped.IM2COL, problem)
        found = []
        ways = _ways_in(problem)
        for (pixel_major, folded, transposed), operands in ways.items():
            if not transposed and (pixel_major, folded, 1) in ways and problem.groups == 1:  # a launch more
                continue
            costs: dict[Tiling, float] = {}
            remaining, way = operands.problem, (pixel_major, folded, transposed)
            sides = (remaining.c // remaining.groups * remaining.itemsize, remaining.k // remaining.groups)
            for kernel in _suitable(tuple(kernels), way, *sides):
                if tiling := resized(remaining, kernel, info):
                    costs[tiling] = rough_cost(remaining, tiling, info)
            likeliest = sorted(costs, key=costs.__getitem__)[:_ESTIMATED_QUICKLY]
            found += [_candidate(operands, tiling, info) for tiling in likeliest]
        return list(filter(None, found))

    def configured(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Candidate | None:
        tiling = common.tiling_of(Tiling, config, problem)
        operands = _ways_in(problem).get((tiling.pixel_major, tiling.folded, tiling.transposed)) if tiling else None
        if tiling is None or operands is None or not can_run(operands.problem, tiling, info):
            return None
        return _candidate(operands, tiling, info)

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        tiling = common.tiling_from(Tiling, config)
        operands = _ways_in(problem)[tiling.pixel_major, tiling.folded, tiling.transposed]
        remaining, numbers = operands.problem, operands.numbers(tiling.store_bytes, tiling.tile_k // tiling.cluster)
        assert numbers is not None
        schedule = Schedule(remaining, tiling, device.info)
        source = tiling.source(numbers)
        kernel = sources.load(device, source, common.prototype(_PARAMETERS))
        launcher = kernel.launcher(
            schedule.clusters * tiling.cluster, (GROUPS + 1) * WARPGROUP, tiling.shared_bytes(numbers), overlap=True
        )
        repacker = operands.launcher(device)
        shape = _shape(remaining, tiling, schedule, device.info)
        has_parts = tiling.splits > 1
        partial_bytes = 4 * schedule.items * tiling.pixels * tiling.tile_k if has_parts else 0
        arrival_bytes = 4 * schedule.tiles * GROUPS if has_parts else 0

        def bind(buffers: Buffers) -> Sequence[Step]:
            buffers = operands.as_forward(buffers)
            x = _input_map(operands, tiling, device, buffers)
            w = operands.weight_map(device, buffers, tiling.tile_k // tiling.cluster, tiling.row)
            partials = buffers.workspace + operands.workspace_size if partial_bytes else 0
            splitting = {"partials": pointer(partials), "arrivals": pointer(buffers.counters)}
            main = Step(launcher, (x, w, shape | splitting, common.output(remaining, buffers)))
            return [*operands.steps(repacker, buffers), main]

        return Program(source.name, bind, operands.workspace_size + partial_bytes, arrival_bytes)

    def order(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Order:
        tiling = common.tiling_from(Tiling, config)
        remaining = _ways_in(problem)[tiling.pixel_major, tiling.folded, tiling.transposed].problem
        shape = _shape(remaining, tiling, Schedule(remaining, tiling, info), info)
        steps = order.in_steps(remaining, tiling.row, taps_inside=bool(shape["taps_inside"]))
        steps = dataclasses.replace(steps, splits=tiling.splits, division="even")
        if tiling.splits > 1 and shape["slice_taps"]:
            steps = order.skipping_padding(steps, remaining, tiling.pixels)
        return order.unfolded(steps, problem, remaining) if tiling.folded else directions.order(problem, steps)

    def prebuilt(self) -> Sequence[Source]:
        tiles = [tiling.source(numbers) for numbers, tiling in shipped.rows(shipped.IM2COL)]
        return [*map(repack_source, (1, 2, 4)), *tiles]

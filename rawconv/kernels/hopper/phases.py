"""The family of ptx/src/hopper/phases.cu: a strided data gradient, with all its phases in one launch."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import sources
from rawconv.kernels.arguments import ceil_div, divisor
from rawconv.kernels.family import Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.hopper import common, cost, directions, shipped
from rawconv.kernels.hopper.common import WARPGROUP
from rawconv.kernels.hopper.im2col import input_map
from rawconv.kernels.hopper.im2col_limits import fits_tma
from rawconv.kernels.hopper.im2col_schedule import GROUPS, Schedule, Tiling, can_run, tilings
from rawconv.kernels.hopper.operands import Operands
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

_MOST_PHASES = 16  # along an axis
_PARAMETERS = "CUtensorMap x, CUtensorMap w, PhasesShape shape, Output output"


class _Windows(NamedTuple):
    """Along one axis: a window of y for each stride of x, wide enough for what all its phases read."""

    extent: int
    pad_left: int
    pad_right: int


def _windows(gradient: ConvProblem, axis: int) -> _Windows:
    reached = [phase for phase in gradient.phases(axis) if phase.taps]
    pad_left = max([0, *((phase.taps - 1) * phase.output_step - phase.reach for phase in reached)])
    extent = pad_left + 1 + max([0, *(phase.reach for phase in reached)])
    pad_right = ceil_div(gradient.size[axis], gradient.stride[axis]) + extent - 1 - gradient.out_size[axis] - pad_left
    return _Windows(extent - min(pad_right, 0), pad_left, max(pad_right, 0))


@lru_cache(maxsize=16)
def _ways_in(gradient: ConvProblem) -> dict[int, Operands]:
    """For each possible `transposed`, the operands of the convolution of y that has those windows."""
    extents, left, right = zip(*(_windows(gradient, axis) for axis in range(gradient.dims)), strict=True)
    windows = dataclasses.replace(
        gradient,
        direction="forward",
        c=gradient.k,
        k=gradient.c,
        size=gradient.out_size,
        filter=extents,
        stride=(1,) * gradient.dims,
        dilation=(1,) * gradient.dims,
        pad_left=left,
        pad_right=right,
    )
    if not fits_tma(windows):
        return {}
    ways = {transposed: Operands.channels_last(windows).for_gradient(gradient, transposed) for transposed in (1, 0)}
    return {transposed: operands for transposed, operands in ways.items() if operands}


def _phases(gradient: ConvProblem) -> int:
    return math.prod(map(min, gradient.stride, gradient.size))


def _suits(gradient: ConvProblem, tiling: Tiling) -> bool:
    single_elements = gradient.layout == "nhwc" or tiling.store_bytes == gradient.out_itemsize
    return single_elements and (tiling.splits, tiling.pixel_major, tiling.folded) == (1, 0, 0)


def _tilings(gradient: ConvProblem, operands: Operands, transposed: int, info: DeviceInfo) -> Iterator[Tiling]:
    one_phase = dataclasses.replace(info, multiprocessors=info.multiprocessors // _phases(gradient))
    return (each for each in tilings(operands.problem, one_phase, transposed=transposed) if _suits(gradient, each))


def _items(gradient: ConvProblem, schedule: Schedule, tiling: Tiling, info: DeviceInfo) -> tuple[int, int]:
    """And the clusters that share them."""
    items = schedule.tiles * _phases(gradient)
    return items, min(items, info.multiprocessors // tiling.cluster)


def _candidate(gradient: ConvProblem, operands: Operands, tiling: Tiling, info: DeviceInfo) -> Candidate | None:
    if (numbers := operands.numbers(tiling.store_bytes, tiling.tile_k // tiling.cluster)) is None:
        return None
    schedule = Schedule(operands.problem, tiling, info)
    items, clusters = _items(gradient, schedule, tiling, info)
    mean = schedule.channel_blocks * math.prod(gradient.filter) / _phases(gradient)
    longest = schedule.channel_blocks * gradient.depth // (gradient.k // gradient.groups)
    rounds = ceil_div(items, clusters)
    steps = mean + (longest - mean) / rounds  # the busiest block has one long item more than its share
    work = cost.Work(
        kernel="im2col",
        tiles=items * tiling.cluster,
        blocks=clusters * tiling.cluster,
        tile_pixels=tiling.pixels,
        tile_k=tiling.tile_k,
        row=tiling.row,
        steps=steps,
        input_rows=steps * tiling.pixels,
        independent=GROUPS if tiling.pingpong else 1,
        stages=tiling.stages(numbers),
        stages_a_tile=steps,
        paired=tiling.cluster > 1,
        store_stride=gradient.stride[-1],
    )
    return cost.candidate(tiling._asdict(), tiling.source(numbers, "phases"), operands, numbers, work)


def _phase_axes(gradient: ConvProblem) -> Iterator[dict[str, Any]]:
    """The three `PhaseAxis` structs, W first. Taps run backwards, so that their offsets in y run forwards."""
    deep = gradient.as_3d()
    for axis in (2, 1, 0):
        phases, pitch, pad = deep.phases(axis), math.prod(deep.filter[axis + 1 :]), _windows(deep, axis).pad_left
        unused = [0] * (_MOST_PHASES - len(phases))
        last_taps = [phase.first_tap + (phase.taps - 1) * phase.tap_step for phase in phases]
        yield {
            "phases": divisor(len(phases)),
            "size": deep.size[axis],
            "stride": deep.stride[axis],
            "tap_step": phases[0].tap_step * pitch,
            "offset_step": phases[0].output_step,
            "taps": [phase.taps for phase in phases] + unused,
            "first_tap": [(deep.filter[axis] - 1 - last) * pitch for last in last_taps] + unused,
            "first_offset": [pad + phase.reach - (phase.taps - 1) * phase.output_step for phase in phases] + unused,
        }


def _shape(gradient: ConvProblem, windows: ConvProblem, tiling: Tiling, info: DeviceInfo) -> dict[str, Any]:
    """The `PhasesShape` struct."""
    schedule, phases = Schedule(windows, tiling, info), _phases(gradient)
    items, clusters = _items(gradient, schedule, tiling, info)
    advance = clusters // schedule.channel_tiles  # of a block's phase in each round, with no rotation
    return {
        "axis": common.axes(windows),
        "phase_axis": list(_phase_axes(gradient)),
        "rank": windows.dims,
        "items": items,
        "pixels": common.output_pixels(windows),
        "phases": divisor(phases),
        "clusters": divisor(clusters),
        "rotation": next(turn for turn in itertools.count() if math.gcd(advance + turn, phases) == 1),
        "channel_tiles": divisor(schedule.channel_tiles),
        "tiles_per_group": divisor(schedule.channel_tiles // windows.groups),
        "channel_blocks": schedule.channel_blocks,
        "taps": math.prod(gradient.filter),
        "group_channels": windows.c // windows.groups,
    }


class PhasesFamily(Family[ConvProblem]):
    """Its configurations are those of the im2col kernel."""

    name = "hopper_phases"
    algorithm = "implicit_gemm"
    problem_type = ConvProblem
    directions = ("data",)
    takes_residual = True

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if reason := common.refusal(problem, info):
            return reason
        if directions.forward(problem):
            return "it is for strides, or padding past the filter's reach"
        if max(problem.stride) > _MOST_PHASES or not _ways_in(problem):
            return f"it takes strides up to {_MOST_PHASES}, and a padding and reach within TMA's limits"
        if not any(next(_tilings(problem, operands, way, info), None) for way, operands in _ways_in(problem).items()):
            return "its tiles do not divide the groups' channels"
        return None

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        found = [
            _candidate(problem, operands, tiling, info)
            for transposed, operands in _ways_in(problem).items()
            for tiling in _tilings(problem, operands, transposed, info)
        ]
        return cost.best_first(filter(None, found))

    def configured(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Candidate | None:
        tiling = common.tiling_of(Tiling, config, problem)
        operands = _ways_in(problem).get(tiling.transposed) if tiling else None
        if (
            tiling is None
            or operands is None
            or not (_suits(problem, tiling) and can_run(operands.problem, tiling, info))
        ):
            return None
        return _candidate(problem, operands, tiling, info)

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        tiling = Tiling(**{name: int(value) for name, value in config.items()})
        operands = _ways_in(problem)[tiling.transposed]
        numbers = operands.numbers(tiling.store_bytes, tiling.tile_k // tiling.cluster)
        assert numbers is not None
        source, shape = tiling.source(numbers, "phases"), _shape(problem, operands.problem, tiling, device.info)
        kernel = sources.load(device, source, common.prototype(_PARAMETERS))
        grid = shape["clusters"]["value"] * tiling.cluster
        launcher = kernel.launcher(grid, (GROUPS + 1) * WARPGROUP, tiling.shared_bytes(numbers), overlap=True)
        repacker, plane = operands.launcher(device), math.prod(problem.size)
        written = {"plane": divisor(plane), "pixels": problem.n * plane}

        def bind(buffers: Buffers) -> Sequence[Step]:
            buffers = operands.as_forward(buffers)
            x = input_map(operands, tiling, device, buffers)
            w = operands.weight_map(device, buffers, tiling.tile_k // tiling.cluster, tiling.row)
            main = Step(launcher, (x, w, shape, common.output(operands.problem, buffers) | written))
            return [*operands.steps(repacker, buffers), main]

        return Program(source.name, bind, operands.workspace_size)

    def prebuilt(self) -> Sequence[Source]:
        return [tiling.source(numbers, "phases") for numbers, tiling in shipped.rows(shipped.PHASES)]

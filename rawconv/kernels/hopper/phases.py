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
from rawconv.kernels.hopper.common import WARPGROUP, Format
from rawconv.kernels.hopper.gathering import (
    as_gathered,
    fits_tma,
    gathering_map,
    groups_fields,
    needs_groups_apart,
    with_groups_as_images,
)
from rawconv.kernels.hopper.im2col_schedule import GROUPS, Schedule, Tiling, can_run, tilings
from rawconv.kernels.hopper.operands import Operands
from rawconv.problems.conv import ConvProblem
from rawconv.problems.phases import most_taps
from rawconv.runtime.device import Device

_MOST_PHASES = 32  # along an axis
_MOST_PAIRED_SUMS = 192  # a thread
_OWN_KEYS = ("pairs", "together")
_TABLES = (shipped.PHASES, shipped.PAIRED_PHASES)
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


def _folded(gradient: ConvProblem) -> ConvProblem:
    """Where channels-last windows tile a row, as in a patch embedding, their taps along it count as channels."""
    taps = gradient.filter[-1]
    tiled = taps == gradient.stride[-1] and gradient.size[-1] == taps * gradient.out_size[-1]
    plain = gradient.groups == gradient.dilation[-1] == 1 and not (gradient.filter_layout or gradient.pad_left[-1])
    if gradient.layout == "nchw" or gradient.bias or gradient.scaled or not (tiled and plain):
        return gradient
    return gradient.restated(
        c=taps * gradient.c,
        size=(*gradient.size[:-1], gradient.out_size[-1]),
        filter=(*gradient.filter[:-1], 1),
        stride=(*gradient.stride[:-1], 1),
        pad_right=(*gradient.pad_right[:-1], 0),
    )


@lru_cache(maxsize=16)
def _ways_in(gradient: ConvProblem) -> dict[int, Operands]:
    """For each possible `transposed`, the operands of the convolution of y that has those windows."""
    extents, left, right = zip(*(_windows(gradient, axis) for axis in range(gradient.dims)), strict=True)
    windows = gradient.restated(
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


class _Configuration(NamedTuple):
    tiling: Tiling
    pairs: int  # a tile has both phases of a stride of 2 along W
    together: int = 0  # one block takes all of a tile's phases

    @classmethod
    def of(cls, config: Config) -> "_Configuration":
        tiling = common.tiling_from(Tiling, {key: value for key, value in config.items() if key not in _OWN_KEYS})
        return cls(tiling, int(config["pairs"]), int(config["together"]))

    def keys(self) -> Config:
        return {**self.tiling._asdict(), "pairs": self.pairs, "together": self.together}

    def numbers(self, operands: Operands) -> Format | None:
        numbers = operands.numbers(self.tiling.store_bytes, self.tiling.tile_k // self.tiling.cluster)
        return numbers and numbers._replace(pairs=bool(self.pairs))


def _shipped(problem: ConvProblem) -> list[_Configuration]:
    return [
        _Configuration(tiling, pairs)
        for pairs, table in enumerate(_TABLES)
        for tiling in shipped.for_problem(table, problem)
    ]


def _phases(gradient: ConvProblem, pairs: int) -> int:
    """Those that have tiles of their own."""
    return math.prod(map(min, gradient.stride, gradient.size)) // (1 + pairs)


def _can_pair(gradient: ConvProblem) -> bool:
    in_halves = gradient.layout == "nchw" and gradient.stride[-1] == 2 and gradient.size[-1] > 1
    return in_halves and gradient.out_itemsize == gradient.itemsize == 2 and not gradient.residual


def _store_widths(gradient: ConvProblem, windows: ConvProblem, pairs: int) -> list[int]:
    if gradient.layout == "nhwc":
        return common.store_widths(windows)
    widest = math.gcd(common.CHUNK, gradient.size[-1] * gradient.out_itemsize) if pairs else gradient.out_itemsize
    return [width for width in (16, 8, 4, 2, 1) if gradient.out_itemsize <= width <= widest]


def _runs(gradient: ConvProblem, windows: ConvProblem, chosen: _Configuration, info: DeviceInfo) -> bool:
    tiling, pairs, together = chosen
    if (tiling.splits, tiling.pixel_major, tiling.folded) != (1, 0, 0) or pairs not in (0, _can_pair(gradient)):
        return False
    if together not in (0, 1):
        return False
    if pairs and (tiling.tile_k % 16 or tiling.blocks * tiling.tile_k > _MOST_PAIRED_SUMS):
        return False
    stores = tiling.store_bytes in _store_widths(gradient, windows, pairs)
    return stores and can_run(windows, tiling._replace(store_bytes=common.store_widths(windows)[0]), info)


def _configurations(
    gradient: ConvProblem, windows: ConvProblem, transposed: int, info: DeviceInfo
) -> Iterator[_Configuration]:
    one_phase = dataclasses.replace(info, multiprocessors=info.multiprocessors // _phases(gradient, 0))
    shapes = {each._replace(store_bytes=0): None for each in tilings(windows, one_phase, transposed=transposed)}
    for pairs in range(1 + _can_pair(gradient)):
        for tiling, store_bytes, together in itertools.product(shapes, _store_widths(gradient, windows, pairs), (0, 1)):
            chosen = _Configuration(tiling._replace(store_bytes=store_bytes), pairs, together)
            if _runs(gradient, windows, chosen, info):
                yield chosen


def _items(gradient: ConvProblem, schedule: Schedule, chosen: _Configuration, info: DeviceInfo) -> tuple[int, int]:
    """And the clusters that share them."""
    items = schedule.tiles * _phases(gradient, chosen.pairs)
    return items, min(schedule.tiles if chosen.together else items, info.multiprocessors // chosen.tiling.cluster)


def _candidate(gradient: ConvProblem, operands: Operands, chosen: _Configuration, info: DeviceInfo) -> Candidate | None:
    tiling, pairs, together = chosen
    if (numbers := chosen.numbers(operands)) is None:
        return None
    schedule = Schedule(operands.problem, tiling, info)
    items, clusters = _items(gradient, schedule, chosen, info)
    mean = schedule.channel_blocks * math.prod(gradient.filter) / _phases(gradient, pairs)
    longest = schedule.channel_blocks * gradient.depth // (gradient.k // gradient.groups)
    if pairs:
        longest = longest * gradient.filter[-1] // most_taps(gradient.filter[-1], 2, gradient.dilation[-1])
    rounds = ceil_div(items, clusters)
    steps = mean if together else mean + (longest - mean) / rounds  # a block may have one long item too many
    work = cost.Work(
        kernel="phases",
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
        store_stride=1 if pairs else gradient.stride[-1],
        stored_parts=1 + pairs,
        in_a_row=_phases(gradient, pairs) if together else 1,
        store_run=gradient.size[-1],
        gathers=True,
        spare_registers=tiling.spare_registers(1 + pairs),
    )
    return cost.candidate(chosen.keys(), tiling.source(numbers, "phases"), operands, numbers, work)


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


def _shape(gradient: ConvProblem, windows: ConvProblem, chosen: _Configuration, info: DeviceInfo) -> dict[str, Any]:
    """The `PhasesShape` struct."""
    schedule, phases = Schedule(windows, chosen.tiling, info), _phases(gradient, chosen.pairs)
    _, clusters = _items(gradient, schedule, chosen, info)
    gathered = as_gathered(windows, chosen.tiling.row)
    advance = clusters // schedule.channel_tiles  # of a block's phase in each round, with no rotation
    return {
        "axis": common.axes(gathered),
        "phase_axis": list(_phase_axes(gradient if gathered is windows else with_groups_as_images(gradient))),
        "rank": gathered.dims,
        "transposed": chosen.tiling.transposed,
        "together": chosen.together,
        "tiles": schedule.tiles,
        "pixels": common.output_pixels(windows),
        "phases": divisor(phases),
        "clusters": divisor(clusters),
        "rotation": next(turn for turn in itertools.count() if math.gcd(advance + turn, phases) == 1),
        "channel_tiles": divisor(schedule.channel_tiles),
        "groups": groups_fields(windows, chosen.tiling.tile_k, chosen.tiling.row),
        "channel_blocks": schedule.channel_blocks,
        "taps": math.prod(gradient.filter),
    }


class PhasesFamily(Family[ConvProblem]):
    """Its configurations are those of the im2col kernel, with `pairs` and `together`."""

    name = "hopper_phases"
    algorithm = "implicit_gemm"
    problem_type = ConvProblem
    directions = ("data",)
    takes_residual = True

    def _limit(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if reason := common.refusal(problem, info):
            return reason
        if directions.forward(problem):
            return "it is for strides, or padding past the filter's reach"
        if max(problem.stride) > _MOST_PHASES or not _ways_in(_folded(problem)):
            return f"it takes strides up to {_MOST_PHASES}, and a padding and reach within TMA's limits"
        return None

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if reason := self._limit(problem, info):
            return reason
        problem = _folded(problem)
        ways = _ways_in(problem).items()
        if not any(next(_configurations(problem, operands.problem, way, info), None) for way, operands in ways):
            return "its tiles do not divide the groups' channels"
        return None

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        problem = _folded(problem)
        found = [
            _candidate(problem, operands, chosen, info)
            for transposed, operands in _ways_in(problem).items()
            for chosen in _configurations(problem, operands.problem, transposed, info)
        ]
        return cost.best_first(filter(None, found))

    def quick(self, problem: ConvProblem, info: DeviceInfo, like: Config | None = None) -> Sequence[Candidate]:
        if self._limit(problem, info):
            return []
        problem, found = _folded(problem), []
        for kernel in [_Configuration.of(like)] if like else _shipped(problem):
            for transposed, operands in _ways_in(problem).items():  # the first that runs: the other has a launch more
                chosen = kernel._replace(tiling=kernel.tiling._replace(transposed=transposed))
                if _runs(problem, operands.problem, chosen, info):
                    found += [_candidate(problem, operands, chosen._replace(together=each), info) for each in (0, 1)]
                    break
        return list(filter(None, found))

    def configured(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Candidate | None:
        problem = _folded(problem)
        tiling = common.tiling_of(
            Tiling, {key: value for key, value in config.items() if key not in _OWN_KEYS}, problem
        )
        operands = _ways_in(problem).get(tiling.transposed) if tiling else None
        if operands is None or not all(isinstance(config.get(key), int) for key in _OWN_KEYS):
            return None
        chosen = _Configuration.of(config)
        return _candidate(problem, operands, chosen, info) if _runs(problem, operands.problem, chosen, info) else None

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        problem, chosen = _folded(problem), _Configuration.of(config)
        tiling, operands = chosen.tiling, _ways_in(problem)[chosen.tiling.transposed]
        numbers = chosen.numbers(operands)
        assert numbers is not None
        source, shape = tiling.source(numbers, "phases"), _shape(problem, operands.problem, chosen, device.info)
        kernel = sources.load(device, source, common.prototype(_PARAMETERS))
        grid = shape["clusters"]["value"] * tiling.cluster
        launcher = kernel.launcher(grid, (GROUPS + 1) * WARPGROUP, tiling.shared_bytes(numbers), overlap=True)
        repacker, plane = operands.launcher(device), math.prod(problem.size)
        written = {"plane": divisor(plane), "pixels": problem.n * plane}

        def bind(buffers: Buffers) -> Sequence[Step]:
            buffers = operands.as_forward(buffers)
            x = gathering_map(
                operands,
                device,
                buffers,
                tiling.pixels,
                tiling.row,
                apart=needs_groups_apart(operands.problem, tiling.row),
            )
            w = operands.weight_map(device, buffers, tiling.tile_k // tiling.cluster, tiling.row)
            main = Step(launcher, (x, w, shape, common.output(operands.problem, buffers) | written))
            return [*operands.steps(repacker, buffers), main]

        return Program(source.name, bind, operands.workspace_size)

    def prebuilt(self) -> Sequence[Source]:
        return [
            tiling.source(numbers._replace(pairs=bool(pairs)), "phases")
            for pairs, table in enumerate(_TABLES)
            for numbers, tiling in shipped.rows(table)
        ]

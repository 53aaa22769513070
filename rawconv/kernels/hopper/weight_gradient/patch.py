"""The family of ptx/src/hopper/weight_gradient/patch.cu: each pixel of x is loaded once for all of a layer's taps."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div, divisor, round_up
from rawconv.kernels.family import Buffers, Source
from rawconv.kernels.hopper import common
from rawconv.kernels.hopper.operands import Operands
from rawconv.kernels.hopper.team import planar_input
from rawconv.kernels.hopper.weight_gradient import cost, splits
from rawconv.kernels.hopper.weight_gradient.base import GradientFamily, tile_widths, with_splits
from rawconv.kernels.hopper.weight_gradient.operands import CHUNK_ELEMENTS, Factors
from rawconv.kernels.hopper.weight_gradient.patch_schedule import ROWS, Schedule, Tiling, patch_extent
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device
from rawconv.runtime.tensor_maps import tensor_map

_TEAMS = ((2, 1), (3, 1), (2, 2), (3, 2), (2, 3), (3, 3), (2, 4), (2, 5))  # groups, blocks
_TRANSPOSERS = ((32, 2), (32, 3), (32, 1))  # loads, loaders
_WANTED_STAGES = 3
_MOST_PIXELS = 1024
_MOST_BOXES = 10
_LEAST_STEPS_A_BLOCK = 4

_SHIPPED = (
    Tiling(tile_k=64, groups=3, blocks=3, row=128),
    Tiling(tile_k=32, groups=3, blocks=2, row=64),
    Tiling(tile_k=16, groups=3, blocks=1, row=32),
    Tiling(tile_k=64, groups=2, blocks=1, row=64, loads=32, loaders=3),
    Tiling(tile_k=32, groups=3, blocks=2, row=64, loads=32, loaders=3),
    Tiling(tile_k=16, groups=3, blocks=1, row=32, loads=32, loaders=2),
    Tiling(tile_k=64, groups=3, blocks=1, row=64, loads=32, loaders=3),
    Tiling(tile_k=64, groups=2, blocks=4, row=16),
)


def _factors(problem: ConvProblem, loads: int) -> Factors:
    factors = Factors.as_they_lie(problem) if loads else Factors.from_forward(Operands.channels_last(problem))
    return Factors(common.as_rows(factors.problem), factors.input, factors.weights)


def _can_transpose(problem: ConvProblem) -> bool:
    return problem.layout == "nchw" and 2 * max(math.prod(problem.size), math.prod(problem.out_size)) < 2**31


def _divides(problem: ConvProblem, tiling: Tiling) -> bool:
    """Loads that transpose do not stop at the last channel."""
    channels, filters = problem.c // problem.groups, problem.k // problem.groups
    return not tiling.loads or channels % tiling.channels == filters % tiling.tile_k == 0


def _row_tiles(deep: ConvProblem, tiling: Tiling) -> tuple[int, int]:
    """By taps, and by channels."""
    tap_tiles = ceil_div(deep.filter[1] * deep.filter[2] * tiling.channels, tiling.tile_rows)
    return tap_tiles, ceil_div(deep.c // deep.groups, tiling.channels)


def _work(deep: ConvProblem, tiling: Tiling, schedule: Schedule, info: DeviceInfo) -> cost.Work:
    row_tiles = math.prod(_row_tiles(deep, tiling)) * deep.filter[0]
    x_rows = tiling.boxes * schedule.patch_rows * schedule.patch_columns
    y_rows = tiling.y_boxes * tiling.rows * tiling.columns
    return cost.Work(
        splits.Division(deep, row_tiles, tiling.tile_k, schedule.steps, tiling.splits, only_floats=bool(tiling.loads)),
        info.multiprocessors,
        tiling.tile_rows,
        schedule.pixels,
        schedule.stages,
        loaded_bytes=x_rows * tiling.row + y_rows * tiling.y_row,
        tma_rows=x_rows + y_rows,
        tma_boxes=tiling.boxes + tiling.y_boxes,
        gathered=True,
        batches_a_warp=schedule.batches / schedule.loading_warps,
        loads=tiling.loads,
        spilled_registers=tiling.spilled_registers,
        load_run=tiling.columns * (tiling.rows if schedule.across == 1 else 1),
    )


def _box_counts(deep: ConvProblem, row: int) -> list[int]:
    """Those that share a group's channels out evenly."""
    most = ceil_div(2 * round_up(deep.c // deep.groups, CHUNK_ELEMENTS), row)
    return [boxes for boxes in range(1, min(most, _MOST_BOXES) + 1) if most % boxes == 0]


def _filled(deep: ConvProblem, tiling: Tiling) -> Tiling:
    """The same kernel, with as many channels as its tile holds for every tap."""
    room = tiling.tile_rows // (deep.filter[1] * deep.filter[2] * tiling.row // 2)
    return tiling._replace(boxes=max((boxes for boxes in _box_counts(deep, tiling.row) if boxes <= room), default=1))


def _tiles(deep: ConvProblem, loads: int, loaders: int) -> Iterator[Tiling]:
    """For each way to take the channels, the teams that cover their taps with little waste."""
    channels, taps = round_up(deep.c // deep.groups, CHUNK_ELEMENTS), deep.filter[1] * deep.filter[2]
    usable = [row for row in ROWS if row <= 2 * (loads or 64) and round_up(2 * channels, row) <= 2.4 * channels]
    if not usable:
        return
    portions = [(usable[0], boxes) for boxes in _box_counts(deep, usable[0])]
    portions += [(row, 1) for row in usable[1:2] if row >= 64]
    for (row, boxes), tile_k in itertools.product(portions, tile_widths(deep.k // deep.groups)):
        tilings = [Tiling(tile_k, *team, row, loads, loaders, boxes) for team in _TEAMS]
        rows = taps * boxes * row // 2
        covered = {
            tiling: round_up(rows, tiling.tile_rows)
            for tiling in tilings
            if tiling.is_possible and _divides(deep, tiling) and (boxes == 1 or rows <= tiling.tile_rows)
        }
        ranked = sorted(covered, key=lambda tiling: covered[tiling] * (1 + 128 / tiling.tile_rows))
        yield from ranked[:2]
    yield from (tiling for tiling in _SHIPPED if tiling.loads == loads)


def _with_steps(deep: ConvProblem, tiling: Tiling, info: DeviceInfo) -> Schedule | None:
    """With the rectangle that costs least in products and loads, among those that leave a few stages."""
    _, height, width = deep.out_size
    tiles = math.prod(_row_tiles(deep, tiling)) * deep.filter[0] * ceil_div(deep.k, tiling.tile_k)
    shared_out = common.output_pixels(deep) * tiles // (info.multiprocessors * _LEAST_STEPS_A_BLOCK)
    most_pixels = min(_MOST_PIXELS, max(2 * tiling.turn_pixels, shared_out))
    budget, x_pixel = tiling.room // _WANTED_STAGES - 4096, 2 * tiling.channels
    pixel_cost = tiling.tile_rows * (tiling.tile_k + 64) // 128  # in bytes loaded, as is the next
    run_cost = 24 * x_pixel if tiling.loads else 0
    best, least = None, math.inf
    for columns in {ceil_div(width, ceil_div(width, most)) for most in (16, 24, 32, 48, 64, 96, 128, 192, 256, 512)}:
        x_row = patch_extent(deep, 2, columns) * x_pixel
        halo = (patch_extent(deep, 1, 1) - deep.stride[1]) * x_row
        tallest = min(
            height, most_pixels // columns, (budget - halo) // (deep.stride[1] * x_row + 2 * columns * tiling.tile_k)
        )
        for rows in range(max(1, tallest - 3), tallest + 1):
            steps = ceil_div(width, columns) * ceil_div(height, rows)
            loaded = patch_extent(deep, 1, rows) * (x_row + run_cost) + 2 * rows * columns * tiling.tile_k
            total = steps * (round_up(rows * columns, tiling.turn_pixels) * pixel_cost + loaded + 4096)
            if total < least and (schedule := Schedule(deep, tiling._replace(rows=rows, columns=columns))).fits:
                best, least = schedule, total
    return best


class PatchGradient(GradientFamily[Tiling]):
    name = "hopper_weights_patch"
    tiling_type = Tiling
    shipped_tilings = _SHIPPED
    shape_struct = "PatchGradientShape"

    def tilings(
        self, problem: ConvProblem, info: DeviceInfo, only: Sequence[Tiling] | None = None
    ) -> Iterator[tuple[Tiling, Factors, cost.Work]]:
        ways = [*_TRANSPOSERS * _can_transpose(problem), *[(0, 1)] * (math.prod(problem.filter[-2:]) > 1)]
        for loads, loaders in ways:
            asked = [tile for tile in only or () if (tile.loads, tile.loaders) == (loads, loaders)]
            if only is not None and not asked:
                continue
            factors = _factors(problem, loads)
            deep = factors.problem
            asked += [_filled(deep, tile) for tile in asked]
            for tile in dict.fromkeys(asked or _tiles(deep, loads, loaders)):
                if _divides(deep, tile) and (schedule := _with_steps(deep, tile, info)):
                    yield from with_splits(schedule.tiling, factors, _work(deep, schedule.tiling, schedule, info))

    def scheduled(self, problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> tuple[Factors, cost.Work] | None:
        if not (tiling.is_possible and tiling.boxes and tiling.rows and tiling.columns and _divides(problem, tiling)):
            return None
        if tiling.loads and not _can_transpose(problem):
            return None
        factors = _factors(problem, tiling.loads)
        schedule = Schedule(factors.problem, tiling)
        return (factors, _work(factors.problem, tiling, schedule, info)) if schedule.fits else None

    def shared_bytes(self, factors: Factors, tiling: Tiling) -> int:
        return Schedule(factors.problem, tiling).shared_bytes

    def arguments(
        self, factors: Factors, tiling: Tiling, work: cost.Work, device: Device, buffers: Buffers
    ) -> tuple[Any, Any, dict[str, Any]]:
        deep = factors.problem
        schedule, (tap_tiles, channel_tiles) = Schedule(deep, tiling), _row_tiles(deep, tiling)
        shape = {
            "axis": common.axes(deep),
            "division": work.division.fields(),
            "tap_tiles": divisor(tap_tiles),
            "channel_tiles": divisor(channel_tiles),
            "tile_chunks": divisor(tiling.channels // CHUNK_ELEMENTS),
            "rows": tiling.rows,
            "columns": divisor(tiling.columns),
            "steps_across": divisor(schedule.across),
            "steps_down": divisor(schedule.down),
            "turns": schedule.pixels // tiling.turn_pixels,
            "patch_rows": schedule.patch_rows,
            "patch_columns": schedule.patch_columns,
            "x_boxes": tiling.boxes,
            "x_box_bytes": schedule.x_box_bytes,
            "y_box_bytes": schedule.y_box_bytes,
            "stages": schedule.stages,
            "stage_bytes": schedule.stage_bytes,
            "x_planar": planar_input(buffers.x, deep.n, deep.c, deep.size, 2, schedule.x_words, schedule.x_batches),
            "y_planar": planar_input(buffers.y, deep.n, deep.k, deep.out_size, 2, schedule.y_words, schedule.y_batches),
        }
        if tiling.loads:  # the kernel leaves its maps unused
            unused = tensor_map(factors.input_array(device, buffers, 1), (1, CHUNK_ELEMENTS))
            return unused, unused, shape
        x_box = (1, 1, schedule.patch_rows, schedule.patch_columns, tiling.row // 2)
        y_box = (1, 1, tiling.rows, tiling.columns, tiling.y_row // 2)
        swizzle = tiling.row if tiling.row > common.CHUNK else 0
        x = tensor_map(factors.input_array(device, buffers, deep.n, *deep.size), x_box, swizzle=swizzle)
        return (
            x,
            tensor_map(factors.y_array(device, buffers, deep.n, *deep.out_size), y_box, swizzle=tiling.y_row),
            shape,
        )

    def prebuilt(self) -> Sequence[Source]:
        return [tiling.source(dtype) for tiling in _SHIPPED for dtype in ("fp16", "bf16")]

"""The family of ptx/src/hopper/halo.cu: stride 1, resident weights, and taps as start addresses."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div, divisor, round_up
from rawconv.kernels.family import Source
from rawconv.kernels.hopper import common, cost, shipped
from rawconv.kernels.hopper.common import BLOCK_PIXELS, MOST_BOX, SECTOR, SWIZZLE_PERIOD, Format
from rawconv.kernels.hopper.team import Team, Tiling, words_in_run
from rawconv.kernels.hopper.team_family import TeamFamily
from rawconv.problems.conv import ConvProblem

_HEADER_BYTES = 1024
_MOST_STAGES = 8
_LOADING_WARPS = 4  # for each warpgroup
_SQUARE = 8  # the side of a block of pixels
_BLOCKS = (1, 2, 3, 4, 8)
_MOST_ROWS_IN_RUNS = 2
_STRIPS_OFFERED = 2
_MOST_SUMS = 144  # a thread


class Tile(NamedTuple):
    """A warpgroup's output pixels, and the patch under them."""

    rows: int
    columns: int
    runs: int
    run_length: int
    pitch: int
    block_step: int
    group_step: int
    across: int
    down: int
    reached: int  # pixels of shared memory that wgmma reads, some of them for outputs that are dropped


class Schedule(NamedTuple):
    """How a tiling divides a problem and the shared memory."""

    tile: Tile
    tiles: int
    channel_tiles: int
    channel_blocks: int
    workers: int
    stages: int
    stage_bytes: int
    shared_bytes: int
    run_words: int
    batches: int

    @property
    def grid(self) -> int:
        return self.workers * self.channel_tiles


def _tile(deep: ConvProblem, blocks: int, columns: int, store_pixels: int) -> Tile | None:
    _, height, width = deep.out_size
    tall, wide = ((deep.filter[axis] - 1) * deep.dilation[axis] for axis in (1, 2))
    pixels = blocks * BLOCK_PIXELS
    if columns:
        pitch, steps = round_up(columns + wide, store_pixels), (BLOCK_PIXELS, _SQUARE)
        rows = ceil_div(height, ceil_div(height, (pixels - columns) // pitch + 1))
        reached = pixels + tall * pitch + wide
    else:
        rows, columns = _SQUARE, _SQUARE * blocks
        pitch = round_up(columns + wide, store_pixels)
        steps, reached = (_SQUARE, pitch), (rows + tall) * pitch
    if columns % store_pixels or width % store_pixels:
        return None
    return Tile(
        rows,
        columns,
        rows + tall,
        columns + wide,
        pitch,
        *steps,
        ceil_div(width, columns),
        ceil_div(height, rows),
        reached,
    )


def _store_pixels(deep: ConvProblem, store_bytes: int) -> int:
    return store_bytes // deep.out_itemsize if deep.layout == "nchw" and store_bytes != SECTOR else 1


def _store_widths(deep: ConvProblem) -> list[int]:
    return common.store_widths(deep, deep.out_size[2]) + [SECTOR] * (deep.layout == "nchw")


def _strip_widths(deep: ConvProblem, blocks: int, store_bytes: int) -> list[int]:
    """The widths for which the tiles, each counted with its patch, add up to the least."""
    _, height, width = deep.out_size
    tall, wide = ((deep.filter[axis] - 1) * deep.dilation[axis] for axis in (1, 2))
    pixels, store_pixels, totals = blocks * BLOCK_PIXELS, _store_pixels(deep, store_bytes), {}
    row_overhead = 16 if deep.layout == "nchw" else 0  # a short row fills its sectors badly
    most_rows = _MOST_ROWS_IN_RUNS if store_bytes == SECTOR else pixels // _SQUARE
    for rows in range(1, min(height, most_rows) + 1):
        widest = (pixels - (rows - 1) * round_up(wide, store_pixels)) // rows // store_pixels * store_pixels
        if widest > 0:
            across = ceil_div(width, widest)
            columns = round_up(ceil_div(width, across), store_pixels)
            totals[columns] = (
                across * ceil_div(height, rows) * (2 * pixels + (rows + tall) * (columns + wide + row_overhead))
            )
    return sorted(totals, key=totals.__getitem__)[:_STRIPS_OFFERED]


def _run_words(deep: ConvProblem, tile: Tile) -> int:
    if deep.itemsize == 4:
        return tile.run_length
    return words_in_run(deep.size, tile.run_length, tile.columns, deep.pad_left[2])


def _schedule(deep: ConvProblem, tiling: Tiling, info: DeviceInfo) -> Schedule | None:
    """None if the tile is impossible, or the weights and each warpgroup's patches do not fit."""
    tile = _tile(deep, tiling.blocks, tiling.columns, _store_pixels(deep, tiling.store_bytes))
    channel_tiles, channel_blocks = ceil_div(deep.k, tiling.tile_k), ceil_div(deep.c * deep.itemsize, tiling.row)
    if (
        tile is None
        or channel_tiles > info.multiprocessors
        or (not tiling.loads and max(tile.pitch, tile.runs) > MOST_BOX)
    ):
        return None
    places = tiling.blocks * BLOCK_PIXELS
    if tiling.store_bytes == SECTOR and not common.can_store_runs(deep, tiling.tile_k, places, tile.pitch):
        return None
    stage_bytes = round_up(tile.runs * tile.pitch * tiling.row, SWIZZLE_PERIOD)
    weight_bytes = channel_blocks * math.prod(deep.filter) * tiling.tile_k * tiling.row
    # The weights follow the last patch, and reads past its end must stay inside the block's memory.
    fixed = tiling.fixed_bytes(_HEADER_BYTES) + max(weight_bytes, tile.reached * tiling.row - stage_bytes)
    stages = min(_MOST_STAGES, (1024 * tiling.shared_kib - fixed) // (tiling.groups * stage_bytes))
    run_words = _run_words(deep, tile)
    batches = tiling.team.batches(deep, tiling.row, tile.runs * run_words)
    if stages < 1 or (tiling.loads and stages * batches < _LOADING_WARPS):
        return None
    tiles = deep.n * deep.out_size[0] * tile.down * tile.across
    workers = min(tiles, info.multiprocessors // channel_tiles)
    shared_bytes = fixed + tiling.groups * stages * stage_bytes
    return Schedule(
        tile, tiles, channel_tiles, channel_blocks, workers, stages, stage_bytes, shared_bytes, run_words, batches
    )


def _has_registers(team: Team, tile_k: int, blocks: int) -> bool:
    sums = blocks * tile_k // 2
    return sums <= _MOST_SUMS and team.spare_registers(tile_k, sums) >= 0


class HaloFamily(TeamFamily[Schedule]):
    """A tiling's `columns` are those of a strip, whose blocks run on from row to row through the halo."""

    name = "hopper_halo"
    shape_struct = "HaloShape"
    shipped_tilings = shipped.HALO

    def limit(self, problem: ConvProblem) -> str | None:
        if problem.groups > 1 or problem.math == "fp32" or any(stride > 1 for stride in problem.stride[-2:]):
            return "it takes no groups, no fp32 and no stride in H or W"
        return None

    def deepened(self, problem: ConvProblem) -> ConvProblem:
        return common.as_rows(problem)

    def tilings(
        self, deep: ConvProblem, team: Team, info: DeviceInfo, only: Tiling | None = None
    ) -> Iterator[tuple[Tiling, Schedule]]:
        tile_ks, rows = ([only.tile_k], [only.row]) if only else (common.tile_widths(deep.k, deep), team.rows(deep))
        for blocks, store_bytes in itertools.product(_BLOCKS, _store_widths(deep)):
            if only and (blocks, store_bytes) != (only.blocks, only.store_bytes):
                continue
            widths = _strip_widths(deep, blocks, store_bytes)
            if deep.layout == "nhwc" and deep.out_size[1] > 1:
                widths.append(0)
            for tile_k, row, columns in itertools.product(tile_ks, rows, widths):
                if not _has_registers(team, tile_k, blocks):
                    continue
                for shared_kib in team.shared_kibs(info):
                    tiling = Tiling(tile_k, blocks, row, *team, store_bytes, columns, shared_kib)
                    if schedule := _schedule(deep, tiling, info):
                        yield tiling, schedule
                        if schedule.stages > 1:
                            break

    def schedule(self, deep: ConvProblem, tiling: Tiling, info: DeviceInfo) -> Schedule | None:
        if tiling.blocks not in _BLOCKS or not _has_registers(tiling.team, tiling.tile_k, tiling.blocks):
            return None
        fewest_columns = 0 if deep.layout == "nhwc" else 1
        if not fewest_columns <= tiling.columns <= tiling.blocks * BLOCK_PIXELS:
            return None
        stores = tiling.store_bytes in _store_widths(deep)
        return _schedule(deep, tiling, info) if stores else None

    def source(self, tiling: Tiling, numbers: Format) -> Source:
        return tiling.source("halo", numbers, FIXED_BYTES=tiling.fixed_bytes(_HEADER_BYTES), MOST_STAGES=_MOST_STAGES)

    def input_view(self, deep: ConvProblem, schedule: Schedule) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (deep.n, *deep.size), (1, 1, schedule.tile.runs, schedule.tile.pitch)

    def work(self, deep: ConvProblem, tiling: Tiling, schedule: Schedule) -> cost.Work:
        tile, stages = schedule.tile, schedule.channel_blocks * deep.filter[0]
        return cost.Work(
            kernel="halo",
            tiles=schedule.tiles * schedule.channel_tiles,
            blocks=schedule.grid,
            tile_pixels=tiling.blocks * BLOCK_PIXELS,
            tile_k=tiling.tile_k,
            row=tiling.row,
            steps=schedule.channel_blocks * math.prod(deep.filter),
            input_rows=stages * tile.runs * tile.run_length,
            resident=True,
            independent=tiling.groups,
            groups=tiling.groups,
            stages=schedule.stages,
            stages_a_tile=stages,
            loads=tiling.loads,
            batches=stages * schedule.batches,
            shared_bytes=schedule.shared_bytes,
            load_run=tile.run_length,
            store_run=tile.columns,
            spare_registers=tiling.team.spare_registers(tiling.tile_k, tiling.blocks * tiling.tile_k // 2),
        )

    def shape(self, deep: ConvProblem, tiling: Tiling, schedule: Schedule) -> dict[str, Any]:
        tile = schedule.tile
        return {
            "axis": common.axes(deep),
            "tiles": schedule.tiles,
            "channel_tiles": divisor(schedule.channel_tiles),
            "workers": schedule.workers,
            "rows": tile.rows,
            "columns": tile.columns,
            "tiles_across": divisor(tile.across),
            "tiles_down": divisor(tile.down),
            "channel_blocks": schedule.channel_blocks,
            "pitch": divisor(tile.pitch),
            "block_step": tile.block_step,
            "group_step": tile.group_step,
            "runs": tile.runs,
            "run_length": tile.run_length,
            "stages": schedule.stages,
            "stage_bytes": schedule.stage_bytes,
        }

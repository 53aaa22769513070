"""How a configuration of the im2col kernel shares out a problem and the shared memory."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div, round_up
from rawconv.kernels.family import Source
from rawconv.kernels.hopper import common
from rawconv.kernels.hopper.common import BLOCK_PIXELS, CHUNK, SECTOR, SHARED_LIMIT, SWIZZLE_PERIOD, Format
from rawconv.kernels.hopper.gathering import can_read_groups_apart, needs_groups_apart
from rawconv.problems.conv import ConvProblem

GROUPS = 2  # of warps that multiply
_MBARRIER_BYTES = 512
_MOST_STAGES = 16
_MOST_SUMS = {1: 160, 2: 192, 4: 160}  # a thread, by the size of an output: the stores need registers too
_REGISTERS_FOR_SUMS = 196
_BLOCKS = (1, 2, 3, 4)
_SPLITS = (2, 3, 4, 6, 8, 12, 16)
_SPLIT_STEPS = 8  # roughly what finishing a split tile costs


class Tiling(NamedTuple):
    """One configuration."""

    tile_k: int
    blocks: int
    row: int
    pingpong: int = 0
    cluster: int = 1
    splits: int = 1
    pixel_major: int = 0  # it reads a channels-first input as it lies
    store_bytes: int = CHUNK
    folded: int = 0
    transposed: int = 0  # a data gradient reads the forward layer's weights as they lie

    @property
    def pixels(self) -> int:
        return self.blocks * BLOCK_PIXELS * (1 if self.pingpong else GROUPS)

    def spare_registers(self, parts: int = 1) -> int:
        """Of a multiplying thread with so many sets of sums."""
        return _REGISTERS_FOR_SUMS - parts * self.blocks * self.tile_k // 2

    def stage_bytes(self, numbers: Format) -> int:
        return round_up((self.pixels + self.tile_k * numbers.weight_parts) * self.row, SWIZZLE_PERIOD)

    def _fixed_bytes(self, numbers: Format) -> int:
        buffer_bytes = numbers.buffer_bytes(self.tile_k)
        return GROUPS * common.staging_bytes(self.tile_k, buffer_bytes) + _MBARRIER_BYTES

    def stages(self, numbers: Format) -> int:
        return min(_MOST_STAGES, (SHARED_LIMIT - self._fixed_bytes(numbers)) // self.stage_bytes(numbers))

    def shared_bytes(self, numbers: Format) -> int:
        return self.stages(numbers) * self.stage_bytes(numbers) + self._fixed_bytes(numbers)

    @lru_cache(maxsize=1024)  # noqa: B019
    def source(self, numbers: Format, kernel: str = "im2col") -> Source:
        marks = "_pingpong" * self.pingpong + "_pairs" * (self.cluster > 1) + "_split" * (self.splits > 1)
        marks += "_pixel_major" * self.pixel_major
        return numbers.source(
            kernel,
            f"{self.pixels}x{self.tile_k}x{self.row}{marks}",
            TILE_K=self.tile_k,
            BLOCKS=self.blocks,
            ROW=self.row,
            STAGES=self.stages(numbers),
            PINGPONG=self.pingpong,
            CLUSTER=self.cluster,
            SPLIT_SUMS=int(self.splits > 1),
            PIXEL_MAJOR=self.pixel_major,
            SHARED_BYTES=self.shared_bytes(numbers),
        )


class Schedule:
    """How a tiling divides a problem."""

    def __init__(self, problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> None:
        self.channel_blocks = ceil_div(problem.c // problem.groups * problem.itemsize, tiling.row)
        self.steps = self.channel_blocks * math.prod(problem.filter)
        self.channel_tiles = problem.groups * ceil_div(problem.k // problem.groups, tiling.tile_k)
        self.plane = round_up(math.prod(problem.out_size), BLOCK_PIXELS if tiling.pixel_major else 1)
        self.tiles = ceil_div(problem.n * self.plane, tiling.pixels * tiling.cluster) * self.channel_tiles
        self.items = self.tiles * tiling.splits
        self.clusters = min(self.items, info.multiprocessors // tiling.cluster)
        # A block then meets only one tile of filters.
        even = self.clusters - self.clusters % self.channel_tiles
        if even and ceil_div(self.items, even) == ceil_div(self.items, self.clusters):
            self.clusters = even


def keeps_weights(problem: ConvProblem, tiling: Tiling, schedule: Schedule) -> bool:
    """Whether a block's tiles all take the same weights, which then stay in the stages of its first."""
    same_filters = schedule.clusters % schedule.channel_tiles == 0 and tiling.splits == tiling.cluster == 1
    return same_filters and schedule.steps <= tiling.stages(Format.of(problem, tiling.store_bytes))


def _store_widths(problem: ConvProblem, tiling: Tiling) -> list[int]:
    places, plane = tiling.blocks * BLOCK_PIXELS, math.prod(problem.out_size)
    in_runs = not tiling.pixel_major and common.can_store_runs(problem, tiling.tile_k, places, plane)
    return common.store_widths(problem) + [SECTOR] * (in_runs or common.can_store_flat(problem, tiling.tile_k))


def _fits(problem: ConvProblem, tiling: Tiling) -> bool:
    """Whether its sums fit in the registers, and its pixels in one box."""
    split_products = problem.math == "fp32"
    adds_outside = split_products or tiling.splits > 1
    sums = (tiling.blocks + split_products) * tiling.tile_k // 2
    most_sums = 128 if adds_outside else _MOST_SUMS[problem.out_itemsize]
    if problem.residual or (tiling.store_bytes == SECTOR and problem.layout == "nchw"):
        most_sums = min(most_sums, common.MOST_SUMS_WITH_RESIDUAL)
    return sums <= most_sums and tiling.pixels <= common.MOST_BOX and not (tiling.pingpong and adds_outside)


def _suits_groups(problem: ConvProblem, tiling: Tiling) -> bool:
    filters = problem.k // problem.groups
    if filters % tiling.tile_k and filters * problem.out_itemsize % CHUNK:  # a store would span two groups
        return False
    if not needs_groups_apart(problem, tiling.row):
        return True
    return can_read_groups_apart(problem) and not (tiling.pixel_major or tiling.transposed)


def can_run(problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> bool:
    """Whether it gives the right result, however slowly."""
    if tiling.blocks not in _BLOCKS or tiling.pingpong not in (0, 1) or tiling.splits not in (1, *_SPLITS):
        return False
    if problem.groups > 1 and not _suits_groups(problem, tiling):
        return False
    can_pair = tiling.tile_k >= 96 and problem.groups == 1 and tiling.splits == 1
    if tiling.cluster not in ((1, 2) if can_pair else (1,)) or tiling.store_bytes not in _store_widths(problem, tiling):
        return False
    return _fits(problem, tiling) and (tiling.splits == 1 or Schedule(problem, tiling, info).steps >= tiling.splits)


def resized(problem: ConvProblem, kernel: Tiling, info: DeviceInfo) -> Tiling | None:
    """The tiling that runs the same compiled kernel on the problem, with the splits that suit its size."""
    if kernel.splits > 1:
        schedule = Schedule(problem, kernel, info)
        rounds = {splits: ceil_div(schedule.tiles * splits, info.multiprocessors) for splits in _SPLITS}
        costs = {
            kernel._replace(splits=splits): rounds[splits] * (schedule.steps / splits + _SPLIT_STEPS + splits)
            for splits in _SPLITS
            if rounds[splits] <= 3 and schedule.steps >= 4 * splits
        }
        if not costs:
            return None
        kernel = min(costs, key=costs.__getitem__)
    return kernel if can_run(problem, kernel, info) else None


def rough_cost(problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> float:
    """Enough to tell which few tilings deserve an estimate: the busiest block's products, loads and stores."""
    schedule, outputs = Schedule(problem, tiling, info), tiling.pixels * tiling.tile_k
    step = (tiling.row + 32) * (outputs + 48 * (tiling.pixels + tiling.tile_k))
    store = outputs * (1024 if tiling.splits > 1 else 256 if tiling.pingpong else 512) * (1 + 2 / tiling.store_bytes)
    return ceil_div(schedule.items, schedule.clusters) * (schedule.steps / tiling.splits * step + store)


def tilings(
    problem: ConvProblem, info: DeviceInfo, pixel_major: int = 0, folded: int = 0, transposed: int = 0
) -> Iterator[Tiling]:
    group_bytes, group_filters = problem.c // problem.groups * problem.itemsize, problem.k // problem.groups
    rows = [row for row in common.ROWS if round_up(group_bytes, row) <= 1.34 * round_up(group_bytes, common.SLICE)][:2]
    widths = common.tile_widths(group_filters, problem)
    if group_bytes % rows[0] == 0:
        rows = rows[:1]
    elif problem.groups > 1:  # and the widest that needs no map of its own
        rows = list(dict.fromkeys([*rows, *[row for row in common.ROWS if group_bytes % row == 0][:1]]))
    for tile_k, blocks, row, pingpong in itertools.product(widths, _BLOCKS, rows, (0, 1)):
        tiling = Tiling(tile_k, blocks, row, pingpong, pixel_major=pixel_major, folded=folded, transposed=transposed)
        if not _fits(problem, tiling) or (problem.groups > 1 and not _suits_groups(problem, tiling)):
            continue
        schedule = Schedule(problem, tiling, info)
        for store_bytes in _store_widths(problem, tiling):
            if not _fits(problem, single := tiling._replace(store_bytes=store_bytes)):
                continue
            yield single
            if tile_k >= 96 and problem.groups == 1 and schedule.tiles > info.multiprocessors // 2:
                yield single._replace(cluster=2)
            for splits in _SPLITS:
                worthwhile = schedule.tiles * splits <= 3 * info.multiprocessors and schedule.steps >= 4 * splits
                if worthwhile and _fits(problem, split := single._replace(splits=splits)):
                    yield split

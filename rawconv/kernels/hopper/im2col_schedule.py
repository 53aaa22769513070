"""How a configuration of the im2col kernel shares out a problem and the shared memory."""

import math
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div, round_up
from rawconv.kernels.family import Source
from rawconv.kernels.hopper import common
from rawconv.kernels.hopper.common import BLOCK_PIXELS, CHUNK, SHARED_LIMIT, SWIZZLE_PERIOD, Format
from rawconv.problems.conv import ConvProblem

GROUPS = 2  # of warps that multiply
_MBARRIER_BYTES = 512
_MOST_STAGES = 16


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

    @property
    def pixels(self) -> int:
        return self.blocks * BLOCK_PIXELS * (1 if self.pingpong else GROUPS)

    def stage_bytes(self, numbers: Format) -> int:
        return round_up((self.pixels + self.tile_k * numbers.weight_parts) * self.row, SWIZZLE_PERIOD)

    def stages(self, numbers: Format) -> int:
        return min(
            _MOST_STAGES,
            (SHARED_LIMIT - GROUPS * common.staging_bytes(self.tile_k) - _MBARRIER_BYTES) // self.stage_bytes(numbers),
        )

    def shared_bytes(self, numbers: Format) -> int:
        return (
            self.stages(numbers) * self.stage_bytes(numbers)
            + GROUPS * common.staging_bytes(self.tile_k)
            + _MBARRIER_BYTES
        )

    def source(self, numbers: Format) -> Source:
        marks = "_pingpong" * self.pingpong + "_pairs" * (self.cluster > 1) + "_split" * (self.splits > 1)
        marks += "_pixel_major" * self.pixel_major
        return numbers.source(
            "im2col",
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
        self.channel_tiles = ceil_div(problem.k, tiling.tile_k)
        self.plane = round_up(math.prod(problem.out_size), BLOCK_PIXELS if tiling.pixel_major else 1)
        self.tiles = ceil_div(problem.n * self.plane, tiling.pixels * tiling.cluster) * self.channel_tiles
        self.items = self.tiles * tiling.splits
        self.clusters = min(self.items, info.multiprocessors // tiling.cluster)

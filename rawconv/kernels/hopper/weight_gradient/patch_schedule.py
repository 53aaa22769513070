"""How a configuration of the patch weight-gradient kernel shares out a problem, the registers and the shared memory."""

import math
from typing import NamedTuple

from rawconv.kernels.arguments import ceil_div, round_up
from rawconv.kernels.family import Source
from rawconv.kernels.hopper.common import BLOCK_PIXELS, MOST_BOX, SHARED_LIMIT, SWIZZLE_PERIOD, TARGET, WARPGROUP
from rawconv.kernels.hopper.team import WARP, batches_for, registers_for, words_in_run
from rawconv.problems.conv import ConvProblem

ROWS = (128, 64, 32, 16)
_HEADER_BYTES = 1024
_MOST_STAGES = 8
_CORNER_BYTES = 8
_LOADER_REGISTERS = {0: (40,), 32: (96, 80, 72)}  # the most that leaves enough for the sums
_OTHER_REGISTERS = 24
_TRANSPOSING_BYTES = 163 * 1024  # ordinary loads wait in L1, which gets what shared memory leaves


class Tiling(NamedTuple):
    """One configuration."""

    tile_k: int
    groups: int
    blocks: int
    row: int
    loads: int = 0  # words that a thread has in flight, where the kernel transposes its operands; else 0
    loaders: int = 1  # warpgroups
    boxes: int = 1  # of `row` bytes, in a tile's channels
    rows: int = 1  # of y, in a step
    columns: int = 1
    splits: int = 1

    @property
    def threads(self) -> int:
        return (self.groups + self.loaders) * WARPGROUP

    @property
    def tile_rows(self) -> int:
        return self.groups * self.blocks * BLOCK_PIXELS

    @property
    def channels(self) -> int:
        return self.boxes * self.row // 2

    @property
    def y_row(self) -> int:
        return 2 * math.gcd(self.tile_k, self.loads or 64)

    @property
    def y_boxes(self) -> int:
        return 2 * self.tile_k // self.y_row

    @property
    def turn_pixels(self) -> int:
        return 64 if self.blocks == 1 else 32

    @property
    def room(self) -> int:
        """The shared memory for stages."""
        return (_TRANSPOSING_BYTES if self.loads else SHARED_LIMIT) - _HEADER_BYTES

    @property
    def is_possible(self) -> bool:
        if self.groups not in (2, 3) or not self.blocks or self.row not in ROWS or self.loads not in _LOADER_REGISTERS:
            return False
        if self.loaders not in ((1, 2, 3) if self.loads else (1,)) or (
            self.loads and not 32 <= self.row <= 2 * self.loads
        ):
            return False
        return self.loader_registers > 0

    @property
    def loader_registers(self) -> int:
        """0 if there is no way to divide the registers."""
        fragments = self.turn_pixels // 4 * self.blocks
        needed = self.blocks * (self.tile_k // 2 + 1) + fragments + _OTHER_REGISTERS
        for count in _LOADER_REGISTERS[self.loads]:
            at_launch, available = registers_for(self.groups, self.loaders, count)
            if max(count, self.tile_k // 2 + 32) <= at_launch and needed <= available:
                return count
        return 0

    @property
    def spilled_registers(self) -> int:
        """ptxas plans the transposing loads for the count at launch, and spills what setmaxnreg then takes away."""
        at_launch, _ = registers_for(self.groups, self.loaders, 0)
        return min(at_launch, _LOADER_REGISTERS[self.loads][0]) - self.loader_registers

    def source(self, dtype: str) -> Source:
        shape = f"{self.groups}x{self.blocks * BLOCK_PIXELS}x{self.tile_k}_row{self.row}"
        marks = f"_transposing{self.loaders}x{self.loads}" if self.loads else ""
        defines: dict[str, int | str] = {
            "MATH": dtype,
            "TILE_K": self.tile_k,
            "GROUPS": self.groups,
            "BLOCKS": self.blocks,
            "ROW": self.row,
            "Y_ROW": self.y_row,
            "LOADS": self.loads,
            "LOADERS": self.loaders,
            "LOADER_REGISTERS": self.loader_registers,
            "TURN_PIXELS": self.turn_pixels,
            "MOST_STAGES": _MOST_STAGES,
            "HEADER_BYTES": _HEADER_BYTES,
        }
        name = f"hopper_weights_patch_{dtype}_{shape}{marks}"
        return Source(name, "hopper/weight_gradient/patch.cu", TARGET, tuple(defines.items()))


def patch_extent(deep: ConvProblem, axis: int, outputs: int) -> int:
    return (outputs - 1) * deep.stride[axis] + (deep.filter[axis] - 1) * deep.dilation[axis] + 1


class Schedule:
    """The steps of a problem in three dimensions, and the stages that hold them."""

    def __init__(self, deep: ConvProblem, tiling: Tiling) -> None:
        layers, height, width = deep.out_size
        self.tiling = tiling
        self.across, self.down = ceil_div(width, tiling.columns), ceil_div(height, tiling.rows)
        self.steps = deep.n * layers * self.down * self.across
        self.patch_rows, self.patch_columns = patch_extent(deep, 1, tiling.rows), patch_extent(deep, 2, tiling.columns)
        self.pixels = round_up(tiling.rows * tiling.columns, tiling.turn_pixels)
        self.x_box_bytes = round_up(self.patch_rows * self.patch_columns * tiling.row, SWIZZLE_PERIOD)
        self.y_box_bytes = self.pixels * tiling.y_row
        self.stage_bytes = tiling.boxes * self.x_box_bytes + tiling.y_boxes * self.y_box_bytes
        table_bytes = _CORNER_BYTES * (self.pixels + tiling.turn_pixels)
        self.stages = min(_MOST_STAGES, (tiling.room - table_bytes) // self.stage_bytes)
        self.shared_bytes = _HEADER_BYTES + self.stages * self.stage_bytes + table_bytes
        self.x_words = self.y_words = self.x_batches = self.y_batches = 1
        if tiling.loads:
            self.x_words = words_in_run(
                deep.size, self.patch_columns, tiling.columns * deep.stride[2], deep.pad_left[2]
            )
            self.y_words = words_in_run(deep.out_size, tiling.columns, tiling.columns, 0)
            self.x_batches = batches_for(self.patch_rows * self.x_words, tiling.loads, tiling.row // 2)
            self.y_batches = batches_for(tiling.rows * self.y_words, tiling.loads, tiling.y_row // 2)

    @property
    def batches(self) -> int:
        return self.tiling.boxes * self.x_batches + self.tiling.y_boxes * self.y_batches

    @property
    def loading_warps(self) -> int:
        return self.tiling.loaders * WARPGROUP // WARP

    @property
    def fits(self) -> bool:
        if self.tiling.loads:
            return self.stages >= 2 and self.stages * self.batches >= self.loading_warps
        return self.stages >= 2 and max(self.patch_rows, self.patch_columns) <= MOST_BOX

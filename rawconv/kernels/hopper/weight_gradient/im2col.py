"""The family of ptx/src/hopper/weight_gradient/im2col.cu: TMA gathers each filter tap's pixels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div, divisor, round_up
from rawconv.kernels.family import Buffers, Source
from rawconv.kernels.hopper import common
from rawconv.kernels.hopper.common import BLOCK_PIXELS, SHARED_LIMIT, SLICE, TARGET, WARPGROUP
from rawconv.kernels.hopper.gathering import can_read_planes, fits_tma, input_map
from rawconv.kernels.hopper.operands import Operands
from rawconv.kernels.hopper.weight_gradient import cost, splits
from rawconv.kernels.hopper.weight_gradient.base import GradientFamily, tile_widths, with_splits
from rawconv.kernels.hopper.weight_gradient.operands import Factors
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.runtime.tensor_maps import tensor_map

_MBARRIER_BYTES = 256
_MOST_STAGES = 16
_LEAST_STAGES = 3
_STAGE_BYTES = 52 * 1024  # the most that leaves four stages
_RUN_PIXELS = 64  # of a channels-first box
_PIXELS = (256, 128, 64, 32)
_MOST_SUMS = {1: 192, 2: 192, 3: 112}  # a thread, by the warpgroups that share the registers
_MOST_SUMS_A_WGMMA = {1: 128, 2: 128, 3: 96}  # ptxas holds one wgmma to the count of registers at launch
_TEAMS = ((1, 1), (1, 2), (2, 1), (3, 1), (2, 2), (3, 2), (2, 3), (3, 3), (2, 4))  # groups, blocks


class Tiling(NamedTuple):
    """One configuration."""

    tile_k: int
    groups: int
    blocks: int
    row: int = 128
    pixels: int = 64
    planar: int = 0  # it reads channels-first operands as they lie
    folded: int = 0
    splits: int = 1

    @property
    def threads(self) -> int:
        return (self.groups + 1) * WARPGROUP

    @property
    def tile_rows(self) -> int:
        return self.groups * self.blocks * BLOCK_PIXELS

    @property
    def box_channels(self) -> int:
        return self.row // 2

    @property
    def box_filters(self) -> int:
        return self.tile_k if self.planar else math.gcd(self.tile_k, 64)

    @property
    def runs(self) -> int:
        return self.pixels // _RUN_PIXELS if self.planar else 1

    @property
    def stage_bytes(self) -> int:
        return 2 * self.pixels * (self.tile_rows + self.tile_k)

    @property
    def stages(self) -> int:
        return min(_MOST_STAGES, (SHARED_LIMIT - _MBARRIER_BYTES) // self.stage_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + _MBARRIER_BYTES

    @property
    def is_possible(self) -> bool:
        if (self.groups, self.blocks) not in _TEAMS or self.row not in common.ROWS or self.pixels not in _PIXELS:
            return False
        sums = self.tile_k // 2
        has_registers = sums <= _MOST_SUMS_A_WGMMA[self.groups] and self.blocks * sums <= _MOST_SUMS[self.groups]
        boxes = self.runs * (self.tile_rows // self.box_channels + self.tile_k // self.box_filters)
        return has_registers and self.stages >= _LEAST_STAGES and 0 < boxes <= WARPGROUP

    def source(self, dtype: str) -> Source:
        shape = f"{self.groups}x{self.blocks * BLOCK_PIXELS}x{self.tile_k}x{self.pixels}_row{self.row}"
        defines: dict[str, int | str] = {
            "MATH": dtype,
            "TILE_K": self.tile_k,
            "GROUPS": self.groups,
            "BLOCKS": self.blocks,
            "ROW": self.row,
            "PIXELS": self.pixels,
            "PLANAR": self.planar,
            "STAGES": self.stages,
            "WIDE": 0,
            "CLUSTER": 1,
            "SHARED_BYTES": self.shared_bytes,
        }
        name = f"hopper_weights_im2col_{dtype}_{shape}{'_planar' * self.planar}"
        return Source(name, "hopper/weight_gradient/im2col.cu", TARGET, tuple(defines.items()))


_SHIPPED = (
    Tiling(tile_k=256, groups=2, blocks=1),
    Tiling(tile_k=192, groups=3, blocks=1),
    Tiling(tile_k=128, groups=3, blocks=1),
    Tiling(tile_k=128, groups=2, blocks=1),
    Tiling(tile_k=128, groups=1, blocks=1, pixels=128),
    Tiling(tile_k=64, groups=3, blocks=1),
    Tiling(tile_k=64, groups=1, blocks=1, pixels=128),
    Tiling(tile_k=32, groups=2, blocks=1, row=64, pixels=128),
    Tiling(tile_k=128, groups=2, blocks=1, planar=1),
    Tiling(tile_k=64, groups=1, blocks=1, pixels=128, planar=1),
    Tiling(tile_k=64, groups=1, blocks=2, pixels=128),
    Tiling(tile_k=64, groups=3, blocks=3, pixels=32),
    Tiling(tile_k=64, groups=1, blocks=1, row=32, pixels=128),
    Tiling(tile_k=96, groups=1, blocks=2, planar=1),
)


def _ways_in(problem: ConvProblem) -> dict[tuple[int, int], Factors]:
    """The factors for each possible (planar, folded)."""
    ways = {(0, 0): Factors.from_forward(Operands.channels_last(problem))}
    if can_read_planes(problem):
        ways = {(1, 0): Factors.as_they_lie(problem)}
    folded = Operands.folded(problem)
    # Channels that folding pads would have no place in the gradient.
    if folded and math.prod(folded.problem.w_shape) == math.prod(problem.w_shape):
        ways[0, 1] = Factors.from_forward(folded)
    return {way: factors for way, factors in ways.items() if fits_tma(factors.problem)}


def _tap_chunks(problem: ConvProblem, tiling: Tiling) -> int:
    return ceil_div(problem.c // problem.groups, tiling.box_channels)


def _image_steps(problem: ConvProblem, tiling: Tiling) -> int:
    return ceil_div(math.prod(problem.out_size), tiling.pixels)


def _work(problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> cost.Work:
    chunks = _tap_chunks(problem, tiling) * math.prod(problem.filter)
    row_tiles = ceil_div(chunks * tiling.box_channels, tiling.tile_rows)
    if tiling.planar:
        steps = problem.n * _image_steps(problem, tiling)
    else:
        steps = ceil_div(common.output_pixels(problem), tiling.pixels)
    x_boxes = ceil_div(chunks, row_tiles)
    loaded_bytes = 2 * tiling.pixels * (x_boxes * tiling.box_channels + tiling.tile_k)
    boxes = tiling.runs * (x_boxes + tiling.tile_k // tiling.box_filters)
    return cost.Work(
        splits.Division(problem, row_tiles, tiling.tile_k, steps, tiling.splits),
        info.multiprocessors,
        tiling.tile_rows,
        tiling.pixels,
        tiling.stages,
        loaded_bytes,
        tma_rows=loaded_bytes / (2 * _RUN_PIXELS) if tiling.planar else boxes * tiling.pixels,
        tma_boxes=boxes,
    )


def _unsplit_tilings(problem: ConvProblem, planar: int, folded: int) -> Iterator[Tiling]:
    channel_bytes, taps = 2 * problem.c // problem.groups, math.prod(problem.filter)
    rows = [row for row in common.ROWS if round_up(channel_bytes, row) <= 1.34 * round_up(channel_bytes, SLICE)][:2]
    rows = rows[:1] if channel_bytes % rows[0] == 0 else rows
    for tile_k, team, row in itertools.product(tile_widths(problem.k // problem.groups), _TEAMS, rows):
        tiling = Tiling(tile_k, *team, row, planar=planar, folded=folded)
        if tiling.tile_rows > 2 * round_up(taps * channel_bytes // 2, BLOCK_PIXELS) - BLOCK_PIXELS:
            continue
        fitting = (pixels for pixels in _PIXELS if tiling._replace(pixels=pixels).stage_bytes <= _STAGE_BYTES)
        tiling = tiling._replace(pixels=max(next(fitting, _PIXELS[-1]), _RUN_PIXELS * planar))
        if tiling.is_possible:
            yield tiling
    yield from _in_way(_SHIPPED, planar, folded)


def _in_way(tilings: Sequence[Tiling], planar: int, folded: int) -> Iterator[Tiling]:
    return (tiling._replace(folded=folded, splits=1) for tiling in tilings if tiling.planar == planar)


def shape_fields(problem: ConvProblem, division: splits.Division, box_channels: int, pixels: int) -> dict[str, Any]:
    """The `Im2colGradientShape` struct."""
    tap_chunks = ceil_div(problem.c // problem.groups, box_channels)
    return {
        "axis": common.axes(problem),
        "rank": 0 if common.is_pointwise(problem) else problem.dims,
        "division": division.fields(),
        "tap_chunks": divisor(tap_chunks),
        "chunks": tap_chunks * math.prod(problem.filter),
        "image_steps": divisor(ceil_div(math.prod(problem.out_size), pixels)),
    }


class Im2colGradient(GradientFamily[Tiling]):
    name = "hopper_weights_im2col"
    tiling_type = Tiling
    shipped_tilings = _SHIPPED
    shape_struct = "Im2colGradientShape"

    def tilings(
        self, problem: ConvProblem, info: DeviceInfo, only: Sequence[Tiling] | None = None
    ) -> Iterator[tuple[Tiling, Factors, cost.Work]]:
        for way, factors in _ways_in(problem).items():
            wholes = _unsplit_tilings(factors.problem, *way) if only is None else _in_way(only, *way)
            for whole in dict.fromkeys(wholes):
                yield from with_splits(whole, factors, _work(factors.problem, whole, info))

    def scheduled(self, problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> tuple[Factors, cost.Work] | None:
        factors = _ways_in(problem).get((tiling.planar, tiling.folded))
        return (factors, _work(factors.problem, tiling, info)) if factors and tiling.is_possible else None

    def shared_bytes(self, factors: Factors, tiling: Tiling) -> int:
        return tiling.shared_bytes

    def arguments(
        self, factors: Factors, tiling: Tiling, work: cost.Work, device: Device, buffers: Buffers
    ) -> tuple[Any, Any, dict[str, Any]]:
        problem = factors.problem
        shape = shape_fields(problem, work.division, tiling.box_channels, tiling.pixels)
        if tiling.planar:

            def planes(address: int, channels: int, box_channels: int) -> Any:
                array = DeviceArray.at(device, address, (problem.n, channels, math.prod(problem.size)), problem.dtype)
                return tensor_map(array, (1, box_channels, _RUN_PIXELS), swizzle=2 * _RUN_PIXELS)

            return planes(buffers.x, problem.c, tiling.box_channels), planes(buffers.y, problem.k, tiling.tile_k), shape
        pixels = factors.y_array(device, buffers, 1, common.output_pixels(problem))
        y = tensor_map(pixels, (1, tiling.pixels, tiling.box_filters), swizzle=2 * tiling.box_filters)
        return input_map(factors, device, buffers, tiling.pixels, tiling.row), y, shape

    def prebuilt(self) -> Sequence[Source]:
        return [splits.SUM, *(tiling.source(dtype) for tiling in _SHIPPED for dtype in ("fp16", "bf16"))]

"""The family of ptx/src/hopper/patch.cu: each input pixel comes into shared memory once for all filter taps."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import divisor
from rawconv.kernels.family import Source
from rawconv.kernels.hopper import common, cost, shipped
from rawconv.kernels.hopper.common import BLOCK_PIXELS, CHUNK, SECTOR, Format
from rawconv.kernels.hopper.patch import shapes
from rawconv.kernels.hopper.patch.schedule import Schedule, can_stagger, schedule_for, source_for, spare_registers
from rawconv.kernels.hopper.team import Team, Tiling
from rawconv.kernels.hopper.team_family import TeamFamily
from rawconv.problems.conv import ConvProblem

_ENOUGH_WEIGHT_SLOTS = 4
_BLOCKS = (1, 2, 4)
_MASK_BITS = 31  # one for each tap of each axis


def _store_widths(deep: ConvProblem, tiling: Tiling, patch: shapes.PatchShape) -> list[int]:
    widths = common.store_widths(deep) if patch.flat else common.store_widths(deep, patch.columns, deep.out_size[2])
    pitch = math.prod(deep.out_size) if patch.flat else patch.columns
    return widths + [SECTOR] * common.can_store_runs(deep, tiling.tile_k, tiling.blocks * BLOCK_PIXELS, pitch)


def _swizzle(deep: ConvProblem, tiling: Tiling) -> dict[str, int]:
    """For a transposed patch: TMA's, or at an even stride one that suits every other pixel."""
    if deep.stride[2] % 2:
        return {"swizzle_shift": 3, "swizzle_mask": tiling.row - CHUNK, "reversed_lanes": 4}
    return {"swizzle_shift": 4 if tiling.row == 128 else 3, "swizzle_mask": 128 - CHUNK, "reversed_lanes": 0}


class PatchFamily(TeamFamily[Schedule]):
    name = "hopper_patch"
    shape_struct = "PatchShape"
    shipped_tilings = shipped.PATCH

    def limit(self, problem: ConvProblem) -> str | None:
        if problem.groups > 1:
            return "it takes no groups"
        if sum(problem.as_3d().filter) > _MASK_BITS:
            return f"the filter's extents add up to more than {_MASK_BITS}"
        return None

    def deepened(self, problem: ConvProblem) -> ConvProblem:
        return problem.as_3d()

    def tilings(
        self, deep: ConvProblem, team: Team, info: DeviceInfo, only: Tiling | None = None
    ) -> Iterator[tuple[Tiling, Schedule]]:
        widths, rows = ([only.tile_k], [only.row]) if only else (common.tile_widths(deep.k, deep), team.rows(deep))
        for blocks in [only.blocks] if only else _BLOCKS:
            patches = list(shapes.shapes(deep, team.groups * blocks * BLOCK_PIXELS))
            for tile_k, row in itertools.product(widths, rows):
                if spare_registers(Tiling(tile_k, blocks, row, *team), deep.math == "fp32") < 0:
                    continue
                for patch in patches:
                    for shared_kib in team.shared_kibs(info):
                        tiling = Tiling(
                            tile_k, blocks, row, *team, CHUNK, 0 if patch.flat else patch.columns, shared_kib
                        )
                        if schedule := schedule_for(deep, tiling, patch, info):
                            for store_bytes in _store_widths(deep, tiling, patch):
                                if only is None or store_bytes == only.store_bytes:
                                    yield tiling._replace(store_bytes=store_bytes), schedule
                            never_resident = schedule.steps * tile_k * row > info.max_shared // 2
                            if schedule.resident or (never_resident and schedule.weight_slots >= _ENOUGH_WEIGHT_SLOTS):
                                break

    def schedule(self, deep: ConvProblem, tiling: Tiling, info: DeviceInfo) -> Schedule | None:
        if tiling.blocks not in _BLOCKS or not 0 <= tiling.columns <= tiling.pixels:
            return None
        patch = shapes.shape_with(deep, tiling.pixels, tiling.columns)
        if patch is None or tiling.store_bytes not in _store_widths(deep, tiling, patch):
            return None
        return schedule_for(deep, tiling, patch, info) if spare_registers(tiling, deep.math == "fp32") >= 0 else None

    def source(self, tiling: Tiling, numbers: Format) -> Source:
        return source_for(tiling, numbers)

    def input_view(self, deep: ConvProblem, schedule: Schedule) -> tuple[tuple[int, ...], tuple[int, ...]]:
        pixels = deep.n * math.prod(deep.size)
        width = pixels if schedule.patch.flat else deep.size[2]
        return (pixels // width, width), (schedule.patch.runs, schedule.patch.piece)

    def work(self, deep: ConvProblem, tiling: Tiling, schedule: Schedule) -> cost.Work:
        patch, stages = schedule.patch, schedule.channel_blocks * deep.filter[0]
        return cost.Work(
            kernel="patch",
            tiles=schedule.tiles,
            blocks=schedule.grid,
            tile_pixels=tiling.pixels,
            tile_k=tiling.tile_k,
            row=tiling.row,
            steps=schedule.steps,
            input_rows=stages * patch.runs * patch.run_length,
            resident=schedule.resident,
            staggered=can_stagger(deep, schedule),
            groups=tiling.groups,
            stages=schedule.stages,
            stages_a_tile=stages,
            loads=tiling.loads,
            batches=stages * schedule.batches,
            shared_bytes=schedule.shared_bytes,
            load_run=patch.run_length,
            store_run=0 if patch.flat else patch.columns,
            spare_registers=spare_registers(tiling, deep.math == "fp32"),
        )

    def shape(self, deep: ConvProblem, tiling: Tiling, schedule: Schedule) -> dict[str, Any]:
        patch = schedule.patch
        return {
            "axis": common.axes(deep),
            "tiles": schedule.tiles,
            "channel_tiles": divisor(schedule.channel_tiles),
            "flat": int(patch.flat),
            "rows": patch.rows,
            "columns": divisor(patch.columns),
            "tiles_across": divisor(patch.tiles_across),
            "tiles_down": divisor(patch.tiles_down),
            "channel_blocks": schedule.channel_blocks,
            "pitch": deep.size[-1] if patch.flat else patch.run_length,
            "runs": patch.runs,
            "run_length": patch.run_length,
            "stages": schedule.stages,
            "stage_bytes": schedule.stage_bytes,
            "weight_slots": schedule.weight_slots,
            "resident": int(schedule.resident),
            "staggered": int(can_stagger(deep, schedule)),
            "piece": patch.piece,
            **_swizzle(deep, tiling),
        }

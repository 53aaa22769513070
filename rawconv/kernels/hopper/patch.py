"""The family of ptx/src/hopper/patch.cu: each input pixel comes into shared memory once for all filter taps."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.kernels import sources
from rawconv.kernels.arguments import divisor
from rawconv.kernels.family import Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.hopper import common, cost, patch_shapes, shipped
from rawconv.kernels.hopper.common import BLOCK_PIXELS, CHUNK, Format
from rawconv.kernels.hopper.patch_schedule import Schedule, Tiling, can_stagger, schedule_for
from rawconv.kernels.hopper.team import Team, can_run, planar_input, teams
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device
from rawconv.runtime.tensor_maps import tensor_map

_ENOUGH_WEIGHT_SLOTS = 4
_BLOCKS = (1, 2, 4)
_MASK_BITS = 31  # one for each tap of each axis
_PARAMETERS = "CUtensorMap x, CUtensorMap w, PatchShape shape, Output output"


def _store_widths(deep: ConvProblem, patch: patch_shapes.PatchShape) -> list[int]:
    return common.store_widths(deep) if patch.flat else common.store_widths(deep, patch.columns, deep.out_size[2])


def _tilings(deep: ConvProblem, team: Team, info: DeviceInfo) -> Iterator[tuple[Tiling, Schedule]]:
    widths = common.tile_widths(deep.k, deep)
    for blocks in _BLOCKS:
        patches = list(patch_shapes.shapes(deep, team.groups * blocks * BLOCK_PIXELS))
        for tile_k, row in itertools.product(widths, team.rows(deep)):
            if not Tiling(tile_k, blocks, row, *team).fits_in_registers(deep.math == "fp32"):
                continue
            for patch in patches:
                for shared_kib in team.shared_kibs(info):
                    tiling = Tiling(tile_k, blocks, row, *team, CHUNK, 0 if patch.flat else patch.columns, shared_kib)
                    if schedule := schedule_for(deep, tiling, patch, info):
                        for store_bytes in _store_widths(deep, patch):
                            yield tiling._replace(store_bytes=store_bytes), schedule
                        never_resident = schedule.steps * tile_k * row > info.max_shared // 2
                        if schedule.resident or (never_resident and schedule.weight_slots >= _ENOUGH_WEIGHT_SLOTS):
                            break


def _work(deep: ConvProblem, tiling: Tiling, schedule: Schedule) -> cost.Work:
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
        store_run=patch.columns,
    )


def _swizzle(deep: ConvProblem, tiling: Tiling) -> dict[str, int]:
    """For a transposed patch: the copy engine's, or at an even stride one that suits every other pixel."""
    if deep.stride[2] % 2:
        return {"swizzle_shift": 3, "swizzle_mask": tiling.row - CHUNK, "reversed_lanes": 4}
    return {"swizzle_shift": 4 if tiling.row == 128 else 3, "swizzle_mask": 128 - CHUNK, "reversed_lanes": 0}


def _shape(problem: ConvProblem, tiling: Tiling, schedule: Schedule) -> dict[str, Any]:
    """The `PatchShape` struct, but for its input."""
    patch = schedule.patch
    return {
        "axis": common.axes(problem),
        "tiles": schedule.tiles,
        "channel_tiles": divisor(schedule.channel_tiles),
        "flat": int(patch.flat),
        "rows": patch.rows,
        "columns": divisor(patch.columns),
        "tiles_across": divisor(patch.tiles_across),
        "tiles_down": divisor(patch.tiles_down),
        "channel_blocks": schedule.channel_blocks,
        "pitch": problem.size[-1] if patch.flat else patch.run_length,
        "runs": patch.runs,
        "run_length": patch.run_length,
        "stages": schedule.stages,
        "stage_bytes": schedule.stage_bytes,
        "weight_slots": schedule.weight_slots,
        "resident": int(schedule.resident),
        "staggered": int(can_stagger(problem, schedule)),
        "piece": patch.piece,
        **_swizzle(problem, tiling),
    }


class PatchFamily(Family[ConvProblem]):
    name = "hopper_patch"
    algorithm = "implicit_gemm"
    problem_type = ConvProblem

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if reason := common.refusal(problem, info):
            return reason
        if problem.groups > 1:
            return "it takes no groups"
        if sum(problem.as_3d().filter) > _MASK_BITS:
            return f"the filter's extents add up to more than {_MASK_BITS}"
        if not any(next(_tilings(team.operands(problem).problem.as_3d(), team, info), None) for team in teams(problem)):
            return "the input under a tile does not fit in shared memory"
        return None

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        found = []
        for team in teams(problem):
            operands = team.operands(problem)
            deep = operands.problem.as_3d()
            for tiling, schedule in _tilings(deep, team, info):
                found.append(cost.candidate(tiling, operands, _work(deep, tiling, schedule)))
        return cost.best_first(found)

    def configured(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Candidate | None:
        tiling = common.tiling_of(Tiling, config, problem)
        if tiling is None or not can_run(problem, tiling.team, tiling.row, tiling.shared_kib, info):
            return None
        if tiling.blocks not in _BLOCKS or not 0 <= tiling.columns <= tiling.pixels:
            return None
        operands = tiling.team.operands(problem)
        deep = operands.problem.as_3d()
        patch = patch_shapes.shape_with(deep, tiling.pixels, tiling.columns)
        if patch is None or tiling.store_bytes not in _store_widths(deep, patch):
            return None
        schedule = schedule_for(deep, tiling, patch, info) if tiling.fits_in_registers(deep.math == "fp32") else None
        return cost.candidate(tiling, operands, _work(deep, tiling, schedule)) if schedule else None

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        tiling = Tiling(**{name: int(value) for name, value in config.items()})
        operands = tiling.team.operands(problem)
        deep = operands.problem.as_3d()
        patch = patch_shapes.shape_with(deep, tiling.pixels, tiling.columns)
        schedule = schedule_for(deep, tiling, patch, device.info) if patch else None
        if patch is None or schedule is None:
            raise ProblemError(f"{self.name} cannot run {problem.label} with {dict(config)}: the patch does not fit")
        source = tiling.source(Format.of(problem, tiling.store_bytes))
        kernel = sources.load(device, source, common.prototype(_PARAMETERS))
        launcher = kernel.launcher(schedule.grid, tiling.team.threads, schedule.shared_bytes, overlap=True)
        repacker = operands.launcher(device)
        shape = _shape(deep, tiling, schedule)
        pixels = deep.n * math.prod(deep.size)
        width = pixels if patch.flat else deep.size[2]

        def bind(buffers: Buffers) -> Sequence[Step]:
            x = w = operands.weight_map(device, buffers, tiling.tile_k, tiling.row)
            if not tiling.loads:  # else the kernel leaves its first map unused
                rows = operands.input_array(device, buffers, pixels // width, width)
                box = (patch.runs, patch.piece, tiling.row // problem.itemsize)
                x = tensor_map(rows, box, swizzle=tiling.row, tf32=problem.math == "tf32")
            planar = planar_input(deep, buffers.x, schedule.run_words, schedule.batches)
            main = Step(launcher, (x, w, shape | {"planar": planar}, common.output(problem, buffers)))
            return [*operands.steps(repacker, buffers), main]

        return Program(source.name, bind, operands.workspace_size)

    def prebuilt(self) -> Sequence[Source]:
        return [Tiling(*tile).source(numbers) for numbers, tile in shipped.rows(shipped.PATCH)]

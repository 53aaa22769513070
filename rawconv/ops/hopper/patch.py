"""The family of ptx/src/hopper/patch.cu: each input pixel comes into shared memory once for all filter taps."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.ops import sources
from rawconv.ops.arguments import ceil_div, divisor, pointer
from rawconv.ops.family import Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.ops.hopper import common, cost, patch_shapes, shipped
from rawconv.ops.hopper.common import BLOCK_PIXELS, CHUNK, SLICE, Format
from rawconv.ops.hopper.operands import Operands
from rawconv.ops.hopper.patch_schedule import Schedule, Tiling, can_stagger, schedule_for
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device
from rawconv.runtime.tensor_maps import tensor_map

_MASK_BITS = 31  # one for each tap of each axis
_PARAMETERS = "CUtensorMap x, CUtensorMap w, PatchShape shape, Output output"


def _rows(deep: ConvProblem, loads: int) -> list[int]:
    channel_bytes = deep.c * deep.itemsize
    if loads:
        return [row for row in common.ROWS if channel_bytes % row == 0 and row <= loads * deep.itemsize][:2]
    return [row for row in common.ROWS if common.round_up(channel_bytes, row) == common.round_up(channel_bytes, SLICE)][
        :2
    ]


def _tilings(operands: Operands, transposing: bool, info: DeviceInfo) -> Iterator[tuple[Tiling, Schedule]]:
    deep = operands.problem.as_3d()
    teams = [(2, 32), (2, 64)] if transposing else [(2, 0), (3, 0), (4, 0)]
    widths = common.tile_widths(deep.k, deep)
    for (groups, loads), blocks in itertools.product(teams, (1, 2, 4)):
        patches = list(patch_shapes.shapes(deep, groups * blocks * BLOCK_PIXELS))
        for tile_k, row, patch in itertools.product(widths, _rows(deep, loads), patches):
            tiling = Tiling(tile_k, blocks, row, groups, loads, columns=0 if patch.flat else patch.columns)
            if not tiling.fits_in_registers(deep.math == "fp32") or not (
                schedule := schedule_for(deep, tiling, patch, info)
            ):
                continue
            staggered = int(can_stagger(deep, schedule) and schedule.tiles > 2 * schedule.grid)
            for store_bytes in common.store_widths(deep, *(() if patch.flat else (patch.columns, deep.out_size[2]))):
                yield tiling._replace(store_bytes=store_bytes, staggered=staggered), schedule


def _ways_in(problem: ConvProblem) -> Iterator[tuple[Operands, bool]]:
    """The operands, and whether the kernel transposes the input itself."""
    yield Operands.channels_last(problem), False
    if problem.layout == "nchw" and problem.itemsize > 1 and math.prod(problem.size) * problem.itemsize < 2**31:
        yield Operands.planar(problem), True


def _work(problem: ConvProblem, tiling: Tiling, schedule: Schedule, numbers: Format, info: DeviceInfo) -> cost.Work:
    patches = schedule.steps // math.prod(problem.filter[-2:])
    patch_rows = patches * schedule.patch.runs * schedule.patch.run_length
    weight_rows = schedule.steps * tiling.tile_k * numbers.weight_parts
    return cost.Work(
        tiles=schedule.tiles,
        multiprocessors=info.multiprocessors,
        tile_pixels=tiling.pixels,
        tile_k=tiling.tile_k,
        row=tiling.row,
        steps=schedule.steps,
        copied_rows=(0 if tiling.loads else patch_rows)
        + weight_rows / (schedule.tiles / schedule.grid if schedule.resident else 1),
        overlapped=bool(tiling.staggered),
        depth=schedule.stages,
        gathered=True,
        groups=tiling.groups,
        column_stride=problem.stride[-1],
        transposed_rows=patch_rows if tiling.loads else 0,
        batches=patches * schedule.batches if tiling.loads else 0,
        loads=tiling.loads,
        store_run=schedule.patch.columns,
    )


def _shape(problem: ConvProblem, tiling: Tiling, schedule: Schedule) -> dict[str, Any]:
    """The `PatchShape` struct, but for its pointer."""
    patch, plane = schedule.patch, math.prod(problem.size)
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
        "staggered": int(tiling.staggered and can_stagger(problem.as_3d(), schedule)),
        "piece": patch.piece,
        "images": problem.n,
        "channels": problem.c,
        "plane": divisor(plane),
        "plane_words": divisor(ceil_div(plane * problem.itemsize, 4)),
        "run_words": divisor(schedule.run_words),
        "batches": schedule.batches,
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
        if not any(next(_tilings(operands, transposing, info), None) for operands, transposing in _ways_in(problem)):
            return "the input under a tile does not fit in shared memory"
        return None

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        found = []
        for operands, transposing in _ways_in(problem):
            for tiling, schedule in _tilings(operands, transposing, info):
                numbers = Format.of(problem, tiling.store_bytes)
                work = _work(operands.problem, tiling, schedule, numbers, info)
                estimate = cost.estimate_us(problem, operands, numbers, work)
                found.append(Candidate(tiling._asdict(), estimate, (*operands.sources, tiling.source(numbers)), CHUNK))
        return sorted(found, key=lambda candidate: candidate.estimate_us)

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        tiling = Tiling(**{name: int(value) for name, value in config.items()})
        operands = Operands.planar(problem) if tiling.loads else Operands.channels_last(problem)
        remaining, numbers = operands.problem, Format.of(problem, tiling.store_bytes)
        deep = remaining.as_3d()
        patch = patch_shapes.shape_with(deep, tiling.pixels, tiling.columns)
        schedule = schedule_for(deep, tiling, patch, device.info) if patch else None
        if patch is None or schedule is None:
            raise ProblemError(f"{self.name} cannot run {problem.label} with {dict(config)}: the patch does not fit")
        source = tiling.source(numbers)
        kernel = sources.load(device, source, common.prototype(_PARAMETERS))
        launcher = kernel.launcher(schedule.grid, tiling.threads, schedule.shared_bytes, overlap=True)
        repacker = operands.launcher(device)
        shape = _shape(remaining, tiling, schedule)
        pixels = deep.n * math.prod(deep.size)
        width = pixels if patch.flat else deep.size[2]

        def bind(buffers: Buffers) -> Sequence[Step]:
            x = w = operands.weight_map(device, buffers, tiling.tile_k, tiling.row)
            if not tiling.loads:  # else the kernel leaves its first map unused
                rows = operands.input_array(device, buffers, pixels // width, width)
                box = (patch.runs, patch.piece, tiling.row // problem.itemsize)
                x = tensor_map(rows, box, swizzle=tiling.row, tf32=problem.math == "tf32")
            main = Step(launcher, (x, w, shape | {"x": pointer(buffers.x)}, common.output(problem, buffers)))
            return [*operands.steps(repacker, buffers), main]

        return Program(source.name, bind, operands.workspace_size)

    def prebuilt(self) -> Sequence[Source]:
        return [Tiling(*tile).source(numbers) for numbers, tile in shipped.patch()]

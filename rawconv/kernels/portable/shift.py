"""Shift convolution as one kernel, on NVIDIA from sm_80 and on AMD."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import sources
from rawconv.kernels.arguments import ceil_div, divisor, plain_epilogue, pointer
from rawconv.kernels.family import Buffers, Program, Source, Step
from rawconv.kernels.portable import layouts, targets, tiles
from rawconv.kernels.portable.layouts import ALIGNED, MOST_ROWS, WIDE_STORE, Fields
from rawconv.kernels.portable.tiled_family import TiledFamily, Tiling
from rawconv.kernels.portable.tiles import Tile
from rawconv.problems.shift import ShiftProblem
from rawconv.runtime.device import Device

_PARAMETERS = "const void* x, const void* w, void* y, ShiftShape shape, Epilogue epilogue, const int* shifts"


def rows_of(problem: ShiftProblem) -> int:
    return math.prod(problem.size) * problem.n


def clipped_shifts(problem: ShiftProblem) -> npt.NDArray[np.int64]:
    """An (h, w) pair for each channel. A shift past the image reads what a shift by its size does: nothing."""
    limits = np.array(problem.size, np.int64)
    shifts = np.column_stack([problem.shift_h, problem.shift_w])
    return np.asarray(np.clip(shifts, -limits, limits), np.int64)


def planes(problem: ShiftProblem, address: int) -> Fields:
    """A `Planes`."""
    height, width = problem.size
    margin_h, margin_w = problem.margin if problem.border == "unshifted" else (0, 0)
    return {
        "batch": divisor(problem.n),
        "width": divisor(width),
        "height": height,
        "margin_h": min(margin_h, height),
        "margin_w": min(margin_w, width),
        "access": layouts.access(address, problem.itemsize, run=1, pitches=(), row_run=problem.n, rows_nearer=True),
    }


class Shift(TiledFamily[ShiftProblem]):
    name = "portable_shift"
    problem_type = ShiftProblem
    nvidia_tiles = (tiles.SQUARE,)

    def refusal(self, problem: ShiftProblem, info: DeviceInfo) -> str | None:
        if max(rows_of(problem), problem.c, problem.k) > MOST_ROWS:
            return f"H * W * N is {rows_of(problem)}, C {problem.c} and K {problem.k}; the limit of each is {MOST_ROWS}"
        if max(_blocks(problem, tile) for tile in tiles.TILES) > targets.most_blocks(info):
            return "its output needs more blocks than one grid has"
        return targets.device_refusal(info, needs_matrix_units=True)

    def can_split(self, problem: ShiftProblem) -> bool:
        return False

    def blocks(self, problem: ShiftProblem, info: DeviceInfo, tile: Tile) -> int:
        return _blocks(problem, tile)

    def loads(self, problem: ShiftProblem, info: DeviceInfo) -> tuple[Fields, Fields]:
        shape = _shape(problem, tiles.SQUARE, ALIGNED)
        return shape["planes"]["access"], shape["filter"]["access"]

    def kernel_sources(self, problem: ShiftProblem, info: DeviceInfo, tiling: Tiling) -> tuple[Source, ...]:
        prelude = ""
        if tiling.specialize:
            prelude = targets.sizes_prelude([_shape(problem, tiling.tile, ALIGNED)], problem)
        return (tiles.tile_source("shift", problem.math, tiling.tile, targets.target_of(info), prelude),)

    def program(self, problem: ShiftProblem, device: Device, tiling: Tiling) -> Program:
        tile, (source,) = tiling.tile, self.kernel_sources(problem, device.info, tiling)
        kernel = sources.load(device, source, targets.prototype(_PARAMETERS))
        launcher = kernel.launcher(
            _blocks(problem, tile), targets.THREADS, shared=tiles.dynamic_shared(tile, device.info)
        )
        shifts = device.array(clipped_shifts(problem).astype(np.int32))

        def bind(buffers: Buffers) -> list[Step]:
            tensors = pointer(buffers.x), pointer(buffers.w), pointer(buffers.y)
            shape, epilogue = _shape(problem, tile, buffers), plain_epilogue(problem.out_dtype)
            return [Step(launcher, (*tensors, shape, epilogue, pointer(shifts.address)))]

        return Program(source.name, bind)

    def prebuilt(self) -> Sequence[Source]:
        return tiles.shipped_sources("shift", ("fp16", "bf16", "fp32"), self.nvidia_tiles)


def _blocks(problem: ShiftProblem, tile: Tile) -> int:
    return ceil_div(rows_of(problem), tile.rows) * ceil_div(problem.k, tile.columns)


def _shape(problem: ShiftProblem, tile: Tile, buffers: Buffers) -> Fields:
    rows = rows_of(problem)
    w_loads = layouts.access(buffers.w, problem.itemsize, run=1, pitches=(), row_run=problem.k, rows_nearer=True)
    return {
        "product": layouts.product(rows, problem.k, problem.c, 1, ceil_div(problem.k, tile.columns)),
        "planes": planes(problem, buffers.x),
        "filter": {"row_pitch": 1, "run_pitch": problem.k, "run": divisor(1), "access": w_loads},
        "output": {
            "image_pitch": 0,
            "pixel_pitch": 1,
            "outer_pitch": rows,
            "pixels": divisor(rows),
            "inner": divisor(1),
            "along_rows": 1,
            "wide": int(math.gcd(buffers.y // problem.out_itemsize, rows) % WIDE_STORE == 0),
        },
    }

"""The weight gradient of tf32 and fp32: ptx/src/hopper/weight_gradient/im2col.cu with wide_products.cuh."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.family import Buffers, Source
from rawconv.kernels.hopper import common
from rawconv.kernels.hopper.common import BLOCK_PIXELS, SHARED_LIMIT, TARGET, WARPGROUP
from rawconv.kernels.hopper.gathering import fits_tma, input_map
from rawconv.kernels.hopper.operands import Operands, Repack
from rawconv.kernels.hopper.weight_gradient import cost, splits
from rawconv.kernels.hopper.weight_gradient.base import GradientFamily, tile_widths, with_splits
from rawconv.kernels.hopper.weight_gradient.im2col import shape_fields
from rawconv.kernels.hopper.weight_gradient.operands import Factors
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.runtime.tensor_maps import tensor_map

_ROW = 128  # bytes: a box's channels of x, and a step's pixels of y
_PIXELS = _BOX_CHANNELS = _ROW // 4
_MBARRIER_BYTES = 256
_MOST_STAGES = 16
_WIDEST = {("tf32", 2): 256, ("tf32", 3): 192, ("fp32", 2): 128, ("fp32", 3): 64}  # that the registers hold


def _y_parts(math: str) -> int:
    """fp32 comes as a high and a low tf32 tensor."""
    return 2 if math == "fp32" else 1


class Tiling(NamedTuple):
    """One configuration."""

    tile_k: int
    groups: int
    splits: int = 1

    @property
    def threads(self) -> int:
        return (self.groups + 1) * WARPGROUP

    @property
    def tile_rows(self) -> int:
        return self.groups * BLOCK_PIXELS

    def stage_bytes(self, math: str) -> int:
        return _ROW * (self.tile_rows + _y_parts(math) * self.tile_k)

    def stages(self, math: str) -> int:
        return min(_MOST_STAGES, (SHARED_LIMIT - _MBARRIER_BYTES) // self.stage_bytes(math))

    def shared_bytes(self, math: str) -> int:
        return self.stages(math) * self.stage_bytes(math) + _MBARRIER_BYTES

    def is_possible(self, math: str) -> bool:
        return self.tile_k <= _WIDEST.get((math, self.groups), 0)

    def source(self, dtype: str) -> Source:
        defines: dict[str, int | str] = {
            "MATH": dtype,
            "TILE_K": self.tile_k,
            "GROUPS": self.groups,
            "BLOCKS": 1,
            "ROW": _ROW,
            "PIXELS": _PIXELS,
            "PLANAR": 0,
            "STAGES": self.stages(dtype),
            "WIDE": 1,
            "CLUSTER": 1,
            "SHARED_BYTES": self.shared_bytes(dtype),
        }
        name = f"hopper_weights_wide_{dtype}_{self.groups}x{BLOCK_PIXELS}x{self.tile_k}"
        return Source(name, "hopper/weight_gradient/im2col.cu", TARGET, tuple(defines.items()))


_SHIPPED = (Tiling(tile_k=256, groups=2), Tiling(tile_k=128, groups=2), Tiling(tile_k=64, groups=3))


def _factors(problem: ConvProblem) -> Factors | None:
    """x channels-last, and y as a row of all the pixels for each filter."""
    plane, pixels = math.prod(problem.out_size), common.output_pixels(problem)
    y = Repack(1, (problem.k,), pixels, 0, (1,), problem.k, problem.itemsize, True, problem.math == "fp32")
    if problem.layout == "nchw":
        y = y._replace(strides=(plane,), channel_stride=1, run=plane, run_stride=problem.k * plane)
    forward = Operands.channels_last(problem)
    return Factors(forward.problem, forward.input, y) if fits_tma(forward.problem) else None


def _work(problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> cost.Work:
    chunks = ceil_div(problem.c // problem.groups, _BOX_CHANNELS) * math.prod(problem.filter)
    row_tiles, parts = ceil_div(chunks * _BOX_CHANNELS, tiling.tile_rows), _y_parts(problem.math)
    steps, x_boxes = ceil_div(common.output_pixels(problem), _PIXELS), ceil_div(chunks, row_tiles)
    rows = x_boxes * _PIXELS + parts * tiling.tile_k
    return cost.Work(
        splits.Division(problem, row_tiles, tiling.tile_k, steps, tiling.splits, True),
        info.multiprocessors,
        tiling.tile_rows,
        2 * _PIXELS * (2 * parts - 1),  # as many products as so many 16-bit pixels take
        tiling.stages(problem.math),
        rows * _ROW,
        tma_rows=rows,
        tma_boxes=x_boxes + parts,
    )


class WideGradient(GradientFamily[Tiling]):
    name = "hopper_weights_wide"
    tiling_type = Tiling
    shipped_tilings = _SHIPPED
    shape_struct = "Im2colGradientShape"
    maths = ("tf32", "fp32")

    def tilings(
        self, problem: ConvProblem, info: DeviceInfo, only: Sequence[Tiling] | None = None
    ) -> Iterator[tuple[Tiling, Factors, cost.Work]]:
        if (factors := _factors(problem)) is None:
            return
        own = itertools.starmap(Tiling, itertools.product(tile_widths(problem.k // problem.groups), (2, 3)))
        for whole in dict.fromkeys(Tiling(each.tile_k, each.groups) for each in only or (*own, *_SHIPPED)):
            if whole.is_possible(problem.math):
                yield from with_splits(whole, factors, _work(factors.problem, whole, info))

    def scheduled(self, problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> tuple[Factors, cost.Work] | None:
        factors = _factors(problem) if tiling.is_possible(problem.math) else None
        return (factors, _work(factors.problem, tiling, info)) if factors else None

    def shared_bytes(self, factors: Factors, tiling: Tiling) -> int:
        return tiling.shared_bytes(factors.problem.math)

    def arguments(
        self, factors: Factors, tiling: Tiling, work: cost.Work, device: Device, buffers: Buffers
    ) -> tuple[Any, Any, dict[str, Any]]:
        problem, y = factors.problem, factors.weights
        assert y is not None
        rows = DeviceArray.at(device, buffers.workspace, (1, _y_parts(problem.math) * problem.k, y.row), problem.dtype)
        return (
            input_map(factors, device, buffers, _PIXELS, _ROW),
            tensor_map(rows, (1, tiling.tile_k, _PIXELS), swizzle=_ROW, tf32=problem.math == "tf32"),
            shape_fields(problem, work.division, _BOX_CHANNELS, _PIXELS),
        )

    def prebuilt(self) -> Sequence[Source]:
        return [tiling.source(math) for tiling in _SHIPPED for math in self.maths if tiling.is_possible(math)]

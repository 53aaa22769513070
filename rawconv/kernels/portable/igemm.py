"""Implicit GEMM for any convolution, on NVIDIA from sm_80 and on AMD."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import arguments, sources
from rawconv.kernels.arguments import ceil_div, pointer
from rawconv.kernels.family import Buffers, Config, Program, Source, Step
from rawconv.kernels.portable import split_sum, targets, tiles
from rawconv.kernels.portable.layouts import ALIGNED, MOST_OUTPUT_BITS, MOST_ROWS, ConvLayout, Fields, Slab, weights
from rawconv.kernels.portable.order import of_tiles
from rawconv.kernels.portable.tiled_family import P, TiledFamily, Tiling
from rawconv.kernels.portable.tiles import Tile
from rawconv.numerics.order import Order
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

PARAMETERS = "const void* x, const void* w, void* y, ConvShape shape, Epilogue epilogue"


def conv_refusal(problem: ConvProblem, info: DeviceInfo, *, needs_matrix_units: bool) -> str | None:
    if problem.depth > MOST_ROWS:
        return f"an output is a sum of {problem.depth} products, and the limit is {MOST_ROWS}"
    if problem.k > min(MOST_ROWS, targets.most_blocks(info)):
        return f"{problem.k} output channels are more than the blocks of one grid"
    if (outputs := math.prod(problem.y_shape)) > 2**MOST_OUTPUT_BITS:
        return f"it has {outputs} outputs, and the limit is 2^{MOST_OUTPUT_BITS}"
    if problem.has_ops and not sources.can_compile(info):
        return f"C expressions need {sources.compiling_needs(info)}"
    return targets.device_refusal(info, needs_matrix_units=needs_matrix_units)


class WindowedFamily(TiledFamily[P]):
    """A tiled kernel over a convolution's windows."""

    takes_residual = True

    kernel = "igemm"
    parameters = PARAMETERS
    nvidia_tiles: tuple[Tile, ...] = (tiles.SQUARE, tiles.NARROW)

    @abstractmethod
    def layout_of(self, problem: P) -> ConvLayout: ...

    def further_arguments(self, problem: ConvProblem, device: Device) -> Callable[[Slab], tuple[Any, ...]]:
        """What a variant passes after the epilogue."""
        return lambda slab: ()

    def refusal(self, problem: P, info: DeviceInfo) -> str | None:
        return conv_refusal(self.layout_of(problem).problem, info, needs_matrix_units=True)

    def order(self, problem: P, info: DeviceInfo, config: Config) -> Order | None:
        return of_tiles(self.layout_of(problem).problem, info, int(config.get("splits", 1)))

    def prebuilt(self) -> Sequence[Source]:
        adders = map(split_sum.source_for, targets.TARGETS)
        return [*tiles.shipped_sources(self.kernel, tiles.MATHS, self.nvidia_tiles), *adders]

    def blocks(self, problem: P, info: DeviceInfo, tile: Tile) -> int:
        layout = self.layout_of(problem)
        return sum(_blocks(layout, tile, slab) for slab in _slabs(layout, info, tile))

    def loads(self, problem: P, info: DeviceInfo) -> tuple[Fields, Fields]:
        layout = self.layout_of(problem)
        first = _slabs(layout, info, tiles.SQUARE)[0]
        return layout.image_access(first, ALIGNED.x), weights(layout.problem, ALIGNED.w)["access"]

    def kernel_sources(self, problem: P, info: DeviceInfo, tiling: Tiling) -> tuple[Source, ...]:
        layout = self._tiles_layout(problem, tiling)
        prelude = targets.expressions_prelude(layout.problem)
        if tiling.specialize:
            slabs = _slabs(layout, info, tiling.tile)
            shapes = [_shape(layout, tiling, slab, layout.within(slab, ALIGNED)) for slab in slabs]
            prelude += targets.sizes_prelude(shapes, layout.problem)
        return (tiles.tile_source(self.kernel, problem.math, tiling.tile, targets.target_of(info), prelude),)

    def program(self, problem: P, device: Device, tiling: Tiling) -> Program:
        layout, tile, info = self._tiles_layout(problem, tiling), tiling.tile, device.info
        (source,) = self.kernel_sources(problem, info, tiling)
        kernel = sources.load(device, source, targets.prototype(self.parameters))
        further = self.further_arguments(layout.problem, device)
        shared = tiles.dynamic_shared(tile, info)
        launches = [
            (slab, kernel.launcher(_blocks(layout, tile, slab) * tiling.splits, targets.THREADS, shared=shared))
            for slab in _slabs(layout, info, tile)
        ]

        def slab_arguments(slab: Slab, buffers: Buffers) -> tuple[Any, ...]:
            at = layout.within(slab, buffers)
            shape, epilogue = _shape(layout, tiling, slab, at), arguments.epilogue(layout.problem, at)
            return pointer(at.x), pointer(at.w), pointer(at.y), shape, epilogue, *further(slab)

        def bind(buffers: Buffers) -> list[Step]:
            return [Step(launcher, slab_arguments(slab, buffers)) for slab, launcher in launches]

        program = Program(source.name, bind)
        return program if tiling.splits == 1 else split_sum.added_up(problem, device, tiling.splits, program)

    def _tiles_layout(self, problem: P, tiling: Tiling) -> ConvLayout:
        """What the tiled kernel itself solves."""
        layout = self.layout_of(problem)
        return layout if tiling.splits == 1 else ConvLayout(split_sum.unrounded(layout.problem), layout.out_layout)


class ImplicitGemm(WindowedFamily[ConvProblem]):
    name = "portable_igemm"
    problem_type = ConvProblem

    def relative_cost(self, problem: ConvProblem) -> float:
        """A tile of channels-first planes takes a short run from each. The median of 13 timings on an H100."""
        return 1.3 if problem.layout == "nchw" and problem.vector == 1 else 1.0

    def layout_of(self, problem: ConvProblem) -> ConvLayout:
        return ConvLayout(problem.as_3d(), problem.layout)


def _slabs(layout: ConvLayout, info: DeviceInfo, tile: Tile) -> list[Slab]:
    return layout.slabs(tile.rows, layout.column_tiles(tile.columns) * layout.problem.groups, targets.most_blocks(info))


def _blocks(layout: ConvLayout, tile: Tile, slab: Slab) -> int:
    return ceil_div(slab.rows, tile.rows) * layout.column_tiles(tile.columns) * layout.problem.groups


def _shape(layout: ConvLayout, tiling: Tiling, slab: Slab, at: Buffers) -> Fields:
    return layout.shape(slab, at, layout.column_tiles(tiling.tile.columns), tiling.split(layout.problem))

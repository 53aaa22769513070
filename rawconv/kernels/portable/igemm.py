"""Implicit GEMM for any convolution, on NVIDIA from sm_80 and on AMD."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import arguments, sources
from rawconv.kernels.arguments import ceil_div, pointer
from rawconv.kernels.family import Algorithm, Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.portable import targets, tiles
from rawconv.kernels.portable.layouts import ALIGNED, MOST_ROWS, ConvLayout, Fields, Slab
from rawconv.kernels.portable.order import of_tiles
from rawconv.kernels.portable.tiles import Tile
from rawconv.numerics.order import Order
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

PARAMETERS = "const void* x, const void* w, void* y, ConvShape shape, Epilogue epilogue"
_MOST_OUTPUT_BITS = 39  # past any device's memory; it bounds the number of slabs, which planning lists


def conv_refusal(problem: ConvProblem, info: DeviceInfo, *, needs_matrix_units: bool) -> str | None:
    if problem.depth > MOST_ROWS:
        return f"an output is a sum of {problem.depth} products, and the limit is {MOST_ROWS}"
    if problem.k > min(MOST_ROWS, targets.most_blocks(info)):
        return f"{problem.k} output channels are more than the blocks of one grid"
    if (outputs := math.prod(problem.y_shape)) > 2**_MOST_OUTPUT_BITS:
        return f"it has {outputs} outputs, and the limit is 2^{_MOST_OUTPUT_BITS}"
    if problem.has_ops and not sources.can_compile(info):
        return f"C expressions need {sources.compiling_needs(info)}"
    return targets.device_refusal(info, needs_matrix_units=needs_matrix_units)


class ImplicitGemm(Family[ConvProblem]):
    """Its configurations have a `tile`, and `specialize`, which compiles the sizes in."""

    name = "portable_igemm"
    algorithm: Algorithm = "implicit_gemm"
    problem_type = ConvProblem
    takes_residual = True

    kernel = "igemm"
    parameters = PARAMETERS
    nvidia_tiles: tuple[Tile, ...] = (tiles.SQUARE, tiles.NARROW)
    relative_cost = 1.0

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        return conv_refusal(problem, info, needs_matrix_units=True)

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        return self.layout_candidates(ConvLayout(problem.as_3d(), problem.layout), info)

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        return self.layout_program(ConvLayout(problem.as_3d(), problem.layout), device, config)

    def order(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Order | None:
        return of_tiles(problem, info)

    def prebuilt(self) -> Sequence[Source]:
        return tiles.shipped_sources(self.kernel, tiles.MATHS, self.nvidia_tiles)

    def further_arguments(self, problem: ConvProblem, device: Device) -> Callable[[Slab], tuple[Any, ...]]:
        """What a variant passes after the epilogue."""
        return lambda slab: ()

    def layout_candidates(self, layout: ConvLayout, info: DeviceInfo) -> list[Candidate]:
        estimates = {tile: self._estimate_us(layout, info, tile) for tile in tiles.TILES}
        return tiles.ranked(estimates, lambda tile, specialize: self._source(layout, info, tile, specialize))

    def layout_program(self, layout: ConvLayout, device: Device, config: Config) -> Program:
        tile, problem, info = tiles.tile_of(config), layout.problem, device.info
        source = self._source(layout, info, tile, bool(config.get("specialize")))
        kernel = sources.load(device, source, targets.prototype(self.parameters))
        further = self.further_arguments(problem, device)
        shared = tiles.dynamic_shared(tile, info)
        launches = [
            (slab, kernel.launcher(_blocks(layout, tile, slab), targets.THREADS, shared=shared))
            for slab in _slabs(layout, info, tile)
        ]

        def slab_arguments(slab: Slab, buffers: Buffers) -> tuple[Any, ...]:
            at = layout.within(slab, buffers)
            shape = layout.shape(slab, at, layout.column_tiles(tile.columns))
            return pointer(at.x), pointer(at.w), pointer(at.y), shape, arguments.epilogue(problem, at), *further(slab)

        def bind(buffers: Buffers) -> list[Step]:
            return [Step(launcher, slab_arguments(slab, buffers)) for slab, launcher in launches]

        return Program(source.name, bind)

    def _source(self, layout: ConvLayout, info: DeviceInfo, tile: Tile, specialize: bool) -> Source:
        prelude = targets.expressions_prelude(layout.problem)
        if specialize:
            shapes = [_aligned_shape(layout, tile, slab) for slab in _slabs(layout, info, tile)]
            prelude += targets.sizes_prelude(shapes, arguments.epilogue(layout.problem, ALIGNED))
        return tiles.tile_source(self.kernel, layout.problem.math, tile, targets.target_of(info), prelude)

    def _estimate_us(self, layout: ConvLayout, info: DeviceInfo, tile: Tile) -> float:
        slabs = _slabs(layout, info, tile)
        shape = _aligned_shape(layout, tile, slabs[0])
        blocks = sum(_blocks(layout, tile, slab) for slab in slabs)
        loads = shape["image"]["access"], shape["filter"]["access"]
        return self.relative_cost * tiles.estimate_us(layout.problem, info, tile, blocks, *loads)


def _slabs(layout: ConvLayout, info: DeviceInfo, tile: Tile) -> list[Slab]:
    return layout.slabs(tile.rows, layout.column_tiles(tile.columns) * layout.problem.groups, targets.most_blocks(info))


def _blocks(layout: ConvLayout, tile: Tile, slab: Slab) -> int:
    return ceil_div(slab.rows, tile.rows) * layout.column_tiles(tile.columns) * layout.problem.groups


def _aligned_shape(layout: ConvLayout, tile: Tile, slab: Slab) -> Fields:
    return layout.shape(slab, layout.within(slab, ALIGNED), layout.column_tiles(tile.columns))

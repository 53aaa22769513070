"""The data gradient, and so the transposed convolution, phase by phase in one launch."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import arguments, sources
from rawconv.kernels.arguments import INDEX_LIMIT, WORKSPACE_ALIGNMENT, ceil_div, divisor, pointer, round_up
from rawconv.kernels.family import Algorithm, Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.pitches import WeightPitches, dense_pitches, weight_pitches
from rawconv.kernels.portable import copy, layouts, split_sum, targets, tiles
from rawconv.kernels.portable.layouts import CHUNK_BYTES, MOST_ROWS, WIDE_STORE, Fields
from rawconv.kernels.portable.tiled_family import TiledFamily, Tiling
from rawconv.kernels.portable.tiles import Tile
from rawconv.numerics.types import TYPES
from rawconv.problems.conv import ConvProblem
from rawconv.problems.phases import Phase
from rawconv.runtime.device import Device
from rawconv.runtime.launcher import Launcher

_PROTOTYPE = (
    "const void* y, const void* w, void* x, DataShape shape, Epilogue epilogue",
    "portable/gradients/arguments.h",
)
_MOST_PHASES = 2**20  # along one axis

# The cost model of the direct kernel, in microseconds on one multiprocessor of an H100.
_BLOCK_US = 0.4
_PRODUCT_US = 0.06


def _refusal(problem: ConvProblem, info: DeviceInfo, image_blocks: int, *, needs_matrix_units: bool) -> str | None:
    if max(map(min, problem.stride, problem.size)) > _MOST_PHASES:
        return f"a stride gives it more than {_MOST_PHASES} phases"
    if problem.k * math.prod(problem.filter) > MOST_ROWS:
        return f"K times the taps is over {MOST_ROWS}"
    if image_blocks > targets.most_blocks(info) or math.prod(problem.size) > MOST_ROWS:
        return "one image of x is too large for one grid"
    if problem.has_ops and not sources.can_compile(info):
        return f"C expressions need {sources.compiling_needs(info)}"
    return targets.device_refusal(info, needs_matrix_units=needs_matrix_units)


def _phase_counts(problem: ConvProblem) -> list[int]:
    return list(map(min, problem.stride, problem.size))


def _phase_words(phase: Phase) -> list[int]:
    """A `Phase`. The kernels walk the taps backwards, so that the outputs go forwards."""
    taps = max(phase.taps, 1)
    padding, last_tap = (taps - 1) * phase.output_step - phase.reach, phase.first_tap + (taps - 1) * phase.tap_step
    return [*divisor(phase.inputs).values(), *divisor(taps).values(), int(phase.taps > 0), padding % 2**32, last_tap]


def _y_access(problem: ConvProblem, address: int) -> Fields:
    if problem.layout == "nhwc":
        run, row_run, rows_nearer = problem.k // problem.groups, 1, problem.k * problem.itemsize <= CHUNK_BYTES
    else:
        one_to_one = math.prod(problem.filter) == 1 and not any(problem.pad_left + problem.pad_right)
        run, row_run, rows_nearer = 1, math.prod(problem.out_size) if one_to_one else 1, True
    loads = layouts.access(address, problem.itemsize, run=run, pitches=(), row_run=row_run, rows_nearer=rows_nearer)
    return layouts.by_elements(loads) if problem.input_op else loads


def _w_access(problem: ConvProblem, address: int) -> Fields:
    run = problem.k // problem.groups
    loads = layouts.access(address, problem.itemsize, run=run, pitches=(), row_run=1, rows_nearer=False)
    return layouts.by_elements(loads) if problem.weight_op else loads


class _Shape:
    """The `DataShape` of each launch. It keeps the phases in the device's memory."""

    def __init__(self, problem: ConvProblem, device: Device, weights: WeightPitches) -> None:
        self.problem, self._weights = problem.as_3d(), weights
        self._phases = [self.problem.phases(axis) for axis in range(self.problem.dims)]
        words = [_phase_words(phase) for phases in self._phases for phase in phases]
        self._table = device.array(np.array(words, np.uint32))

    def fields(self, images: int, at: Buffers, product: Fields) -> Fields:
        problem, last = self.problem, self.problem.layout == "nhwc"
        x = dense_pitches(problem.c, problem.size, problem.c if last else 1)
        channels = problem.c // problem.groups
        return {
            "product": product,
            "image": self._image(at.y),
            "filter": {
                "row_pitch": self._weights.channel,
                "run_pitch": 0,
                "run": divisor(1),
                "access": _w_access(problem, at.w),
            },
            "axes": [self._axis(axis, pitch) for axis, pitch in enumerate(x.spatial)],
            "x_image_pitch": x.image,
            "x_channel_pitch": 1 if last else x.outer,
            "filter_pitch": self._weights.filter,
            "x_inner": divisor(x.inner),
            "x_outer": divisor(problem.c // x.inner),
            "x_group": divisor(channels),
            "images": images,
            "wide": int(last and math.gcd((at.x | at.residual) // problem.out_itemsize, channels) % WIDE_STORE == 0),
        }

    def _axis(self, axis: int, x_pitch: int) -> Fields:
        earlier = sum(map(len, self._phases[:axis]))
        return {
            "phases": pointer(self._table.address + earlier * self._table.strides[0]),
            "x_pitch": x_pitch,
            "tap_pitch": self._weights.tap * math.prod(self.problem.filter[axis + 1 :]),
            "count": divisor(len(self._phases[axis])),
            "size": divisor(self.problem.size[axis]),
            "tap_step": self._phases[axis][0].tap_step,
        }

    def _image(self, address: int) -> Fields:
        problem, last = self.problem, self.problem.layout == "nhwc"
        y = dense_pitches(problem.k, problem.out_size, problem.k if last else 1)
        filters, channel_pitch = problem.k // problem.groups, 1 if last else y.outer
        by_phase = {"outputs": divisor(1), "taps": divisor(1), "stride": 1, "padding": 0}
        axes = {
            name: by_phase | {"pitch": pitch, "size": size, "dilation": phases[0].output_step}
            for name, pitch, size, phases in zip("dhw", y.spatial, problem.out_size, self._phases, strict=True)
        }
        return axes | {
            "image_pitch": y.image,
            "group_pitch": filters * channel_pitch,
            "outer_pitch": channel_pitch,
            "inner": divisor(filters),
            "access": _y_access(problem, address),
        }


def _binder(
    shape: _Shape, most_images: int, launch: Callable[[int], tuple[Launcher, Fields]]
) -> Callable[[Buffers], list[Step]]:
    """`launch` gives the launcher and the `Product` for so many images. Nearly every batch is one launch."""
    problem = shape.problem
    x_image, _, y_image = (operand.nbytes // problem.n for operand in problem.operands[:3])
    batches = [(first, min(most_images, problem.n - first)) for first in range(0, problem.n, most_images)]
    launches = {images: launch(images) for _, images in batches}

    def step(first: int, images: int, buffers: Buffers) -> Step:
        at = buffers._replace(x=buffers.x + first * x_image, y=buffers.y + first * y_image)
        if buffers.residual:
            at = at._replace(residual=buffers.residual + first * x_image)
        launcher, product = launches[images]
        tensors = pointer(at.y), pointer(at.w), pointer(at.x)
        return Step(launcher, (*tensors, shape.fields(images, at, product), arguments.epilogue(problem, at)))

    return lambda buffers: [step(first, images, buffers) for first, images in batches]


def _with_filters_last(problem: ConvProblem, device: Device, program: Program) -> Program:
    """Puts a copy of the weights in the layout C,*filter,K before a program that needs it."""
    if problem.filter_layout == "crsk":
        return program
    extents = (problem.k, problem.c // problem.groups, math.prod(problem.filter))
    target = weight_pitches(problem.restated(filter_layout="crsk"))
    repack = copy.copy_program(device, extents, weight_pitches(problem), target, problem.dtype, problem.dtype)

    def bind(buffers: Buffers) -> Sequence[Step]:
        first = repack.bind(Buffers(x=buffers.w, w=0, y=buffers.workspace))
        return [*first, *program.bind(buffers._replace(w=buffers.workspace))]

    return Program(program.kernel, bind, round_up(math.prod(extents) * problem.itemsize, WORKSPACE_ALIGNMENT))


def _phase_pixels(problem: ConvProblem) -> int:
    """Of the phase that has the most."""
    return math.prod(map(ceil_div, problem.size, problem.stride))


def _tile_blocks(problem: ConvProblem, tile: Tile, images: int) -> int:
    across = ceil_div(problem.c // problem.groups, tile.columns) * problem.groups
    return ceil_div(images * _phase_pixels(problem), tile.rows) * across * math.prod(_phase_counts(problem))


class DataGradient(TiledFamily[ConvProblem]):
    name = "portable_data"
    problem_type = ConvProblem
    directions = ("data",)
    takes_residual = True
    preparation_us = 3.0  # the copy of the weights
    specializes = False

    def relative_cost(self, problem: ConvProblem) -> float:
        """It scatters its stores, but most phases have fewer taps than `depth` counts."""
        ragged = problem.layout == "nhwc" and problem.c // problem.groups % WIDE_STORE
        return (1.9 if ragged else 1.15) * math.sqrt(problem.flop / (2 * problem.output.size * problem.depth))

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        most = max(_tile_blocks(problem, tile, 1) for tile in tiles.TILES)
        return _refusal(problem, info, most, needs_matrix_units=True)

    def prebuilt(self) -> Sequence[Source]:
        return tiles.shipped_sources("gradients/data", tiles.FLOAT_MATHS, self.nvidia_tiles)

    def blocks(self, problem: ConvProblem, info: DeviceInfo, tile: Tile) -> int:
        return _tile_blocks(problem, tile, problem.n)

    def loads(self, problem: ConvProblem, info: DeviceInfo) -> tuple[Fields, Fields]:
        return _y_access(problem, 0), _w_access(problem, 0)

    def kernel_sources(self, problem: ConvProblem, info: DeviceInfo, tiling: Tiling) -> tuple[Source, ...]:
        target, prelude = targets.target_of(info), targets.expressions_prelude(problem)
        return tiles.tile_source("gradients/data", problem.math, tiling.tile, target, prelude), copy.source_for(target)

    def program(self, problem: ConvProblem, device: Device, tiling: Tiling) -> Program:
        info, tile = device.info, tiling.tile
        source = self.kernel_sources(problem, info, tiling)[0]
        kernel = sources.load(device, source, targets.prototype(*_PROTOTYPE))
        own = problem if tiling.splits == 1 else split_sum.unrounded(problem)
        shape = _Shape(own, device, weight_pitches(problem.restated(filter_layout="crsk")))
        columns = problem.c // problem.groups
        product = layouts.product(0, columns, 0, problem.groups, ceil_div(columns, tile.columns), tiling.split(problem))

        def launch(images: int) -> tuple[Launcher, Fields]:
            blocks = _tile_blocks(problem, tile, images) * tiling.splits
            return kernel.launcher(blocks, targets.THREADS, shared=tiles.dynamic_shared(tile, info)), product

        in_one_grid = targets.most_blocks(info) // (_tile_blocks(problem, tile, 1) * tiling.splits)
        bind = _binder(shape, min(in_one_grid, MOST_ROWS // _phase_pixels(problem)), launch)
        program = _with_filters_last(problem, device, Program(source.name, bind))
        return program if tiling.splits == 1 else split_sum.added_up(problem, device, tiling.splits, program)


def _direct_source(dtype: str, target: str, prelude: str = "") -> Source:
    return targets.make_source("gradients/direct_data", dtype, target, {"RC_TYPE": TYPES[dtype].c}, prelude)


def _direct_blocks(problem: ConvProblem, images: int) -> int:
    return ceil_div(images * problem.c * math.prod(problem.size), targets.THREADS)


class DirectDataGradient(Family[ConvProblem]):
    """It has one configuration. tf32 runs as fp32."""

    name = "portable_direct_data"
    algorithm: Algorithm = "direct"
    problem_type = ConvProblem
    directions: ClassVar[tuple[str, ...]] = ("data",)
    takes_residual = True

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if problem.c * math.prod(problem.size) > MOST_ROWS:
            return f"one image of x has more than {MOST_ROWS} elements"
        return _refusal(problem, info, _direct_blocks(problem, 1), needs_matrix_units=False)

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        products = problem.flop / 2 / problem.output.size
        waves = ceil_div(_direct_blocks(problem, problem.n), info.multiprocessors)
        estimate = tiles.LAUNCH_US + waves * (_BLOCK_US + products * _PRODUCT_US)
        return [Candidate({}, estimate, (self._source(problem, info),))]

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        source = self._source(problem, device.info)
        kernel = sources.load(device, source, targets.prototype(*_PROTOTYPE))
        unused = layouts.product(0, 0, 0, 1, 1)

        def launch(images: int) -> tuple[Launcher, Fields]:
            return kernel.launcher(_direct_blocks(problem, images), targets.THREADS), unused

        most_blocks = min(targets.most_blocks(device.info), INDEX_LIMIT // targets.THREADS)
        shape = _Shape(problem, device, weight_pitches(problem))
        return Program(source.name, _binder(shape, most_blocks // _direct_blocks(problem, 1), launch))

    def prebuilt(self) -> Sequence[Source]:
        return [_direct_source(dtype, target) for target in targets.TARGETS for dtype in targets.DIRECT_TYPES]

    def _source(self, problem: ConvProblem, info: DeviceInfo) -> Source:
        return _direct_source(problem.dtype, targets.target_of(info), targets.expressions_prelude(problem))

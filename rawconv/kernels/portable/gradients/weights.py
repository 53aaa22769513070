"""The weight gradient: a long sum over pixels, which blocks share out and a second kernel adds in a fixed order."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import arguments, sources
from rawconv.kernels.arguments import ceil_div, divisor, pointer
from rawconv.kernels.family import Algorithm, Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.pitches import input_pitches, output_pitches, weight_pitches
from rawconv.kernels.portable import bias_gradient, layouts, split_sum, targets, tiles
from rawconv.kernels.portable.layouts import MOST_ROWS, WIDE_STORE, ConvLayout, Fields, Slab
from rawconv.kernels.portable.tiled_family import TiledFamily, Tiling
from rawconv.kernels.portable.tiles import Tile
from rawconv.numerics.types import TYPES
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

_TILED_PARAMETERS = "const void* x, const void* y, void* w, ConvShape shape, Epilogue epilogue"
_DIRECT_PROTOTYPE = ("const void* x, const void* y, void* parts, PairsShape shape", "portable/gradients/arguments.h")
_TAPS_A_THREAD = 4  # kTaps of direct_weights.cu
_MOST_LANES = 64
_FEWEST_PIXELS_A_THREAD = 8
_MOST_DIRECT_SPLITS = 4096
_DIRECT_BLOCKS_A_MULTIPROCESSOR = 8

# The cost model of the direct kernel, in microseconds on one multiprocessor of an H100.
_BLOCK_US = 0.5
_TURN_US = 0.15
_TURN_LATENCY_US = 0.5


def _window(problem: ConvProblem) -> int:
    return problem.c // problem.groups * math.prod(problem.filter)


def _slabs(problem: ConvProblem) -> list[Slab]:
    """The pixels of each launch. Nearly every problem has one."""
    return layouts.slabs((problem.n, *problem.as_3d().out_size), MOST_ROWS)


def _refusal(problem: ConvProblem, info: DeviceInfo, blocks: int, *, needs_matrix_units: bool) -> str | None:
    if problem.output.size > split_sum.MOST_OUTPUTS or blocks > targets.most_blocks(info):
        return "it has more than 2^30 weights, or more than one grid covers"
    if problem.depth > 2**layouts.MOST_OUTPUT_BITS:
        return f"it sums over more than 2^{layouts.MOST_OUTPUT_BITS} pixels"
    return targets.device_refusal(info, needs_matrix_units=needs_matrix_units)


def _y_as_filters(problem: ConvProblem, slab: Slab, address: int) -> Fields:
    """A `Filter`, whose rows are y's channels and whose depth is the slab's pixels."""
    plane, size = math.prod(problem.out_size), problem.itemsize
    if problem.layout == "nhwc":
        loads = layouts.access(address, size, run=1, pitches=(), row_run=problem.k // problem.groups, rows_nearer=True)
        return {"row_pitch": 1, "run_pitch": problem.k, "run": divisor(1), "access": loads}
    run = math.prod(slab.extent[1:])
    loads = layouts.access(address, size, run=run, pitches=(plane,), row_run=1, rows_nearer=False)
    return {"row_pitch": plane, "run_pitch": problem.k * plane, "run": divisor(run), "access": loads}


def _transposed_access(layout: ConvLayout, slab: Slab, address: int) -> Fields:
    """For windows whose elements are the rows, and whose pixels the depth."""
    problem, last = layout.problem, layout.problem.layout == "nhwc"
    run, row_run = (1, input_pitches(problem).inner) if last else (layout.contiguous_pixels(slab), 1)
    return layouts.access(address, problem.itemsize, run=run, pitches=(), row_run=row_run, rows_nearer=last)


def _program(
    problem: ConvProblem, device: Device, name: str, splits: int, step: Callable[[Slab, Buffers], Step], rounds: bool
) -> Program:
    """`step` launches a slab's `splits` parts. If it `rounds`, there is one part and it writes the weights itself."""
    slabs, x, y = _slabs(problem), input_pitches(problem.as_3d()), output_pitches(problem.as_3d())

    def within(number: int, slab: Slab, buffers: Buffers) -> Buffers:
        y_offset = sum(start * pitch for start, pitch in zip(slab.origin, (y.image, *y.spatial), strict=True))
        return buffers._replace(
            x=buffers.x + slab.origin[0] * x.image * problem.itemsize,
            y=buffers.y + y_offset * problem.itemsize,
            w=buffers.w + split_sum.parts_bytes(problem.output.size, number * splits),
        )

    program = Program(name, lambda buffers: [step(slab, within(i, slab, buffers)) for i, slab in enumerate(slabs)])
    if not rounds:
        program = split_sum.added_up(problem, device, len(slabs) * splits, program)
    return bias_gradient.with_bias_gradient(problem, device, program)


def _tile_blocks(problem: ConvProblem, tile: Tile) -> int:
    across = ceil_div(problem.k // problem.groups, tile.columns) * problem.groups
    return ceil_div(_window(problem), tile.rows) * across


def _output(problem: ConvProblem, address: int, itemsize: int) -> Fields:
    """An `Output`, whose pixels are a window's elements."""
    window, filters_last = _window(problem), problem.filter_layout == "crsk"
    run = problem.k // problem.groups if filters_last else window
    return {
        "image_pitch": 0,
        "pixel_pitch": problem.k if filters_last else 1,
        "outer_pitch": 1 if filters_last else window,
        "pixels": divisor(window),
        "inner": divisor(1),
        "along_rows": int(not filters_last),
        "wide": int(math.gcd(address // itemsize, run) % WIDE_STORE == 0),
    }


class WeightGradient(TiledFamily[ConvProblem]):
    name = "portable_weights"
    problem_type = ConvProblem
    directions = ("weights",)
    specializes = False
    most_splits_offered = 1024

    def relative_cost(self, problem: ConvProblem) -> float:
        """Channels-first planes are gathered along the depth, so neighbouring threads share no sector."""
        return 1.65 if problem.layout == "nchw" else 1.0

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        most = max(_tile_blocks(problem, tile) for tile in tiles.TILES)
        return _refusal(problem, info, most, needs_matrix_units=True)

    def prebuilt(self) -> Sequence[Source]:
        own = tiles.shipped_sources("gradients/weights", tiles.FLOAT_MATHS, self.nvidia_tiles)
        return [*own, *map(bias_gradient.source_for, targets.TARGETS)]

    def blocks(self, problem: ConvProblem, info: DeviceInfo, tile: Tile) -> int:
        return _tile_blocks(problem, tile)

    def loads(self, problem: ConvProblem, info: DeviceInfo) -> tuple[Fields, Fields]:
        layout, first = ConvLayout(problem.as_3d(), problem.layout), _slabs(problem)[0]
        return _transposed_access(layout, first, 0), _y_as_filters(problem, first, 0)["access"]

    def kernel_sources(self, problem: ConvProblem, info: DeviceInfo, tiling: Tiling) -> tuple[Source, ...]:
        target = targets.target_of(info)
        own = tiles.tile_source("gradients/weights", problem.math, tiling.tile, target)
        return (own, bias_gradient.source_for(target)) if problem.bias else (own,)

    def program(self, problem: ConvProblem, device: Device, tiling: Tiling) -> Program:
        info, tile, layout = device.info, tiling.tile, ConvLayout(problem.as_3d(), problem.layout)
        source = self.kernel_sources(problem, info, tiling)[0]
        kernel = sources.load(device, source, targets.prototype(_TILED_PARAMETERS))
        blocks = _tile_blocks(problem, tile) * tiling.splits
        launcher = kernel.launcher(blocks, targets.THREADS, shared=tiles.dynamic_shared(tile, info))
        rounds = tiling.splits == 1 and problem.depth <= MOST_ROWS
        written, columns = problem.output.dtype if rounds else "fp32", problem.k // problem.groups

        def step(slab: Slab, at: Buffers) -> Step:
            turns = ceil_div(slab.rows, tiles.tile_depth(problem.math))
            split = split_sum.split(problem.output.size, turns, tiling.splits)
            across = ceil_div(columns, tile.columns)
            shape = {
                "product": layouts.product(_window(problem), columns, slab.rows, problem.groups, across, split),
                "image": layout.image(slab, at.x) | {"access": _transposed_access(layout, slab, at.x)},
                "filter": _y_as_filters(problem, slab, at.y),
                "output": _output(problem, at.w, TYPES[written].size),
            }
            tensors = pointer(at.x), pointer(at.y), pointer(at.w)
            return Step(launcher, (*tensors, shape, arguments.plain_epilogue(written)))

        return _program(problem, device, source.name, tiling.splits, step, rounds)


def _direct_source(dtype: str, target: str) -> Source:
    return targets.make_source("gradients/direct_weights", dtype, target, {"RC_TYPE": TYPES[dtype].c})


class _Pairs:
    """How the direct kernel's threads share out the pairs of a filter and a channel, and the taps."""

    def __init__(self, problem: ConvProblem) -> None:
        self.problem, self.count = problem, problem.k * problem.c // problem.groups
        # Neighbouring threads take what is contiguous: pixels in NCHW, channels in NHWC.
        self.lanes = min(1 << (self.count - 1).bit_length(), _MOST_LANES) if problem.layout == "nhwc" else 1
        self.tiles, self.tap_runs = ceil_div(self.count, self.lanes), ceil_div(problem.filter[-1], _TAPS_A_THREAD)
        self.blocks = self.tiles * self.tap_runs * math.prod(problem.filter[:-1])  # of one part
        self.turns = ceil_div(problem.depth * self.lanes, targets.THREADS)

    def fields(self, slab: Slab, splits: int) -> Fields:
        """A `PairsShape`."""
        problem, w = self.problem, weight_pitches(self.problem)
        return {
            "image": ConvLayout(problem.as_3d(), problem.layout).image(slab, 0),
            "y": _y_as_filters(problem, slab, 0),
            "split": split_sum.split(problem.output.size, slab.rows, splits),
            "pixels": slab.rows,
            "pairs": self.count,
            "lanes": divisor(self.lanes),
            "pair_tiles": divisor(self.tiles),
            "tap_runs": divisor(self.tap_runs),
            "channels": divisor(problem.c // problem.groups),
            "filters": divisor(problem.k // problem.groups),
            "x_channel_pitch": 1 if problem.layout == "nhwc" else math.prod(problem.size),
            "w_filter_pitch": w.filter,
            "w_channel_pitch": w.channel,
            "w_tap_pitch": w.tap,
        }


class DirectWeightGradient(Family[ConvProblem]):
    """Its configurations have only `splits`, the blocks that share each sum. tf32 runs as fp32."""

    name = "portable_direct_weights"
    algorithm: Algorithm = "direct"
    problem_type = ConvProblem
    directions: ClassVar[tuple[str, ...]] = ("weights",)

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        return _refusal(problem, info, _Pairs(problem).blocks, needs_matrix_units=False)

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        pairs = _Pairs(problem)
        filling = _DIRECT_BLOCKS_A_MULTIPROCESSOR * info.multiprocessors // pairs.blocks
        return [self._candidate(problem, info, max(1, min(filling, pairs.turns // _FEWEST_PIXELS_A_THREAD)))]

    def configured(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Candidate | None:
        splits: Any = config.get("splits")
        most = min(_MOST_DIRECT_SPLITS, targets.most_blocks(info) // _Pairs(problem).blocks)
        valid = len(config) == 1 and isinstance(splits, int) and 1 <= splits <= most
        return self._candidate(problem, info, splits) if valid else None

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        pairs, splits = _Pairs(problem), int(config["splits"])
        source = _direct_source(problem.dtype, targets.target_of(device.info))
        kernel = sources.load(device, source, targets.prototype(*_DIRECT_PROTOTYPE))
        launcher = kernel.launcher(pairs.blocks * splits, targets.THREADS)

        def step(slab: Slab, at: Buffers) -> Step:
            return Step(launcher, (pointer(at.x), pointer(at.y), pointer(at.w), pairs.fields(slab, splits)))

        return _program(problem, device, source.name, splits, step, rounds=False)

    def prebuilt(self) -> Sequence[Source]:
        return [_direct_source(dtype, target) for target in targets.TARGETS for dtype in ("fp16", "bf16", "fp32")]

    def _candidate(self, problem: ConvProblem, info: DeviceInfo, splits: int) -> Candidate:
        pairs, target = _Pairs(problem), targets.target_of(info)
        turns = ceil_div(pairs.turns, splits)
        busy_us = ceil_div(pairs.blocks * splits, info.multiprocessors) * (_BLOCK_US + turns * _TURN_US)
        adding_us = split_sum.estimate_us(problem.output.size, splits, info)
        estimate = tiles.LAUNCH_US + max(busy_us, turns * _TURN_LATENCY_US) + adding_us
        needed = _direct_source(problem.dtype, target), split_sum.source_for(target)
        return Candidate({"splits": splits}, estimate, needed)

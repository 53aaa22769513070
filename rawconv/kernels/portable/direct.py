"""A plain direct convolution for few channels and for depthwise: any type, shape and layout, on both vendors."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import arguments, sources
from rawconv.kernels.arguments import ceil_div, divisor, pointer
from rawconv.kernels.family import Algorithm, Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.pitches import input_pitches
from rawconv.kernels.portable import targets
from rawconv.kernels.portable.igemm import PARAMETERS, conv_refusal
from rawconv.kernels.portable.layouts import ALIGNED, CHUNK_BYTES, ConvLayout, Fields, Slab
from rawconv.kernels.portable.tiles import LAUNCH_US
from rawconv.numerics.order import Order
from rawconv.numerics.types import TYPES
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

_MANY_CHANNELS = 4
_MOST_CHANNEL_LANES = 64

# The cost model, in microseconds on one multiprocessor of an H100.
_BLOCK_US = 0.3
_PRODUCT_US = {1: 0.055, _MANY_CHANNELS: 0.085}  # a block's step of depth, by the channels that a thread has
_PRODUCT_LATENCY_US = {1: 0.04, _MANY_CHANNELS: 0.2}


@dataclass(frozen=True)
class _Division:
    """How the outputs are shared among threads and blocks."""

    layout: ConvLayout
    channels_a_thread: int
    runs_a_group: int
    channel_lanes: int
    column_tiles: int

    @classmethod
    def of(cls, problem: ConvProblem) -> "_Division":
        channels = problem.k // problem.groups
        a_thread = 1 if channels == 1 else _MANY_CHANNELS
        runs_a_group = ceil_div(channels, a_thread)
        runs = runs_a_group * problem.groups
        # Neighbouring threads take what is contiguous: pixels in NCHW, channels in NHWC.
        lanes = min(1 << (runs - 1).bit_length(), _MOST_CHANNEL_LANES) if problem.layout == "nhwc" else 1
        return cls(ConvLayout(problem.as_3d(), problem.layout), a_thread, runs_a_group, lanes, ceil_div(runs, lanes))

    def slabs(self, info: DeviceInfo) -> list[Slab]:
        return self.layout.slabs(targets.THREADS // self.channel_lanes, self.column_tiles, targets.most_blocks(info))

    def blocks(self, slab: Slab) -> int:
        return ceil_div(slab.rows, targets.THREADS // self.channel_lanes) * self.column_tiles

    def fields(self) -> Fields:
        """A `DirectBlock`."""
        problem = self.layout.problem
        inner = input_pitches(problem).inner
        # In C,*filter,K the K filters lie between one depth and the next, or between one vector and the next.
        spread = problem.k if problem.filter_layout == "crsk" else 1
        return {
            "channels_a_thread": self.channels_a_thread,
            "channel_lanes": divisor(self.channel_lanes),
            "runs_a_group": divisor(self.runs_a_group),
            "outer_channels": problem.c // problem.groups // inner,
            "dilations": [divisor(dilation) for dilation in problem.dilation],
            "outer_step": math.prod(problem.filter) * inner * spread,
            "tap_step": inner * spread,
            "inner_step": spread if problem.vector == 1 else 1,
        }

    def source(self, info: DeviceInfo, specialize: bool) -> Source:
        layout = self.layout
        prelude = targets.expressions_prelude(layout.problem)
        if specialize:
            shapes = [layout.shape(slab, layout.within(slab, ALIGNED), self.column_tiles) for slab in self.slabs(info)]
            # AMD's `read_again` expands the macro where there is no such parameter.
            further = {"layout": self.fields()} if sources.sm_number(info) else {}
            prelude += targets.sizes_prelude(shapes, layout.problem, **further)
        return _source(layout.problem.dtype, targets.target_of(info), prelude, wide=layout.problem.may_leave_int32)


@functools.lru_cache(256)
def _source(dtype: str, target: str, prelude: str = "", *, wide: bool = False) -> Source:
    defines: dict[str, int | str] = {"RC_TYPE": TYPES[dtype].c} | ({"RC_WIDE_SUMS": 1} if wide else {})
    return targets.make_source("direct", f"{dtype}_wide" if wide else dtype, target, defines, prelude)


class Direct(Family[ConvProblem]):
    """Its configurations have only `specialize`, which compiles the sizes in. tf32 runs as fp32."""

    name = "portable_direct"
    algorithm: Algorithm = "direct"
    problem_type = ConvProblem
    takes_residual = True
    has_wide_sums = True

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        return conv_refusal(problem, info, needs_matrix_units=False)

    def quick(self, problem: ConvProblem, info: DeviceInfo, like: Config | None = None) -> Sequence[Candidate]:
        return [] if self.refusal(problem, info) else [self._general(problem, info)]

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        general, source = self._general(problem, info), _Division.of(problem).source(info, True)
        return [general, Candidate({"specialize": 1}, general.estimate_us + LAUNCH_US, (source,), CHUNK_BYTES)]

    def _general(self, problem: ConvProblem, info: DeviceInfo) -> Candidate:
        division = _Division.of(problem)
        blocks = sum(map(division.blocks, division.slabs(info)))
        block_us = _BLOCK_US + problem.depth * _PRODUCT_US[division.channels_a_thread]
        busy_us = ceil_div(blocks, info.multiprocessors) * block_us
        estimate = LAUNCH_US + max(busy_us, problem.depth * _PRODUCT_LATENCY_US[division.channels_a_thread])
        return Candidate({"specialize": 0}, estimate, (division.source(info, False),))

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        division = _Division.of(problem)
        source = division.source(device.info, bool(config.get("specialize")))
        kernel = sources.load(device, source, targets.prototype(f"{PARAMETERS}, DirectBlock layout"))
        launches = [
            (slab, kernel.launcher(division.blocks(slab), targets.THREADS)) for slab in division.slabs(device.info)
        ]

        def bind(buffers: Buffers) -> list[Step]:
            steps = []
            for slab, launcher in launches:
                at = division.layout.within(slab, buffers)
                shape, epilogue = (
                    division.layout.shape(slab, at, division.column_tiles),
                    arguments.epilogue(problem, at),
                )
                steps.append(
                    Step(launcher, (pointer(at.x), pointer(at.w), pointer(at.y), shape, epilogue, division.fields()))
                )
            return steps

        return Program(source.name, bind)

    def order(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Order:
        return Order(channels=1, cores="scalar")

    def prebuilt(self) -> Sequence[Source]:
        usual = [_source(dtype, target) for target in targets.TARGETS for dtype in targets.DIRECT_TYPES]
        return usual + [_source("int8", target, wide=True) for target in targets.TARGETS]

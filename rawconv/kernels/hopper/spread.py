"""The family of ptx/src/hopper/spread.cu: a channels-first data gradient whose windows do not overlap.

A strided 1x1 filter and a patch embedding are such. Each phase's own stores would fill little of a sector, so a
pointwise product gives every tap of every window, and a second kernel lays those out.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import sources
from rawconv.kernels.arguments import WORKSPACE_ALIGNMENT, ceil_div, divisor, pointer, round_up
from rawconv.kernels.family import Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.hopper import common, cost
from rawconv.kernels.hopper.im2col import Im2colFamily
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

_SOURCE = Source("hopper_spread", "hopper/spread.cu", common.TARGET)
_THREADS = 256
_ELEMENTS = 8  # a thread
_product = Im2colFamily()


@lru_cache(maxsize=16)
def _of_taps(gradient: ConvProblem) -> ConvProblem:
    """The pointwise gradient that has a channel for each tap of each channel."""
    ones, zeros = (1,) * gradient.dims, (0,) * gradient.dims
    return gradient.restated(
        c=gradient.c * math.prod(gradient.filter),
        size=gradient.out_size,
        filter=ones,
        stride=ones,
        dilation=ones,
        pad_left=zeros,
        pad_right=zeros,
    )


def _limit(problem: ConvProblem) -> str | None:
    axes = zip(problem.filter, problem.stride, problem.dilation, strict=True)
    if max(problem.stride) == 1 or any(taps > stride or (taps > 1 and gap > 1) for taps, stride, gap in axes):
        return "it is for strides at which windows neither overlap nor have gaps"
    if problem.layout != "nchw" or problem.filter_layout or problem.out_itemsize != 2 or problem.size[-1] < _ELEMENTS:
        return f"it writes channels-first 16-bit rows of at least {_ELEMENTS} pixels"
    if problem.bias or problem.scaled or problem.activation or problem.has_ops:
        return "it has no epilogue"
    if max(math.prod(problem.x_shape), math.prod(_of_taps(problem).x_shape)) >= common.PIXEL_LIMIT:
        return "it counts elements only up to 2^30"
    return None


def _with_spreading(problem: ConvProblem, inner: Candidate) -> Candidate:
    assert isinstance(inner, cost.Estimated)
    operands, numbers, work = inner.basis
    work = work._replace(spread_elements=math.prod(problem.x_shape))
    whole = cost.candidate(inner.config, inner.sources[-1], operands, numbers, work)
    return dataclasses.replace(whole, sources=(*whole.sources, _SOURCE))


def _shape(problem: ConvProblem) -> dict[str, Any]:
    """The `SpreadShape` struct."""
    deep, plane = problem.as_3d(), math.prod(problem.out_size)
    axes = [
        {
            "size": divisor(deep.size[axis]),
            "stride": divisor(deep.stride[axis]),
            "pad": deep.pad_left[axis],
            "taps": deep.filter[axis],
            "windows": deep.out_size[axis],
            "tap_pitch": math.prod(deep.filter[axis + 1 :]) * plane,
            "window_pitch": math.prod(deep.out_size[axis + 1 :]),
        }
        for axis in (2, 1, 0)
    ]
    return {"axis": axes, "channel_pitch": math.prod(deep.filter) * plane, "rows": math.prod(problem.x_shape[:-1])}


class SpreadFamily(Family[ConvProblem]):
    """Its configurations are those of the im2col kernel, which does the product."""

    name = "hopper_spread"
    algorithm = "implicit_gemm"
    problem_type = ConvProblem
    directions = ("data",)
    later_keys = Im2colFamily.later_keys

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        return common.refusal(problem, info) or _limit(problem) or _product.refusal(_of_taps(problem), info)

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        return [_with_spreading(problem, each) for each in _product.candidates(_of_taps(problem), info)]

    def quick(self, problem: ConvProblem, info: DeviceInfo, like: Config | None = None) -> Sequence[Candidate]:
        if _limit(problem) or common.refusal(problem, info):
            return []
        return [_with_spreading(problem, each) for each in _product.quick(_of_taps(problem), info, like)]

    def configured(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Candidate | None:
        inner = _product.configured(_of_taps(problem), info, config)
        return inner and _with_spreading(problem, inner)

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        inner, shape = _product.build(_of_taps(problem), device, config), _shape(problem)
        kernel = sources.load(device, _SOURCE, common.prototype("const void* taps, void* x, SpreadShape shape"))
        blocks = ceil_div(math.prod(problem.x_shape), _THREADS * _ELEMENTS)
        launcher = kernel.launcher(blocks, _THREADS, overlap=True)
        own_bytes = round_up(2 * math.prod(_of_taps(problem).x_shape), WORKSPACE_ALIGNMENT)

        def bind(buffers: Buffers) -> Sequence[Step]:
            taps = buffers.workspace
            product = inner.bind(buffers._replace(x=taps, workspace=taps + own_bytes))
            return [*product, Step(launcher, (pointer(taps), pointer(buffers.x), shape))]

        return dataclasses.replace(inner, bind=bind, workspace_size=own_bytes + inner.workspace_size)

    def prebuilt(self) -> Sequence[Source]:
        return [_SOURCE]

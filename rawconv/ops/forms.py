"""A problem restated as another, so that it can run on the families that take that one."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import WORKSPACE_ALIGNMENT, round_up
from rawconv.kernels.family import Buffers, Candidate, Config, Family, Program, Step
from rawconv.kernels.pitches import weight_pitches
from rawconv.kernels.portable import copy, targets
from rawconv.numerics.order import Order
from rawconv.problems.base import Problem
from rawconv.problems.conv import ConvProblem
from rawconv.problems.gemm import GemmProblem
from rawconv.runtime.device import Device

_COPY_US = 2.0  # on an H100, as is the next
_COPY_BYTES_A_US = 1.0e6


@dataclass(frozen=True)
class Form:
    """The problem as it was given."""

    problem: Problem

    @property
    def keys(self) -> Config:
        """What it adds to a configuration."""
        return {}

    def candidate(self, inner: Candidate, info: DeviceInfo) -> Candidate:
        return inner

    def build(self, family: Family[Any], device: Device, config: Config) -> Program:
        return family.build(self.problem, device, config)

    def order(self, inner: Order) -> Order | None:
        return inner


@dataclass(frozen=True)
class Swapped(Form):
    """x and w change places."""

    def build(self, family: Family[Any], device: Device, config: Config) -> Program:
        inner = super().build(family, device, config)

        def bind(buffers: Buffers) -> Sequence[Step]:
            return inner.bind(buffers._replace(x=buffers.w, w=buffers.x))

        return dataclasses.replace(inner, bind=bind)

    def order(self, inner: Order) -> Order | None:
        """Split operands are not treated alike, and an order cannot say that they changed places."""
        return None if "split" in inner.tf32_of_each else dataclasses.replace(inner, tf32=inner.tf32_of_each[::-1])


@dataclass(frozen=True)
class Flipped(Form):
    """A data gradient of stride 1 is a forward convolution of y, with the filters transposed and reversed.

    A copy does that, unless the kernel can read them so, which none can in `crsk`.
    """

    problem: ConvProblem
    gradient: ConvProblem

    @classmethod
    def of(cls, gradient: ConvProblem) -> "Flipped | None":
        forward = gradient.as_forward()
        return cls(forward, gradient) if forward else None

    @property
    def keys(self) -> Config:
        return {"flipped": 1}

    @property
    def _weight_bytes(self) -> int:
        return math.prod(self.problem.w_shape) * self.problem.itemsize

    def candidate(self, inner: Candidate, info: DeviceInfo) -> Candidate:
        if inner.flipped_sources and not self.gradient.filter_layout:
            return dataclasses.replace(inner, sources=inner.flipped_sources)
        estimate = inner.estimate_us + _COPY_US + self._weight_bytes / _COPY_BYTES_A_US
        needed = (copy.source_for(targets.target_of(info)), *inner.sources)
        return Candidate(inner.config, estimate, needed, inner.alignment)

    def order(self, inner: Order) -> Order:
        return dataclasses.replace(inner, reversed_taps=True)

    def build(self, family: Family[Any], device: Device, config: Config) -> Program:
        own = None if self.gradient.filter_layout else family.build_flipped(self.problem, device, config)
        if own is None:
            return self._after_copy(super().build(family, device, config), device)
        return dataclasses.replace(own, bind=lambda at: own.bind(at._replace(x=at.y, y=at.x)))

    def _after_copy(self, inner: Program, device: Device) -> Program:
        gradient, taps = self.gradient, math.prod(self.gradient.filter)
        filters, channels = gradient.k // gradient.groups, gradient.c // gradient.groups
        source, target = weight_pitches(gradient), weight_pitches(self.problem)
        flip = copy.copy_program(
            device,
            (gradient.groups, filters, channels, taps),
            (filters * source.filter, source.filter, source.channel, -source.tap),
            (channels * target.filter, target.channel, target.filter, target.tap),
            gradient.dtype,
            gradient.dtype,
        )
        last_tap = (taps - 1) * source.tap * gradient.itemsize
        own_bytes = round_up(self._weight_bytes, WORKSPACE_ALIGNMENT)

        def bind(buffers: Buffers) -> Sequence[Step]:
            flipped, rest = buffers.workspace, buffers.workspace + own_bytes if inner.workspace_size else 0
            first = flip.bind(Buffers(x=buffers.w + last_tap, w=0, y=flipped))
            return [*first, *inner.bind(buffers._replace(x=buffers.y, w=flipped, y=buffers.x, workspace=rest))]

        return dataclasses.replace(inner, bind=bind, workspace_size=own_bytes + inner.workspace_size)


@dataclass(frozen=True)
class OnePixel(Form):
    """Planes of one pixel have the same bytes with channels last, where the kernels need not transpose."""

    @property
    def keys(self) -> Config:
        return {"one_pixel": 1}


def forms(problem: Problem) -> Iterator[Form]:
    if isinstance(problem, ConvProblem) and _has_one_pixel(problem):
        yield OnePixel(problem.restated(layout="nhwc"))
    yield Form(problem)
    if isinstance(problem, GemmProblem) and not problem.trans_a:
        yield _pointwise(problem)
    if isinstance(problem, ConvProblem) and problem.direction == "data" and (flipped := Flipped.of(problem)):
        yield flipped


def _has_one_pixel(problem: ConvProblem) -> bool:
    is_plain_nchw = problem.layout == "nchw" and problem.vector == 1 and not problem.filter_layout
    return is_plain_nchw and max(*problem.size, *problem.filter, *problem.out_size) == 1


def _pointwise(problem: GemmProblem) -> Form:
    """Two of a matrix product's transpositions are 1x1 convolutions over the same bytes."""
    pixels, filters, layout = (problem.m, problem.n, "nhwc") if problem.trans_b else (problem.n, problem.m, "nchw")
    convolution = ConvProblem(
        *(1, problem.k, filters, (1, pixels), (1, 1)),
        layout=layout,
        dtype=problem.dtype,
        precision=problem.precision,
        out_dtype=problem.out_dtype,
    )
    return Form(convolution) if problem.trans_b else Swapped(convolution)

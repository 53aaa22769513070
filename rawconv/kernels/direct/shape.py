"""A convolution as the direct kernels see it."""

import math
from functools import lru_cache
from typing import NamedTuple

from rawconv.problems.conv import ConvProblem


class Shape(NamedTuple):
    """One sample in three dimensions, with a group's channel counts: `Shape` of ptx/src/direct/arguments.h."""

    groups: int
    c: int
    k: int
    in_d: int
    in_h: int
    in_w: int
    out_d: int
    out_h: int
    out_w: int
    filter_d: int
    filter_h: int
    filter_w: int
    stride_d: int
    stride_h: int
    stride_w: int
    dilation_d: int
    dilation_h: int
    dilation_w: int
    pad_d: int
    pad_h: int
    pad_w: int

    @property
    def in_pixels(self) -> int:
        return self.in_d * self.in_h * self.in_w

    @property
    def out_pixels(self) -> int:
        return self.out_d * self.out_h * self.out_w

    @property
    def taps(self) -> int:
        return self.filter_d * self.filter_h * self.filter_w

    def fields(self, flipped: int = 0) -> dict[str, int]:
        """The struct, which also says how the weights lie."""
        return {**self._asdict(), "flipped": flipped}

    def in_rows_of(self, width: int) -> "Shape":
        """A pointwise convolution, whose pixels may be arranged at will, folded into rows. Any other as it is."""
        pointwise = (self.taps, self.stride_w, self.pad_w, self.out_pixels) == (1, 1, 0, self.in_w)
        if not pointwise or self.in_pixels != self.in_w or self.out_w != self.in_w or self.in_w % width:
            return self
        rows = self.in_w // width
        folded = self._replace(in_h=rows, in_w=width, out_h=rows, out_w=width, stride_h=1)
        return self if self.pad_h or self.pad_d else folded

    def rows_under(self, out_rows: int, filter_rows: int) -> int:
        """How many input rows some consecutive output rows reach over."""
        return (out_rows - 1) * self.stride_h + (filter_rows - 1) * self.dilation_h + 1

    def columns_under(self, out_columns: int) -> int:
        return (out_columns - 1) * self.stride_w + (self.filter_w - 1) * self.dilation_w + 1


class _Axis(NamedTuple):
    size: int
    out_size: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0

    @property
    def is_pointwise(self) -> bool:
        return self == _Axis(self.size, self.size, dilation=self.dilation)


@lru_cache(maxsize=16)  # each family asks
def shape_of(problem: ConvProblem) -> Shape:
    """Neighbouring axes that the filter does not move along are merged, which makes rows longer."""
    per_axis = (problem.size, problem.out_size, problem.filter, problem.stride, problem.dilation, problem.pad_left)
    axes: list[_Axis] = []
    for axis in map(_Axis, *per_axis):
        if axes and axes[-1].is_pointwise and axis.is_pointwise:
            size = axes.pop().size * axis.size
            axes.append(_Axis(size, size))
        else:
            axes.append(axis)
    axes = [_Axis(1, 1)] * (3 - len(axes)) + axes
    extents = (extent for field in zip(*axes, strict=True) for extent in field)
    return Shape(problem.groups, problem.c // problem.groups, problem.k // problem.groups, *extents)


@lru_cache(maxsize=16)
def sample_bytes(problem: ConvProblem) -> int:
    """The most that a kernel's 32-bit offsets must reach: a padded input sample, an output sample or the weights."""
    axes = zip(problem.pad_left, problem.size, problem.pad_right, problem.stride, strict=True)
    padded = math.prod(map(sum, axes))
    return max(
        problem.c * padded * problem.itemsize,
        problem.k * math.prod(problem.out_size) * problem.out_itemsize,
        problem.k * problem.depth * problem.itemsize,
    )

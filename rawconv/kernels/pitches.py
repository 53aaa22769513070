"""How far apart the elements of a convolution's dense tensors lie, in one form for every layout."""

import math
from typing import NamedTuple

from rawconv.problems.conv import ConvProblem


class Pitches(NamedTuple):
    """In elements. Channel c lies at (c // inner) * outer + c % inner."""

    image: int
    spatial: tuple[int, ...]
    outer: int
    inner: int


class WeightPitches(NamedTuple):
    """In elements, for weights without vectors. The taps count as one axis, W fastest."""

    filter: int
    channel: int
    tap: int


def weight_pitches(problem: ConvProblem) -> WeightPitches:
    channels, taps = problem.c // problem.groups, math.prod(problem.filter)
    if problem.filter_layout == "crsk":
        return WeightPitches(1, taps * problem.k, problem.k)
    if problem.layout == "nchw":
        return WeightPitches(channels * taps, taps, 1)
    return WeightPitches(channels * taps, 1, channels)


def dense_pitches(channels: int, size: tuple[int, ...], inner: int) -> Pitches:
    """Of a tensor shaped N, channels / inner, *size, inner."""
    spatial = tuple(math.prod(size[axis + 1 :]) * inner for axis in range(len(size)))
    return Pitches(channels * math.prod(size), spatial, math.prod(size) * inner, inner)


def output_pitches(problem: ConvProblem, layout: str | None = None) -> Pitches:
    inner = problem.k if (layout or problem.layout) == "nhwc" else problem.vector
    return dense_pitches(problem.k, problem.out_size, inner)


def input_pitches(problem: ConvProblem) -> Pitches:
    """Of one group's channels, split so that (outer channel, taps, inner channel) is the order of the weights."""
    if problem.layout == "nchw":
        return dense_pitches(problem.c, problem.size, problem.vector)
    pitches = dense_pitches(problem.c, problem.size, problem.c)
    taps_vary_fastest = problem.filter_layout == "crsk" and math.prod(problem.filter) > 1
    return (
        pitches._replace(outer=1, inner=1) if taps_vary_fastest else pitches._replace(inner=problem.c // problem.groups)
    )


def group_pitch(problem: ConvProblem) -> int:
    channels = problem.c // problem.groups
    return channels if problem.layout == "nhwc" else channels * math.prod(problem.size)

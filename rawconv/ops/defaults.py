"""The choice that a plan makes with no tuning.

It depends on the problem alone, so a call gives the same bits whatever ran before it. A full search would take tens of
milliseconds at each new size of image, and would often end in a compilation. So a layer is searched once, at a fixed
size. At every size the one compiled kernel that this may find then competes with the prebuilt ones.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.kernels import sources
from rawconv.kernels.arguments import round_up
from rawconv.kernels.family import Family
from rawconv.ops import choices
from rawconv.ops.choices import Choice
from rawconv.problems.base import Problem
from rawconv.problems.conv import ConvProblem


class _Size(NamedTuple):
    images: int
    outputs: Mapping[int, tuple[int, ...]]  # by the number of dimensions
    trim: int = 1  # taken from each to make the planes ragged


# So many tiles that no kernel wins by how they happen to fill the last round.
_LARGE = _Size(64, {1: (3136,), 2: (56, 56), 3: (8, 24, 24)})
# A family whose prebuilt kernels come near the best at none of these is not asked about the layer again.
_SIZES = (
    _LARGE,
    _Size(32, {1: (200,), 2: (16, 16), 3: (5, 16, 16)}, trim=2),
    _Size(64, {1: (48,), 2: (8, 8), 3: (2, 4, 8)}),
    _Size(1, {1: (1024,), 2: (32, 32), 3: (4, 16, 16)}),
    _Size(1, {1: (200,), 2: (16, 16), 3: (4, 8, 8)}, trim=2),
)
_NEAR = 1.08
_FEWEST_OUTPUTS = 16  # of an image that the samples say anything about
_WIDEST_STORE = 8  # pixels
_REMEMBERED_LAYERS = 4096

# A choice that is this much slower than the sample suggests is worth a full search.
_USUAL_FACTOR = 1.5
_USUAL_SLACK_US = 10.0
_WORTH_EVERY_SIZE = 2.0  # how much faster a kernel must be to be compiled again at each size of a model's images


def _sample(problem: ConvProblem, fixed: _Size) -> ConvProblem:
    """The same layer at a fixed size. Wide stores to planes need whole vectors, so ragged planes stay ragged."""
    written = problem.size if problem.direction == "data" else problem.out_size
    ragged = problem.layout == "nchw" and math.prod(written) % _WIDEST_STORE != 0
    size = []
    for axis, outputs in enumerate(fixed.outputs[problem.dims]):
        stride, window = problem.stride[axis], (problem.filter[axis] - 1) * problem.dilation[axis] + 1
        least = (outputs - ragged * fixed.trim - 1) * stride + window - problem.pad_left[axis] - problem.pad_right[axis]
        size.append(max(least if ragged else round_up(least, stride), 1))
    return problem.restated(n=fixed.images, size=tuple(size))


@dataclass(frozen=True)
class _Layer:
    """What a full search chose for a sample."""

    sample: ConvProblem
    info: DeviceInfo
    best: Choice

    def usual_us(self, problem: ConvProblem) -> float:
        scale = max(problem.flop / self.sample.flop, problem.min_bytes / self.sample.min_bytes)
        return _USUAL_FACTOR * self.best.estimate_us * scale + _USUAL_SLACK_US

    @functools.cached_property
    def contenders(self) -> list[Family[Any]]:
        """The families whose prebuilt kernels are worth asking about."""
        near = []
        for fixed in _SIZES:
            found = choices.quick(_sample(self.sample, fixed), self.info)
            near += [choice.family for choice in found if choice.estimate_us <= _NEAR * found[0].estimate_us]
        return list(dict.fromkeys(near))

    @functools.cached_property
    def is_obtainable(self) -> bool:
        return choices.obtainable(self.best, self.info)


def _offered(problem: Problem, info: DeviceInfo, many_sizes: bool) -> list[Choice]:
    found = choices.offered(problem, info)
    general = [choice for choice in found if not choice.has_sizes]
    if many_sizes and general and general[0].estimate_us <= _WORTH_EVERY_SIZE * found[0].estimate_us + _USUAL_SLACK_US:
        return general
    return found


@functools.lru_cache(_REMEMBERED_LAYERS)
def _searched(sample: ConvProblem, info: DeviceInfo, many_sizes: bool) -> _Layer:
    return _Layer(sample, info, choices.worthiest(_offered(sample, info, many_sizes)))


def _at_hand(problem: ConvProblem, info: DeviceInfo, many_sizes: bool) -> list[Choice]:
    """Empty where a full search is due."""
    try:
        layer = _searched(_sample(problem, _LARGE), info, many_sizes)
    except ProblemError:  # the sample is past some limit
        return []
    if layer.best.has_sizes:  # the compiler will take far longer than a search
        return [] if layer.is_obtainable else choices.quick(problem, info)
    among = layer.contenders if math.prod(problem.out_size) >= _FEWEST_OUTPUTS else None
    if not (prebuilt := choices.quick(problem, info, among=among)):
        return []
    own = [] if layer.best.prebuilt else choices.quick(problem, info, like=layer.best)[:1]
    if own and own[0].estimate_us < prebuilt[0].estimate_us:
        if not layer.is_obtainable:
            return prebuilt
        prebuilt = own + prebuilt
    return prebuilt if prebuilt[0].estimate_us <= layer.usual_us(problem) else []


def ranked(problem: Problem, info: DeviceInfo, *, many_sizes: bool = False) -> list[Choice]:
    """The one to run, then prebuilt ones to fall back on. A layer that meets `many_sizes` avoids compiling them in."""
    if info.emulated or not sources.may_compile():
        found = choices.quick(problem, info)
    else:
        found = _at_hand(problem, info, many_sizes) if isinstance(problem, ConvProblem) else []
    return found or choices.preferred(_offered(problem, info, many_sizes), info)


def in_turn(problem: Problem, info: DeviceInfo, *, many_sizes: bool = False) -> Iterator[Choice]:
    """`ranked` and, should none of those load, every family's prebuilt kernels."""
    yield from ranked(problem, info, many_sizes=many_sizes)
    yield from choices.quick(problem, info)

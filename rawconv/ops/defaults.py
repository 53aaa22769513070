"""The choice that a plan makes with no tuning.

It depends on the problem alone, so a call gives the same bits whatever ran before it. A full search would take tens of
milliseconds at each new size of image, and would often end in a compilation. So a layer is searched once, at a fixed
size. At every size the one compiled kernel that this may find then competes with the prebuilt ones.
"""

import functools
import math
from dataclasses import dataclass

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.kernels import sources
from rawconv.kernels.arguments import round_up
from rawconv.ops import choices
from rawconv.ops.choices import Choice
from rawconv.problems.base import Problem
from rawconv.problems.conv import ConvProblem

# So many tiles that no kernel wins by how they happen to fill the last round.
_SAMPLE_IMAGES = 64
_SAMPLE_OUTPUTS = {1: (3136,), 2: (56, 56), 3: (8, 24, 24)}
_WIDEST_STORE = 8  # pixels
_REMEMBERED_LAYERS = 4096

# A choice that is this much slower than the sample suggests is worth a full search.
_USUAL_FACTOR = 1.5
_USUAL_SLACK_US = 10.0
_WORTH_EVERY_SIZE = 2.0  # how much faster a kernel must be to be compiled again at each size of a model's images


def _sample(problem: ConvProblem) -> ConvProblem:
    """The same layer at a fixed size. Wide stores to planes need whole vectors, so ragged planes stay ragged."""
    written = problem.size if problem.direction == "data" else problem.out_size
    ragged = problem.layout == "nchw" and math.prod(written) % _WIDEST_STORE != 0
    size = []
    for axis, outputs in enumerate(_SAMPLE_OUTPUTS[problem.dims]):
        stride, window = problem.stride[axis], (problem.filter[axis] - 1) * problem.dilation[axis] + 1
        least = (outputs - ragged - 1) * stride + window - problem.pad_left[axis] - problem.pad_right[axis]
        size.append(max(least if ragged else round_up(least, stride), 1))
    return problem.restated(n=_SAMPLE_IMAGES, size=tuple(size))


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


def _at_hand(problem: ConvProblem, info: DeviceInfo, prebuilt: list[Choice], many_sizes: bool) -> list[Choice] | None:
    """None where a full search is due."""
    try:
        layer = _searched(_sample(problem), info, many_sizes)
    except ProblemError:  # the sample is past some limit
        return None
    if layer.best.has_sizes:  # the compiler will take far longer than a search
        return None if layer.is_obtainable else prebuilt
    own = [] if layer.best.prebuilt else choices.quick(problem, info, like=layer.best)[:1]
    if own and own[0].estimate_us < prebuilt[0].estimate_us:
        if not layer.is_obtainable:
            return prebuilt
        prebuilt = own + prebuilt
    return prebuilt if prebuilt[0].estimate_us <= layer.usual_us(problem) else None


def ranked(problem: Problem, info: DeviceInfo, *, many_sizes: bool = False) -> list[Choice]:
    """The one to run, then prebuilt ones to fall back on. A layer that meets `many_sizes` avoids compiling them in."""
    prebuilt = choices.quick(problem, info)
    if prebuilt and (info.emulated or not sources.may_compile()):
        return prebuilt
    found = _at_hand(problem, info, prebuilt, many_sizes) if prebuilt and isinstance(problem, ConvProblem) else None
    return found or choices.preferred(_offered(problem, info, many_sizes), info)

"""Sums that several blocks share: each writes its part to the workspace, and ptx/src/portable/sum.cu adds them up."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import arguments, overlap, sources
from rawconv.kernels.arguments import ceil_div, divisor, pointer, round_up
from rawconv.kernels.family import Buffers, Program, Source, Step
from rawconv.kernels.portable import targets
from rawconv.problems.base import Problem
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

SUM_BYTES = 4
PARTS_IN_TURN = 16  # that one thread adds from first to last; several threads share more
MOST_OUTPUTS = 2**30
_PART_ALIGNMENT = 64  # sums
_FEWEST_LANES = 8  # that still read whole sectors
_PARAMETERS = "const void* parts, void* y, PartsShape shape, Epilogue epilogue"

# The cost model, on an H100.
_LAUNCH_US = 2.5
_BYTES_A_US = 1.0e6 / 132  # for each multiprocessor


def source_for(target: str) -> Source:
    return targets.make_source("sum", "", target, {})


def part_pitch(outputs: int) -> int:
    return round_up(outputs, _PART_ALIGNMENT)


def parts_bytes(outputs: int, parts: int) -> int:
    return parts * part_pitch(outputs) * SUM_BYTES


def split(outputs: int, depth: int, parts: int) -> dict[str, Any]:
    """A `Split`, for a depth that is counted in tiles."""
    return {"parts": divisor(parts), "tiles": ceil_div(depth, parts), "pitch": part_pitch(outputs) if parts > 1 else 0}


def evened(depth: int, parts: int) -> int:
    """At most so many parts, none of them empty."""
    return ceil_div(depth, ceil_div(depth, max(parts, 1)))


def estimate_us(outputs: int, parts: int, info: DeviceInfo) -> float:
    return _LAUNCH_US + parts_bytes(outputs, parts) / (_BYTES_A_US * info.multiprocessors)


def unrounded(problem: ConvProblem) -> ConvProblem:
    """The problem that the parts solve: the same sums in the same layout, with no epilogue."""
    return problem.restated(
        out_dtype="int32" if problem.dtype == "int8" else "fp32",
        bias=False,
        scaled=False,
        residual=False,
        activation=None,
        output_op=None,
    )


def adder(
    device: Device, outputs: int, parts: int, *, integers: bool = False, channels: tuple[int, int, int] = (1, 1, 1)
) -> Callable[[int, int, dict[str, Any]], Step]:
    """Makes the launch for the parts' address, the output's and an `Epilogue`.

    `channels` has the last extents of an output shaped (images, outer channels, pixels, inner channels).
    """
    turns = 1 << (ceil_div(parts, PARTS_IN_TURN) - 1).bit_length()
    lanes = max(targets.THREADS // turns, _FEWEST_LANES)
    shape: dict[str, Any] = dict(zip(("outer", "pixels", "inner"), map(divisor, channels), strict=True))
    shape |= {"count": outputs, "pitch": part_pitch(outputs), "parts": parts, "lanes": divisor(lanes)}
    shape |= {"integers": int(integers)}
    own = overlap.twin(source_for(targets.target_of(device.info)), sources.sm_number(device.info))
    kernel = sources.load(device, own, targets.prototype(_PARAMETERS))
    launcher = kernel.launcher(ceil_div(outputs, lanes), targets.THREADS, overlap=overlap.is_twin(own))
    return lambda source, target, epilogue: Step(launcher, (pointer(source), pointer(target), shape, epilogue))


def _channels(problem: Problem) -> tuple[int, int, int]:
    if not isinstance(problem, ConvProblem) or problem.direction == "weights":
        return 1, 1, 1
    inner = problem.out_channels if problem.layout == "nhwc" else problem.vector
    pixels = math.prod(problem.out_size if problem.direction == "forward" else problem.size)
    return problem.out_channels // inner, pixels, inner


def added_up(problem: Problem, device: Device, parts: int, partial: Program) -> Program:
    """`partial` writes each part where the output would be, `part_pitch` apart. This adds the launch that ends it."""
    outputs = problem.output.size
    add = adder(device, outputs, parts, integers=problem.dtype == "int8", channels=_channels(problem))
    own_bytes = parts_bytes(outputs, parts)

    def bind(buffers: Buffers) -> Sequence[Step]:
        moved = {problem.written: buffers.workspace, "workspace": buffers.workspace + own_bytes}
        first = partial.bind(buffers._replace(bias=0, scale=0, residual=0, **moved))
        return [*first, add(buffers.workspace, getattr(buffers, problem.written), arguments.epilogue(problem, buffers))]

    return dataclasses.replace(partial, bind=bind, workspace_size=own_bytes + partial.workspace_size)

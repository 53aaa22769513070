"""Refusing a run that would not fit in memory, or would keep the CPU device busy for too long."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from rawconv import host_memory
from rawconv.errors import OutOfMemoryError, ProblemError
from rawconv.problems.base import Problem
from rawconv.problems.conv import ConvProblem
from rawconv.problems.shift import ShiftProblem
from rawconv.runtime.device import Device

LONGEST_EMULATION = 60.0  # seconds
_SUGGESTED_EMULATION = 5.0
_GIB = 1 << 30


def check_memory(problem: Problem, device: Device) -> None:
    """Its tensors must fit on the device, and on the host, where they are made and checked."""
    needed = problem.tensor_bytes
    opening = f"its tensors need {needed / _GIB:,.1f} GiB of memory"
    for place, capacity in ((device.info.name, device.info.memory), ("the host", host_memory.capacity())):
        if needed > capacity:
            raise ProblemError(f"{opening}, and {place} has {capacity / _GIB:.1f} GiB")
    if needed > (free := device.free_memory()):
        raise OutOfMemoryError(f"{opening}, and only {free / _GIB:.1f} GiB is free on {device.info.name}")


def emulation_seconds(problem: Problem) -> float:
    from rawconv.cpu import speed

    return speed.emulation_seconds(problem)


def _halved(value: int, step: int = 1) -> int:
    return max(1, value // step // 2) * step


def _reductions(problem: Any) -> Iterator[dict[str, Any]]:
    """Ways to shrink a problem, the one that changes its character least first."""
    if not isinstance(problem, ConvProblem | ShiftProblem):
        name = max("mnk", key=lambda name: getattr(problem, name))
        yield {name: _halved(getattr(problem, name))}
        return
    yield {"n": _halved(problem.n)}
    yield {"size": tuple(extent // 2 if extent > 16 else extent for extent in problem.size)}
    if isinstance(problem, ShiftProblem):
        c = _halved(problem.c)
        yield {"c": c, "k": _halved(problem.k), "shift_h": problem.shift_h[:c], "shift_w": problem.shift_w[:c]}
        return
    groups = _halved(problem.groups)
    yield {"groups": groups, "c": problem.c // problem.groups * groups, "k": problem.k // problem.groups * groups}
    yield {"c": _halved(problem.c, problem.vector), "k": _halved(problem.k, problem.vector)}
    sides = {name: tuple(pad // 2 for pad in getattr(problem, name)) for name in ("pad_left", "pad_right")}
    yield {name: tuple(map(_halved, getattr(problem, name))) for name in ("filter", "dilation")} | sides


def smaller(problem: Problem) -> Problem:
    """A problem of the same kind that the CPU device runs in a few seconds."""
    while emulation_seconds(problem) > _SUGGESTED_EMULATION:
        for changes in _reductions(problem):
            try:
                reduced = dataclasses.replace(problem, **changes)
            except ProblemError:
                continue
            if reduced != problem:
                problem = reduced
                break
        else:
            break
    return problem


def as_flags(problem: Problem) -> str:
    """The flags of `rawconv conv` that give a problem's shape, type and layout."""
    usual: dict[str, Any] = {"stride": 1, "dilation": 1, "pad_left": 0, "groups": 1, "vector": 1, "layout": "nchw"}
    values = problem.to_dict() | {"dtype": problem.math}
    usual |= {"pad_right": values.get("pad_left"), "border": "zero", "direction": "forward"}
    words = [] if problem.op == "conv" else ["--op", problem.op]
    for name in ("m", "n", "c", "k", "size", "filter", *usual, "dtype"):
        value = values.get(name)
        items = value if isinstance(value, list) else [value]
        if value is not None and value != usual.get(name) and items != [usual.get(name)] * len(items):
            words += [f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}", "x".join(map(str, items))]
    return " ".join(words)


def check_emulation(problem: Problem, *, from_shell: bool) -> None:
    if (seconds := emulation_seconds(problem)) <= LONGEST_EMULATION:
        return
    took = f"{seconds / 3600:,.1f} hours" if seconds > 7200 else f"{seconds / 60:.0f} minute(s)"
    small = smaller(problem)
    if from_shell:
        advice = f"add --force, or try a smaller one: rawconv conv --device cpu {as_flags(small)}"
    else:
        x_shape = small.y_shape if small.written == "x" else small.x_shape
        advice = f"call a plan (rawconv.plan has no such limit), or try x {x_shape} with w {small.w_shape}"
    raise ProblemError(
        f"too large for the CPU device, which emulates a GPU and would take about {took}. Use a GPU, {advice}"
    )

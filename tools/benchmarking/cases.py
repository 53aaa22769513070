"""What is measured, and the least time that each case could take."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.family import Config, Source
from rawconv.ops import choices, defaults, search
from rawconv.problems import suites
from rawconv.problems.conv import ConvProblem
from tools.benchmarking import layers

# What an H100 80GB HBM3 sustains on large copies and matrix products.
BYTES_A_SECOND = 3.0e12
OPERATIONS_A_SECOND = {"fp16": 800e12, "bf16": 800e12, "tf32": 400e12, "fp32": 52e12, "int8": 1500e12}

FORWARD_GROUPS = (
    *(f"core42/{math}/{layout}" for math in ("fp16", "bf16", "tf32", "fp32") for layout in ("nhwc", "nchw")),
    "networks24/fp16/nhwc",
    "networks24/fp16/nchw",
    "unseen/fp16/nhwc",
    "unseen/fp16/nchw",
    "core42/int8/nhwc",
)
GRADIENT_GROUPS = tuple(
    f"{suite}/bf16/{layout}/{direction}"
    for direction in ("data", "weights")
    for suite in ("core42", "networks24", "unseen")
    for layout in ("nhwc", "nchw")
)
REPORTED_GROUPS = (*FORWARD_GROUPS, *GRADIENT_GROUPS)
GROUPS = (
    *REPORTED_GROUPS,
    *(
        f"timed/bf16/{layout}/{direction}"
        for direction in ("forward", "data", "weights")
        for layout in ("nhwc", "nchw")
    ),
)


@dataclass(frozen=True)
class Case:
    group: str  # suite/type/layout, and the direction of a gradient
    name: str
    problem: ConvProblem

    @property
    def floor_us(self) -> float:
        problem = self.problem
        return 1e6 * max(problem.flop / OPERATIONS_A_SECOND[problem.math], problem.min_bytes / BYTES_A_SECOND)

    @property
    def has_peer(self) -> bool:
        """Whether it is reported, and PyTorch runs it in one call."""
        return (
            self.group in REPORTED_GROUPS
            and self.problem.pad_left == self.problem.pad_right
            and self.problem.dtype != "int8"
        )


def cases(group: str) -> list[Case]:
    suite, math, layout, *direction = group.split("/")
    problems = (layers if suite in layers.NAMES else suites).load(suite, dtype=math, layout=layout)
    if direction:
        problems = {name: dataclasses.replace(p, direction=direction[0]) for name, p in problems.items()}
    if math == "int8":
        problems = {name: dataclasses.replace(p, out_dtype="int8", scaled=True) for name, p in problems.items()}
    return [Case(group, name, problem) for name, problem in problems.items()]


class Lineup(NamedTuple):
    """Configurations."""

    picks: dict[str, Config]  # the planner's, with and without a compiler
    shortlist: list[Config]  # those that `tune=True` would time
    sources: set[Source]  # of them all


def lineup(problem: ConvProblem, info: DeviceInfo, tune: bool) -> Lineup:
    prebuilt = choices.quick(problem, info) or [each for each in choices.offered(problem, info) if each.prebuilt]
    picks = {"untuned": defaults.ranked(problem, info)[0], "prebuilt": prebuilt[0]}
    shortlist = search.shortlist(choices.runnable(choices.offered(problem, info), info)) if tune else []
    return Lineup(
        {mode: choice.config for mode, choice in picks.items()},
        [choice.config for choice in shortlist],
        {source for choice in (*picks.values(), *shortlist) for source in choice.candidate.sources},
    )

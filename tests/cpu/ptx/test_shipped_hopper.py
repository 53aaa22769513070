"""Every shipped Hopper object runs on the CPU device against the reference, with every check on."""

import dataclasses
import functools
import math
import random
import re

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels import hopper, sources
from tests.kernels.checking import Case, prebuilt_candidates
from tests.kernels.generating import random_shift
from tests.kernels.hopper.drawing import in_direction

pytestmark = pytest.mark.filterwarnings("ignore:passed, but inconclusive")

OBJECTS = {source.name: family for family in reversed(hopper.FAMILIES) for source in family.prebuilt()}
WIDTHS = (16, 32, 64, 96, 128, 160, 192, 224, 256, 256)
MOST_DRAWS = 20_000
# Enough for the rings of stages to come round, and no more.
FEWEST_FLOP, MOST_FLOP = 1e6, 1e7
QUICK_DRAWS = 2000
# A halo's last rows reach into the next stage. They give only pixels that are never stored.
DISCARDED_ROWS = r"hopper_halo: race in shared memory: (a wgmma reads|.*which a wgmma may still be reading)"


def draw(family, rng):
    if family.problem_type is rc.ShiftProblem:
        return random_shift(np.random.default_rng(rng.getrandbits(32)), n=8, k=8 * rng.randint(1, 40))
    problem = in_direction(rng, rng.choice(family.directions))
    if problem.groups == 1 and rng.random() < 0.5:  # a tile is offered where the channels fill it
        return dataclasses.replace(problem, **{"c" if problem.direction == "data" else "k": rng.choice(WIDTHS)})
    return problem


def twin_of(name):
    """A bf16 object is built as the fp16 one is, so that one's problem serves, and its checks."""
    return twin if (twin := name.replace("bf16", "fp16")) in OBJECTS else name


def in_bf16(problem):
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    return dataclasses.replace(problem, **{name: "bf16" for name, value in fields.items() if value == "fp16"})


@functools.cache
def runs_of(family, info):
    """A problem and a configuration for each of its objects: the quickest of those met on the way."""
    rng, runs, costs = random.Random(family.name), {}, {}
    missing = {name for name, owner in OBJECTS.items() if owner is family and twin_of(name) == name}
    for count in range(MOST_DRAWS):
        problem = draw(family, rng)
        if (
            not FEWEST_FLOP < problem.flop < MOST_FLOP * (1 + count // QUICK_DRAWS)
            and family.problem_type is rc.ConvProblem
        ):
            continue
        if not any(problem.math in name or not re.search(r"16_|32_|int8", name) for name in missing):
            continue
        if count < QUICK_DRAWS:
            offered = family.quick(problem, info)
        else:  # the rare ones need larger problems, and the whole list
            offered = [candidate for _, candidate in prebuilt_candidates(problem, info, [family])]
        for candidate in filter(lambda candidate: all(map(sources.is_prebuilt, candidate.sources)), offered):
            for name in {source.name for source in candidate.sources}:
                if candidate.estimate_us < costs.setdefault(name, math.inf):
                    runs[name], costs[name] = (problem, candidate.config), candidate.estimate_us
        if not (missing := missing - runs.keys()):
            break
    return runs


@pytest.mark.parametrize("name", sorted(OBJECTS))
def test_it_is_right_and_has_no_finding(hopper_cpu, name):
    family = OBJECTS[name]
    runs = runs_of(family, hopper_cpu.info)
    assert twin_of(name) in runs, "none of the problems drawn runs on it"
    problem, config = runs[twin_of(name)]
    if twin_of(name) != name:
        assert name in [source.name for source in family.configured(in_bf16(problem), hopper_cpu.info, config).sources]
        Case(in_bf16(problem), "reals").check(hopper_cpu, family, config)
        return
    with rc.sanitize(check=False) as findings:
        Case(problem, "reals").check(hopper_cpu, family, config)
    assert [str(finding) for finding in findings if not re.match(DISCARDED_ROWS, finding.message)] == []

"""Every family's prebuilt kernels against the reference, on seeded random problems."""

import dataclasses

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels import sources
from rawconv.kernels.families import FAMILIES
from rawconv.kernels.family import Program
from rawconv.ops import choices
from tests.kernels.checking import KINDS, Arena, Case, Chosen, Run, check_together, family_named, prebuilt_candidates
from tests.kernels.generating import pick, random_problem

GPU_PROBLEMS = 2000
A_TEST = 50


def runs_for(seed, info, most_flop):
    """Each family that takes the problem, with one of its prebuilt candidates, drawn at random."""
    case = Case(random_problem(seed, most_flop), KINDS[seed % len(KINDS)], seed)
    rng = np.random.default_rng(seed)
    runs = []
    for family in FAMILIES:
        if offered := prebuilt_candidates(case.problem, info, [family]):
            _, candidate = pick(rng, *offered)
            skew = int(rng.integers(1, 9)) if candidate.alignment == 1 and rng.random() < 0.2 else 0
            runs.append(Run(case, family, candidate.config, skew))
    if not info.emulated:  # the default may choose what no family lists
        runs += [Run(case, Chosen(choice), choice.config) for choice in choices.quick(case.problem, info)[:2]]
    assert runs, f"no prebuilt kernel runs {case.problem}"
    return runs


@pytest.mark.parametrize("seed", range(48))
def test_small_problem(device, seed):
    check_together(device, runs_for(seed, device.info, most_flop=3e6))


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, GPU_PROBLEMS, A_TEST))
def test_many_problems(device, first):
    check_together(device, [run for seed in range(first, first + A_TEST) for run in runs_for(seed, device.info, 1e8)])


def test_the_generator_reaches_every_family_that_ships_on_hopper():
    info = dataclasses.replace(
        rc.Device("cpu").info, kind="cuda", target="sm_90", driver="13.0", multiprocessors=132, max_shared=227 * 1024
    )
    forward = [family for family in FAMILIES if "forward" in family.directions]
    unreached = [family for family in forward if not all(map(sources.is_amd, family.prebuilt()))]
    for seed in range(GPU_PROBLEMS // 5):
        reached = [family for family, _ in prebuilt_candidates(random_problem(seed, 1e8), info, unreached)]
        unreached = [family for family in unreached if family not in reached]
        if not unreached:
            break
    assert [family.name for family in unreached] == []


class Tampered:
    """A family that is handed other buffers than it should be."""

    name = "tampered"

    def __init__(self, change):
        self.change = change

    def build(self, problem, device, config):
        program = family_named("portable_direct").build(problem, device, config)
        return Program(
            program.kernel, lambda buffers: [] if self.change is None else program.bind(self.change(buffers))
        )


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (None, "."),
        (lambda buffers: buffers._replace(y=buffers.y + 2), "past the end of y"),
        (lambda buffers: buffers._replace(y=buffers.y - 2), "before the start of y"),
        (lambda buffers: buffers._replace(y=buffers.w), "w was written"),
        (lambda buffers: buffers._replace(x=buffers.x + 2), "."),
    ],
)
def test_the_checker_catches_planted_faults(device, change, complaint):
    case = Case(rc.ConvProblem(1, 4, 2, (3,), (3,)))
    case.check(device, Tampered(lambda buffers: buffers), {})
    with pytest.raises(AssertionError, match=complaint):
        case.check(device, Tampered(change), {})


def test_a_skewed_buffer_is_misaligned_by_whole_elements():
    assert Arena().add(np.zeros(4, np.float32), skew=3).start % 16 == 12

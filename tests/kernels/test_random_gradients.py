"""Seeded random gradients, bit for bit against PyTorch in float64, on integers."""

import dataclasses

import numpy as np
import pytest

from rawconv.kernels.portable import targets
from rawconv.ops import choices
from tests.amd.shipped import device_for
from tests.kernels.checking import Case, Chosen, Run, check_together
from tests.kernels.generating import pick, random_gradient

pytest.importorskip("torch")
from tests.reference.oracle import torch_gradients

GPU_PROBLEMS = 2000
A_TEST = 50
DIRECTIONS = ("data", "weights")


def runs_for(seed, direction, info, most_flop):
    """The default choice among the prebuilt ones and, on a GPU, one drawn from each family."""
    rng = np.random.default_rng(seed)
    problem = random_gradient(rng, direction, most_flop)
    if direction == "data":
        problem = dataclasses.replace(problem, bias=False, scaled=False, residual=False, activation=None)
    case = Case(problem, "integers", seed)
    theirs = torch_gradients(problem, case.arrays)
    for name, expected in case.references.items():
        assert np.array_equal(theirs[name], expected.exact), problem
        assert not expected.bound.any(), f"{problem} is not exact in every order"
    prebuilt = [choice for choice in choices.offered(problem, info) if choice.prebuilt]
    chosen = choices.quick(problem, info)[:1]
    for name in {} if info.emulated else dict.fromkeys(choice.family.name for choice in prebuilt):
        chosen.append(pick(rng, *(choice for choice in prebuilt if choice.family.name == name)))
    skews = [pick(rng, 0, 0, 0, 1, 4) if choice.candidate.alignment == 1 else 0 for choice in chosen]
    return [Run(case, Chosen(choice), choice.config, skew) for choice, skew in zip(chosen, skews, strict=True)]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("seed", range(16))
def test_small_gradient(device, direction, seed):
    check_together(device, runs_for(seed, direction, device.info, most_flop=1e6))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("seed", range(16, 31))
def test_small_gradient_on_amd(direction, seed):
    device = device_for(targets.AMD[seed % len(targets.AMD)])
    check_together(device, runs_for(seed, direction, device.info, most_flop=1e6))


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("first", range(0, GPU_PROBLEMS, A_TEST))
def test_many_gradients(device, direction, first):
    seeds = range(first, first + A_TEST)
    check_together(device, [run for seed in seeds for run in runs_for(seed, direction, device.info, 1e8)])

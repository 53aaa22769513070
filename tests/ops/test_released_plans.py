"""Configurations that the first release printed, and plans that it pickled, still plan."""

import dataclasses
import json
import pickle
from pathlib import Path

import pytest

import rawconv as rc
from rawconv.kernels.families import FAMILIES
from rawconv.ops import choices
from tests.kernels.checking import H100, family_named
from tests.kernels.generating import random_problem
from tests.ops.test_planner import run

FIXTURES = Path(__file__).parents[1] / "fixtures" / "formats"
A100 = dataclasses.replace(H100, name="A100", target="sm_80", multiprocessors=108, max_shared=166912, l2_size=40 << 20)
KINDS = {"conv": rc.ConvProblem, "shift": rc.ShiftProblem, "gemm": rc.GemmProblem}
LAYER = rc.ConvProblem(32, 64, 64, (56, 56), (3, 3), pad_left=1, layout="nhwc")


def test_each_printed_configuration_names_one_choice():
    rows = [json.loads(line) for line in (FIXTURES / "configurations-v1.jsonl").read_bytes().splitlines()]
    assert len({config["family"] for row in rows for config in row["configs"]}) == 15
    for row in rows:
        problem, info = KINDS[row["op"]](**row["problem"]), {"H100": H100, "A100": A100}[row["device"]]
        for config in row["configs"]:
            (choice,) = choices.narrowed(problem, info, None, config)
            assert choice.config == config


def test_pickled_plans_run():
    plans = pickle.loads((FIXTURES / "plans-v1.pickle").read_bytes())
    assert [plan.config["family"] for plan in plans[1:]] == ["direct_gather", "portable_direct", "portable_shift"]
    for plan in plans:
        run(plan)


@pytest.mark.parametrize("name", ["hopper_im2col", "hopper_patch", "hopper_halo", "direct_blocks"])
def test_a_configuration_plans_when_its_family_offers_it_no_more(name, monkeypatch):
    problem = dataclasses.replace(LAYER, c=16, k=16) if name == "direct_blocks" else LAYER
    config = choices.offered(problem, H100, family=name)[-1].config
    monkeypatch.setattr(family_named(name), "candidates", lambda problem, info: [])
    assert [choice.config for choice in choices.narrowed(problem, H100, None, config)] == [config]


def test_whatever_a_family_offers_is_valid():
    offered = [
        (family, problem, candidate)
        for problem in (random_problem(seed, 1e8) for seed in range(20))
        for family in FAMILIES
        if family.takes(problem) and family.refusal(problem, H100) is None
        for candidate in family.candidates(problem, H100)[:8]
    ]
    assert offered
    for family, problem, candidate in offered:
        found = family.configured(problem, H100, candidate.config)
        assert (found.config, found.sources) == (candidate.config, candidate.sources)


@pytest.mark.parametrize("name", ["hopper_im2col", "hopper_patch", "hopper_halo"])
@pytest.mark.parametrize(
    "change", [{"tile_k": 100}, {"blocks": 0}, {"blocks": 4, "tile_k": 256}, {"row": "128"}, {"store_bytes": 3}]
)
def test_a_configuration_that_cannot_run_is_refused(name, change):
    config = choices.offered(LAYER, H100, family=name)[0].config | change
    with pytest.raises(rc.ProblemError, match="is not among"):
        choices.narrowed(LAYER, H100, None, config)

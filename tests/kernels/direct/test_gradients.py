"""The direct gradient families on seeded problems of the kinds that they are for, in any cut that they offer."""

import random

import pytest

import rawconv as rc
from rawconv.kernels.direct import gradients
from tests.kernels.checking import H100, KINDS, Case, family_named
from tests.kernels.direct.drawing import geometry

CHANNELS = {
    "direct_weight_gradient": [
        *((1, c, k) for c, k in [(1, 4), (3, 32), (3, 75), (2, 7), (16, 16), (45, 24), (72, 3), (8, 136)]),
        *((groups, c, c) for groups, c in [(24, 1), (13, 1), (72, 1), (6, 4), (3, 16), (5, 3)]),
        *[(8, 1, 2), (3, 12, 5), (10, 2, 1)],
    ],
    "direct_depthwise_data": [
        *((groups, 1, 1) for groups in (1, 5, 16, 27, 72)),
        *[(7, 2, 2), (5, 4, 4), (9, 8, 8)],
        *[(24, 1, 2), (7, 1, 2), (6, 1, 4), (3, 1, 4), (5, 1, 8)],
    ],
    "direct_stem_data": [(1, c, k) for c, k in [(1, 40), (3, 32), (3, 7), (4, 24), (8, 16)]],
}


def draw(name, seed, info):
    """A problem that the family takes, and one of its layouts."""
    rng, family = random.Random(seed), family_named(name)
    groups, c, k = CHANNELS[name][seed // 2 % len(CHANNELS[name])]
    while True:
        options = {"dtype": rng.choice(("fp16", "bf16")), "layout": ("nhwc", "nchw")[seed % 2], "groups": groups}
        if family.directions == ("weights",):
            options |= {"out_dtype": rng.choice((None, "fp32")), "bias": rng.random() < 0.3}
        elif rng.random() < 0.4:
            options |= {"bias": True, "scaled": rng.random() < 0.5, "activation": rng.choice((None, "relu"))}
        shape = geometry(rng, taps=(1, 2, 3, 3, 5, 7))
        problem = rc.ConvProblem(
            rng.randint(1, 3), groups * c, groups * k, **shape, **options, direction=family.directions[0]
        )
        if family.refusal(problem, info) is None:
            return problem, rng.choice(family.fitting(problem, info))


@pytest.fixture
def nvidia(device):
    if not device.info.target.startswith("sm_"):
        pytest.skip("the direct kernels are for NVIDIA")
    return device


@pytest.mark.parametrize(
    ("name", "seed"), [(name, seed) for name, kinds in CHANNELS.items() for seed in range(2 * len(kinds))]
)
def test_random_problems(nvidia, name, seed):
    for round_ in range(1 if nvidia.info.emulated else 6):
        problem, layout = draw(name, seed + 1020 * round_, nvidia.info)
        # Smaller tiles than the family would choose, so that a small problem has several, and overhanging ones.
        config = layout.config | {key: -(-layout.config[key] // (1 + seed // 2 % 3)) for key in ("tile_h", "tile_w")}
        Case(problem, KINDS[(seed + round_) % 3], seed).check(nvidia, name, config)


def test_an_infinity_that_no_window_of_a_tap_holds_stays_out_of_its_gradient(nvidia):
    problem = rc.ConvProblem(1, 8, 8, (5, 7), (3, 3), layout="nhwc", direction="weights")
    case = Case(problem)
    case.arrays["x"][0, -1, -1] = float("inf")
    config = family_named("direct_weight_gradient").fitting(problem, nvidia.info)[0].config | {"tile_h": 4, "tile_w": 8}
    result = case.run(nvidia, family_named("direct_weight_gradient").build(problem, nvidia, config))
    finite = abs(result.astype("float32")) < float("inf")
    assert not finite[:, -1, -1].any() and finite.sum() == finite.size * 8 // 9


@pytest.mark.parametrize("family", gradients.FAMILIES, ids=lambda family: family.name)
def test_a_cut_that_does_not_fit_or_is_not_whole_is_no_configuration(family):
    problem, layout = draw(family.name, 0, H100)
    assert family.configured(problem, H100, layout.config).config == layout.config
    for change in ({"tile_h": 4096, "tile_w": 4096}, {"tile_w": 0}, {"tile_w": "2"}, {"other": 1}):
        assert family.configured(problem, H100, layout.config | change) is None

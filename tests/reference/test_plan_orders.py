"""Each kernel that states its order of summation gives the reference's very bits."""

import pytest

import rawconv as rc
from rawconv.ops import planner
from rawconv.reference import data

PADDED = {"filter": (3, 3), "pad_left": (1, 1)}
WIDE = {"out_dtype": "fp32"}  # which shows nearly any change of order
PROBLEMS = {
    "epilogue": rc.ConvProblem(
        1, 96, 32, (6, 10), **PADDED, layout="nhwc", bias=True, scaled=True, residual=True, activation="relu"
    ),
    "planes": rc.ConvProblem(1, 96, 32, (5, 7), **PADDED, dtype="bf16", **WIDE),
    "skipped taps": rc.ConvProblem(1, 64, 16, (3, 130), (5, 2), pad_left=(4, 0), layout="nhwc", **WIDE),
    "3d": rc.ConvProblem(1, 32, 16, (3, 4, 8), (2, 3, 2), pad_left=(1, 1, 0), layout="nhwc", **WIDE),
    "patches": rc.ConvProblem(2, 3, 32, (12, 12), (6, 6), stride=(6, 6), **WIDE),
    "tf32": rc.ConvProblem(1, 32, 32, (6, 8), **PADDED, dtype="tf32"),
    "fp32": rc.ConvProblem(1, 40, 16, (6, 8), **PADDED, dtype="fp32", layout="nhwc"),
    "flipped": rc.ConvProblem(1, 32, 48, (6, 8), **PADDED, layout="nhwc", direction="data", **WIDE),
    "gemm": rc.GemmProblem(40, 48, 200, dtype="tf32"),
    "shift": rc.ShiftProblem(8, 64, 32, (4, 4), (1, 0, -1, 0) * 16, (0, 1, 0, -1) * 16, **WIDE),
}


@pytest.fixture
def chip(device):
    return rc.Device("cpu:sm_90") if device.info.emulated and not device.info.is_amd else device


def one_of_each_kind(problem, chip):
    kinds = {}
    for choice in sorted(planner.choices(problem, chip), key=lambda choice: not choice.prebuilt):
        config = choice.config
        if not config["family"].startswith(("direct", "portable_tables")) and choice.order(chip.info) is not None:
            kinds.setdefault((config["family"], config.get("splits", 1) > 1, config.get("folded")), config)
    return list(kinds.values())


def check(problem, chip, config):
    plan, inputs = rc.plan(problem, chip, config=config), data.operands(problem)
    output = chip.empty(problem.output.shape, problem.output.dtype)
    plan(**{key: chip.array(array) for key, array in inputs.items()}, **{problem.output.name: output})
    expected = rc.reference.expect(plan, **inputs)
    assert not expected.bound.any() or expected.hardware is None
    assert rc.compare(output, expected), plan.config


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_plan_gives_the_bits_of_its_order(chip, name):
    configs = one_of_each_kind(PROBLEMS[name], chip)
    assert configs or chip.info.target != "sm_90"
    for config in configs:
        check(PROBLEMS[name], chip, config)


@pytest.mark.parametrize(
    ("family", "problem"),
    [
        ("direct_gather", rc.ConvProblem(1, 3, 16, (8, 8), **PADDED, stride=2, layout="nhwc", **WIDE)),
        ("direct_blocks", rc.ConvProblem(1, 16, 16, (8, 8), **PADDED, layout="nhwc", **WIDE)),
        ("direct_blocks", rc.ConvProblem(1, 32, 32, (8, 8), **PADDED, groups=8, dtype="bf16", **WIDE)),
        ("direct_depthwise", rc.ConvProblem(1, 16, 16, (8, 8), **PADDED, groups=8, layout="nhwc", **WIDE)),
        ("direct_planes", rc.ConvProblem(1, 4, 4, (8, 8), **PADDED, groups=2, **WIDE)),
    ],
)
def test_the_direct_families(chip, family, problem):
    if chip.info.is_amd:
        pytest.skip("they are for NVIDIA's chips")
    check(problem, chip, {"family": family})

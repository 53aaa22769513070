"""The large tiles of CDNA, on the emulated chips. tests/amd runs every object, and holds each to its budget."""

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels.amd import tiles
from rawconv.kernels.amd.igemm import Tiling
from rawconv.kernels.portable import split_sum
from rawconv.ops import planner
from rawconv.reference import data
from tests.kernels.checking import Case, family_named
from tests.kernels.generating import pick, random_conv

FAMILY = family_named("amd_igemm")


def channels_last(*fields, **options):
    return rc.ConvProblem(*fields, layout="nhwc", **options)


def random_case(rng, info):
    """Of a few turns and blocks, since the emulator works through every product of a tile, however empty."""
    while True:
        problem = random_conv(rng, layout="nhwc", filter_layout=None)
        if FAMILY.refusal(problem, info) is None:
            tile, turns = (
                pick(rng, *tiles.shipped(problem.dtype, info.target)),
                -(-problem.depth * problem.itemsize // 64),
            )
            if Tiling(tile).blocks(problem) * tile.pixels * tile.filters * turns <= 1 << 18:
                return problem, Tiling(tile, split_sum.evened(turns, pick(rng, 1, 1, 2, 3))).config


@pytest.mark.parametrize("seed", range(6))
def test_random_problems(seed):
    rng = np.random.default_rng(seed)
    device = rc.Device(f"cpu:{pick(rng, *tiles.TARGETS)}")
    problem, config = random_case(rng, device.info)
    Case(problem, pick(rng, "integers", "reals", "non-finite"), seed).check(device, FAMILY, config)


@pytest.mark.parametrize(("chip", "dtype"), [("gfx908", "bf16"), ("gfx90a", "fp32"), ("gfx942", "fp16")])
def test_it_sums_in_the_order_that_it_states(chip, dtype):
    device = rc.Device(f"cpu:{chip}")
    problem = channels_last(1, 24, 8, (4, 5), (2, 2), pad_left=1, dtype=dtype, out_dtype="fp32")
    plan, inputs = (
        rc.plan(problem, device, config={"family": FAMILY.name, "tile": "128x128", "splits": 2}),
        data.operands(problem),
    )
    y = device.empty(problem.y_shape, "fp32")
    plan(*map(device.array, inputs.values()), y)
    assert rc.compare(y, rc.reference.expect(plan, **inputs))
    assert not rc.compare(y, rc.reference.expect(problem, **inputs, hardware=chip))


def test_more_blocks_than_chiplets():
    problem = channels_last(1, 8, 132, (5 * 128 + 3,), (1,))
    Case(problem).check(rc.Device("cpu:gfx942"), FAMILY, {"tile": "128x128", "splits": 1})


def test_images_past_32_bits():
    """Each tile's buffer starts at its own image. Only the rows that the long stride reads have pages."""
    device, rng = rc.Device("cpu:gfx950"), np.random.default_rng(0)
    problem = channels_last(8, 16, 4, (2500, 16000), (1, 1), stride=(2500, 125), dtype="int8")
    read, w = rng.integers(-9, 9, (8, 128, 16), "i1"), rng.integers(-9, 9, problem.w_shape, "i1")
    x, y = device.empty(problem.x_shape, "i1"), device.empty(problem.y_shape, "i4")
    for image, pixels in enumerate(read):
        x[image, 0].copy_from(np.repeat(pixels, 125, 0))
    rc.plan(problem, device, config={"family": FAMILY.name, "tile": "128x128", "splits": 1})(x, device.array(w), y)
    assert np.array_equal(y.numpy()[:, 0], read.astype("i4") @ w.reshape(4, 16).T)
    x.free()


@pytest.mark.parametrize(
    ("problem", "wanted"),
    [
        (channels_last(128, 256, 256, (28, 28), (3, 3), pad_left=1), {"splits": 1}),
        (channels_last(128, 256, 256, (28, 28), (3, 3), pad_left=1, direction="data"), {"flipped": 1}),
        (channels_last(128, 64, 64, (56, 56), (3, 3), pad_left=1), {"tile": "256x64"}),
        (rc.GemmProblem(8192, 8192, 4096, trans_b=True, dtype="bf16"), {"splits": 1}),
    ],
)
def test_large_layers_get_large_tiles(problem, wanted):
    config = planner.choices(problem, "cpu:gfx942")[0].config
    assert config.items() >= {"family": FAMILY.name, **wanted}.items() and config["tile"].startswith("256x")


def test_a_small_image_splits_its_sum():
    best = FAMILY.candidates(channels_last(1, 512, 512, (7, 7), (3, 3), pad_left=1), rc.Device("cpu:gfx942").info)[0]
    assert best.config["splits"] > 4


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (rc.ConvProblem(1, 8, 8, (4, 4), (1, 1)), "only channels-last"),
        (channels_last(1, 12, 8, (4, 4), (1, 1)), "whole chunks"),
        (channels_last(1, 8, 8, (64,), (30,)), "add up to at most 31"),
        (channels_last(1, 8, 8, (1 << 14, 1 << 13), (1, 1)), "less than 2 GiB"),
    ],
)
def test_refusals(problem, reason):
    assert reason in FAMILY.refusal(problem, rc.Device("cpu:gfx942").info)


def test_no_race_and_no_missing_wait_in_an_odd_number_of_turns():
    with rc.sanitize():
        Case(channels_last(1, 32, 8, (9,), (5,))).check(
            rc.Device("cpu:gfx942"), FAMILY, {"tile": "128x128", "splits": 1}
        )

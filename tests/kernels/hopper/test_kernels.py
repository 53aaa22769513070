"""The Hopper families. Their planning is tested anywhere; their kernels need sm_90."""

import contextlib
import dataclasses
import math
import random

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels import hopper, sources
from rawconv.kernels.hopper import im2col_schedule
from rawconv.kernels.hopper.patch.schedule import run_words
from rawconv.kernels.hopper.patch.shapes import shape_with
from tests.kernels.checking import H100, KINDS, Case, family_named, prebuilt_candidates
from tests.kernels.hopper.drawing import taken_by, wide_problem

WAYS = [
    pytest.param(family, direction, id=f"{family.name}-{direction}")
    for family in hopper.FAMILIES
    if family.problem_type is rc.ConvProblem
    for direction in family.directions
]
CONVOLUTIONS = [way.values[0] for way in WAYS if way.values[1] == "forward"]


def window_origins(deep):
    """The flat input index of each output pixel's window."""
    images, *positions = np.indices((deep.n, *deep.out_size)).reshape(4, -1)
    origins = images
    for position, size, stride, pad in zip(positions, deep.size, deep.stride, deep.pad_left, strict=True):
        origins = origins * size + position * stride - pad
    return origins


@pytest.mark.parametrize("seed", range(4))
def test_a_flat_patch_holds_every_window_of_every_tile(seed):
    rng, checked = random.Random(seed), 0
    for _ in range(100):
        deep, pixels = wide_problem(rng, dtype="fp16").as_3d(), rng.choice([128, 256, 384])
        if (shape := shape_with(deep, pixels, 0)) is None:
            continue
        origins, plane = window_origins(deep), math.prod(deep.size)
        assert (np.diff(origins) >= 0).all(), deep
        reach = (deep.filter[1] - 1) * deep.dilation[1] * deep.size[2] + (deep.filter[2] - 1) * deep.dilation[2]
        first = origins[::pixels]
        last = origins[np.minimum(np.arange(1, len(first) + 1) * pixels, len(origins)) - 1] + reach
        assert (last - first < shape.run_length).all(), deep
        first, last, words = np.maximum(first, 0), np.maximum(last, 0), (plane + 1) // 2
        first_word = first // plane * words + first % plane // 2
        last_word = last // plane * words + (last % plane + plane % 2) // 2
        assert (last_word - first_word < run_words(deep, shape)).all(), deep
        checked += 1
    assert checked > 20


def test_only_hopper_is_offered_them():
    problem = rc.ConvProblem(8, 64, 64, (28, 28), (3, 3))
    for family in CONVOLUTIONS:
        assert family.refusal(problem, H100) is None
        assert "Hopper" in family.refusal(problem, dataclasses.replace(H100, target="sm_100"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("family", "direction"), WAYS)
def test_a_prebuilt_configuration_is_right_on_the_emulator(family, direction, seed):
    device, rng = rc.Device("cpu:sm_90"), random.Random(f"{family.name} {direction} {seed}")
    offered = []
    while not offered:
        problem = taken_by(family, rng, direction, device.info, most_flop=1e7)
        offered = prebuilt_candidates(problem, device.info, [family])
    # For pixels that they drop, the halo kernel reads past its stage, and all read a residual that was not fetched.
    checks = rc.sanitize(waive=["uninitialised"] if problem.residual else [])
    with contextlib.nullcontext() if family.name == "hopper_halo" else checks:
        Case(problem, KINDS[seed], seed).check(device, family, rng.choice(offered)[1].config)


@pytest.mark.parametrize(
    ("family", "fields", "config"),
    [
        ("hopper_im2col", {"filter": (3, 2), "direction": "data"}, {"transposed": 1, "tile_k": 96}),
        ("hopper_halo", {"filter": (2, 3), "direction": "data"}, {"transposed": 1}),
        ("hopper_phases", {"filter": 3, "stride": (2, 3), "direction": "data"}, {"transposed": 1}),
        ("hopper_phases", {"filter": 3, "stride": 2, "direction": "data", "layout": "nchw"}, {"pairs": 1}),
        ("hopper_phases", {"filter": (2, 3), "stride": (2, 3), "pad_left": 0, "direction": "data"}, {"transposed": 1}),
        ("hopper_weights_patch", {"filter": 2, "direction": "weights", "layout": "nchw"}, {"loads": 32}),
        ("hopper_im2col", {"filter": 1, "pad_left": 0, "c": 40, "direction": "data"}, {"transposed": 1, "tile_k": 48}),
        ("hopper_im2col", {"filter": 2, "groups": 2, "direction": "data"}, {"transposed": 1}),
        ("hopper_weights_im2col", {"filter": 2, "n": 9, "direction": "weights"}, {"splits": 1}),
        ("hopper_weights_im2col", {"filter": 1, "n": 9, "c": 45, "direction": "weights"}, {"tile_k": 32}),
        ("hopper_im2col", {"filter": 3, "groups": 4, "k": 160, "residual": True}, {"row": 64, "tile_k": 48}),
        ("hopper_im2col", {"filter": 3, "stride": 2, "k": 64, "c": 256}, {"splits": 3}),
        ("hopper_phases", {"filter": 3, "stride": 2, "groups": 4, "k": 96, "direction": "data"}, {"row": 64}),
        ("hopper_im2col", {"filter": 2, "k": 21, "residual": True, "bias": True}, {"store_bytes": 32}),
        *(
            (family, {"filter": 3, "k": 40, "size": (3, 45), "layout": "nchw", "bias": True}, {"store_bytes": 32})
            for family in ("hopper_im2col", "hopper_patch", "hopper_halo")
        ),
    ],
)
def test_a_compiled_configuration_is_right_on_the_emulator(family, fields, config):
    device = rc.Device("cpu:sm_90")
    if not sources.can_compile(device.info):
        pytest.skip("needs NVRTC")
    problem = rc.ConvProblem(**{"n": 2, "c": 96, "k": 32, "size": (7, 9), "layout": "nhwc", "pad_left": 1} | fields)
    whole = rc.plan(problem, device, config={"family": family, **config}).config
    Case(problem).check(device, family, {key: value for key, value in whole.items() if key != "family"})


@pytest.mark.parametrize("pingpong", [0, 1])
def test_weights_that_stay_in_the_stages_serve_every_tile_of_a_block(monkeypatch, pingpong):
    device = rc.Device("cpu:sm_90")
    monkeypatch.setattr(device, "info", dataclasses.replace(device.info, multiprocessors=2))
    problem = rc.ConvProblem(2, 136, 128, (19, 21), 1, layout="nhwc")
    tiling = im2col_schedule.Tiling(tile_k=64, blocks=1, row=128, pingpong=pingpong)
    schedule = im2col_schedule.Schedule(problem, tiling, device.info)
    assert im2col_schedule.keeps_weights(problem, tiling, schedule)
    for multiprocessors in (2, 3):  # with three, a block's tiles take different filters
        device.info = dataclasses.replace(device.info, multiprocessors=multiprocessors)
        with rc.sanitize():
            Case(problem).check(device, "hopper_im2col", tiling._asdict())


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize(("family", "direction"), WAYS)
def test_a_random_configuration_is_right(device, family, direction, seed):
    if device.info.target != "sm_90":
        pytest.skip("needs a Hopper GPU")
    rng = random.Random(f"{family.name} {direction} {seed}")
    # With few multiprocessors, small problems give each block many tiles, and the rings many laps.
    info = dataclasses.replace(device.info, multiprocessors=rng.choice([2, 6, device.info.multiprocessors]))
    problem = taken_by(family, rng, direction, info)
    config = rng.choice(family.candidates(problem, info)).config
    whole, device.info = device.info, info
    try:
        for kind in KINDS:
            Case(problem, kind, seed).check(device, family, config)
    finally:
        device.info = whole


@pytest.mark.parametrize(("family", "direction"), WAYS)
def test_what_a_family_offers_it_takes_back_as_a_configuration(family, direction):
    rng = random.Random(family.name)
    for _ in range(6):
        problem = taken_by(family, rng, direction, H100)
        candidate = rng.choice(family.candidates(problem, H100))
        again = family.configured(problem, H100, candidate.config)
        assert (again.sources, again.estimate_us) == (candidate.sources, candidate.estimate_us)
        for key in candidate.config:
            assert family.configured(problem, H100, {**candidate.config, key: -1}) is None, key


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("family", CONVOLUTIONS, ids=lambda family: family.name)
def test_overlapping_launches_wait_for_each_other(device, family, layout):
    """Each launch reads what the last one wrote and overwrites what it read, with no gap between them."""
    if device.info.target != "sm_90":
        pytest.skip("needs a Hopper GPU")
    problem = rc.ConvProblem(3, 64, 64, (40, 56), (3, 3), pad_left=1, pad_right=1, layout=layout)
    plan, stream, rng = (
        rc.plan(problem, device, config={"family": family.name}),
        device.stream(),
        np.random.default_rng(0),
    )
    w = device.array((rng.standard_normal(problem.w_shape) / math.sqrt(problem.depth)).astype("float16"))
    start = rng.standard_normal(problem.x_shape).astype("float16")

    def chain(x, y, between):
        for _ in range(12):
            plan(x, w, y, stream=stream)
            between()
            x, y = y, x

    apart, together = ([device.array(start), device.zeros(start.shape, "float16")] for _ in range(2))
    chain(*apart, stream.synchronize)
    with stream.capture() as graph:
        chain(*together, lambda: None)
    graph.launch()
    assert np.isfinite(apart[0].numpy()).all()
    rc.assert_close(together[0], apart[0].numpy())


@pytest.mark.gpu
def test_split_sums_give_the_same_bits_on_every_run(device):
    if device.info.target != "sm_90":
        pytest.skip("needs a Hopper GPU")
    problem = rc.ConvProblem(4, 512, 128, (7, 7), (3, 3), pad_left=1, pad_right=1, layout="nhwc")
    plan, case = rc.plan(problem, device, config={"family": "hopper_im2col", "splits": 8}), Case(problem, "reals")
    x, w = (device.array(case.arrays[name]) for name in "xw")
    outputs = [device.zeros(problem.y_shape, "float16") for _ in range(20)]
    for y in outputs:
        plan(x, w, y)
    rc.assert_close(outputs[0], case.expected)
    assert len({y.numpy().tobytes() for y in outputs}) == 1


@pytest.mark.parametrize(("n", "offered"), [(2**23, True), (2**25 + 8, False)])
def test_planes_are_read_in_place_only_while_their_padded_pixels_can_be_counted(n, offered):
    """Each plane of 8 pixels takes a block of 64."""
    candidates = family_named("hopper_im2col").candidates(rc.ConvProblem(n, 8, 8, (8,), (1,)), H100)
    assert any(candidate.config["pixel_major"] for candidate in candidates) == offered


@pytest.mark.parametrize("family", CONVOLUTIONS, ids=lambda family: family.name)
def test_weights_past_what_the_repacking_kernel_counts_are_refused(family):
    assert "chunks of 16 bytes" in family.refusal(rc.ConvProblem(1, 2**17 + 1, 2**17, (1,), (1,), layout="nhwc"), H100)

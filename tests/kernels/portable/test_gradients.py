"""The portable kernels for gradients, and split sums."""

import dataclasses

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels.family import Buffers
from rawconv.kernels.portable import bias_gradient, targets
from rawconv.kernels.portable.gradients import data, weights
from tests.kernels.checking import Case, check, family_named

NARROW = {"tile": "128x64", "specialize": 0}
RAGGED = rc.ConvProblem(3, 6, 10, (9, 8), (3, 2), (2, 3), (1, 2), (1, 0), (2, 1), groups=2)
WAYS = [
    ("data", "portable_data", NARROW),
    ("data", "portable_data", NARROW | {"splits": 2}),
    ("data", "portable_direct_data", {}),
    ("weights", "portable_weights", NARROW),
    ("weights", "portable_weights", NARROW | {"splits": 3}),
    ("weights", "portable_direct_weights", {"splits": 3}),
]


@pytest.mark.parametrize(("direction", "family", "config"), WAYS)
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "fp16", "bias": True},
        {"dtype": "bf16", "layout": "nhwc", "c": 16, "k": 16, "bias": True, "bias_dtype": "bf16"},
        {"dtype": "tf32", "layout": "nhwc", "filter_layout": "crsk"},
        {"dtype": "fp32", "size": (4, 8), "filter": 1, "stride": 1, "pad_left": 0, "pad_right": 0},
    ],
    ids=lambda options: options["dtype"],
)
def test_each_kernel_in_each_type(device, direction, family, config, options):
    check(dataclasses.replace(RAGGED, direction=direction, **options), device, family, config, kinds=["integers"])


@pytest.mark.parametrize(("family", "config"), [way[1:] for way in WAYS[:3]])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_transposed_convolution_with_the_whole_epilogue(device, family, config, layout):
    """Some phases meet no tap, and the last columns lie past the last window."""
    epilogue = {"bias": True, "scaled": True, "residual": True, "activation": "gelu", "layout": layout}
    problem = rc.ConvProblem(2, 8, 40, (9, 8), 2, (4, 1), 2, 1, (0, -1), direction="data", **epilogue)
    Case(problem, "reals").check(device, family, config, skew=1)
    Case(problem, "non-finite").check(device, family, config)


@pytest.mark.parametrize("splits", [2, 5, 40])
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "nhwc", "bias": True, "residual": True, "activation": "relu"},
        {"dtype": "int8", "vector": 4, "bias": True},
        {"dtype": "int8", "out_dtype": "int8", "scaled": True},
    ],
)
def test_a_split_forward_sum_has_the_same_epilogue(device, splits, options):
    """With 40, most parts are empty."""
    problem = rc.ConvProblem(2, 24, 12, (4, 5), 3, pad_left=1, **options)
    check(problem, device, "portable_igemm", NARROW | {"splits": splits}, kinds=["integers"])


def test_a_small_image_is_split_and_a_large_one_is_not():
    info = dataclasses.replace(rc.Device("cpu").info, multiprocessors=108)
    small = rc.ConvProblem(1, 512, 512, (7, 7), 3, pad_left=1, layout="nhwc")
    for problem, is_split in (small, True), (dataclasses.replace(small, n=256), False):
        assert (family_named("portable_igemm").candidates(problem, info)[0].config["splits"] > 1) == is_split


@pytest.mark.parametrize(("direction", "family", "config"), WAYS)
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_more_pixels_than_one_launch_takes(device, monkeypatch, direction, family, config, layout):
    problem = dataclasses.replace(RAGGED, direction=direction, layout=layout, bias=True, residual=direction == "data")

    def launches():
        return len(family_named(family).build(problem, device, config).bind(Buffers(256, 256, 256, 256, 0, 256)))

    usual = launches()
    monkeypatch.setattr(weights, "MOST_ROWS", 11)
    monkeypatch.setattr(bias_gradient, "_MOST_PIXELS", 11)
    monkeypatch.setattr(data, "MOST_ROWS", 30)
    monkeypatch.setattr(data, "INDEX_LIMIT", 2 * targets.THREADS)
    assert launches() > usual
    check(problem, device, family, config, kinds=["integers"])


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("skew", [0, 1])
def test_the_gradient_of_a_bias_over_many_pixels(device, layout, skew):
    problem = rc.ConvProblem(
        5, 1, 8 if layout == "nhwc" else 2, (64, 56), 1, layout=layout, direction="weights", bias=True
    )
    case = Case(dataclasses.replace(problem, out_dtype="fp32"))
    assert np.all(case.references["bias"].bound == 0)
    case.check(device, "portable_direct_weights", {"splits": 9}, skew)

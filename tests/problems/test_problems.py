"""The problem classes."""

import dataclasses
import json
import pickle

import numpy as np
import pytest

import rawconv as rc
from rawconv.problems import calls, suites

BASE = {"n": 2, "c": 8, "k": 4, "size": (7, 9), "filter": (3, 3)}


def test_shapes_and_work():
    problem = rc.ConvProblem(**BASE, stride=2, pad_left=(0, 1), pad_right=2, groups=2, layout="NHWC")
    assert (problem.x_shape, problem.w_shape, problem.y_shape) == ((2, 7, 9, 8), (4, 3, 3, 4), (2, 4, 5, 4))
    assert problem.flop == 2 * (2 * 4 * 5 * 4) * 4 * 9
    assert problem.as_3d().y_shape == (2, 1, 4, 5, 4)


def test_a_problem_survives_json_and_pickle():
    problem = rc.ConvProblem(**BASE | {"n": np.int64(2)}, dtype="tf32", bias=True)
    assert (problem.dtype, problem.precision, problem.math) == ("fp32", "tf32", "tf32")
    assert rc.ConvProblem(**json.loads(json.dumps(problem.to_dict()))) == problem == pickle.loads(pickle.dumps(problem))


def test_replacing_the_type_carries_only_what_was_chosen():
    implied = dataclasses.replace(rc.ConvProblem(**BASE, dtype="tf32"), dtype="fp16")
    chosen = dataclasses.replace(rc.ConvProblem(**BASE, dtype="fp32", out_dtype="fp32"), dtype="fp16")
    assert (implied.out_dtype, implied.precision, chosen.out_dtype) == ("fp16", None, "fp32")


def test_min_bytes_counts_only_inputs_that_are_read():
    rng = np.random.default_rng(0)
    for _ in range(300):
        taps, stride, dilation, left, right = rng.integers(1, 6, 5).tolist()
        problem = rc.ConvProblem(1, 1, 1, rng.integers(21, 30), taps, stride, dilation, left - 1, right - 1)
        read = {o * stride + t * dilation - left + 1 for o in range(problem.out_size[0]) for t in range(taps)}
        assert problem.min_bytes == 2 * (len(read & set(range(problem.size[0]))) + taps + problem.out_size[0])


def test_min_bytes_of_a_filter_longer_than_the_output():
    problem = rc.ConvProblem(1, 1, 1, 2**30 + 3, 2**29, stride=4, dilation=2)
    assert problem.out_size == (2,)
    assert problem.min_bytes == 2 * ((2**29 + 2) + 2**29 + 2)


def test_min_bytes_of_a_long_filter_with_many_outputs():
    problem = rc.ConvProblem(1, 1, 1, 2**30, 2**28, stride=2, dilation=2)
    assert problem.min_bytes == 2 * (2**29 + 2**28 + problem.out_size[0])


def test_same_padding_puts_the_odd_element_on_the_right():
    problem = calls.conv_problem((1, 1, 56, 7), (1, 1, 5, 2), stride=(2, 1), padding="same")
    assert (problem.pad_left, problem.pad_right, problem.out_size) == ((1, 0), (2, 1), (28, 7))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": 0}, "n must be at least 1"),
        ({"n": 2**31}, "below 2\\^31"),
        ({"c": True}, "c must be an integer"),
        ({"groups": 8}, "k = 4 is not a multiple"),
        ({"filter": (3,)}, "filter has 1 values"),
        ({"size": (1, 2, 3, 4)}, "1, 2 or 3"),
        ({"size": ()}, "size has 0 values"),
        ({"filter": (3, 10)}, "empty along W"),
        ({"dtype": "float64"}, "fp16, bf16"),
        ({"out_dtype": "bf16"}, "out_dtype for fp16"),
        ({"precision": "tf32"}, "for fp32 inputs"),
        ({"vector": 4}, "for int8"),
        ({"vector": 16, "dtype": "int8"}, "multiple of vector"),
        ({"bias": np.ones(4)}, "true or false"),
    ],
)
def test_impossible_problems_name_their_cause(change, message):
    with pytest.raises(rc.ProblemError, match=message):
        rc.ConvProblem(**BASE | change)


def test_shifts_must_match_the_channels():
    with pytest.raises(rc.ProblemError, match="each of the 3 channels, got 2"):
        rc.ShiftProblem(1, 3, 1, (4, 4), (0, 0, 0), (0, 0))


def test_the_suites_ship_whole():
    assert [len(suites.load(name)) for name in suites.NAMES] == [42, 24, 10]
    assert round(suites.load("core42")["n256_c288_k2048_35x35_f3x3_s2"].flop / 1e9) == 785

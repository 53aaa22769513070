"""Gradients, transposed convolutions and residuals, through the public calls."""

import dataclasses
import pickle

import numpy as np
import pytest

import rawconv as rc
from rawconv.ops import planner
from rawconv.reference import data
from rawconv.reference.api import expect_all

LAYER = rc.ConvProblem(2, 8, 16, (7, 6), (3, 3), 2, pad_left=1, layout="nhwc", bias=True)


def arguments(problem, device):
    host = data.operands(problem)
    arrays = [
        device.array(host[each.name]) if each.name in host else device.zeros(each.shape, each.dtype)
        for each in problem.operands
    ]
    return arrays, expect_all(problem, host)


@pytest.mark.parametrize("direction", ["data", "weights"])
def test_a_gradient_is_tuned_pickled_guarded_captured_and_graphed(device, direction, tmp_path):
    problem = dataclasses.replace(LAYER, direction=direction)
    plan = pickle.loads(pickle.dumps(rc.plan(problem, device, tune=True)))
    arrays, expected = arguments(problem, device)
    assert [param.name for param in plan.params if not param.type.const] == list(expected)
    rc.guard(plan, *arrays, outputs=list(expected), expected=expected)
    rc.capture(tmp_path / "gradient.rcap", plan, *arrays)
    assert rc.replay(tmp_path / "gradient.rcap", device=device)

    arrays, stream = arguments(problem, device)[0], device.stream()
    with stream.capture() as graph:
        plan(*arrays, stream)
    graph.launch()
    for operand, array in zip(problem.operands, arrays, strict=True):
        if operand.name in expected:
            rc.assert_close(array, expected[operand.name])


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_data_gradient_of_stride_1_runs_on_the_forward_families(device, layout):
    problem = rc.ConvProblem(1, 16, 16, (8, 8), 3, pad_left=1, layout=layout, direction="data", bias=True)
    reused = {each.family.name: each for each in planner.choices(problem, device) if each.prebuilt}
    reused = {name: choice.config for name, choice in reused.items() if choice.config.get("flipped")}
    assert {"portable_igemm", "portable_direct", "direct_blocks"} <= set(reused)
    for config in reused.values():
        (x, *others), expected = arguments(problem, device)
        rc.plan(problem, device, config=config)(x, *others)
        rc.assert_close(x, expected["x"])


def test_a_gradient_must_not_overwrite_its_inputs(device):
    problem = rc.ConvProblem(1, 4, 4, (4,), 1, direction="weights", bias=True, dtype="fp32")
    x, w, y, bias = arguments(problem, device)[0]
    with pytest.raises(rc.ArgumentError, match="overlaps y"):
        rc.plan(problem, device)(x, w, y, rc.ptr(y))
    with pytest.raises(rc.ArgumentError, match="overlaps x"):
        rc.plan(problem, device)(x, rc.ptr(x), y, bias)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options", "shape"),
    [
        ((2, 6, 4, 5), (6, 4, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}, (2, 4, 8, 10)),
        ((1, 9, 6), (6, 8, 1), {"stride": 4, "padding": "same", "layout": "nhwc", "groups": 6}, (1, 36, 6)),
        ((1, 2, 2, 3, 3), (2, 3, 2, 2, 2), {"dilation": 2, "output_padding": 1, "bias": 1.5}, (1, 3, 5, 6, 6)),
        ((1, 3, 5), (2, 3, 3), {"stride": 2, "padding": [(2, 0)], "filter_layout": "crsk"}, (1, 2, 9)),
        ((1, 3, 5), (3, 2, 3), {"stride": 2, "input_op": "v * v", "output_op": "-v", "scale": [2, 3]}, (1, 2, 11)),
    ],
)
def test_conv_transpose(device, x_shape, w_shape, options, shape):
    x, w = data.make(x_shape, "fp16"), data.make(w_shape, "fp16", seed=1)
    y = rc.conv_transpose(x, w, device=device, **options)
    assert y.shape == shape
    rc.assert_close(y, rc.reference.conv_transpose(x, w, **options))


def test_conv_transpose_in_int8_keeps_the_memory_format_and_takes_an_empty_batch(device):
    x, w = data.make((2, 4, 4, 3), "int8").transpose(0, 3, 1, 2), data.make((3, 5, 2, 2), "int8")
    y = rc.conv_transpose(x, w, 2, device=device)
    assert np.array_equal(y, rc.reference.conv_transpose(x, w, 2))
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous
    assert rc.conv_transpose(x[:0], w, 2, device=device).shape == (0, 5, 8, 8)


@pytest.mark.parametrize(
    ("w_shape", "options", "message"),
    [
        ((2, 3, 3), {}, "starts with its input channels"),
        ((3, 2, 3), {"stride": 2, "output_padding": 2}, "must be below the stride"),
        ((3, 2, 3), {"padding": 4}, "the output is empty along W"),
        ((3, 2, 3), {"groups": 2}, "not a multiple of groups"),
        ((3, 2, 3), {"stride": 2, "padding": "same", "output_padding": 1}, "takes no output_padding"),
        ((3, 2, 3), {"bias": [1, 2, 3]}, "one for each of 2 channels"),
    ],
)
def test_conv_transpose_names_what_is_wrong(device, w_shape, options, message):
    with pytest.raises(rc.ProblemError, match=message):
        rc.conv_transpose(np.zeros((1, 3, 5), "e"), np.zeros(w_shape, "e"), device=device, **options)


@pytest.mark.parametrize("operation", ["conv", "conv_transpose"])
def test_a_residual_in_any_layout_and_in_place(device, operation):
    x, w, bias = data.make((2, 8, 5, 5), "fp16"), data.make((8, 8, 3, 3), "fp16"), data.make((8,), "fp16")
    residual = data.make((2, 5, 5, 8), "fp16", seed=1).transpose(0, 3, 1, 2)
    run, options = getattr(rc, operation), {"padding": 1, "activation": "relu"}
    expected = getattr(rc.reference, operation)(x, w, bias=bias, residual=residual, **options)
    rc.assert_close(run(x, w, bias=bias, residual=residual, device=device, **options), expected)
    x, w, bias, out = map(device.array, (x, w, bias, np.ascontiguousarray(residual)))
    rc.assert_close(run(x, w, bias=bias, residual=out, out=out, **options), expected)
    with pytest.raises(rc.ArgumentError, match="residual has shape"):
        run(x, w, residual=out[:1], **options)
    with pytest.raises(rc.ArgumentError, match="residual is fp32"):
        run(x, w, residual=device.zeros(out.shape, "fp32"), **options)

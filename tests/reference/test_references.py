"""The references against plain nested loops and against PyTorch, on seeded random problems."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest

import rawconv as rc
from rawconv.numerics.dtypes import resolve
from rawconv.problems import packing
from rawconv.reference import data, evaluation


def random_problem(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    dims, groups, dtype = pick(1, 2, 3), pick(1, 1, 2, 3), pick("fp16", "bf16", "fp32", "tf32", "int8")
    vector = pick(1, 4) if dtype == "int8" else 1
    taps, stride, dilation = rng.integers(1, 4, (3, dims))
    left, right = rng.integers(0, 3, (2, dims))
    size = np.maximum((taps - 1) * dilation + 1 - left - right, 1) + rng.integers(0, 6 - dims, dims)
    out_dtype = pick(None, "fp32", "int8")
    return rc.ConvProblem(
        *(pick(1, 2), groups * vector * pick(1, 2), groups * vector * pick(1, 2)),
        *(size, taps, stride, dilation, left, right, groups, dtype, "nchw" if vector > 1 else pick("nchw", "nhwc")),
        out_dtype=out_dtype,
        bias=pick(False, True),
        activation=pick(None, "relu", "silu", "gelu"),
        scaled=out_dtype == "int8",
        rounding=pick("even", "away"),
        vector=vector,
        filter_layout=pick(None, None, "crsk"),
    )


def channels_first(problem, array):
    if problem.vector > 1:
        array = np.moveaxis(array, -1, 2)
        return array.reshape(array.shape[0], -1, *array.shape[3:]).astype(float)
    return (array if problem.layout == "nchw" else np.moveaxis(array, -1, 1)).astype(float)


def plain_operands(problem, arrays):
    w = arrays["w"]
    if problem.filter_layout:
        w = np.moveaxis(w, -2 if problem.vector > 1 else -1, 0)
        w = np.moveaxis(w, 1, -1) if problem.layout == "nhwc" else w
    return channels_first(problem, arrays["x"]), channels_first(problem, w)


def nested_loops(p, x, w, bias, scale):
    y = np.zeros((p.n, p.k, *p.out_size))
    inputs = p.c // p.groups
    for n, k, *position in np.ndindex(y.shape):
        total = 0.0
        for tap in np.ndindex(p.filter):
            at = [
                o * s + t * d - pad
                for o, s, t, d, pad in zip(position, p.stride, tap, p.dilation, p.pad_left, strict=True)
            ]
            if all(0 <= index < extent for index, extent in zip(at, p.size, strict=True)):
                for c in range(inputs):
                    total += x[(n, k // (p.k // p.groups) * inputs + c, *at)] * w[(k, c, *tap)]
        v = total * float(scale[k]) + float(bias[k])
        sigmoid = (1 + math.tanh(v / 2)) / 2
        y[(n, k, *position)] = {
            None: v,
            "relu": max(v, 0),
            "silu": v * sigmoid,
            "gelu": v * (1 + math.erf(v / 2**0.5)) / 2,
        }[p.activation]
    return y


def with_pytorch(p, x, w, bias, scale):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    sides = [pad for pair in zip(p.pad_left[::-1], p.pad_right[::-1], strict=True) for pad in pair]
    padded = functional.pad(torch.tensor(x), sides)
    y = getattr(functional, f"conv{p.dims}d")(padded, torch.tensor(w), None, p.stride, 0, p.dilation, p.groups)
    y = (y.movedim(1, -1) * torch.tensor(scale) + torch.tensor(bias)).movedim(-1, 1)
    return (getattr(functional, p.activation)(y) if p.activation else y).numpy()


@pytest.mark.parametrize(("oracle", "count"), [(nested_loops, 80), (with_pytorch, 300)])
def test_conv_agrees_with(oracle, count):
    for seed in range(count):
        problem = random_problem(seed)
        arrays = data.operands(problem, seed=seed)
        expected = rc.reference.expect(problem, **arrays)
        per_channel = arrays.get("bias", np.zeros(problem.k)), arrays.get("scale", np.ones(problem.k))
        wanted = oracle(problem, *plain_operands(problem, arrays), *per_channel)
        values = channels_first(problem, expected.values)
        if problem.out_dtype == "int8":
            wanted = wanted.clip(-128, 127)
        np.testing.assert_allclose(channels_first(problem, expected.exact), wanted, 1e-12, 1e-10, err_msg=str(problem))
        step = {"fp16": 2**-11, "bf16": 2**-8, "fp32": 2**-24}.get(problem.out_dtype)
        np.testing.assert_allclose(values, wanted, step or 0, 2**-25 if step else 0.5 + 1e-9)
        assert expected.dtype == resolve(problem.out_dtype)


def test_small_blocks_and_samples_give_the_same_numbers(monkeypatch):
    for seed in range(40):
        problem = random_problem(seed)
        problem = rc.ConvProblem(**problem.to_dict() | {"n": 70})
        arrays = data.operands(problem, "integers", "integers")
        whole = rc.reference.expect(problem, **arrays)
        with monkeypatch.context() as patch:
            patch.setattr(evaluation, "_WEIGHT_BLOCK", problem.depth * (1 + seed % 5))
            patch.setattr(evaluation, "_OUTPUT_BLOCK", 50)
            sample = rc.reference.expect(problem, **arrays, sample=1)
        assert sample.checked < whole.checked
        np.testing.assert_array_equal(sample.exact, whole.exact.reshape(-1)[sample.indices])
        assert sample.accepts(whole.values).all()


def test_a_sample_covers_borders_and_the_last_tile():
    x, w = data.make((5, 40, 50, 2), "fp16"), data.make((3, 1, 1, 2), "fp16")
    sample = rc.reference.conv(x, w, layout="nhwc", sample=3 * 1024)
    covered = np.zeros(sample.shape, bool)
    covered.reshape(-1)[sample.indices] = True
    assert covered[::4, ::39, ::49].all()
    assert covered.reshape(-1, 3)[-256:].all()
    assert all(edge[1:-1].any() for edge in (covered[:, 0], covered[:, -1], covered[:, :, 0], covered[:, :, -1]))
    with pytest.raises(rc.ArgumentError, match="sample"):
        np.asarray(sample)


def test_memory_is_bounded_by_blocks_not_by_the_unrolled_input():
    x, w = data.make((1, 1, 200, 200), "fp32"), data.make((1, 1, 21, 21), "fp32")
    tracemalloc.start()
    rc.reference.conv(x, w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 180 * 180 * 21 * 21 * 8 / 2


@pytest.mark.parametrize("border", ["zero", "unshifted"])
def test_shift_conv_agrees_with_loops(border):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        c, height, width, n, k = rng.integers(1, 7, 5)
        x, w = rng.normal(size=(c, height, width, n)), rng.normal(size=(c, k))
        shift_h, shift_w = rng.integers(-1, 2, c), rng.integers(-2, 3, c)
        wanted = np.zeros((k, height, width, n))
        for channel, row, column in np.ndindex(c, height, width):
            near_edge = min(row, height - 1 - row) < max(abs(shift_h)) or min(column, width - 1 - column) < max(
                abs(shift_w)
            )
            moved = border == "zero" or not near_edge
            at = row + moved * shift_h[channel], column + moved * shift_w[channel]
            if 0 <= at[0] < height and 0 <= at[1] < width:
                wanted[:, row, column] += np.outer(w[channel], x[channel, at[0], at[1]])
        np.testing.assert_allclose(rc.reference.shift_conv(x, w, shift_h, shift_w, border), wanted, atol=1e-13)


def test_shift_conv_agrees_with_pytorchs_depthwise_then_pointwise():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    x, w, (shift_h, shift_w) = rng.normal(size=(6, 5, 7, 2)), rng.normal(size=(6, 3)), rng.integers(-2, 3, (2, 6))
    one_hot = torch.zeros(6, 1, 5, 5, dtype=torch.float64)
    one_hot[range(6), 0, shift_h + 2, shift_w + 2] = 1
    moved = torch.nn.functional.conv2d(torch.tensor(x).permute(3, 0, 1, 2), one_hot, padding=2, groups=6)
    wanted = torch.einsum("nchw,ck->khwn", moved, torch.tensor(w))
    np.testing.assert_allclose(rc.reference.shift_conv(x, w, shift_h, shift_w), wanted, atol=1e-13)


def test_gemm_in_every_transposition():
    a, b = data.make((5, 7), "int8"), data.make((7, 3), "int8", seed=1)
    wanted = [[sum(int(a[i, k]) * int(b[k, j]) for k in range(7)) for j in range(3)] for i in range(5)]
    for trans_a, trans_b in itertools.product((False, True), repeat=2):
        got = rc.reference.gemm(a.T if trans_a else a, b.T if trans_b else b, trans_a=trans_a, trans_b=trans_b)
        assert got.values.tolist() == wanted


def test_non_finite_inputs_reach_only_their_windows():
    x, w = np.ones((1, 2, 7), "e"), np.ones((2, 1, 3), "e")
    x[0, 0, 0], x[0, 1, 6] = np.nan, -np.inf
    expected = rc.reference.conv(x, w, padding=1, groups=2)
    wanted = np.array([[[np.nan, np.nan, 3, 3, 3, 3, 2], [2, 3, 3, 3, 3, -np.inf, -np.inf]]], "e")
    np.testing.assert_array_equal(expected.values, wanted)
    assert expected.accepts(wanted).all()
    assert (~expected.accepts(np.nan_to_num(wanted))).sum() == 4
    assert (~expected.accepts(np.abs(wanted))).sum() == 2


def test_expressions_apply_to_elements_but_not_to_padding():
    x, w = np.array([[[1, -2, 3]]], "f"), np.array([[[1, 2]]], "f")
    ops = {"input_op": "v > 0 ? v + 1 : 0.5f", "weight_op": lambda v: -v, "output_op": "fabsf(v) * (3 / 2)"}
    assert rc.reference.conv(x, w, padding=1, **ops).values.tolist() == [[[4, 3, 8.5, 4]]]


@pytest.mark.parametrize(
    "text", ["v +", "system(v)", "v; v", "(v", "fmaxf(v)", "v[0]", "(" * 500 + "v", "1.0.0", "010"]
)
def test_expressions_that_the_reference_cannot_evaluate(text):
    with pytest.raises(rc.ProblemError, match="cannot evaluate"):
        rc.reference.conv(np.ones((1, 1, 1), "f"), np.ones((1, 1, 1), "f"), input_op=text)


def test_packing_round_trips_and_places_channels():
    w = np.arange(2 * 6 * 3).reshape(2, 6, 3)
    packed = packing.pack_channels(w, 4)
    assert packed[1, 1, 2].tolist() == [w[1, 4, 2], w[1, 5, 2], 0, 0]
    np.testing.assert_array_equal(packing.unpack_channels(packed, channels=6), w)
    assert packing.pack_filter(w)[5, 2, 1] == w[1, 5, 2]
    last = w[:, :4].transpose(0, 2, 1)
    for vector in (1, 4):
        stored = packing.pack_filter(last, layout="nhwc", vector=vector)
        np.testing.assert_array_equal(packing.unpack_filter(stored, vector=vector), w[:, :4])

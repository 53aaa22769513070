"""The references for gradients, transposed convolutions and residuals, against PyTorch in float64."""

import dataclasses

import numpy as np
import pytest

import rawconv as rc
from rawconv.reference import data
from rawconv.reference.api import expect_all
from tests.kernels.generating import pick, random_gradient

torch = pytest.importorskip("torch")
from tests.reference.oracle import torch_gradients  # noqa: E402


@pytest.mark.parametrize("direction", ["data", "weights"])
def test_random_gradients(direction):
    for seed in range(60):
        problem = random_gradient(np.random.default_rng(seed), direction, 1e6)
        if direction == "data":
            problem = dataclasses.replace(problem, bias=False, scaled=False, residual=False, activation=None)
        arrays = data.operands(problem, seed=seed)
        theirs = torch_gradients(problem, arrays)
        for sample in (None, 70):
            for name, ours in expect_all(problem, arrays, sample).items():
                wanted = theirs[name] if ours.indices is None else theirs[name].reshape(-1)[ours.indices]
                np.testing.assert_allclose(ours.exact, wanted, rtol=0, atol=1e-9, err_msg=str(problem))


def test_random_transposed_convolutions():
    rng = np.random.default_rng(0)
    for _ in range(100):
        dims, groups = pick(rng, 1, 2, 3), pick(rng, 1, 1, 3)
        stride, dilation, taps = (rng.integers(1, 4, dims).tolist() for _ in range(3))
        options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": rng.integers(2, size=dims)}
        options["output_padding"] = rng.integers(np.maximum(stride, dilation))
        x, w = rng.normal(size=(2, 2 * groups, *rng.integers(3, 6, dims))), rng.normal(size=(2 * groups, 3, *taps))
        bias = rng.normal(size=3 * groups)
        function = getattr(torch.nn.functional, f"conv_transpose{dims}d")
        plain = {name: np.asarray(value).tolist() for name, value in options.items()}
        theirs = function(*map(torch.from_numpy, (x, w, bias)), **plain).numpy()
        residual = rng.normal(size=theirs.shape)
        ours = rc.reference.conv_transpose(x, w, bias=bias, residual=residual, activation="relu", **options)
        np.testing.assert_allclose(ours.exact, np.maximum(theirs + residual, 0), atol=1e-12)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_residual_is_added_before_the_activation(layout):
    problem = rc.ConvProblem(2, 3, 5, (9, 8), 3, layout=layout, scaled=True, residual=True, activation="relu")
    arrays = data.operands(problem)
    plain = rc.reference.conv(arrays["x"], arrays["w"], layout=layout, scale=arrays["scale"])
    wanted = np.maximum(plain.exact + arrays["residual"], 0)
    np.testing.assert_allclose(rc.reference.expect(problem, **arrays).exact, wanted)
    sampled = rc.reference.expect(problem, **arrays, sample=10)
    np.testing.assert_allclose(sampled.exact, wanted.reshape(-1)[sampled.indices])


def test_an_infinite_weight_reaches_only_its_own_phase():
    y, w = np.ones((1, 1, 3), "f"), np.array([[[np.inf, 1]]], "f")
    assert rc.reference.conv_transpose(y, w, stride=3).values.ravel().tolist() == [np.inf, 1, 0] * 2 + [np.inf, 1]


@pytest.mark.parametrize("direction", ["data", "weights"])
def test_the_bound_catches_a_dropped_pixel(direction):
    problem = rc.ConvProblem(2, 8, 8, (9, 9), 3, 2, direction=direction, out_dtype="fp32")
    arrays = data.operands(problem)
    expected = rc.reference.expect(problem, **arrays)
    assert rc.compare(torch_gradients(problem, arrays)[problem.written].astype("f"), expected).passed
    arrays["y"][1, :, -1, -1] = 0
    assert not rc.compare(torch_gradients(problem, arrays)[problem.written].astype("f"), expected).passed

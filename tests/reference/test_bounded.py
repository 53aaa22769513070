"""Bounded arithmetic and its operations: right kernels pass with no tolerance, and planted faults fail."""

import pickle

import numpy as np
import pytest

import rawconv as rc
from rawconv.numerics.rounding import round_to
from rawconv.reference import Bounded

HALVES = ("fp16", "bf16")


def normal(shape, dtype, seed=0, scale=1.0, mean=0.0):
    return round_to(np.random.default_rng(seed).standard_normal(shape) * scale + mean, dtype)


def single(array):
    return array.astype(np.float32)


def held(array, dtype):
    return single(round_to(array, dtype))


def row_sums(terms, dtype="fp32"):
    """As a warp would form them: 32 running sums, and then their total."""
    padded = np.pad(terms, ((0, 0), (0, -terms.shape[1] % 32))).reshape(len(terms), -1, 32)
    lanes = np.zeros((len(terms), 32), np.float32)
    for step in range(padded.shape[1]):
        lanes = held(lanes + padded[:, step], dtype)
    total = np.zeros((len(terms), 1), np.float32)
    for lane in range(32):
        total = held(total + lanes[:, lane : lane + 1], dtype)
    return total


def softmax_kernel(x, sums="fp32", dropped=0):
    powers = np.exp(single(x) - single(x).max(-1, keepdims=True))
    return round_to(powers / row_sums(powers[:, dropped:], sums), x.dtype)


def layer_norm_kernel(x, sums="fp32", dropped=0):
    centred = single(x) - row_sums(single(x)[:, dropped:], sums) / x.shape[1]
    return round_to(centred / np.sqrt(row_sums(centred**2, sums) / x.shape[1] + np.float32(1e-5)), x.dtype)


def rms_norm_kernel(x, sums="fp32", dropped=0):
    mean_square = row_sums(single(x)[:, dropped:] ** 2, sums) / x.shape[1]
    return round_to(single(x) / np.sqrt(mean_square + np.finfo(np.float32).eps), x.dtype)


def attention_kernel(q, k, v, sums="fp32", dropped=None, diagonal=None, divide_first=False):
    scores = np.zeros((len(q), len(k)), np.float32)
    for start in range(0, q.shape[1], 16):
        scores = held(scores + single(q[:, start : start + 16]) @ single(k[:, start : start + 16]).T, sums)
    scores /= np.sqrt(np.float32(q.shape[1]))
    if diagonal is not None:
        scores[~np.tri(*scores.shape, diagonal, dtype=bool)] = -np.inf
    if dropped is not None:
        scores[:, dropped] = -np.inf
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    total = powers.sum(-1, keepdims=True)
    powers, total = (powers / total, 1) if divide_first else (powers, total)
    result = np.zeros((len(q), v.shape[1]), np.float32)
    for start in range(0, len(k), 16):
        result = held(result + held(powers[:, start : start + 16], v.dtype) @ single(v[start : start + 16]), sums)
    return round_to(result / total, q.dtype)


ROW_KERNELS = {"softmax": softmax_kernel, "layer_norm": layer_norm_kernel, "rms_norm": rms_norm_kernel}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("length", [1, 77, 1000, 8192])
@pytest.mark.parametrize("name", ROW_KERNELS)
def test_row_kernels_and_their_faults(name, length, dtype):
    x = normal((24, length), dtype, scale=2, mean=0.5)
    expected, kernel = getattr(rc.reference, name)(x), ROW_KERNELS[name]
    assert rc.compare(kernel(x), expected)
    if length > 1:
        assert not rc.compare(kernel(x, sums=dtype), expected)
    if 1 < length < 8192:  # one term in more is below the output's rounding
        assert not rc.compare(kernel(x, dropped=1), expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("keys", [1, 5, 200, 8192])
def test_attention_and_its_faults(keys, dtype):
    q, k, v = (normal((length, 64), dtype, seed) for seed, length in enumerate((min(keys, 48), keys, keys)))
    plain, causal = rc.reference.attention(q, k, v), rc.reference.attention(q, k, v, causal="bottom_right")
    for divide_first in (False, True):
        report = rc.compare(attention_kernel(q, k, v, divide_first=divide_first), plain)
        assert report and not report.inconclusive
    assert rc.compare(attention_kernel(q, k, v, diagonal=keys - len(q)), causal)
    if keys > 1:
        assert not rc.compare(attention_kernel(q, k, v, dropped=keys - 1), plain)
        assert not rc.compare(attention_kernel(q, k, v, diagonal=keys - len(q) + 1), causal)
    if keys >= 200:
        assert not rc.compare(attention_kernel(q, k, v, sums=dtype), plain)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("scale", "mean"), [(0, 0), (5, 0), (0.3, 1), (0.01, 0)])
def test_attention_on_flat_peaked_and_one_signed_data(scale, mean, dtype):
    q, k = (normal((length, 32), dtype, length, scale, mean) for length in (40, 777))
    v = normal((777, 32), dtype, 2, 0.1, 1.5)
    for divide_first in (False, True):
        assert rc.compare(attention_kernel(q, k, v, divide_first=divide_first), rc.reference.attention(q, k, v))


def test_attention_on_a_chip_that_flushes_its_operands():
    q, k = (normal((length, 32), "fp16", length, 2) for length in (40, 1000))
    v = normal((1000, 32), "fp16", 2, mean=4)
    scores = rc.reference.gemm(q, k.T, out_dtype="fp32", hardware="gfx90a").values / np.float32(32**0.5)
    powers = np.exp(scores - scores.max(-1, keepdims=True))

    def kernel(powers):
        sums = rc.reference.gemm(powers.astype("f2"), v, out_dtype="fp32", hardware="gfx90a").values
        return (sums / powers.sum(-1, keepdims=True)).astype("f2")

    expected = rc.reference.attention(q, k, v, device="gfx90a")
    assert rc.compare(kernel(powers), expected) and not rc.compare(kernel(powers), rc.reference.attention(q, k, v))
    assert not rc.compare(kernel(powers * (np.arange(1000) != scores[0].argmax())), expected)


def test_a_sample_of_attention_is_part_of_the_whole():
    q, k = normal((2, 4, 50, 8), "fp16"), normal((2, 2, 60, 8), "fp16", 1)
    whole, part = (rc.reference.attention(q, k, k, causal=True, sample=count) for count in (None, 600))
    assert 0 < part.checked < whole.checked / 2
    assert np.allclose(part.exact, whole.exact.reshape(-1)[part.indices], rtol=1e-12)


FORMULAS = {
    "gelu by tanh": lambda x, y: 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))),
    "swiglu": lambda x, y: x / (1 + np.exp(-x)) * y,
    "log softmax": lambda x, y: x - np.log(np.sum(np.exp(x), axis=-1, keepdims=True)),
    "rotation": lambda x, y: np.concatenate([x[:, ::2] * np.cos(y[:, ::2]), x[:, 1::2] * np.sin(y[:, ::2])], 1),
    "two layers": lambda x, y: np.maximum(x @ y.T, 0) @ y,
    "cosines": lambda x, y: (x * y).sum(1) / np.sqrt(np.square(x).sum(1) * (y * y).sum(1)),
    "standard scores": lambda x, y: ((x - np.mean(x, 0)) * np.var(x, axis=0) ** -0.5).clip(-2, 2),
    "leaky": lambda x, y: np.where(x > 0, x, 0.1 * x) - np.minimum(y, 0.5) + abs(x / 3).max() + (y / 7).min(0),
    "vectors": lambda x, y: np.stack([x @ y[0], y[1] @ x.T]).reshape(-1),
    "scan": lambda x, y: np.cumsum(x, 1) * y.cumsum(0) / np.std(x, axis=1, ddof=1, keepdims=True),
    "heads": lambda x, y: np.einsum("q...d,k...d->...qk", x.reshape(40, 3, 32), y.reshape(40, 3, 32)),
    "traces": lambda x, y: (
        np.einsum("ii", np.dot(x, y.T)) + np.einsum("ij,ij->i", x, y) + np.einsum("ji,k", x, y[0])[0, :, 0]
    ),
    "halves": lambda x, y: np.pad(np.hstack(np.split(x, 2, 1)[::-1]) * y, 1, constant_values=2).ravel(),
    "picked": lambda x, y: np.take_along_axis(np.logaddexp(x, y), np.argsort(y, 1, kind="stable"), 1),
    "powers": lambda x, y: x ** (np.arange(96, dtype="f") % 4) + np.clip(y, a_min=0.5, a_max=None) ** -1,
    "quantised": lambda x, y: np.rint(x / 0.037) * np.sign(y) * ((y > 0.3) | ~(x < 1)),
}


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize("name", FORMULAS)
def test_one_formula_serves_numpy_and_bounded(name, dtype):
    formula, x, y = FORMULAS[name], normal((40, 96), dtype), normal((40, 96), dtype, 1)
    expected = formula(Bounded(x), Bounded(y))
    assert np.allclose(expected.value, formula(x.astype(float), y.astype(float)), rtol=1e-11, atol=1e-13)
    assert rc.compare(round_to(formula(single(x), single(y)), dtype), pickle.loads(pickle.dumps(expected)))
    assert not rc.compare(round_to(formula(held(x, "bf16"), single(y)), dtype), expected)


def test_a_stated_rounding_is_allowed_once():
    x, weight = normal((16, 256), "bf16"), normal(256, "bf16", 1)
    twice = round_to(single(rms_norm_kernel(x)) * single(weight), "bf16")
    normed = Bounded(x) / np.sqrt(np.square(Bounded(x)).mean(-1, keepdims=True) + 2.0**-23)
    assert rc.compare(twice, normed.rounded("bf16") * weight)
    assert "more than the reference allows" in str(rc.compare(twice, normed * weight))
    assert not rc.compare(twice, (normed * weight).rounded("bf16").T.T)


@pytest.mark.parametrize(
    "x",
    [
        np.full((4, 4096), 3.3),
        np.where(normal((4, 4096), "fp32") > 0, 1.8, 0.1),
        np.sort(normal((24, 4096), "fp32")),
        normal((24, 4096), "fp32") ** 5,
    ],
    ids=["constant", "two values", "sorted", "heavy tails"],
)
def test_one_thread_may_sum_a_whole_row(x):
    """The roundings of such terms do not cancel."""
    x = single(x)
    centred = x - x.cumsum(1)[:, -1:] / 4096
    got = centred / np.sqrt(np.square(centred).cumsum(1)[:, -1:] / 4096 + np.float32(1e-5))
    assert rc.compare(got, rc.reference.layer_norm(x))
    assert not rc.compare(x.astype("f2").cumsum(1), Bounded(x.astype("f2")).cumsum(1))


def test_a_condition_in_doubt_allows_either_branch():
    x, w = normal((64, 64), "bf16"), normal((64, 64), "bf16", 1)
    hidden, got = (Bounded(x) @ w).rounded("bf16") @ w, held(single(x) @ single(w), "bf16") @ single(w)
    assert ((got > 0) != (hidden.value > 0)).any()
    expected = np.where(hidden > 0, hidden, -1)
    assert rc.compare(np.where(got > 0, got, -1), expected)
    assert not rc.compare(np.where(got > 20, got, -1), expected)


def test_a_divisor_may_overflow():
    x = np.linspace(-110, -80, 300, dtype="f")
    with np.errstate(over="ignore"):
        got = x / (1 + np.exp(-x))
    expected = Bounded(x) / (1 + np.exp(-Bounded(x)))
    assert rc.compare(got, expected) and not rc.compare(got * 0, expected)


@pytest.mark.parametrize("wrong", [np.nan, np.inf, -6e4])
def test_only_minus_infinity_will_do_for_it(wrong):
    x = np.float32([1, -np.inf, 2])
    assert rc.compare(x - 3, Bounded(x) - 3)
    assert not rc.compare(np.float32([-2, wrong, -1]), Bounded(x) - 3)


def test_elements_with_no_bound_are_named():
    x = Bounded(np.float32([0.5, 1, 2, 3]))
    assert "unbounded" in rc.compare(np.float32([5, 1, 2, 3]), np.where(x * 2 >= 1, x, -np.inf)).kinds


def test_a_reference_goes_on_with_its_errors_to_integers():
    a, b = normal((2, 48, 48), "fp16")
    product = single(round_to(single(a) @ single(b), "fp16"))
    expected = Bounded(rc.reference.gemm(a, b)) * 5
    assert rc.compare(product * 5, expected) and rc.compare(round_to(product * 5, "int8"), expected)
    assert not rc.compare(round_to(product * 5, "int8", "rz"), expected)


def test_a_recurrence_fills_an_array():
    def decayed(x):
        state = np.zeros_like(x)
        for step in range(len(x)):
            state[step] = state[step - 1] * 0.75 + x[step]
        state[state < 0] = 0
        return state

    x = normal((20, 16), "fp32")
    assert rc.compare(decayed(x), decayed(Bounded(x)))
    assert not rc.compare(single(decayed(x.astype("f2"))), decayed(Bounded(x)))


def test_a_kernel_that_works_in_fp16():
    x = normal((8, 64), "fp16")
    got = (x * x + x) / np.float16(3)
    assert rc.compare(got, (Bounded(x, "fp16") * x + x) / 3)
    assert not rc.compare(got, (Bounded(x) * x + x) / 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: np.arctan(Bounded(x)), "no rule for the error of np.arctan"),
        (lambda x: np.cumprod(Bounded(x)), "no rule for the error of np.cumprod"),
        (lambda x: np.einsum("ij,ij,ij", Bounded(x), x, x), "one or two arrays"),
        (lambda x: np.asarray(Bounded(x)), "would lose its errors"),
        (lambda x: Bounded(x).rounded("int8"), "must be one of fp64"),
        (lambda x: rc.reference.softmax(x, 2), "no axis 2"),
        (lambda x: rc.reference.softmax(x.astype(int)), "must hold floats"),
        (lambda x: rc.reference.layer_norm(x, x[0, :3]), r"weight has shape \(3,\)"),
        (lambda x: rc.reference.attention(x, x[:, :3], x), "one depth"),
        (lambda x: rc.reference.attention(x, x, x, mask=np.ones(3, bool)), "does not broadcast"),
        (lambda x: rc.reference.attention(x, x, x, causal="upper"), "causal must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(rc.Error, match=message):
        call(np.ones((4, 6), np.float16))

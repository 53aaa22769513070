"""Rounding, and what the bound and the RMS model accept and catch."""

import numpy as np
import pytest

import rawconv as rc
from rawconv.numerics.rounding import round_to, spacing
from rawconv.reference import data

DEPTH = 2592


def matrices(dtype, kind="reals", depth=DEPTH):
    return data.make((16, depth), dtype, kind, 1, wide=dtype == "fp32"), data.make((depth, 32), dtype, kind, 2)


def summed(a, b, dtype=np.float32):
    total = np.zeros((len(a), b.shape[1]), dtype)
    for column, row in zip(a.T.astype("f"), b.astype("f"), strict=True):
        total = (total + np.outer(column, row)).astype(dtype)
    return total


def like_tensor_cores(a, b):
    """Sixteen products at a time, aligned to the largest term with two extra bits, all truncated."""
    total = np.zeros((len(a), b.shape[1]))
    for start in range(0, len(b), 16):
        products = a[:, start : start + 16, None].astype(float) * b[start : start + 16].astype(float)
        terms = np.concatenate([products, total[:, None]], axis=1)
        step = spacing(np.abs(terms).max(1), "fp32")[:, None] / 4
        total = (np.trunc(terms / step) * step).sum(1)
        total = np.trunc(total / spacing(total, "fp32")) * spacing(total, "fp32")
    return total.astype("f")


def as_tf32(array):
    return (array.view(np.uint32) & 0xFFFFE000).view("f")


@pytest.mark.parametrize("add", [summed, like_tensor_cores])
@pytest.mark.parametrize("signs", ["mixed", "positive", "cancelling"])
def test_right_kernels_pass(add, signs):
    a, b = matrices("fp16")
    if signs != "mixed":
        a, b = abs(a), abs(b)
    if signs == "cancelling":
        b[DEPTH // 2 :] *= -1
    rc.assert_close(add(a, b), rc.reference.gemm(a, b, out_dtype="fp32"))
    rc.assert_close(add(a, b).astype("e"), rc.reference.gemm(a, b))


def test_a_dropped_product_is_caught():
    a, b = matrices("fp16")
    assert not rc.compare(summed(a[:, 1:], b[1:]).astype("e"), rc.reference.gemm(a, b))


def test_sums_kept_in_fp16_are_caught_unless_declared():
    a, b = matrices("fp16", depth=256)
    assert not rc.compare(summed(a, b, np.float16), rc.reference.gemm(a, b))
    rc.assert_close(summed(a, b, np.float16), rc.reference.gemm(a, b, accumulate="fp16"))


@pytest.mark.parametrize("kind", ["reals", "integers"])
def test_tf32_does_not_pass_for_fp32(kind):
    a, b = matrices("fp32", kind)
    result = summed(as_tf32(a), as_tf32(b))
    assert not rc.compare(result, rc.reference.gemm(a, b))
    rc.assert_close(result, rc.reference.gemm(a, b, precision="tf32"))


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32", "int8"])
def test_integers_must_match_bit_for_bit(dtype):
    expected = rc.reference.gemm(*matrices(dtype, "integers"))
    assert not expected.bound.any()
    off_by_one_bit = (expected.values.view(f"u{expected.dtype.itemsize}") ^ 1).view(expected.dtype)
    assert not expected.accepts(off_by_one_bit).any()


def test_bf16_is_rounded_once():
    just_over_a_tie = 1 + 2.0**-8 + 2.0**-40
    assert round_to([just_over_a_tie, 1 + 2.0**-8, 1e39, 2.0**-134], "bf16").tolist() == [1 + 2.0**-7, 1, np.inf, 0]


def test_integers_saturate_and_round_ties_as_asked():
    values = [0.5, 1.5, -2.5, 0.49999999999999994, 300, -np.inf, np.nan]
    assert round_to(values, "int8").tolist() == [0, 2, -2, 0, 127, -128, 0]
    assert round_to(values, "int8", "away").tolist() == [1, 2, -3, 0, 127, -128, 0]


def test_a_tie_under_an_exact_scale_has_one_right_answer():
    x, w = np.array([[[5]]], np.int8), np.array([[[1]]], np.int8)
    expected = rc.reference.conv(x, w, scale=0.5, out_dtype="int8")
    assert [expected.accepts(np.full((1, 1, 1), got)).item() for got in (2, 3)] == [True, False]


def test_overflow_is_accepted_only_at_the_edge_of_the_range():
    a, b = np.array([[65504, 15.99], [60000, 0.5]], "e"), np.ones((2, 1), "e")
    assert rc.reference.gemm(a, b).accepts(np.full((2, 1), np.inf, "e")).tolist() == [[True], [False]]


def test_data_is_seeded_and_of_its_kind():
    assert np.array_equal(data.make((9,), "fp16", seed=3), data.make((9,), "fp16", seed=3))
    assert not np.array_equal(data.make((9,), "fp16", seed=3), data.make((9,), "fp16", seed=4))
    assert data.make((2, 4), "int8", "checkerboard").tolist() == [[1, -1, 1, -1], [-1, 1, -1, 1]]
    assert set(data.make((999,), "fp16", "integers").tolist()) == set(range(-5, 5))


@pytest.mark.parametrize(
    ("chip", "dtype", "row", "column"),
    [
        ("sm_80", "fp16", np.linspace(-1, 1, 8192), np.full(8192, 0.7)),
        ("sm_90", "e4m3", np.linspace(-1, 1, 2048), np.full(2048, 0.7)),
        ("sm_80", "bf16", np.r_[200, np.full(2047, 0.03)], np.r_[200, np.full(2047, 0.5)]),
        ("gfx90a", "fp16", np.geomspace(1e-6, 1e-2, 64), np.ones(64)),
    ],
    ids=["a ramp", "a ramp in fp8", "one huge product", "subnormal operands"],
)
def test_a_chips_own_bits_pass_where_its_roundings_do_not_cancel(chip, dtype, row, column):
    jitter = np.random.default_rng(0).uniform(0.5, 1.5, (2, 16, len(row)))
    a, b = rc.reference.convert(jitter[0] * row, dtype), rc.reference.convert(jitter[1] * column, dtype).T
    bits = rc.reference.gemm(a, b, out_dtype="fp32", hardware=chip).values
    assert rc.compare(bits, rc.reference.gemm(a, b, out_dtype="fp32", device=chip))

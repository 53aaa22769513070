"""References that give a chip's bits, and the search for the order that a kernel took."""

import numpy as np
import pytest

import rawconv as rc
from rawconv.numerics.matrix_cores import multiply_add, unit
from rawconv.numerics.rounding import round_to
from rawconv.reference import Order, conv, find_order, gemm


def normal(shape, dtype, seed=0):
    return round_to(np.random.default_rng(seed).standard_normal(shape), dtype)


def chain(a, b, dtype, picked=slice(None), chip="sm_90"):
    return multiply_add(a[:, picked].astype("f4"), b[picked].astype("f4"), None, unit(chip, dtype))


def test_splits_and_promotion_are_chains_added_in_fp32():
    a, b = normal((8, 320), "e4m3"), normal((320, 9), "e4m3", 1)
    turn = np.arange(320) // 64
    for order, owner in [
        (Order(), 0 * turn),
        (Order(promote=128), turn // 2),
        (Order(splits=2), turn // 3),
        (Order(splits=2, division="even"), turn >= 2),
        (Order(splits=2, division="interleaved"), turn % 2),
    ]:
        wanted = sum(chain(a, b, "e4m3", owner == part) for part in range(owner.max() + 1))
        assert np.array_equal(gemm(a, b, hardware="sm_90", order=order).values, wanted), order


def test_the_order_of_taps():
    x, w = normal((5, 32, 3), "fp16"), normal((7, 32, 3), "fp16", 1)
    for order, arrange in [
        (None, lambda t: t.transpose(0, 2, 1)),
        (Order(channels=1), lambda t: t),
        (Order(channels=16), lambda t: t.reshape(-1, 2, 16, 3).transpose(0, 1, 3, 2)),
        (Order(reversed_taps=True), lambda t: t[..., ::-1].transpose(0, 2, 1)),
    ]:
        wanted = chain(arrange(x).reshape(5, -1), arrange(w).reshape(7, -1).T, "fp16")
        assert np.array_equal(conv(x, w, out_dtype="fp32", hardware="sm_90", order=order).values[..., 0], wanted)


def test_only_the_bits_pass():
    a, b = normal((100, 512), "bf16"), normal((512, 200), "bf16", 1)
    hopper, ampere = (gemm(a, b, out_dtype="fp32", hardware=chip) for chip in ("sm_90", "sm_80"))
    assert rc.compare(ampere.values, gemm(a, b, out_dtype="fp32"))
    report = rc.compare(ampere.values, hopper)
    assert not report and "by the bits of sm_90" in str(report) and "find_order" in str(report)
    assert rc.compare(hopper.values, gemm(a, b, out_dtype="fp32", hardware="sm_90", sample=100))


def test_chips_whose_sums_are_not_published_keep_the_bound():
    a = np.ones((4, 32), np.float16)
    nearly = np.full((4, 4), np.nextafter(np.float32(32), 0))
    assert not rc.compare(nearly, gemm(a, a.T, out_dtype="fp32", device="gfx942"))
    assert not gemm(a, a.T, device=0).bound.any()
    for options in ({"device": "cpu:gfx1151"}, {"hardware": "gfx1201"}):
        expected = gemm(a, a.T, out_dtype="fp32", **options)
        assert expected.hardware is None and rc.compare(nearly, expected) and not rc.compare(nearly - 1, expected)


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "chip", "order"),
    [
        ("fp16", "fp16", "sm_80", Order()),
        ("fp16", "fp16", "sm_90", Order(sums="fp16")),
        ("fp16", "fp32", "gfx942", Order()),
        ("bf16", "fp32", "sm_90", Order(splits=3)),
        ("fp16", "fp16", "sm_90", Order(splits=4, partials="fp16")),
        ("e4m3", "bf16", "sm_89", Order(promote=128)),
        ("fp16", "fp32", "sm_90", Order(cores="scalar")),
    ],
)
def test_an_order_is_found(dtype, out_dtype, chip, order):
    a, b = normal((96, 512), dtype), normal((512, 80), dtype, 1)
    got = gemm(a, b, out_dtype=out_dtype, hardware=chip, order=order).values
    report = find_order(got, a, b)
    assert (report.hardware, report.order, report.checked) == (chip, order, got.size)
    assert str(report).startswith("only rounding")


def test_tf32_that_was_not_asked_for_is_found():
    a, b = normal((16, 64), "fp32"), normal((64, 16), "fp32", 1)
    report = find_order(gemm(a, b, precision="tf32", hardware="sm_90", order=Order(tf32="truncate")).values, a, b)
    assert report.order == Order(tf32="truncate") and not report.within_bound and "precision='tf32'" in str(report)


def test_a_convolutions_order_is_found():
    x, w, bias = normal((2, 64, 6, 7), "fp16"), normal((12, 32, 3, 3), "fp16", 1), normal(12, "fp32", 2)
    options = {"padding": 1, "groups": 2, "bias": bias, "activation": "relu", "hardware": "sm_90"}
    got = conv(x, w, out_dtype="fp32", order=Order(channels=16), **options).values
    assert find_order(got, x, w, **options).order == Order(channels=16)


def test_a_fault_is_no_order():
    a, b = normal((32, 256), "fp16"), normal((256, 32), "fp16", 1)
    dropped = find_order(gemm(a[:, 1:], b[1:], hardware="sm_90").values, a, b, hardware="sm_90")
    assert not dropped and not dropped.within_bound and "outside the bound" in str(dropped)
    shuffled = np.random.default_rng(0).permutation(256)
    unusual = gemm(a[:, shuffled], b[shuffled], out_dtype="fp32", hardware="sm_90").values
    report = find_order(unusual, a, b, hardware="sm_90")
    assert not report and report.within_bound


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: gemm(a, a, order=Order()), "needs hardware="),
        (lambda a: gemm(a, a, hardware="H100"), "must name a chip"),
        (lambda a: gemm(a, a, hardware="sm_90", order={"splits": 2}), "must be an rc.reference.Order"),
        (lambda a: gemm(a, a, hardware="sm_90", scale_a=np.ones((4, 1))), "nor with scales"),
        (lambda a: gemm(a, a, hardware=rc.plan(rc.GemmProblem(4, 4, 8), "cpu")), "for another problem"),
        (lambda a: gemm(a, a, hardware="sm_90", order=Order(terms=np.arange(3))), "each of the 4 products once"),
        (lambda a: Order(splits=0), "splits must be a whole number"),
        (lambda a: Order(tf32="up"), "tf32 must be one of"),
        (lambda a: find_order(a[:2], a, a), r"of shape \(4, 4\)"),
        (lambda a: find_order(a, a, a, padding=1), "unexpected keyword argument 'padding'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(rc.Error, match=message):
        call(np.ones((4, 4), np.float16))

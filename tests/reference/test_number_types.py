"""Products of today's types: batches, fp8, scales, and the block-scaled formats."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import rawconv as rc
from rawconv.reference import Order, Quantized, convert, gemm, pack_fp4, quantize, unpack_fp4
from rawconv.reference.quantized import FORMATS


def normal(shape, dtype="fp64", seed=0):
    return convert(np.random.default_rng(seed).standard_normal(shape), dtype)


@pytest.mark.parametrize(
    ("a_type", "b_type", "asked", "out"),
    [
        ("e4m3", "e5m2", None, "float32"),
        ("e4m3fnuz", "e5m2fnuz", "bf16", "bfloat16"),
        ("fp32", "fp32", "float16", "float16"),
        ("fp16", "int8", None, "float16"),
        ("uint8", "int8", None, "int32"),
        ("fp16", "bf16", "e4m3", "float8_e4m3fn"),
        ("fp64", "fp32", None, "float64"),
    ],
)
def test_batches_of_any_types(a_type, b_type, asked, out):
    a, b = normal((3, 1, 5, 40), a_type), normal((2, 6, 40), b_type, 1)
    exact = a.astype(float) @ b.astype(float).mT
    expected = gemm(a, b, trans_b=True, out_dtype=asked)
    assert expected.dtype.name == out and np.allclose(expected.exact, exact, rtol=1e-13, atol=1e-13)
    assert rc.compare(convert(exact, out), expected) and not rc.compare(convert(exact[::-1], out), expected)


def test_a_sample_of_a_batch():
    a, b = normal((3, 300, 8), "fp16"), normal((8, 7), "fp16", 1)
    part = gemm(a, b, sample=100)
    assert part.checked < 3 * 300 * 7 and np.array_equal(part.values, gemm(a, b).values.reshape(-1)[part.indices])


def test_scales_for_the_tensor_rows_and_blocks():
    a, b, bias = normal((6, 200), "e4m3"), normal((10, 200), "e4m3", 1), normal(10, "fp32", 2)
    rows, blocks = normal((6, 1), seed=3), normal((5, 2), seed=4)
    spread = blocks.repeat(2, 0).repeat(100, 1)
    wanted = (a.astype(float) * rows) @ (b.astype(float) * spread).T + bias
    assert np.allclose(gemm(a, b, trans_b=True, scale_a=rows, scale_b=blocks, bias=bias).exact, wanted)
    assert np.allclose(gemm(a.T, b.T, trans_a=True, scale_a=rows.T, scale_b=blocks.T, bias=bias).exact, wanted)
    assert np.allclose(gemm(a, b.T, scale_a=0.5, scale_b=np.float32([3])).exact, 1.5 * gemm(a, b.T).exact)


@pytest.mark.parametrize("offset", [0, 0.3, 3])
def test_the_fp8_bound_allows_for_short_sums_unless_told_otherwise(offset):
    a, b = (convert(normal(shape, seed=seed) + offset, "e4m3") for seed, shape in enumerate([(16, 2048), (2048, 32)]))
    fast = gemm(a, b, hardware="sm_90").values
    assert rc.compare(fast, gemm(a, b)) and not rc.compare(fast, gemm(a, b, accumulate="fp32"))
    assert rc.compare(gemm(a, b, hardware="sm_89", order=Order(promote=128)).values, gemm(a, b))
    assert offset or not rc.compare(gemm(a[:, 1:], b[1:]).values, gemm(a, b))


def test_an_fp8_result_saturates():
    a = np.full((2, 64), 4, np.float16)
    assert rc.compare(np.full((2, 2), 448, ml_dtypes.float8_e4m3fn), gemm(a, a.T, out_dtype="e4m3"))


def test_conversions_of_64_bit_integers():
    assert convert(np.array([1e30, -1e30, np.nan]), "int64").tolist() == [2**63 - 1, -(2**63), 0]
    assert convert(np.array([2**62 + 1, -5]), "uint64").tolist() == [2**62 + 1, 0]
    assert convert(np.array([1, -1]) * (2**60 + 2**36 + 1), "f4").tolist() == [2**60 + 2**37, -(2**60) - 2**37]


def test_scales_follow_the_specifications():
    x = np.zeros(96)
    x[[0, 1, 32, 33]] = 7.9, 1.2, 3 * 2.0**-20, -(2.0**-21)
    floor, up = quantize(x, "mxfp4"), quantize(x, "mxfp4", scale_rounding="up")
    assert floor.scales.view("u1").tolist() == [127, 106, 0] and up.scales.view("u1").tolist() == [128, 106, 0]
    assert floor.dequantize()[[0, 1, 32, 33]].tolist() == [6, 1, *x[32:34]] and up.dequantize()[0] == 8
    assert quantize(x, "mxfp8").scales.view("u1")[0] == 127 + 2 - 8
    two_levels = quantize(x, "nvfp4")
    assert two_levels.scales[0] == 448 and two_levels.tensor_scale == np.float32(7.9 / 6 / 448)
    x[40] = np.inf
    assert np.isnan(quantize(x, "mxfp8").dequantize()).tolist() == [32 <= place < 64 for place in range(96)]


@pytest.mark.parametrize("name", FORMATS)
def test_block_scaled_products_and_a_wrong_scale(name):
    x, y = normal((24, 200)) * 4.0 ** (np.arange(200) // 32 % 3), normal((16, 200), seed=1)
    a, b = quantize(x, name), quantize(y, name).T
    assert np.abs(a.dequantize() - x).mean() < (0.13 if "fp4" in name else 0.06) * np.abs(x).mean()
    assert np.array_equal(
        Quantized(a.packed(), a.scales.view("u1"), name, -1, a.tensor_scale).dequantize(), a.dequantize()
    )

    def kernel(a):
        return convert(a.dequantize().astype("f4") @ b.dequantize().astype("f4"), "bf16")

    scales = a.scales.copy()
    scales[7, 2] = scales[7, 0]
    expected = gemm(a, b, out_dtype="bf16")
    assert rc.compare(kernel(a), expected) and not rc.compare(kernel(dataclasses.replace(a, scales=scales)), expected)


def test_fp4_packs_the_first_element_low():
    elements = convert([[0.5, -6], [1, 0], [-0.5, 3], [6, 1.5]], "e2m1")
    assert pack_fp4(elements).tolist() == [[0xF1], [0x02], [0x59], [0x37]]
    assert pack_fp4(elements, 0).tolist() == [[0x21, 0x0F], [0x79, 0x35]]
    assert np.array_equal(unpack_fp4(pack_fp4(elements, 0), 0), elements)


def test_tiled_scales():
    scales = np.random.default_rng(0).integers(1, 255, (130, 5), dtype="u1")
    tiled = Quantized(np.zeros((130, 160), "u1"), scales, "mxfp8").tiled_scales()
    row, block = np.indices(scales.shape)
    places = (row // 128 * 2 + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    assert tiled.size == 4 * 512 and np.array_equal(tiled[places], scales) and np.count_nonzero(tiled) == scales.size


def test_a_bias_at_a_tie_may_be_rounded_alone_or_with_the_sum():
    one = np.ones((1, 1, 1), np.int8)
    expected = rc.reference.conv(one, one, bias=np.float32([0.5]))
    assert [expected.accepts(np.full((1, 1, 1), value, np.int32)).item() for value in range(4)] == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: gemm(quantize(x, "mxfp4"), quantize(x, "mxfp4")), "b is quantized along axis 1, but summed"),
        (lambda x: gemm(x, x, scale_a=np.ones(32)), "must be one number or have its operand's rank"),
        (lambda x: gemm(x, x, scale_a=np.ones((7, 1))), "does not divide"),
        (lambda x: gemm(np.stack([x] * 2), np.stack([x] * 3)), "do not broadcast"),
        (lambda x: gemm(x.astype(int), x), "convert it to a float type"),
        (lambda x: gemm(x[0], x), "must be matrices"),
        (lambda x: Quantized(x.astype("u1"), x.astype("u1"), "nvfp4"), r"need scales of shape \(32, 4\)"),
        (lambda x: quantize(x, "nvfp4", tensor_scale="large"), "tensor_scale must be a number"),
        (lambda x: quantize(x, "fp4"), "format must be one of"),
        (lambda x: pack_fp4(convert(x[:, :3], "e2m1")), "packed in pairs"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(rc.ProblemError, match=message):
        call(np.ones((32, 32), np.float32))

"""rc.conv, rc.shift_conv and rc.gemm on NumPy arrays and our own."""

import numpy as np
import pytest

import rawconv as rc
from rawconv.ops import dispatch
from rawconv.problems import packing
from rawconv.reference.data import make


def operands(x_shape=(2, 8, 6, 5), w_shape=(4, 8, 3, 2), dtype="fp16", kind="reals"):
    return make(x_shape, dtype, kind, 1), make(w_shape, dtype, kind, 2)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dtype", "options"),
    [
        ((2, 8, 6, 5), (4, 8, 3, 2), "fp16", {}),
        ((2, 6, 5, 8), (4, 3, 2, 4), "bf16", {"layout": "nhwc", "groups": 2, "padding": "same", "stride": 2}),
        ((1, 3, 17), (5, 3, 4), "fp32", {"padding": [(0, 3)], "dilation": 2, "bias": 0.5, "activation": "silu"}),
        ((1, 2, 4, 5, 3), (3, 2, 2, 2, 2), "fp32", {"precision": "tf32", "stride": [2, 1, 1], "padding": (0, 1, 1)}),
        ((2, 8, 6, 5), (4, 8, 3, 2), "fp16", {"out_dtype": np.float32, "bias": [1, 2, 3, 4], "activation": "gelu"}),
        ((2, 8, 6, 5), (4, 8, 3, 2), "int8", {"bias": np.arange(4, dtype=np.int32), "activation": "relu"}),
        ((2, 8, 6, 5), (4, 8, 3, 2), "int8", {"out_dtype": "int8", "scale": 2**-9, "rounding": "away"}),
        ((2, 8, 6, 5), (4, 8, 3, 2), "fp16", {"out_dtype": "int8", "scale": np.array([1.0, 10, 20, 90])}),
    ],
)
def test_numpy_in_gives_numpy_out(device, x_shape, w_shape, dtype, options):
    x, w = operands(x_shape, w_shape, dtype)
    y, expected = rc.conv(x, w, device=device, **options), rc.reference.conv(x, w, **options)
    assert type(y) is np.ndarray
    assert y.dtype == expected.dtype
    rc.assert_close(y, expected)


def test_packed_layouts_give_the_plain_result(device):
    x, w = operands((2, 6, 5, 5), (8, 6, 3, 3), "int8")
    packed = packing.pack_channels(x, 4), packing.pack_filter(w, vector=4)
    y = rc.conv(*packed, vector=4, filter_layout="crsk", device=device)
    np.testing.assert_array_equal(packing.unpack_channels(y), rc.reference.conv(x, w).values)


def test_the_output_follows_the_memory_format_of_x(device):
    x, w = operands()
    channels_last = device.array(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    y = rc.conv(channels_last, device.array(w), padding=1)
    assert y.transpose(0, 2, 3, 1).contiguous
    rc.assert_close(y, rc.reference.conv(x, w, padding=1))
    from_host = rc.conv(x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2), w, padding=1, device=device)
    assert from_host.strides == y.strides
    np.testing.assert_array_equal(from_host, y.numpy())


def test_strided_views_in_and_out(device):
    x, w = operands((2, 16, 6, 10))
    whole = device.zeros((2, 4, 4, 9), "float16")
    out = whole[..., 1::2]
    assert rc.conv(device.array(x)[:, ::2, ::-1, 5:], device.array(w), out=out) is out
    rc.assert_close(whole.numpy()[..., 1::2], rc.reference.conv(x[:, ::2, ::-1, 5:], w))
    assert not whole.numpy()[..., ::2].any()


def test_a_host_output_chooses_the_type(device):
    x, w = operands()
    out = np.empty((2, 4, 4, 4), np.float32)
    assert rc.conv(x, w, out=out, device=device) is out
    rc.assert_close(out, rc.reference.conv(x, w, out_dtype="fp32"))


def test_a_repeated_call_is_not_planned_again_and_reads_new_values(device, monkeypatch):
    x, w = operands(kind="integers")
    on_device = device.array(x), device.array(w)
    rc.conv(*on_device, stride=[1, 2], bias=1.0)
    rc.assert_close(rc.conv(*on_device, stride=[1, 2], bias=2.0), rc.reference.conv(x, w, (1, 2), bias=2.0))
    monkeypatch.setattr(dispatch, "_prepare", None)
    y = rc.conv(device.array(-x), on_device[1], stride=[1, 2], bias=1.0)
    rc.assert_close(y, rc.reference.conv(-x, w, (1, 2), bias=1.0))


def test_a_stream_of_our_own(device):
    x, w = operands()
    stream = device.stream()
    rc.assert_close(rc.conv(x, w, device=device, stream=stream), rc.reference.conv(x, w))


def test_the_cpu_device_refuses_what_would_take_it_long():
    x, w = np.zeros((16, 256, 56, 56), "e"), np.zeros((256, 256, 3, 3), "e")
    with pytest.raises(rc.ProblemError, match=r"too large for the CPU device.*try x \(1, "):
        rc.conv(x, w, device="cpu")


def test_an_empty_batch(device):
    x, w = operands((0, 8, 6, 5))
    assert rc.conv(x, w, device=device).shape == (0, 4, 4, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((2, 8, 6, 5))}, "x is float64"),
        ({"w": np.ones((4, 8, 3, 2), "f")}, "one type"),
        ({"x": np.ones((8, 6, 5), "e")}, "the batch included"),
        ({"layout": "nhwc"}, "x has 5 channels"),
        ({"padding": (1, 1, 1)}, "does not suit 2 spatial"),
        ({"padding": -1}, "at least 0"),
        ({"stride": 1.5}, "must be an integer"),
        ({"dilation": 5}, "output is empty along H"),
        ({"bias": [1, 2, 3]}, "each of 4 channels"),
        ({"bias": "none"}, "bias"),
        ({"activation": "tanh"}, "relu, silu, gelu"),
        ({"algorithm": "winograd"}, "implicit_gemm, direct, tables"),
        ({"out": np.empty((2, 4, 4, 5), "e")}, r"shape \(2, 4, 4, 4\)"),
        ({"w": None}, "expected an array"),
    ],
)
def test_refusals(device, change, message):
    x, w = operands()
    with pytest.raises(rc.Error, match=message):
        rc.conv(**({"x": x, "w": w, "device": device} | change))


def test_refusals_of_device_arrays(device):
    x, w = operands((1, 4, 3, 3), (4, 4, 1, 1))
    on_device = device.array(x)
    with pytest.raises(rc.ArgumentError, match="w is in the host's memory"):
        rc.conv(on_device, w)
    with pytest.raises(rc.ArgumentError, match="overlaps x"):
        rc.conv(on_device, device.array(w), out=on_device)
    on_device.free()
    with pytest.raises(rc.ArgumentError, match="freed"):
        rc.conv(on_device, device.array(w))


@pytest.mark.parametrize("border", ["zero", "unshifted"])
def test_shift_conv(device, border):
    x, w = operands((4, 5, 6, 3), (4, 7))
    shifts = np.array([1, 0, -1, 0]), [0, 2, -1, 0]
    y = rc.shift_conv(x, w, *shifts, border, out_dtype="fp32", device=device)
    rc.assert_close(y, rc.reference.shift_conv(x, w, *shifts, border, out_dtype="fp32"))


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_gemm_takes_transposes_as_flags_and_as_views(device, trans_a, trans_b):
    a, b = operands((9, 16), (16, 24), kind="integers")
    wanted = a.astype(float) @ b.astype(float)
    stored_a, stored_b = device.array(a.T if trans_a else a), device.array(b.T if trans_b else b)
    np.testing.assert_array_equal(rc.gemm(stored_a, stored_b, trans_a=trans_a, trans_b=trans_b).numpy(), wanted)
    views = stored_a.T if trans_a else stored_a, stored_b.T if trans_b else stored_b
    np.testing.assert_array_equal(rc.gemm(*views).numpy(), wanted)


@pytest.mark.parametrize("conv", [rc.conv, rc.reference.conv], ids=["operation", "reference"])
@pytest.mark.parametrize("name", ["bias", "scale"])
def test_true_is_not_taken_for_one(conv, name):
    x, w = operands((1, 2, 3, 3), (2, 2, 1, 1))
    conv(x, w, **{name: 1})
    with pytest.raises(rc.ProblemError, match=f"{name} takes a number.*got True"):
        conv(x, w, **{name: True})


def test_one_dict_of_options_serves_an_operation_and_its_reference(device):
    x, w = operands((2, 2, 3, 3), (2, 2, 1, 1))
    where = {"device": device, "stream": None}
    calls = {
        "conv": ((x, w), where | {"algorithm": "implicit_gemm"}),
        "shift_conv": ((x, w[:, :, 0, 0], (0, 1), (1, 0)), where),
        "gemm": ((x[0, 0], x[1, 1]), where),
    }
    for name, (args, options) in calls.items():
        rc.assert_close(getattr(rc, name)(*args, **options), getattr(rc.reference, name)(*args, **options))


def test_gemm_names_its_own_operands():
    with pytest.raises(rc.ArgumentError, match=r"^b is float64"):
        rc.gemm(np.ones((2, 2), "f"), np.ones((2, 2)))

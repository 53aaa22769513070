"""The core calls, spelled as programs spell them: each keyword and each positional order here is a promise."""

import numpy as np
import pytest

import rawconv as rc

SOURCE = """
__constant__ float table[4];
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i] + table[0];
}"""
PROTOTYPE = "float a, const float* x, float* y, int n"


@pytest.fixture
def module(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saxpy.ptx").write_bytes(rc.compile(SOURCE, target=device).images[0].data)
    return device.load("saxpy.ptx")


def integers(*shape, dtype="float16"):
    return np.random.default_rng(len(shape)).integers(-3, 4, shape).astype(dtype)


def test_launching(device, module):
    (image,) = rc.read("saxpy.ptx").images
    (signature,) = image.kernels.values()
    assert image.format in ("ptx", "hsaco") and image.target.startswith(("sm_", "gfx")) and signature.name == "saxpy"
    assert [(p.offset, p.size) for p in signature.params if not p.hidden] == [(0, 4), (8, 8), (16, 8), (24, 4)]

    saxpy = module.kernel("saxpy", PROTOTYPE)
    x, y = device.array(np.ones(1024, "f")), device.zeros(1024, "f")
    saxpy[4, 256](2.0, x, y, n=1024)
    saxpy[4, 256, 0, None](2.0, rc.ptr(x), rc.ptr(y.address), 1024)
    saxpy.launcher(4, 256, shared=0, stream=None).raw(saxpy.pack(2.0, x, y, 1024))
    saxpy.launcher(4, 256, cluster=None, cooperative=False)(2.0, x, y, 1024)
    saxpy[0, 256](2.0, x, y, 1024)
    module.kernel()[4, 256](np.float32(2), x, y, np.int32(1024))
    assert (y.numpy() == 10).all()
    assert isinstance(module.variable("table"), rc.DeviceArray) and module.variable("table").nbytes == 16
    with pytest.raises(rc.ArgumentError, match=r"argument 2 \(const float\* x\): got a float64 array"):
        module.kernel("saxpy", PROTOTYPE, strict=True)[4, 256](2.0, device.zeros(1024, "d"), y, 1024)


def test_tensor_maps():
    assert rc.tensor_map(rc.Device("cpu").zeros((128, 64), "float16"), box=(64, 64), swizzle=128)


def test_verifying(device, module):
    launch = module.kernel("saxpy", PROTOTYPE).launcher(4, 256)
    args = 2.0, device.array(np.ones(1024, "f")), device.zeros(1024, "f"), 1024
    with pytest.raises(rc.VerificationError):  # saxpy reads y, so it is no pure output
        rc.guard(launch, *args, outputs=["y"], inout=[], scratch=[], deterministic=True, isolate=False, timeout=None)
    args[2].fill(0)
    assert rc.guard(launch, *args, outputs=[], inout=["y"])
    rc.capture("case.rcap", launch, *args)
    assert rc.replay("case.rcap", device=None, module=None)
    assert rc.bench(launch, *args, flop=None, cold=False).median_us > 0

    def build(config):
        loaded = device.load("saxpy.ptx")
        loaded.variable("table").copy_from(np.full(4, config["offset"], "f"))
        return loaded.kernel("saxpy", PROTOTYPE).launcher(4, 256)

    args[2].fill(0)
    best = rc.tune(build, {"offset": [0, 1]}, args, expected=np.full(1024, 3, "f"), inout=["y"])
    assert best.config == {"offset": 1}

    near = np.nextafter(np.ones(4, "f"), 2)
    assert not rc.compare(near, np.ones(4, "f"))
    assert all(rc.compare(near, np.ones(4, "f"), **limit) for limit in ({"ulps": 1}, {"rtol": 1e-6}, {"atol": 1e-6}))


def test_convolving(device):
    x, w = integers(1, 7, 7, 4), integers(8, 3, 3, 4)
    options = {"stride": 2, "padding": 1, "dilation": 1, "groups": 1, "layout": "nhwc"}
    expected = rc.reference.conv(x, w, **options)
    assert np.array_equal(rc.conv(x, w, **options), np.asarray(expected)) and expected.values.shape == (1, 4, 4, 8)

    x32, w32, out = x.astype("f"), w.astype("f"), np.empty((1, 4, 4, 8), "int8")
    options |= {"bias": integers(8, dtype="f"), "activation": "relu", "precision": "tf32"}
    options |= {"out_dtype": "int8", "scale": 0.5, "rounding": "away"}
    assert rc.conv(x32, w32, **options, algorithm="direct", out=out, device=device, stream=None) is out
    rc.assert_close(out, rc.reference.conv(x32, w32, **options, accumulate="fp32"))

    shape = {"n": 1, "c": 4, "k": 8, "size": (7, 7), "filter": (3, 3), "stride": (2, 2), "dilation": (1, 1)}
    shape |= {"pad_left": (1, 1), "pad_right": (1, 1), "groups": 1, "layout": "nhwc"}
    y = device.empty((1, 4, 4, 8), "float16")
    plan = rc.plan(rc.ConvProblem(**shape, dtype="fp16"), device, tune=False)
    plan(device.array(x), device.array(w), y, stream=None)
    rc.assert_close(y, expected)
    assert rc.guard(plan, x, w, y, outputs=["y"])

    fused = rc.ConvProblem(
        **shape, dtype="tf32", out_dtype="int8", bias=True, activation="relu", scaled=True, rounding="away"
    )
    y, bias, scale = device.empty(out.shape, "int8"), device.array(options["bias"]), device.array(np.full(8, 0.5, "f"))
    plan = rc.plan(fused, device, algorithm="direct", config=None)
    plan(device.array(x32), device.array(w32), y, bias=bias, scale=scale)
    rc.assert_close(y, out)


def test_shift_convolution_and_gemm(device):
    x, w, shift_h, shift_w = integers(4, 3, 3, 8), integers(4, 8), [-1, 0, 1, 0], [0, 1, -1, 0]
    y = rc.shift_conv(x, w, shift_h, shift_w, border="zero", out_dtype="fp32", out=None, device=device, stream=None)
    rc.assert_close(y, rc.reference.shift_conv(x, w, shift_h, shift_w, border="zero", out_dtype="fp32"))
    rc.assert_close(rc.gemm(w, w.T), rc.reference.gemm(w, w.T, accumulate="fp16"))


def test_a_cubin_on_the_cpu_device_is_refused_with_the_fix():
    with pytest.raises(rc.LoadError, match=r"runs only PTX.*nvcc -ptx -arch=sm_80"):
        rc.Device("cpu").load(rc.compile(SOURCE, target="sm_80", output="cubin"))

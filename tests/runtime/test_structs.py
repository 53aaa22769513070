"""Host structs are held to the kernel's fields, and C++'s less common types reach it whole."""

import ctypes

import numpy as np
import pytest

import rawconv as rc

DEFINITIONS = """
    struct P { int n; float2 v; double w; };
    struct Outer { P inner[2]; };
    enum Mode { FAST, EXACT = 7 };
    struct Flags { unsigned low : 3; int high : 7; Mode mode; union { int i; float f; }; };
"""
SOURCE = """
extern "C" __global__ void by_value(P p, float* out) { *out = p.v.x; }
extern "C" __global__ void nested(Outer o, float* out) { *out = o.inner[1].v.x; }
extern "C" __global__ void behind(const P* p, float* out) { *out = p[1].v.x; }
extern "C" __global__ void flags(Flags f, int* out) { out[0] = f.low; out[1] = f.high; out[2] = f.mode; out[3] = f.i; }
extern "C" __global__ void pair(float2 z, float2* out) { *out = z; }
extern "C" __global__ void apart(float* out, int n, float x) { *out = n + x; }
"""
NAMES, FORMATS = ["n", "v", "w"], ["i4", ("f4", 2), "f8"]
RIGHT = np.dtype({"names": NAMES, "formats": FORMATS, "offsets": [0, 8, 16]})
WRONG = np.dtype({"names": NAMES, "formats": FORMATS}, align=True)
MOVED = "v is at offset 4 in the dtype, but the kernel reads it at 8"


@pytest.fixture(scope="module")
def kernel(device):
    module = device.load(rc.compile(DEFINITIONS + SOURCE, target=device))
    return lambda name, parameters: module.kernel(name, DEFINITIONS + parameters)


def test_a_numpy_struct_by_value(device, kernel):
    launch, out = kernel("by_value", "P p, float* out")[1, 1], device.zeros(1)
    for _ in range(2):
        launch(np.array((1, (2, 3), 4), RIGHT), out)
        with pytest.raises(rc.ArgumentError, match=MOVED):
            launch(np.array((1, (2, 3), 4), WRONG)[()], out)
    assert out.numpy()[0] == 2
    assert MOVED in rc.explain(launch, np.dtype([("p", WRONG), ("out", "u8")])).problems[0]
    assert rc.explain(launch, np.dtype([("p", RIGHT), ("out", "u8")]))


def test_nested_structs_and_record_arrays(device, kernel):
    nested, behind = kernel("nested", "Outer o, float* out")[1, 1], kernel("behind", "const P* p, float* out")[1, 1]
    values, out = [(0, (0, 0), 0), (1, (2, 3), 4)], device.zeros(2)
    nested(np.array((values,), [("inner", RIGHT, 2)]), out[:1])
    behind(device.array(np.array(values, RIGHT)), out[1:])
    assert out.numpy().tolist() == [2, 2]
    with pytest.raises(rc.ArgumentError, match=r"inner\[0\]." + MOVED):
        nested(np.zeros((), [("inner", WRONG, 2)]), out)
    with pytest.raises(rc.ArgumentError, match=MOVED):
        behind(device.array(np.zeros(2, WRONG)), out)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ("a:uint pad:int x:float y:float z:double", None),
        (
            "a:int x:float y:float z:double",
            r"reads float v\[0\] at offset 8, where Host has float y at offset 8|padding",
        ),
        ("_pad0:int _pad1:int x:float y:float z:double", "reads int n at offset 0, where Host has only padding"),
        ("a:float pad:int x:float y:float z:double", "reads int n at offset 0, where Host has float a at offset 0"),
        ("a:longlong x:float y:float z:double", "reads int n at offset 0, where Host has int64_t a"),
        ("a:int pad:int x:float y:float z:longlong", "reads double w at offset 16"),
    ],
)
def test_a_ctypes_struct_with_other_names(device, kernel, fields, words):
    listed = [(name, getattr(ctypes, f"c_{kind}")) for name, kind in (each.split(":") for each in fields.split())]
    value = type("Host", (ctypes.Structure,), {"_fields_": listed})(x=2)
    launch, out = kernel("by_value", "P p, float* out")[1, 1], device.zeros(1)
    if words is None:
        launch(value, out)
        assert out.numpy()[0] == 2
    else:
        with pytest.raises(rc.ArgumentError, match=words):
            launch(value, out)


def test_bit_fields_enums_and_unions(device, kernel):
    launch, out = kernel("flags", "Flags f, int* out")[1, 1], device.zeros(4, "int32")
    fields = {"low": 5, "high": -9, "mode": "EXACT", "f": 1.0}
    launch(fields, out)
    assert out.numpy().tolist() == [5, -9, 7, 0x3F800000]
    for wrong, words in [({"low": 8}, "from 0 to 7"), ({"mode": "SLOW"}, "FAST, EXACT"), ({"i": 1}, "share bytes")]:
        with pytest.raises(rc.ArgumentError, match=words):
            launch(fields | wrong, out)


@pytest.mark.parametrize("name", ["complex<float>", "thrust::complex<float>", "cuComplex", "float2"])
@pytest.mark.parametrize("value", [1 + 2j, np.complex64(1 + 2j), np.complex128(1 + 2j)])
def test_complex_numbers(device, kernel, name, value):
    out = device.zeros(1, "complex64")
    kernel("pair", f"{name} z, {name}* out")[1, 1](value, out)
    assert out.numpy()[0] == 1 + 2j


def test_a_struct_for_a_run_of_parameters(device, kernel, tmp_path):
    launch, out = kernel("apart", "struct A { float* out; int n; float x; }; A a")[1, 1], device.zeros(1)
    launch({"out": out, "n": 2, "x": 0.5})
    assert out.numpy()[0] == 2.5
    assert rc.guard(launch, {"out": out, "n": 2, "x": 0.5})
    rc.capture(tmp_path / "run.rcap", launch, {"out": out, "n": 3, "x": 0.5})
    assert rc.replay(tmp_path / "run.rcap", device=device)


def test_an_ellipsis_zeroes_what_is_left_out(device):
    source = DEFINITIONS + SOURCE
    kernel = device.load(rc.compile(source, target=device)).kernel("nested", DEFINITIONS + "Outer o, float* out")
    zero, out = {"n": 0, "v": (0, 0), "w": 0}, device.zeros(1)
    assert kernel.pack({"inner": [{"n": 5, ...: 0}, ...]}, None) == kernel.pack([zero | {"n": 5}, zero], None)
    for _ in range(2):  # by the general path, and by the generated one
        kernel[1, 1]({"inner": [zero, {"v": (3, ...), ...: 0}]}, out)
    assert out.numpy()[0] == 3
    for first, words in [
        ({"n": 1}, r"no 'v' and no 'w'.*\n.*\.\.\.: 0"),
        ({...: 1}, "zeroes"),
        ({"m": 1, ...: 0}, "'m'"),
    ]:
        with pytest.raises(rc.ArgumentError, match=words):
            kernel.pack([first, zero], None)


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        (
            "Q",
            [("p", "f4", 3), ("q", "f4", 4), ("r", "f4")],
            "q starts at offset 12 in the dtype, but the kernel reads from 16",
        ),
        ("float2", [("y", "f4"), ("x", "f4")], "y is at offset 0 in the dtype, but the kernel reads it at 4"),
    ],
)
def test_floats_that_all_meet_floats_may_still_be_shifted(device, kind, fields, words):
    definition = "struct Q { float3 a; float4 b; };"
    module = device.load(rc.compile(f'{definition} extern "C" __global__ void k({kind} v) {{}}', target=device))
    with pytest.raises(rc.ArgumentError, match=words):
        module.kernel("k", f"{definition} {kind} v").pack(np.zeros((), fields))

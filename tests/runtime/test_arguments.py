import ctypes
import struct

import ml_dtypes
import numpy as np
import pytest

import rawconv as rc
from tests.runtime.kernels import STRUCTS

# The C type, the value passed, and the bytes that the kernel must receive.
ECHOES = [
    ("bool", True, b"\1"),
    ("bool", np.False_, b"\0"),
    ("int8_t", -128, b"\x80"),
    ("uint8_t", 255, b"\xff"),
    ("short", -2, b"\xfe\xff"),
    ("unsigned short", np.int64(65535), b"\xff\xff"),
    ("int", -(2**31), b"\0\0\0\x80"),
    ("int", ctypes.c_int(7), b"\7\0\0\0"),
    ("unsigned", 2**32 - 1, b"\xff" * 4),
    ("long long", -(2**63), b"\0" * 7 + b"\x80"),
    ("size_t", 2**64 - 1, b"\xff" * 8),
    ("float", 0.1, struct.pack("f", 0.1)),
    ("float", 3, struct.pack("f", 3)),
    ("float", 1e300, struct.pack("f", np.inf)),
    ("float", 2**60 + 2**36 + 1, struct.pack("f", 2.0**60 + 2.0**37)),  # through a double it would round down
    ("float", np.uint32(0x7FA00001).view("f"), b"\1\0\xa0\x7f"),
    ("double", -0.0, struct.pack("d", -0.0)),
    ("__half", 1 + 2**-11 + 2**-40, b"\x01\x3c"),
    ("__half", 65520.0, b"\x00\x7c"),
    ("__nv_bfloat16", 1 + 2**-8 + 2**-40, b"\x81\x3f"),  # through a float it would round down
    ("__nv_bfloat16", ml_dtypes.bfloat16(-2), b"\x00\xc0"),
    ("__nv_fp8_e4m3", 1000.0, b"\x7e"),
    ("__nv_fp8_e4m3", 0.3, b"\x2a"),
    ("__nv_fp8_e5m2", -1e9, b"\xfb"),
    ("float4", (1, 2.5, 3, 4), struct.pack("4f", 1, 2.5, 3, 4)),
    ("int3", np.array([1, -2, 3]), struct.pack("3i", 1, -2, 3)),
    ("uchar2", {"x": 1, "y": 2}, b"\1\2"),
    ("double2", [0.5, 8], struct.pack("2d", 0.5, 8)),
    ("void*", None, bytes(8)),
    ("void*", rc.ptr(0x1234), struct.pack("Q", 0x1234)),
]
TYPES = sorted({c_type for c_type, _, _ in ECHOES})
HEADERS = """
#ifdef __HIPCC_RTC__
struct __nv_bfloat16 { short bits; }; struct __nv_fp8_e4m3 { char bits; }; struct __nv_fp8_e5m2 { char bits; };
#define int8_t signed char
#define uint8_t unsigned char
#else
#include <stdint.h>
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#endif
typedef unsigned char byte;
"""
ECHO = 'extern "C" __global__ void echo{}(byte* out, char before, {} value) {{ memcpy(out, &value, sizeof value); }}\n'


@pytest.fixture(scope="module")
def echoes(build):
    return build(HEADERS + "".join(ECHO.format(index, c_type) for index, c_type in enumerate(TYPES)))


def echo_of(echoes, c_type):
    return echoes.kernel(f"echo{TYPES.index(c_type)}", f"uint8_t* out, char before, {c_type} value")


@pytest.mark.parametrize(("c_type", "value", "expected"), ECHOES)
def test_a_value_arrives_as_c_would_pass_it(device, echoes, c_type, value, expected):
    kernel = echo_of(echoes, c_type)
    called, packed = device.zeros(len(expected), "uint8"), device.zeros(len(expected), "uint8")
    kernel[1, 1](called, 1, value)
    kernel[1, 1].raw(kernel.pack(packed, 1, value))
    assert called.numpy().tobytes() == packed.numpy().tobytes() == expected


@pytest.mark.parametrize(
    ("c_type", "value", "words"),
    [
        ("int", 2**31, "got the int 2147483648, expected an integer from -2147483648 to 2147483647"),
        ("unsigned", -1, "got the int -1, expected an integer from 0 to 4294967295"),
        ("uint8_t", np.int32(256), "from 0 to 255"),
        ("size_t", 10**5000, "an int of 16610 bits"),
        ("int", 2.0, "got the float 2.0, expected an integer"),
        ("int", np.float32(2), "got the float32 2.0, expected an integer"),
        ("int", None, "got None"),
        ("bool", 2, "expected True or False"),
        ("bool", "yes", "got the str 'yes'"),
        ("float", "1", "expected a real number"),
        ("float", 1j, "expected a real number"),
        ("float4", (1, 2, 3), "got 3 values, expected 4"),
        ("float4", 1.0, "expected 4 values of type float"),
        ("int3", (1, 2.5, 3), r"at value\[1\]: got the float 2.5"),
        ("void*", 4096, r"got the int 4096, expected a device array or None.\n.*rc.ptr"),
        ("void*", np.ones(2, "f"), r"in host memory.*\n.*dev.array\(value\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_value_is_refused(device, echoes, c_type, value, words):
    with pytest.raises(rc.ArgumentError, match=rf"echo\d+, argument 3 \(.* value\).*{words}"):
        echo_of(echoes, c_type)[1, 1](device.zeros(16, "uint8"), 0, value)


def test_the_wrong_dtype_gets_the_documented_message(device, saxpy):
    with pytest.raises(rc.ArgumentError) as caught:
        saxpy[1, 4](2.0, device.zeros(4, "float64"), device.zeros(4), 4)
    assert str(caught.value) == (
        "saxpy, argument 2 (const float* x): got a float64 array, expected float32.\n"
        '  Convert it with x.astype("float32"), or declare the parameter as void*.'
    )


def test_wrong_arrays_are_refused_and_nothing_runs(device, saxpy):
    y, freed = device.zeros(4), device.zeros(8)
    view = freed[4:]
    freed.free()
    elsewhere = rc.DeviceArray.at(rc.Device.from_backend(device.backend), y.address, 4, "float32")
    misaligned = device.zeros(20, "uint8")[1:17].view("float32")
    cases = [(device.zeros(8)[::2], "strided"), (freed, "freed"), (view, "freed"), (rc.ptr(view), "freed")]
    cases += [(elsewhere, f"expected one on {device}"), (misaligned, "aligned to 4"), ([1.0], "got a list of 1")]
    for x, words in cases:
        with pytest.raises(rc.ArgumentError, match=f"saxpy, argument 2 .*{words}"):
            saxpy[1, 4](1.0, x, y, 4)
    assert not y.numpy().any()


def test_ptr_waives_strides_and_dtype(device, saxpy):
    x, y = device.array(np.arange(8, dtype="f")), device.zeros(4)
    saxpy[1, 4](1.0, rc.ptr(x.view("int32")[2::2]), rc.ptr(y.address), 4)
    assert y.numpy().tolist() == [2, 3, 4, 5]
    for wrong in (-1, 2**64, 1.0, np.ones(3)):
        with pytest.raises(rc.ArgumentError, match=r"rc\.ptr"):
            rc.ptr(wrong)


def test_a_vector_pointer_takes_aligned_elements(device, module):
    kernel, x = module.kernel("look_up", "float4* out"), device.zeros(8)
    kernel[1, 4](x[4:])
    assert x.numpy().tolist() == [0, 0, 0, 0, 1, 2, 3, 4]
    with pytest.raises(rc.ArgumentError, match="aligned to 16 bytes"):
        kernel[1, 4](x[1:])


@pytest.mark.parametrize(
    ("count", "named", "words"),
    [
        (3, {}, r"got 3 arguments, expected 4; argument 4 \(int n\) is missing"),
        (5, {}, "got 5 arguments, expected 4"),
        (0, {}, "got 0 arguments"),
        (3, {"m": 1}, "the keyword 'm'"),
        (3, {"a": 1}, "'a' twice"),
        (2, {"n": 1}, r"argument 3 \(float\* y\) is missing"),
    ],
)
def test_the_count_is_checked(device, saxpy, count, named, words):
    x = device.zeros(4)
    with pytest.raises(rc.ArgumentError, match=f"saxpy: .*{words}"):
        saxpy[1, 4](*(1.0, x, x, 4, 5)[:count], **named)


def test_keywords_go_in_any_order_and_have_any_name(device, module):
    out = device.zeros(2, "int64")
    module.kernel("put", "long long* self, long long rest, long long lambda")[1, 1](rest=1, self=out, **{"lambda": 9})
    assert out.numpy().tolist() == [0, 9]


class Inner(ctypes.Structure):
    _fields_ = (("code", ctypes.c_short), ("weight", ctypes.c_double))


class Params(ctypes.Structure):
    _fields_ = (
        ("flag", ctypes.c_byte),
        ("x", ctypes.c_uint64),
        ("shape", ctypes.c_int * 3),
        ("inner", Inner),
        ("pair", ctypes.c_float * 2),
        ("y", ctypes.c_uint64),
    )


@pytest.fixture
def unpack(module):
    return module.kernel("unpack", STRUCTS + "int before, Params p, char after")


def fields(x, y):
    return {"flag": 2, "x": x, "shape": (0, 0, 4), "inner": {"code": 5, "weight": 6}, "pair": (0, 7), "y": y}


@pytest.mark.parametrize("form", ["dict", "ctypes", "numpy", "bytes"])
def test_a_struct_goes_by_value(device, unpack, form):
    x, y = device.array([0, 3], "float32"), device.zeros(8)
    filled = Params(2, x.address, (0, 0, 4), Inner(5, 6), (0, 7), y.address)
    record = np.frombuffer(bytes(filled), np.dtype(Params))[0]
    unpack[1, 1](1, {"dict": fields(x, y), "ctypes": filled, "numpy": record, "bytes": bytes(filled)}[form], 8)
    assert y.numpy().tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


def test_a_struct_is_checked_field_by_field(device, unpack):
    good = fields(device.zeros(2), device.zeros(8))
    cases = [
        (good | {"x": device.zeros(2, "int32")}, r"at p\.x: got an int32 array, expected float32"),
        (good | {"inner": {"code": 2**15, "weight": 0}}, r"at p\.inner\.code: got the int 32768"),
        (good | {"shape": (1, 2)}, r"at p\.shape: got 2 values, expected 3"),
        (good | {"z": 1}, "the unknown field 'z'"),
        ({"flag": 1}, "no 'x'"),
        (Inner(), "got an Inner of 16 bytes, expected 64 bytes"),
    ]
    for value, words in cases:
        with pytest.raises(rc.ArgumentError, match=f"unpack, argument 2 .*{words}"):
            unpack[1, 1](0, value, 0)


def test_types_come_from_a_mangled_name(device, module):
    scale, x = module.kernel("demo::scale", strict=True), device.array([1.0, 2.0])
    scale[1, 2](x, 200)
    assert x.numpy().tolist() == [200, 400]
    with pytest.raises(rc.ArgumentError, match="expected float64"):
        scale[1, 2](device.zeros(2), 1)
    with pytest.raises(rc.ArgumentError, match="from 0 to 255"):
        scale[1, 2](x, -1)


def test_where_only_a_size_is_known_a_value_needs_its_own_width(device, module):
    unpack = module.kernel("unpack")
    with pytest.raises(rc.ArgumentError, match=r"(?s)got the int 1, expected a value that is 64 bytes wide.*prototype"):
        unpack[1, 1](np.int32(0), 1, np.int8(0))
    with pytest.raises(rc.ArgumentError, match=r"\(8 bytes\), expected 64 bytes"):
        unpack[1, 1](np.int32(0), np.int64(1), np.int8(0))
    with pytest.raises(rc.ArgumentError, match="strict=True"):
        module.kernel("saxpy", strict=True)


UNTYPED = b""".version 8.0
.target sm_80
.address_size 64
.visible .entry keep(.param .u64 out, .param .u32 small, .param .u64 large) {
  .reg .b32 %r<2>; .reg .b64 %rd<3>;
  ld.param.u64 %rd1, [out]; ld.param.u32 %r1, [small]; ld.param.u64 %rd2, [large];
  st.u32 [%rd1], %r1; st.u64 [%rd1+8], %rd2; ret;
}"""


def test_ptx_integers_take_either_sign(device, ptx):
    keep, out = device.load(UNTYPED).kernel()[1, 1], device.zeros(2, "uint64")
    for small, large in ((-1, -1), (2**32 - 1, 2**64 - 1)):
        keep(out.fill_bytes(0), small, large)
        assert out.numpy().tolist() == [2**32 - 1, 2**64 - 1]
    for small, large in ((2**32, 0), (1.5, 0), (0, 1.5), (out, 0), (0, np.zeros(1))):
        with pytest.raises(rc.ArgumentError):
            keep(out, small, large)


def test_pad_is_zero_filled_and_left_out_of_calls(device, module):
    put, out = module.kernel("put", "long long* out, long long pad, long long value"), device.zeros(2, "int64")
    put[1, 1].raw(struct.pack("Qqq", out.address, 1, 5))
    put[1, 1](out, 7)
    assert out.numpy().tolist() == [7, 5]
    with pytest.raises(rc.ArgumentError, match="named pad are zero-filled"):
        put[1, 1](out, 0, 7)


def test_a_raw_buffer_must_have_the_right_length(device, saxpy):
    x = device.zeros(4)
    data = saxpy.pack(1.0, x, x, 4)
    assert data == struct.pack("f4xQQi", 1.0, x.address, x.address, 4)
    longest = saxpy.signature.segment_size if device.info.kind == "hip" else len(data)
    saxpy[1, 4].raw(bytearray(data.ljust(longest, b"\0")))
    too_long = [] if device.info.kind == "hip" else [data + bytes(4)]
    for wrong in (data[:-1], b"", *too_long):
        with pytest.raises(rc.ArgumentError, match=f"saxpy: got a raw buffer of {len(wrong)} bytes, expected .*28"):
            saxpy[1, 4].raw(wrong)
    with pytest.raises(rc.ArgumentError, match="got the int 28 as a raw buffer"):
        saxpy[1, 4].raw(28)


def test_parameters_over_4_kb(device, build, ptx):
    big = "struct Big { int values[5000]; };"
    source = big + 'extern "C" __global__ void last(Big big, int* out, int add) { *out = big.values[4999] + add; }'
    out = device.zeros(1, "int32")
    build(source).kernel(None, big + "Big big, int* out, int add")[1, 1]({"values": np.arange(5000)}, out, 1)
    assert out.numpy()[0] == 5000


@pytest.mark.parametrize("output", ["ptx", "cubin"])
def test_an_over_aligned_struct_goes_where_the_target_puts_it(device, build, ptx, output):
    if output == "cubin" and device.info.emulated:
        pytest.skip("the CPU device runs only PTX")
    wide = "struct alignas(128) Wide { int values[32]; };"
    source = wide + 'extern "C" __global__ void f(int* out, Wide w, int add) { *out = w.values[31] + add; }'
    out = device.zeros(1, "int32")
    build(source, output=output).kernel(None, wide + "int* out, Wide w, int add")[1, 1](out, {"values": range(32)}, 11)
    assert out.numpy()[0] == 42

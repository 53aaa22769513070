import ctypes
import re
import struct
from ctypes import POINTER, c_double, c_float, c_int, c_uint16, c_void_p

import numpy as np
import pytest

import rawconv as rc
from tests.objects import building
from tests.objects.building import ptx_text

PROTOTYPE = "float a, const float* x, float* y, int n"
X, Y = 0x7F12_3400_0000, 0x7F12_3400_1000
SAXPY_PTX = "(.param .f32 a, .param .u64 x, .param .u64 y, .param .u32 n)"


def only_kernel(data):
    (kernel,) = rc.read(data).images[0].kernels.values()
    return kernel


def saxpy():
    return only_kernel(ptx_text("_Z5saxpyfPKfPfi" + SAXPY_PTX))


def structure(*fields, pack=0):
    return type("Args", (ctypes.Structure,), {"_pack_": pack, "_fields_": fields} if pack else {"_fields_": fields})


def test_a_right_buffer_gives_its_values():
    result = rc.explain(saxpy(), struct.pack("fQQi", 0.1, X, 0, -3))
    assert result
    assert [argument.value for argument in result.arguments] == [np.float32(0.1), X, 0, -3]
    assert [argument.shown for argument in result.arguments] == ["0.1", hex(X), "null", "-3"]
    assert result.notes == ("argument y is a null pointer",)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (struct.pack("fQQi4x", 2, X, Y, 5), ["error 701", "tail padding: pass 28"]),
        (
            struct.pack("<fQQi", 2, X, Y, 5),
            ["reads garbage", "no padding between", "padding at offset 4", "n ends at byte 28"],
        ),
        (struct.pack("dQQi", 2.5, X, Y, 5), ["spells the double 2.5"]),
        (struct.pack("dQQi", 0.1, X, Y, 5), ["spells the double 0.1"]),
        (struct.pack("iQQi", 2, X, Y, 5), ["argument a .* looks like the integer 2"]),
        (struct.pack("iQQi", -2, X, Y, 5), ["argument a is NaN: the bits of the integer -2"]),
        (struct.pack("fQQf", 2, X, Y, 1000), ["argument n .* the float 1000.0"]),
        (struct.pack("fQQi", 2, X & 0xFFFFFFFF, Y, 5), ["argument x .* cut to 32 bits"]),
        (struct.pack("fQQi", 2, X, 1024, 5), ["argument y .* small number 1024"]),
        (struct.pack("fQQi", 2, X + 2, Y, 5), ["argument x .* not aligned to the 4 bytes"]),
        (struct.pack("fQdi", 2, X, 1.5, 5), ["argument y .* the double 1.5"]),
        (b"", ["has 0 bytes, but the kernel takes 28"]),
    ],
)
def test_common_mistakes_in_a_buffer_are_named(data, expected):
    result = rc.explain(saxpy(), data)
    assert not result
    for pattern in expected:
        assert any(re.search(pattern, problem) for problem in result.problems), result


def test_ordinary_values_raise_no_alarm():
    rng = np.random.default_rng(0)
    for n in [*rng.integers(-(10**6), 10**8, 500), *(2**power for power in range(31)), 2**31 - 1, -(2**31), 10**9]:
        assert rc.explain(saxpy(), struct.pack("fQQi", rng.normal(), X + 4 * int(rng.integers(1 << 30)), Y, n)), n


def test_hip_takes_any_length_up_to_the_segment():
    kernel = rc.read(building.hsaco()).images[0].kernels["saxpy"]
    data = struct.pack("fQQi", 2, X, Y, 5)
    verdicts = [bool(rc.explain(kernel, data.ljust(length, b"\0")[:length])) for length in (27, 28, 32, 288, 289)]
    assert verdicts == [False, True, True, True, False]
    assert rc.explain(kernel, data).arguments[0].shown == "0x40000000 (as an integer 1073741824, as a float 2.0)"
    assert rc.explain(kernel, data, prototype=PROTOTYPE).arguments[0].value == 2.0


def test_fields_of_a_struct_argument_are_decoded_and_checked():
    kernel = only_kernel(ptx_text("k(.param .align 8 .b8 p[24])"))
    prototype = "struct P { float* data; short shape[2]; __nv_bfloat16 scale; double bias; }; P p"
    result = rc.explain(kernel, struct.pack("Q2hHq", X, 3, -4, 0x3FC0, 7), prototype=prototype)
    assert result.arguments[0].value == {"data": X, "shape": [3, -4], "scale": 1.5, "bias": 3.5e-323}
    assert result.problems == ("argument p.bias is 3.5e-323, a subnormal: it looks like the integer 7",)


def test_target_dependent_offsets_are_not_guessed():
    result = rc.explain(only_kernel(ptx_text("k(.param .u32 n, .param .align 64 .b8 m[128])")), bytes(192))
    assert [argument.value for argument in result.arguments] == [0, None]
    assert "use a cubin" in result.problems[0]


def test_the_c_layout_of_a_tensor_map_is_caught():
    source = "struct alignas(64) CUtensorMap_st { char b[128]; }; __global__ void k(int*, CUtensorMap_st, int) {}"
    kernel = only_kernel(building.cubin(source))
    assert "aligned above 16 bytes lie elsewhere" in str(rc.explain(kernel, bytes(196)))
    declared = rc.explain(kernel, "int* p, CUtensorMap map, int n")
    assert declared
    assert declared.notes == ("a C struct of these arguments would put #2 at offset 64, not 48",)
    dtype = np.dtype({"names": ["p", "map", "n"], "formats": ["u8", "V128", "i4"], "offsets": [0, 64, 192]})
    assert (
        "argument 2 (map) is at offset 64 in the dtype, but the kernel reads it at 48"
        in rc.explain(kernel, dtype).problems
    )


FIELDS = [("a", c_float), ("x", POINTER(c_float)), ("y", c_void_p), ("n", c_int)]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (PROTOTYPE, None),
        (
            "double a, const float* x, float* y, int n",
            "argument 1 (a) has 8 bytes in the prototype, but 4 in the kernel",
        ),
        (
            "float a, const double* x, float* y, int n",
            "is const double* in the prototype, but const float* in the kernel",
        ),
        ("float a, float* y, const float* x, int n", "argument 2 (y) is argument 3 in the kernel"),
        ("float a, const float* x, float* y", "argument n (int) is missing"),
        (PROTOTYPE + ", int extra", "extra (int) is not an argument"),
        (structure(FIELDS[0], ("_pad", c_int), *FIELDS[1:], pack=1), None),
        (structure(FIELDS[0], ("gap", c_uint16 * 2), *FIELDS[1:], pack=1), None),
        (structure(*FIELDS), "the rest is tail padding. CUDA refuses a longer buffer with error 701, so pass 28"),
        (structure(*FIELDS, pack=1), "argument 2 (x) is at offset 4 in the structure, but the kernel reads it at 8"),
        (structure(("a", c_int), *FIELDS[1:]), "argument 1 (a) is int in the structure, but float in the kernel"),
        (structure(FIELDS[0], ("x", POINTER(c_double)), *FIELDS[2:]), "is double* in the structure"),
        (np.dtype({"names": [*"axyn"], "formats": ["f4", "u8", "u8", "i4"], "offsets": [0, 8, 16, 24]}), None),
        (np.dtype("f4,u8,u8,i4"), "argument 4 (f3) is at offset 20 in the dtype"),
        (np.dtype("f4,f8,u8,i8", align=True), "argument 2 (f1) is double in the dtype, but const float*"),
    ],
)
def test_where_a_declaration_departs(layout, expected):
    result = rc.explain(saxpy(), layout)
    assert any(expected in problem for problem in result.problems) if expected else result, result


def test_a_structure_may_spell_out_pads_or_one_struct_argument():
    padded = only_kernel(building.padded_hsaco())
    fields = [("out", c_void_p), ("p1", c_int * 2), ("alpha", c_float), ("p2", c_int * 3), ("count", c_int)]
    assert rc.explain(padded, structure(*fields))
    assert rc.explain(padded, "void* out, float alpha, int count")
    assert not rc.explain(padded, structure(*fields[::2]))
    assert rc.explain(only_kernel(ptx_text("k(.param .align 8 .b8 p[32])")), structure(*FIELDS))


def test_a_loaded_kernel_explains_its_own_buffer(device):
    if device.info.kind == "hip":
        pytest.skip("the kernel is PTX")
    kernel = device.load(building.ptx()).kernel("saxpy", PROTOTYPE)
    x = device.zeros(8, "float32")
    result = rc.explain(kernel.launcher(1, 8), kernel.pack(2.0, x, x, 3))
    assert result, result
    assert [argument.value for argument in result.arguments] == [2.0, x.address, x.address, 3]


@pytest.mark.parametrize("what", [3, None, np.dtype("f4"), np.dtype(">f4,>i4"), structure(("bits", c_int, 3))])
def test_what_cannot_be_explained_is_refused(what):
    with pytest.raises(rc.ArgumentError):
        rc.explain(saxpy(), what)

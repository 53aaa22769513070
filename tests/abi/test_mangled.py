import string

import demangle
import pytest

import rawconv as rc
from rawconv.abi.c import prototype
from rawconv.abi.c.mangled_types import with_mangled_types
from rawconv.abi.mangled import demangled_name
from rawconv.abi.signature import Param, Signature
from rawconv.abi.spelling import spell
from rawconv.abi.types import Integer, Opaque, Scalar

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp8.h>
struct alignas(64) CUtensorMap_st { char bytes[128]; };
enum class Mode { plain };
template <class A, class B> struct Pair { A a; B b; };
template <class T> struct Traits { typedef T type; };
__global__ void narrow(__half, const __nv_bfloat16*, __nv_fp8_e4m3*, __half2, bool, char, dim3) {}
__global__ void compound(Pair<int, Pair<char, char>>, void (*)(int, int), const float (*)[4], volatile int*, Mode) {}
__global__ void mapped(const __grid_constant__ CUtensorMap_st map, float**) {}
template <class... T> __global__ void variadic(short, T...) {}
template __global__ void variadic<float, const int*>(short, float, const int*);
template <class T> __global__ void dependent(typename Traits<T>::type, T) {}
template __global__ void dependent<double>(double, double);
"""


def test_types_in_the_names_that_the_compiler_writes():
    kernels = rc.compile(SOURCE, target="sm_80", output="ptx").images[0].kernels
    assert {kernel.short_name: [spell(param.type) for param in kernel.params] for kernel in kernels.values()} == {
        "narrow": ["half", "const bfloat16*", "float8_e4m3fn*", "half2", "bool", "int8_t", "uint3"],
        "compound": ["Pair<int, Pair<char, char>>", "void*", "const float*", "int*", "32-bit integer"],
        "mapped": ["CUtensorMap", "float**"],
        "variadic<float, int const*>": ["int16_t", "float", "const int*"],
        "dependent<double>": ["double", "double"],
    }
    for symbol in kernels:  # whichever demangler a symbol goes to, it reads the same
        assert demangled_name(symbol).text == demangle.demangle(symbol)


@pytest.mark.parametrize(
    ("symbol", "types"),
    [
        ("_ZN5aiter6kernelE", [Opaque(8)]),  # no parameter list
        ("_Z1kv", [Opaque(8)]),  # too few
        ("_Z1kfd", [Opaque(4), Opaque(4)]),  # another size
        ("_Z1kf", [Integer(4)]),
        ("_Z1ki", [Scalar("float32", 4)]),
        ("_Znonsense", [Opaque(4)]),
    ],
)
def test_a_name_that_does_not_fit_the_slots_says_nothing(symbol, types):
    signature = rc.Signature(symbol, tuple(rc.Param(8 * n, type_.size, type_) for n, type_ in enumerate(types)))
    assert with_mangled_types(signature) == signature


def test_symbols_that_would_explode_stay_mangled():
    doubling = "_Z1k1AIiiE" + "".join(f"S_IS{digit}_S{digit}_E" for digit in string.digits + string.ascii_uppercase)
    for symbol in (doubling, "_Z1k" + "P" * 60000 + "i"):
        assert demangled_name(symbol) == (symbol, symbol, None)
    assert demangled_name(doubling[:30]).text.startswith("k(A<int, int>, A<A<int, int>, A<int, int>>, A<")


def test_long_has_four_bytes_where_the_object_shows_it():
    signature = with_mangled_types(Signature("_Z1klPm", (Param(0, 4, Opaque(4)), Param(8, 8, Opaque(8)))))
    for typed in (signature, prototype.apply(signature, "long n, unsigned long* p")):
        assert [spell(param.type) for param in typed.params] == ["int", "unsigned*"]


WINDOWS_PTX = b""".version 7.0
.target sm_80
.address_size 64
.visible .entry _Z4fillPl1P(.param .u64 x, .param .align 4 .b8 p[8]) { ret; }
"""
BY_VALUE = b".visible .entry _Z5countPfm(.param .u64 x, .param .u32 n) { ret; }"


@pytest.mark.parametrize("data", [WINDOWS_PTX + BY_VALUE, b"MZ" + bytes(62) + WINDOWS_PTX + b"\0"])
def test_a_neighbour_or_the_file_shows_that_long_has_four_bytes(data):
    dev = rc.Device("cpu")
    module, x = dev.load(data), dev.zeros(1, "int32")
    assert module.kernel("fill").params[0].type.pointee.dtype == "int32"
    packed = module.kernel("fill", "struct P { long a, b; }; long* x, P p").pack(x, {"a": 1, "b": 2})
    assert packed[8:] == bytes([1, 0, 0, 0, 2, 0, 0, 0])


def test_without_a_sign_of_windows_a_narrow_long_is_only_suggested():
    with pytest.raises(rc.ArgumentError, match="built on Windows, write int for long"):
        rc.Device("cpu").load(WINDOWS_PTX).kernel("fill", "struct P { long a, b; }; long* x, P p")

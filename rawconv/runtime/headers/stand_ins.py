"""Headers that a user's header may include and a compiler lacks. None defines a type whose layout could differ."""

from collections.abc import Mapping
from pathlib import Path

_SIZES = """#pragma once
namespace std { using size_t = decltype(sizeof 0); using ptrdiff_t = decltype((char*)0 - (char*)0); }
"""
_ONLY_FUNCTIONS = "assert.h cassert math.h cmath stdbool.h stdio.h cstdio stdlib.h cstdlib string.h cstring"

FOR_NVRTC = dict.fromkeys(["stddef.h", "cstddef", *_ONLY_FUNCTIONS.split()], _SIZES)
FOR_HIPRTC = {
    **dict.fromkeys(FOR_NVRTC, f"{_SIZES}using std::ptrdiff_t;\n"),
    **dict.fromkeys(["hip/hip_runtime.h", "hip/hip_fp16.h"], ""),  # it has both built in
}

_HIP = """#pragma once
#include <stddef.h>
#include <stdint.h>
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
template <class _Element, unsigned _Count> struct HIP_vector_type;
template <class _Element> struct HIP_vector_type<_Element, 1> { _Element x; };
template <class _Element> struct alignas(2 * sizeof(_Element)) HIP_vector_type<_Element, 2> { _Element x, y; };
template <class _Element> struct HIP_vector_type<_Element, 3> { _Element x, y, z; };
template <class _Element> struct alignas(4 * sizeof(_Element)) HIP_vector_type<_Element, 4> { _Element x, y, z, w; };
#define RAWCONV_VECTORS(name, T) \\
  using name##1 = HIP_vector_type<T, 1>; using name##2 = HIP_vector_type<T, 2>; \\
  using name##3 = HIP_vector_type<T, 3>; using name##4 = HIP_vector_type<T, 4>;
#define RAWCONV_INTEGERS(name, T) RAWCONV_VECTORS(name, T) RAWCONV_VECTORS(u##name, unsigned T)
RAWCONV_INTEGERS(char, char) RAWCONV_INTEGERS(short, short) RAWCONV_INTEGERS(int, int) RAWCONV_INTEGERS(long, long)
RAWCONV_INTEGERS(longlong, long long) RAWCONV_VECTORS(float, float) RAWCONV_VECTORS(double, double)
struct dim3 { uint32_t x, y, z; };
static constexpr dim3 threadIdx{}, blockIdx{}, blockDim{}, gridDim{};
__device__ inline void __syncthreads() {}
"""
_HALF = """#pragma once
struct __half { _Float16 data; };
struct alignas(4) __half2 { __half x, y; };
using half = __half;
using half2 = __half2;
"""
FOR_CLANG = {
    "hip/hip_runtime.h": _HIP,
    "hip/hip_fp16.h": _HALF,
    "hip/hip_bf16.h": "#pragma once\nstruct __hip_bfloat16 { uint16_t data; };\n",
}


def write(headers: Mapping[str, str], folder: Path) -> list[str]:
    """Save them, and give the flags with which a compiler finds them."""
    for name, text in headers.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return [f"-I{folder}"]

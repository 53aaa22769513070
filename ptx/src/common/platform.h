// Integer types, qualifiers and thread indices, under the same names for NVRTC and for clang's HIP.
// No vendor header is included anywhere, so a bare compiler builds every kernel.
#pragma once

#if defined(__HIP__) || defined(__AMDGCN__)
#define RC_AMD 1
#define RC_DEVICE __attribute__((device, always_inline)) inline
#define RC_SHARED __attribute__((shared))
#define RC_KERNEL(threads, blocks) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads), amdgpu_waves_per_eu(blocks))) void
#else
#define RC_AMD 0
#define RC_DEVICE __device__ __forceinline__
#define RC_SHARED __shared__
// `blocks` is how many must fit on a multiprocessor, which caps the registers.
#define RC_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#endif

#define RC_UNROLL _Pragma("unroll")
#define RC_ROLLED _Pragma("unroll 1")

namespace rc {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;

template <class A, class B> inline constexpr bool same = false;
template <class A> inline constexpr bool same<A, A> = true;

template <bool First, class A, class B> struct Choice {
  using Type = A;
};
template <class A, class B> struct Choice<false, A, B> {
  using Type = B;
};
template <bool First, class A, class B> using Choose = typename Choice<First, A, B>::Type;

// N values that are loaded and stored as one, so their address must be a multiple of their size.
template <class T, int N> struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

template <class To, class From> RC_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

template <class T> RC_DEVICE constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> RC_DEVICE constexpr T greater(T a, T b) { return a < b ? b : a; }

#if RC_AMD
RC_DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
RC_DEVICE u32 block_x() { return __builtin_amdgcn_workgroup_id_x(); }
RC_DEVICE u32 block_y() { return __builtin_amdgcn_workgroup_id_y(); }
RC_DEVICE u32 block_z() { return __builtin_amdgcn_workgroup_id_z(); }
RC_DEVICE u32 multiply_high(u32 a, u32 b) { return u32(u64(a) * b >> 32); }
RC_DEVICE f32 multiply_add(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
RC_DEVICE f32 magnitude(f32 x) { return __builtin_fabsf(x); }
RC_DEVICE f32 fast_exp2(f32 x) { return __builtin_amdgcn_exp2f(x); }
RC_DEVICE f32 fast_reciprocal(f32 x) { return __builtin_amdgcn_rcpf(x); }
RC_DEVICE f32 round_to_even(f32 x) { return __builtin_rintf(x); }
RC_DEVICE f32 round_toward_zero(f32 x) { return __builtin_truncf(x); }
RC_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
#else
RC_DEVICE u32 thread_index() { return threadIdx.x; }
RC_DEVICE u32 block_x() { return blockIdx.x; }
RC_DEVICE u32 block_y() { return blockIdx.y; }
RC_DEVICE u32 block_z() { return blockIdx.z; }
RC_DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
RC_DEVICE f32 multiply_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
RC_DEVICE f32 magnitude(f32 x) { return fabsf(x); }
RC_DEVICE f32 fast_exp2(f32 x) {
  f32 power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}
RC_DEVICE f32 fast_reciprocal(f32 x) {
  f32 reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}
RC_DEVICE f32 round_to_even(f32 x) { return rintf(x); }
RC_DEVICE f32 round_toward_zero(f32 x) { return truncf(x); }
RC_DEVICE void sync_block() { __syncthreads(); }
#endif

}  // namespace rc

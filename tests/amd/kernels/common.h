// What the test kernels need, with no HIP headers.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f16 = _Float16;
using bf16 = __bf16;
using f32 = float;
using f64 = double;

template <typename T, int N>
using vec = T __attribute__((ext_vector_type(N)));

#ifdef __HIP_DEVICE_COMPILE__
#define KERNEL extern "C" __attribute__((global))
#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared))

DEVICE u32 thread_x() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_x() { return __builtin_amdgcn_workgroup_id_x(); }

DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
#else
#define DEVICE inline
#endif

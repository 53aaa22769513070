// Warps, warpgroups, their barriers, and the order between kernels. Shared memory goes by its 32-bit address
// throughout.
#pragma once
#include "common/platform.h"

namespace rc {

constexpr int kWarp = 32, kWarpgroup = 128, kGroupWarps = kWarpgroup / kWarp;

RC_DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return __cvta_generic_to_shared(dynamic_shared);
}

RC_DEVICE int lane_index() { return threadIdx.x % kWarp; }

// The shuffle tells the compiler that the whole warp agrees, which keeps what follows from it in uniform registers.
RC_DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarp, 0); }

// The same value, but what follows from it cannot be worked out before a loop, and held in registers all through it.
template <class T> RC_DEVICE T afresh(T value) {
  if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(value));
  else asm volatile("" : "+r"(value));
  return value;
}

// A kernel may start while the one before it on the stream still runs. It touches no global memory before this returns.
RC_DEVICE void griddepcontrol_wait() {
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

RC_DEVICE void sync_warpgroup(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

RC_DEVICE bool any_in_warpgroup(int group, bool vote) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; bar.red.or.pred p, %1, 128, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(group + 1), "r"(u32(vote))
               : "memory");
  return any;
}

RC_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <int Count> RC_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count> RC_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace rc

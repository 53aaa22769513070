// Barriers, rings of buffers, and the order between kernels. Shared memory goes by its 32-bit address throughout.
#pragma once
#include "common/platform.h"

namespace rc {

constexpr int kWarp = 32, kWarpgroup = 128, kGroupWarps = kWarpgroup / kWarp, kBarrierBytes = 8;

RC_DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return __cvta_generic_to_shared(dynamic_shared);
}

RC_DEVICE int lane_index() { return threadIdx.x % kWarp; }

// The shuffle tells the compiler that the whole warp agrees, which keeps what follows from it in uniform registers.
RC_DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarp, 0); }

// A kernel may start while the one before it on the stream still runs. It touches no global memory before this returns.
RC_DEVICE void await_earlier_kernels() {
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

template <int Count> RC_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count> RC_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// An mbarrier. Indexing gives the ones that follow it.
struct Barrier {
  u32 address;

  RC_DEVICE Barrier operator[](u32 index) const { return {address + index * kBarrierBytes}; }

  RC_DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  RC_DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  RC_DEVICE void arrive_once_a_warp() const {
    if (lane_index() == 0) arrive();
  }

  RC_DEVICE void arrive_in_block(u32 rank) const {
    asm volatile(
        "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::
            "r"(address),
        "r"(rank)
        : "memory");
  }

  RC_DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  RC_DEVICE void wait(u32 parity) const {
    asm volatile(
        "{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra RETRY;}" ::"r"(
            address),
        "r"(parity)
        : "memory");
  }
};

RC_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A place in a ring of buffers. Readers wait on a slot's `full` barrier for `lap`; writers on its `empty` one for
// `lap ^ 1`, which a new barrier lets through.
struct Cursor {
  u32 slot = 0, lap = 0;

  RC_DEVICE void advance(u32 slots) {
    if (++slot == slots) slot = 0, lap ^= 1;
  }
};

}  // namespace rc

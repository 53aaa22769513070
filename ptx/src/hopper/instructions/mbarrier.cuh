// mbarriers, and places in a ring of buffers that they guard.
#pragma once
#include "hopper/instructions/sync.cuh"

namespace rc {

constexpr int kMbarrierBytes = 8;

// Indexing gives the ones that follow it.
struct Mbarrier {
  u32 address;

  RC_DEVICE Mbarrier operator[](u32 index) const { return {address + index * kMbarrierBytes}; }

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

  RC_DEVICE void arrive_expect_tx(u32 bytes) const {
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

RC_DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A place in a ring of buffers. Readers wait on a slot's `full` mbarrier for `parity`; writers on its `empty` one for
// `parity ^ 1`, which a new mbarrier lets through.
struct Cursor {
  u32 slot = 0, parity = 0;

  RC_DEVICE void advance(u32 slots) {
    if (++slot == slots) slot = 0, parity ^= 1;
  }
};

}  // namespace rc

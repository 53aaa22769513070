// A ring of stages that a producer fills and warpgroups multiply, in one block or in a cluster of two.
//
// The host defines STAGES, and CLUSTER (2 if neighbouring blocks each fetch half of an operand for both).
#pragma once
#include "hopper/instructions/mbarrier.cuh"
#include "hopper/instructions/wgmma.cuh"

#if CLUSTER > 1
#define RC_CLUSTER __cluster_dims__(CLUSTER, 1, 1)
#else
#define RC_CLUSTER
#endif

namespace rc {

static_assert(STAGES >= 2, "a stage is released only once the next one's wgmmas are under way");
static_assert(STAGES <= kWarp, "one warp initialises the mbarriers");
static_assert(CLUSTER == 1 || CLUSTER == 2, "multicasts go to a pair of blocks");

RC_DEVICE u32 cluster_rank() { return blockIdx.x % CLUSTER; }
RC_DEVICE u32 cluster_index() { return blockIdx.x / CLUSTER; }
RC_DEVICE u32 cluster_count() { return gridDim.x / CLUSTER; }

struct Pipeline {
  static constexpr int kBytes = 2 * STAGES * kMbarrierBytes;
  Mbarrier full, empty;

  RC_DEVICE explicit Pipeline(u32 address) : full{address}, empty(full[STAGES]) {}

  // By every thread, after any other mbarrier is initialised. `consumers` counts the warps that read each stage.
  RC_DEVICE void init(u32 producer_arrivals, u32 consumers) const {
    if (threadIdx.x < STAGES) {
      full[threadIdx.x].init(producer_arrivals);
      empty[threadIdx.x].init(consumers * CLUSTER);
      fence_mbarrier_init();
    }
    if constexpr (CLUSTER > 1) sync_cluster();
    else __syncthreads();
  }

  // A block's mbarriers must outlive its neighbour's last arrival.
  RC_DEVICE static void end() {
    if constexpr (CLUSTER > 1) sync_cluster();
  }

  RC_DEVICE void release(u32 slot) const {
    if constexpr (CLUSTER == 1) empty[slot].arrive_once_a_warp();
    else if (lane_index() < CLUSTER) empty[slot].arrive_in_block(lane_index());
  }

  // The main loop. `issue(slot, step)` fences and starts a stage's wgmmas, which run on while
  // the next stage is awaited. `issued()` runs once the last are under way.
  template <bool MayBeEmpty = false, class Issue, class Issued>
  RC_DEVICE void multiply(Cursor& cursor, int steps, Issue issue, Issued issued) const {
    u32 previous = 0;
    RC_ROLLED for (int step = 0; step < steps; ++step, cursor.advance(STAGES)) {
      full[cursor.slot].wait(cursor.parity);
      issue(cursor.slot, step);
      wgmma_commit_group();
      wgmma_wait_group<1>();
      if (step) release(previous);
      previous = cursor.slot;
    }
    issued();
    wgmma_wait_group<0>();
    if (!MayBeEmpty || steps) release(previous);
  }
};

}  // namespace rc

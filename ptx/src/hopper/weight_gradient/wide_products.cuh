// The products of 32-bit operands, which wgmma cannot read transposed. A copy has given each filter of y a row of all
// the pixels, each eight of them as the even ones and then the odd ones. Threads fetch x from its boxes themselves, and
// with pixels in that order no two meet in a bank.
#pragma once
#include "hopper/pipeline.cuh"
#include "hopper/step.cuh"

namespace rc {

using Fragments = u32[kSlices][4];

// `boxes` starts with the warpgroup's 64 channels.
RC_DEVICE void load_fragments(Fragments& fragments, u32 boxes) {
  const int channel = threadIdx.x % kWarpgroup / kWarp * kWarpPixels + lane_index() / 4;
  const u32 column = channel / kStepChannels * PIXELS * ROW + channel % kStepChannels * sizeof(Input);
  RC_UNROLL for (int i = 0; i < 4; ++i) {
    const u32 first = boxes + swizzled<ROW>(column + i % 2 * 8 * sizeof(Input) + (lane_index() % 4 * 2 + i / 2) * ROW);
    RC_UNROLL for (int slice = 0; slice < kSlices; ++slice) fragments[slice][i] =
        shared_at<u32>(first + slice * 8 * ROW);
  }
}

// While one warpgroup fetches, the others multiply. `x` and `y` are places in the first stage.
template <int StageBytes>
RC_DEVICE void sum_wide_steps(Sums& sums, const Pipeline& pipeline, Cursor& cursor, int steps, u32 x, u32 y) {
  RC_UNROLL for (auto& sum : sums) sum = 0;
  RC_ROLLED for (int step = 0; step < steps; ++step, cursor.advance(STAGES)) {
    const u32 stage = cursor.slot * StageBytes;
    pipeline.full[cursor.slot].wait(cursor.parity);
    Fragments fragments;
    load_fragments(fragments, stage + x);
    if constexpr (kSplit) {
      add_split_products(sums, fragments, stage + y);
    } else {
      wgmma_fence();
      RC_UNROLL for (int slice = 0; slice < kSlices; ++slice)
          wgmma(sums, fragments[slice], matrix_descriptor<ROW>(stage + y) + slice * kSliceChunks, true);
      wgmma_commit_group();
      wgmma_wait_group<0>();
    }
    pipeline.release(cursor.slot);
  }
}

}  // namespace rc

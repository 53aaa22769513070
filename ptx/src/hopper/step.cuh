// One step of a convolution's sum: ROW bytes of input channels, for one filter tap and TILE_K output channels.
//
// The host defines ROW, and BLOCKS (of 64 pixels, for each warpgroup).
#pragma once
#include "hopper/instructions/tf32.cuh"
#include "hopper/instructions/wgmma.cuh"

namespace rc {

constexpr int kSlices = ROW / kSliceBytes, kStepChannels = ROW / sizeof(Input);
constexpr int kWeightBytes = TILE_K * ROW, kWeightStepBytes = kWeightBytes * (kSplit ? 2 : 1);

// The pixel of its warp's 16, and the byte of that pixel's first slice, whose address a lane gives to `ldmatrix`.
RC_DEVICE int fragment_pixel() { return threadIdx.x % kWarpPixels; }
RC_DEVICE int fragment_byte() { return threadIdx.x & kWarpPixels ? kChunk : 0; }

// One step at fp32 accuracy. Tensor cores truncate as they add, so they sum only this step, the small products first,
// and ordinary additions carry the total.
RC_DEVICE void add_split_products(Sums& sums, const u32 (&whole)[kSlices][4], u32 weights) {
  u32 high[kSlices][4], low[kSlices][4];
  RC_UNROLL for (int i = 0; i < 4 * kSlices; ++i)
      split_tf32(whole[i / 4][i % 4], high[i / 4][i % 4], low[i / 4][i % 4]);
  const u64 high_weights = matrix_descriptor<ROW>(weights),
            low_weights = matrix_descriptor<ROW>(weights + kWeightBytes);
  Sums step;
  wgmma_fence();
  RC_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
    wgmma(step, low[slice], high_weights + slice * kSliceChunks, slice);
    wgmma(step, high[slice], low_weights + slice * kSliceChunks, true);
  }
  RC_UNROLL for (int slice = 0; slice < kSlices; ++slice)
      wgmma(step, high[slice], high_weights + slice * kSliceChunks, true);
  wgmma_commit_group();
  wgmma_wait_group<0>();
  pin(step);
  RC_UNROLL for (int i = 0; i < kSums; ++i) sums[i] += step[i];
}

// Of the pixels whose rows the lanes give to `ldmatrix`.
RC_DEVICE void add_split_products(Sums& sums, u32 row, u32 weights) {
  u32 whole[kSlices][4];
  RC_UNROLL for (int slice = 0; slice < kSlices; ++slice) ldmatrix(whole[slice], row ^ slice * kSliceBytes);
  add_split_products(sums, whole, weights);
}

}  // namespace rc

// A step's weights: how TMA loads them, and how wgmma finds them.
//
// A data gradient is a convolution with the filters transposed and their taps reversed. With TRANSPOSE_B it reads the
// forward layer's weights as they lie: a row for each channel that is summed over, in runs of WEIGHT_RUN output
// channels.
#pragma once
#include "hopper/instructions/tma.cuh"
#include "hopper/step.cuh"

#ifndef WEIGHT_RUN
#define WEIGHT_RUN 16
#endif

namespace rc {

constexpr int kWeightRow = TRANSPOSE_B ? WEIGHT_RUN * sizeof(Input) : ROW;
constexpr int kWeightSliceChunks = TRANSPOSE_B ? kSliceBytes * WEIGHT_RUN / kChunk : kSliceChunks;

static_assert(!TRANSPOSE_B || TILE_K % WEIGHT_RUN == 0, "a tile's channels are whole runs");

RC_DEVICE u64 weights_descriptor(u32 address) {
  return matrix_descriptor<kWeightRow>(address, 8 * kWeightRow, TRANSPOSE_B ? WEIGHT_RUN * ROW : kChunk);
}

// Where a step's weights lie in the filters.
struct WeightPlace {
  int channel, tap, taps, filter, filters;
};

// In a cluster, each block fetches its share for both.
template <int Cluster = 1> RC_DEVICE void load_step_weights(u32 to, const TensorMap& w, Mbarrier done, WeightPlace at) {
  const int first = blockIdx.x % Cluster * (TILE_K / Cluster), filter = at.filter + first;
  to += first * ROW;
  if constexpr (TRANSPOSE_B) {
    const int run = u32(filter) / WEIGHT_RUN, tap = at.taps - 1 - at.tap;
    if constexpr (Cluster == 1) tma_load(to, w, done, 0, at.channel, run, tap);
    else tma_load_multicast(to, w, done, 0, at.channel, run, tap);
  } else {
    RC_UNROLL for (int part = 0; part < 1 + kSplit; ++part, to += kWeightBytes) {
      if constexpr (Cluster == 1) tma_load(to, w, done, at.channel, at.tap, part * at.filters + filter);
      else tma_load_multicast(to, w, done, at.channel, at.tap, part * at.filters + filter);
    }
  }
}

}  // namespace rc

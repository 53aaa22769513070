// A step's weights: how TMA loads them, and how wgmma finds them.
//
// A data gradient is a convolution with the filters transposed and their taps reversed. A 16-bit kernel can be told at
// run time to read the forward layer's weights as they lie: a row for each channel that is summed over, in runs of
// output channels.
#pragma once
#include "hopper/instructions/tma.cuh"
#include "hopper/step.cuh"

#ifndef CLUSTER
#define CLUSTER 1
#endif

namespace rc {

constexpr int kOwnFilters = TILE_K / CLUSTER;  // in a cluster, each block fetches its share for both
constexpr int kWeightRun = lesser(kOwnFilters & -kOwnFilters, 64);
constexpr bool kMayTranspose = sizeof(Input) == 2 && kWeightRun >= 16;

template <bool Transposed> struct Weights {
  static constexpr bool kTransposed = Transposed;
  static constexpr int kRow = Transposed ? kWeightRun * sizeof(Input) : ROW;
  static constexpr int kSliceStep = Transposed ? kSliceBytes * kWeightRun / kChunk : kSliceChunks;

  RC_DEVICE static u64 descriptor(u32 address) {
    return matrix_descriptor<kRow>(address, 8 * kRow, Transposed ? kWeightRun * ROW : kChunk);
  }
};

// wgmma takes the choice only as a constant, so each main loop is compiled for both.
using PlainWeights = Weights<false>;
using TransposedWeights = Weights<kMayTranspose>;

// Where a step's weights lie in the filters. `channel` counts within the group, and `filter` through all of them.
struct WeightPlace {
  int transposed, channel, tap, taps, filter, filters;
  int group_channel = 0, group_filter = 0;  // the group's first
};

RC_DEVICE void load_weight_box(u32 to, const TensorMap& w, Mbarrier done, int first, int second, int third) {
  if constexpr (CLUSTER == 1) tma_load(to, w, done, first, second, third);
  else tma_load_multicast(to, w, done, first, second, third);
}

RC_DEVICE void load_step_weights(u32 to, const TensorMap& w, Mbarrier done, WeightPlace at) {
  const int first = blockIdx.x % CLUSTER * kOwnFilters, filter = at.filter + first;
  to += first * ROW;
  if (kMayTranspose && at.transposed) {
    RC_UNROLL for (int run = 0; run < kOwnFilters; run += kWeightRun) {
      load_weight_box(to + run * ROW, w, done, filter - at.group_filter + run, at.group_channel + at.channel,
                      at.taps - 1 - at.tap);
    }
  } else {
    RC_UNROLL for (int part = 0; part < 1 + kSplit; ++part, to += kWeightBytes) {
      load_weight_box(to, w, done, at.channel, at.tap, part * at.filters + filter);
    }
  }
}

}  // namespace rc

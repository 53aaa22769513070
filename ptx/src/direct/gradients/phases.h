// What the data gradients of strided layers share. A pixel of x belongs to a phase, its place within a stride, and each
// phase has taps of its own. A thread or a warp keeps sums for a set of four phases, reads each pixel of y that its
// stride reaches once, and multiplies it by the tap, if any, that leads from there to each phase. No zero is
// multiplied.
#pragma once
#include "direct/gradients/staging.h"

namespace rc {

constexpr int kSetPhases = 4;
constexpr int kNoTap = -1;

// For one pixel of the reach and one set of phases.
struct alignas(16) Reached {
  int taps[kSetPhases];
  int offset;  // bytes from the stride's first pixel in the box
};

RC_DEVICE int reached_at(const PhasesTiling& tiling, int set, int pixel) {
  return kTableAt + (set * tiling.reach + pixel) * sizeof(Reached);
}

// The tap by which the pixel of y at `from` strides adds to x at `phase`.
RC_DEVICE int tap_between(int from, int phase, int stride, int dilation, int pad, int taps) {
  const int distance = phase + pad - from * stride;
  return distance >= 0 && distance % dilation == 0 && distance / dilation < taps ? distance / dilation : kNoTap;
}

RC_DEVICE void fill_reach(const Shape& shape, const PhasesTiling& tiling) {
  RC_ROLLED for (u32 index = thread_index(); index < tiling.phase_sets.value * tiling.reach * kSetPhases;
                 index += kThreads) {
    u32 set = index / kSetPhases;
    const int column = split(set, tiling.reach_w), row = split(set, tiling.reach_h);
    const int slice = set % shape.filter_d;
    u32 phase_h = set / shape.filter_d * kSetPhases + index % kSetPhases;
    const int phase_w = split(phase_h, tiling.stride_w);
    const int h = tap_between(tiling.top + row, phase_h, shape.stride_h, shape.dilation_h, shape.pad_h, shape.filter_h);
    const int w = tap_between(tiling.left + tiling.lead + column, phase_w, shape.stride_w, shape.dilation_w,
                              shape.pad_w, shape.filter_w);
    Reached& reached = shared_at<Reached>(kTableAt + index / kSetPhases * sizeof(Reached));
    const bool leads = phase_h < shape.stride_h && h != kNoTap && w != kNoTap;
    reached.taps[index % kSetPhases] = leads ? (slice * shape.filter_h + h) * shape.filter_w + w : kNoTap;
    if (index % kSetPhases == 0) {
      const int columns = tiling.y.columns.value * tiling.y.column_step;
      reached.offset = ((slice * tiling.y.rows.value + row) * columns + column + tiling.lead) * tiling.y.pitch;
    }
  }
}

// Where the box has the first pixel that a stride of the tile reaches.
RC_DEVICE int stride_in_box(const PhasesTiling& tiling, u32 stride) {
  const int column = split(stride, tiling.tiles.width);
  return (stride * tiling.y.columns.value * tiling.y.column_step + column) * tiling.y.pitch;
}

// A pixel of x, as its index in the sample's planes; negative past the edge.
RC_DEVICE int pixel_of(const Shape& shape, const PhasesTiling& tiling, const Corner& corner, u32 stride, u32 phase) {
  const int w = (corner.column + split(stride, tiling.tiles.width)) * shape.stride_w + split(phase, tiling.stride_w);
  const int h = (corner.row + stride) * shape.stride_h + phase;
  const bool exists = stride < tiling.tiles.height && phase < shape.stride_h && h < shape.in_h && w < shape.in_w;
  return exists ? (corner.depth * shape.in_h + h) * shape.in_w + w : -1;
}

template <class Use>
RC_DEVICE void for_each_box(const Shape& shape, const PhasesTiling& tiling, const In* y, const Slab& slab, u32 first,
                            u32 tiles, Use use) {
  const auto fetch = [&](const Corner& at, int stage) {
    const Corner corner = {at.sample, at.depth + shape.pad_d, at.row + tiling.top, at.column + tiling.left};
    Box(tiling.y, y, slab, corner, stage).fetch<false>();
  };
  for_each_tile(tiling.tiles, first, tiles, tiling.splits, fetch, use);
}

}  // namespace rc

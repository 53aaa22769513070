// What every Writer has: the shared memory in which a warpgroup turns its sums round, and ways to find their outputs.
//
// The host defines PLANAR (the output is channels-first) and BUFFER_BYTES.
// `locate` maps one of the warpgroup's pixels to its flat index in the output, or to a negative number if there is
// none.
#pragma once
#include "common/divisor.h"
#include "hopper/epilogue/finish.cuh"
#include "hopper/instructions/sync.cuh"

namespace rc {

constexpr int kBufferBytes = BUFFER_BYTES, kStagingBytes = kBufferBytes + Finisher::kTableBytes;  // for each warpgroup
constexpr int kPieceChannels = TILE_K % 16 ? 8 : 16;
constexpr bool kStoresMatrices = sizeof(Out) == 2 && kPieceChannels == 16;

RC_DEVICE constexpr int largest_power_of_two_in(int number, int most) { return lesser(number & -number, most); }

// A warpgroup's places are those from `first` on, of rows that start `pitch` apart. A row's first `width` are
// consecutive in the output, if it has any there.
struct Rows {
  Divisor pitch;
  u32 first;
  int width;

  // Of a tile that runs on from one image to the next.
  RC_DEVICE static Rows of_planes(const Output& output, u32 first) {
    return {output.plane, first, int(output.plane.value)};
  }
};

class Stager {
 public:
  RC_DEVICE Stager(const Output& output, u32 staging, int group)
      : output_(output),
        staging_(staging + group * kStagingBytes),
        group_(group),
        finisher_(output, staging_ + kBufferBytes) {}

  // Before a tile's products, which hide what it loads.
  RC_DEVICE void prepare(int first_channel, int end_channel) {
    end_channel_ = end_channel;
    finisher_.prepare(first_channel, group_);
  }

  // Likewise. It brings the residual into L2, so that the epilogue does not wait for memory.
  template <class Locate> RC_DEVICE void prefetch_residual(int first_channel, Locate locate) const {
    if (!finisher_.has_residual()) return;
    constexpr int kRun = 64 / sizeof(Out), kPixelStep = PLANAR ? kRun : 1, kChannelStep = PLANAR ? 1 : kRun;
    constexpr int kAcross = (TILE_K + kChannelStep - 1) / kChannelStep,
                  kRuns = BLOCKS * kBlockPixels / kPixelStep * kAcross;
    RC_ROLLED for (u32 run = threadIdx.x % kWarpgroup; run < kRuns; run += kWarpgroup) {
      const int pixel = locate(run / kAcross * kPixelStep), channel = first_channel + run % kAcross * kChannelStep;
      if (pixel < 0 || channel >= end_channel_) continue;
      const Out* output = PLANAR ? plane_element(pixel, channel) : y() + i64(pixel) * output_.channels + channel;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(residual_of<Out>(output)));
    }
  }

 protected:
  RC_DEVICE static int warp_pixel() { return threadIdx.x % kWarpgroup / kWarp * kWarpPixels; }

  RC_DEVICE Out* y() const { return static_cast<Out*>(output_.y); }

  template <class T> RC_DEVICE const T* residual_of(const Out* output) const {
    return reinterpret_cast<const T*>(static_cast<const Out*>(output_.epilogue.residual) + (output - y()));
  }

  RC_DEVICE Out* plane_element(u32 pixel, int channel) const {
    const u32 within = peel(pixel, output_.plane), image = pixel;
    return y() + (i64(image) * output_.channels + channel) * output_.plane.value + within;
  }

  // Finishes the piece from channel `first` on, and leaves it transposed at `corner`.
  template <int Pitch> RC_DEVICE void stage_planes(const Sums& sums, int first, u32 corner) const {
    if constexpr (kStoresMatrices) {
      const int lane = lane_index();
      const u32 row = corner + (lane / 16 * 8 + lane % 8) * Pitch + (lane & 8) * 2;
      u32 matrices[4];
      const auto piece = finisher_.piece<kPieceChannels>(sums, first, [&](Piece<kPieceChannels>& own) {
        ldmatrix_trans(matrices, row);
        own.add_matrices(matrices);
      });
      piece.as_matrices(matrices);
      stmatrix_trans(row, matrices);
    } else {
      const auto place = [&](int i) -> Out& {
        const int channel = i / 4 * 8 + pair_channel() + i % 2, pixel = pair_pixel() + i / 2 % 2 * 8;
        return shared_at<Out>(corner + channel * Pitch + pixel * sizeof(Out));
      };
      const auto piece = finisher_.piece<kPieceChannels>(sums, first, [&](Piece<kPieceChannels>& own) {
        RC_UNROLL for (int i = 0; i < kPieceChannels / 2; ++i) { own.add(i, place(i)); }
      });
      RC_UNROLL for (int i = 0; i < kPieceChannels / 2; ++i) place(i) = piece.element(i);
    }
  }

  const Output& output_;
  const u32 staging_;
  const int group_;
  Finisher finisher_;
  int end_channel_;  // of the tile's group
};

}  // namespace rc

// From a warpgroup's sums to the output tensor, through shared memory so that global stores are wide.
//
// The host defines PLANAR (the output is channels-first) and STORE_BYTES (what its alignment lets one store hold).
// `locate` maps one of the warpgroup's pixels to its flat index in the output, or to a negative number if there is
// none.
#pragma once
#include "common/divisor.h"
#include "hopper/epilogue/finish.cuh"
#include "hopper/instructions/sync.cuh"

namespace rc {

constexpr int kBufferBytes = 9216, kStagingBytes = kBufferBytes + Finisher::kTableBytes;  // for each warpgroup
constexpr int kStoreElements = STORE_BYTES / sizeof(Out);
constexpr int kPieceChannels = TILE_K % 16 ? 8 : 16;
constexpr bool kStoresMatrices = sizeof(Out) == 2 && kPieceChannels == 16;
using StoreBits = Bits<STORE_BYTES>;
using PairBits = Bits<2 * sizeof(Out)>;

RC_DEVICE constexpr int largest_power_of_two_in(int number, int most) { return lesser(number & -number, most); }

class Writer {
 public:
  RC_DEVICE Writer(const Output& output, u32 staging, int group)
      : output_(output),
        staging_(staging + group * kStagingBytes),
        group_(group),
        finisher_(output, staging_ + kBufferBytes) {}

  // Before a tile's products, which hide what it loads.
  RC_DEVICE void prepare(int first_channel) { finisher_.prepare(first_channel, group_); }

  template <class Locate> RC_DEVICE void write(Sums (&sums)[BLOCKS], int first_channel, Locate locate) {
    RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
      auto locate_in_block = [&](int pixel) { return locate(block * kBlockPixels + pixel); };
      if constexpr (PLANAR) write_planes(sums[block], first_channel, locate_in_block);
      else if constexpr (STORE_BYTES == kChunk) write_rows(sums[block], first_channel, locate_in_block);
      else write_elements(sums[block], first_channel, locate_in_block);
    }
  }

 private:
  RC_DEVICE static int warp_pixel() { return threadIdx.x % kWarpgroup / kWarp * kWarpPixels; }

  RC_DEVICE Out* y() const { return static_cast<Out*>(output_.y); }

  // Channels-last. Each warp turns its own 16 pixels round, so no barrier is needed.
  template <class Locate> RC_DEVICE void write_rows(const Sums& sums, int first_channel, Locate locate) {
    constexpr int kRow = largest_power_of_two_in(TILE_K * sizeof(Out), 128), kChannels = kRow / sizeof(Out);
    constexpr int kAcross = greater(kRow / kChunk, 1), kDown = kWarp / kAcross,
                  kPasses = greater(kWarpPixels / kDown, 1);
    const int lane = lane_index(), channel = first_channel + lane % kAcross * kStoreElements;
    const u32 buffer = staging_ + warp_pixel() * 128;
    Out* rows[kPasses];
    int room[kPasses];
    RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kDown + lane / kAcross, pixel = row < kWarpPixels ? locate(warp_pixel() + row) : -1;
      rows[pass] = y() + i64(pixel) * output_.channels + channel;
      room[pass] = pixel < 0 ? 0 : output_.channels - channel;
    }
    RC_UNROLL for (int base = 0; base < TILE_K; base += kChannels) {
      __syncwarp();
      RC_UNROLL for (int offset = 0; offset < kChannels; offset += kPieceChannels) {
        const auto piece = finisher_.piece<kPieceChannels>(sums, base + offset);
        if constexpr (kStoresMatrices) {
          u32 matrices[4];
          piece.as_matrices(matrices);
          store_matrices(swizzled<kRow>(buffer + fragment_pixel() * kRow + fragment_byte()) ^ offset * 2, matrices);
        } else {
          RC_UNROLL for (int pair = 0; pair < kPieceChannels / 4; ++pair) {
            const u32 to = swizzled<kRow>(buffer + (pair_pixel() + pair % 2 * 8) * kRow + pair_channel() * sizeof(Out));
            shared_at<PairBits>(to ^ (offset + pair / 2 * 8) * sizeof(Out)) = piece.pair(pair);
          }
        }
      }
      __syncwarp();
      RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        const StoreBits bits = shared_at<StoreBits>(swizzled<kRow>(buffer + (pass * kWarp + lane) * kChunk));
        if (base < room[pass]) *reinterpret_cast<StoreBits*>(rows[pass] + base) = bits;
      }
    }
  }

  // Channels-last, where a pixel's channels do not fill whole chunks.
  template <class Locate> RC_DEVICE void write_elements(const Sums& sums, int first_channel, Locate locate) {
    const int channel = first_channel + pair_channel();
    const int pixels[2] = {locate(warp_pixel() + pair_pixel()), locate(warp_pixel() + pair_pixel() + 8)};
    RC_UNROLL for (int base = 0; base < TILE_K; base += 8) {
      const auto piece = finisher_.piece<8>(sums, base);
      RC_UNROLL for (int half = 0; half < 2; ++half) {
        const int room = pixels[half] < 0 ? 0 : output_.channels - channel;
        Out* row = y() + i64(pixels[half]) * output_.channels + channel;
        if constexpr (kStoreElements > 1) {
          if (base < room) *reinterpret_cast<PairBits*>(row + base) = piece.pair(half);
        } else {
          if (base < room) row[base] = piece.element(2 * half);
          if (base + 1 < room) row[base + 1] = piece.element(2 * half + 1);
        }
      }
    }
  }

  // Channels-first. The warpgroup transposes a few channels at a time, in two buffers by turns, with one barrier each.
  template <class Locate> RC_DEVICE void write_planes(const Sums& sums, int first_channel, Locate locate) {
    constexpr int kChannels = largest_power_of_two_in(TILE_K, sizeof(Out) == 4 ? 16 : 32);
    constexpr int kPitch = kBlockPixels * sizeof(Out) + kChunk;  // the extra chunk spreads channels over the banks
    constexpr int kAcross = kBlockPixels / kStoreElements, kDown = kWarpgroup / kAcross;
    static_assert(2 * kChannels * kPitch <= kBufferBytes, "both buffers must fit in the staging area");
    const int lane = lane_index(), column = threadIdx.x % kAcross, row = threadIdx.x % kWarpgroup / kAcross;
    const int pixel = locate(column * kStoreElements);
    const int room = pixel < 0 || row >= kChannels ? 0 : output_.channels - first_channel - row;
    u32 image = greater(pixel, 0);
    const u32 within = peel(image, output_.plane);
    Out* to = y() + (i64(image) * output_.channels + first_channel + row) * output_.plane.value + within;
    const u64 step = u64(output_.plane.value) * lesser(kDown, kChannels);
    RC_UNROLL for (int base = 0; base < TILE_K; base += kChannels) {
      turn_ ^= kBufferBytes / 2;
      const u32 buffer = staging_ + turn_;
      RC_UNROLL for (int offset = 0; offset < kChannels; offset += kPieceChannels) {
        const auto piece = finisher_.piece<kPieceChannels>(sums, base + offset);
        const u32 corner = buffer + offset * kPitch + warp_pixel() * sizeof(Out);
        if constexpr (kStoresMatrices) {
          u32 matrices[4];
          piece.as_matrices(matrices);
          store_matrices_transposed(corner + (lane / 16 * 8 + lane % 8) * kPitch + (lane & 8) * 2, matrices);
        } else {
          RC_UNROLL for (int i = 0; i < kPieceChannels / 2; ++i) {
            const int channel = i / 4 * 8 + pair_channel() + i % 2, own_pixel = pair_pixel() + i / 2 % 2 * 8;
            shared_at<Out>(corner + channel * kPitch + own_pixel * sizeof(Out)) = piece.element(i);
          }
        }
      }
      sync_warpgroup(group_);
      constexpr int kPasses = greater(kChannels / kDown, 1);
      StoreBits bits[kPasses];
      RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        bits[pass] = shared_at<StoreBits>(buffer + (pass * kDown + row % kChannels) * kPitch + column * STORE_BYTES);
      }
      RC_UNROLL for (int pass = 0; pass < kPasses; ++pass, to += step) {
        if (base + pass * kDown < room) *reinterpret_cast<StoreBits*>(to) = bits[pass];
      }
    }
  }

  const Output& output_;
  const u32 staging_;
  const int group_;
  Finisher finisher_;
  u32 turn_ = 0;
};

}  // namespace rc

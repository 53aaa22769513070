// Stores of STORE_BYTES each, for any type, layout and shape of tile.
//
// A residual takes the same path backwards, into the place in shared memory that its result then leaves from.
#pragma once
#include "hopper/epilogue/stager.cuh"

namespace rc {

constexpr int kStoreElements = STORE_BYTES / sizeof(Out);
constexpr int kPlanePitch = kBlockPixels * sizeof(Out) + kChunk;  // the extra chunk spreads channels over the banks
using StoreBits = Bits<STORE_BYTES>;
using PairBits = Bits<2 * sizeof(Out)>;

class Writer : public Stager {
 public:
  RC_DEVICE Writer(const Output& output, u32 staging, int group) : Stager(output, staging, group) {}

  template <class Locate> RC_DEVICE void write(Sums (&sums)[BLOCKS], int first_channel, Locate locate, Rows) {
    RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
      auto locate_in_block = [&](int pixel) { return locate(block * kBlockPixels + pixel); };
      if constexpr (PLANAR) write_planes(sums[block], first_channel, locate_in_block);
      else if constexpr (STORE_BYTES == kChunk) write_rows(sums[block], first_channel, locate_in_block);
      else write_elements(sums[block], first_channel, locate_in_block);
    }
  }

 protected:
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
      room[pass] = pixel < 0 ? 0 : end_channel_ - channel;
    }
    const auto chunk_at = [&](int pass) { return swizzled<kRow>(buffer + (pass * kWarp + lane) * kChunk); };
    RC_UNROLL for (int base = 0; base < TILE_K; base += kChannels) {
      __syncwarp();
      if (finisher_.has_residual()) {
        RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
          if (base < room[pass]) cp_async_chunk(chunk_at(pass), residual_of<StoreBits>(rows[pass] + base));
        }
        cp_async_wait_all();
        __syncwarp();
      }
      RC_UNROLL for (int offset = 0; offset < kChannels; offset += kPieceChannels) {
        stage_rows<kRow>(sums, base + offset, buffer, offset);
      }
      __syncwarp();
      RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        const StoreBits bits = shared_at<StoreBits>(chunk_at(pass));
        if (base < room[pass]) *reinterpret_cast<StoreBits*>(rows[pass] + base) = bits;
      }
    }
  }

  // Finishes the piece from channel `first` on, and leaves it `offset` channels along the buffer's rows.
  template <int Row> RC_DEVICE void stage_rows(const Sums& sums, int first, u32 buffer, int offset) const {
    if constexpr (kStoresMatrices) {
      const u32 row = swizzled<Row>(buffer + fragment_pixel() * Row + fragment_byte()) ^ offset * 2;
      u32 matrices[4];
      const auto piece = finisher_.piece<kPieceChannels>(sums, first, [&](Piece<kPieceChannels>& own) {
        ldmatrix(matrices, row);
        own.add_matrices(matrices);
      });
      piece.as_matrices(matrices);
      stmatrix(row, matrices);
    } else {
      const auto place = [&](int pair) -> PairBits& {
        const u32 row = swizzled<Row>(buffer + (pair_pixel() + pair % 2 * 8) * Row + pair_channel() * sizeof(Out));
        return shared_at<PairBits>(row ^ (offset + pair / 2 * 8) * sizeof(Out));
      };
      const auto piece = finisher_.piece<kPieceChannels>(sums, first, [&](Piece<kPieceChannels>& own) {
        RC_UNROLL for (int pair = 0; pair < kPieceChannels / 4; ++pair) own.add_pair(pair, place(pair));
      });
      RC_UNROLL for (int pair = 0; pair < kPieceChannels / 4; ++pair) place(pair) = piece.pair(pair);
    }
  }

  // Channels-last, where a pixel's channels do not fill whole chunks.
  template <class Locate> RC_DEVICE void write_elements(const Sums& sums, int first_channel, Locate locate) {
    const int channel = first_channel + pair_channel();
    Out* rows[2];
    int room[2];
    RC_UNROLL for (int half = 0; half < 2; ++half) {
      const int pixel = locate(warp_pixel() + pair_pixel() + 8 * half);
      rows[half] = y() + i64(pixel) * output_.channels + channel;
      room[half] = pixel < 0 ? 0 : end_channel_ - channel;
    }
    RC_UNROLL for (int base = 0; base < TILE_K; base += 8) {
      const auto piece = finisher_.piece<8>(sums, base, [&](Piece<8>& own) {
        RC_UNROLL for (int i = 0; i < 4; ++i) {
          if (base + i % 2 < room[i / 2]) own.add(i, *residual_of<Out>(rows[i / 2] + base + i % 2));
        }
      });
      RC_UNROLL for (int half = 0; half < 2; ++half) {
        if constexpr (kStoreElements > 1) {
          if (base < room[half]) *reinterpret_cast<PairBits*>(rows[half] + base) = piece.pair(half);
        } else {
          if (base < room[half]) rows[half][base] = piece.element(2 * half);
          if (base + 1 < room[half]) rows[half][base + 1] = piece.element(2 * half + 1);
        }
      }
    }
  }

  // Channels-first. The warpgroup transposes a few channels at a time, in two buffers by turns, with one barrier each.
  template <class Locate> RC_DEVICE void write_planes(const Sums& sums, int first_channel, Locate locate) {
    constexpr int kChannels = largest_power_of_two_in(TILE_K, sizeof(Out) == 4 ? 16 : 32);
    constexpr int kAcross = kBlockPixels / kStoreElements, kDown = kWarpgroup / kAcross;
    constexpr int kPasses = greater(kChannels / kDown, 1);
    static_assert(2 * kChannels * kPlanePitch <= kBufferBytes, "both buffers must fit in the staging area");
    const int column = threadIdx.x % kAcross, row = threadIdx.x % kWarpgroup / kAcross;
    const int pixel = locate(column * kStoreElements);
    const int room = pixel < 0 || row >= kChannels ? 0 : end_channel_ - first_channel - row;
    Out* to = plane_element(greater(pixel, 0), first_channel + row);
    const u64 step = u64(output_.plane.value) * lesser(kDown, kChannels);
    RC_UNROLL for (int base = 0; base < TILE_K; base += kChannels) {
      turn_ ^= kBufferBytes / 2;
      const u32 buffer = staging_ + turn_;
      const auto place = [&](int pass) -> StoreBits& {
        return shared_at<StoreBits>(buffer + (pass * kDown + row % kChannels) * kPlanePitch + column * STORE_BYTES);
      };
      StoreBits bits[kPasses];
      if (finisher_.has_residual()) {
        const Out* from = residual_of<Out>(to);
        RC_UNROLL for (int pass = 0; pass < kPasses; ++pass, from += step) {
          bits[pass] = base + pass * kDown < room ? *reinterpret_cast<const StoreBits*>(from) : StoreBits{};
        }
        RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
          if (kDown <= kChannels || row < kChannels) place(pass) = bits[pass];
        }
        sync_warpgroup(group_);
      }
      RC_UNROLL for (int offset = 0; offset < kChannels; offset += kPieceChannels) {
        stage_planes<kPlanePitch>(sums, base + offset, buffer + offset * kPlanePitch + warp_pixel() * sizeof(Out));
      }
      sync_warpgroup(group_);
      RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) bits[pass] = place(pass);
      RC_UNROLL for (int pass = 0; pass < kPasses; ++pass, to += step) {
        if (base + pass * kDown < room) *reinterpret_cast<StoreBits*>(to) = bits[pass];
      }
    }
  }

  u32 turn_ = 0;
};

}  // namespace rc

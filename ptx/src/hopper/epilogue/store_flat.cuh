// Channels-last stores of pixels that are not whole sectors. The tile has all the channels of consecutive pixels, so a
// warp's 16 are one stretch of whole sectors. It lays them out in shared memory as they will lie, and copies that.
#pragma once
#include "hopper/epilogue/stager.cuh"

namespace rc {

class Writer : public Stager {
  static constexpr int kChunkElements = kChunk / sizeof(Out);

  static_assert(kBlockPixels * TILE_K * sizeof(Out) <= kBufferBytes, "a block must fit in the staging area");

 public:
  RC_DEVICE Writer(const Output& output, u32 staging, int group) : Stager(output, staging, group) {}

  template <class Locate> RC_DEVICE void write(Sums (&sums)[BLOCKS], int, Locate locate, Rows) {
    const u32 buffer = staging_ + warp_pixel() * TILE_K * sizeof(Out);
    RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
      const int pixel = locate(block * kBlockPixels + warp_pixel());
      const int count = pixel < 0 ? 0 : lesser(kWarpPixels, output_.pixels - pixel) * output_.channels;
      Out* const to = y() + i64(pixel) * output_.channels;
      __syncwarp();
      if (finisher_.has_residual()) {
        for_each_part(
            count, [&](int i) { cp_async_chunk(buffer + i * sizeof(Out), residual_of<Out>(to + i)); },
            [&](int i) { shared_at<Out>(buffer + i * sizeof(Out)) = *residual_of<Out>(to + i); });
        cp_async_wait_all();
        __syncwarp();
      }
      stage(sums[block], buffer);
      __syncwarp();
      for_each_part(
          count, [&](int i) { *reinterpret_cast<uint4*>(to + i) = shared_at<uint4>(buffer + i * sizeof(Out)); },
          [&](int i) { to[i] = shared_at<Out>(buffer + i * sizeof(Out)); });
    }
  }

 private:
  // Shares out the whole chunks, and the elements that are left at the output's end.
  template <class OnChunk, class OnElement>
  RC_DEVICE static void for_each_part(int count, OnChunk chunk, OnElement element) {
    const int whole = count & -kChunkElements;
#pragma unroll 2
    for (int i = lane_index() * kChunkElements; i < whole; i += kWarp * kChunkElements) chunk(i);
    if (whole + lane_index() < count) element(whole + lane_index());
  }

  RC_DEVICE void stage(const Sums& sums, u32 buffer) const {
    const int pitch = output_.channels * sizeof(Out), room = afresh(output_.channels - pair_channel());
    const u32 corner = buffer + pair_pixel() * pitch + pair_channel() * sizeof(Out);
    RC_UNROLL for (int base = 0; base < TILE_K; base += kPieceChannels) {
      const auto channel = [&](int i) { return base + i / 4 * 8 + i % 2; };
      const auto place = [&](int i) -> Out& {
        return shared_at<Out>(corner + i / 2 % 2 * 8 * pitch + channel(i) * sizeof(Out));
      };
      const auto piece = finisher_.piece<kPieceChannels>(sums, base, [&](Piece<kPieceChannels>& own) {
        RC_UNROLL for (int i = 0; i < kPieceChannels / 2; ++i) {
          if (channel(i) < room) own.add(i, place(i));
        }
      });
      RC_UNROLL for (int i = 0; i < kPieceChannels / 2; ++i) {
        if (channel(i) < room) place(i) = piece.element(i);
      }
    }
  }
};

}  // namespace rc

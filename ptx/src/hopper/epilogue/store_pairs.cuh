// Channels-first stores of two phases whose pixels alternate along a row. Stored apart, each would fill half of every
// sector, which is several times slower. `locate(pixel, phase)` finds them.
#pragma once
#include "hopper/epilogue/stager.cuh"

namespace rc {

class Writer : public Stager {
  using StoreBits = Bits<STORE_BYTES>;
  static constexpr int kStoreElements = STORE_BYTES / sizeof(Out);
  static constexpr int kPhaseBytes = kBlockPixels * sizeof(Out), kPitch = 2 * kPhaseBytes + kChunk;
  static constexpr int kAcross = 2 * kBlockPixels / kStoreElements, kDown = kWarpgroup / kAcross;
  static constexpr int kPasses = kPieceChannels / kDown;

  static_assert(PLANAR && kStoresMatrices, "pairs are for channels-first 16-bit outputs");
  static_assert(2 * kPieceChannels * kPitch <= kBufferBytes, "both buffers must fit in the staging area");

 public:
  RC_DEVICE Writer(const Output& output, u32 staging, int group) : Stager(output, staging, group) {}

  template <class Locate> RC_DEVICE void write(Sums (&sums)[2][BLOCKS], int first_channel, Locate locate, Rows) {
    const u32 element = threadIdx.x % kAcross * kStoreElements, row = threadIdx.x % kWarpgroup / kAcross;
    const u64 step = u64(output_.plane.value) * kDown;
    RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
      const int pixel = locate(block * kBlockPixels + element / 2, element % 2);
      const int room = pixel < 0 ? 0 : end_channel_ - first_channel - row;
      Out* to = plane_element(greater(pixel, 0), first_channel + row);
      RC_UNROLL for (int base = 0; base < TILE_K; base += kPieceChannels) {
        turn_ ^= kBufferBytes / 2;
        const u32 buffer = staging_ + turn_;
        RC_UNROLL for (int phase = 0; phase < 2; ++phase) {
          stage_planes<kPitch>(sums[phase][block], base, buffer + place(warp_pixel(), phase));
        }
        sync_warpgroup(group_);
        StoreBits bits[kPasses];
        RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
          bits[pass] = interleaved<STORE_BYTES>(buffer + (pass * kDown + row) * kPitch, element);
        }
        RC_UNROLL for (int pass = 0; pass < kPasses; ++pass, to += step) {
          // By an intrinsic, or the compiler stores each word apart, as it was put together.
          if (base + pass * kDown < room) __stwb(reinterpret_cast<StoreBits*>(to), bits[pass]);
        }
      }
    }
  }

 private:
  // In a channel's row. The second phase's halves are swapped, so that a pixel's two phases are in different banks.
  RC_DEVICE static u32 place(u32 pixel, u32 phase) {
    return pixel * sizeof(Out) ^ phase * (kPhaseBytes + kPhaseBytes / 2);
  }

  template <int Bytes> RC_DEVICE static Bits<Bytes> interleaved(u32 row, u32 element) {
    if constexpr (Bytes <= 2) {
      return shared_at<Bits<Bytes>>(row + place(element / 2, element % 2));
    } else {
      using Half = Pack<u16, Bytes / 4>;
      const Half even = shared_at<Half>(row + place(element / 2, 0)),
                 odd = shared_at<Half>(row + place(element / 2, 1));
      Pack<u32, Bytes / 4> pairs;
      RC_UNROLL for (int i = 0; i < Bytes / 4; ++i) pairs.at[i] = even.at[i] | u32(odd.at[i]) << 16;
      return bit_cast<Bits<Bytes>>(pairs);
    }
  }

  u32 turn_ = 0;
};

}  // namespace rc

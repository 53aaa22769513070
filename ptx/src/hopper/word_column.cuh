// Transposing a channels-first input on its way into shared memory.
// The host defines LOADS, the words that a thread has in flight, or 0 if the input is channels-last.
#pragma once
#include "hopper/instructions/mbarrier.cuh"
#include "hopper/instructions/tf32.cuh"
#include "hopper/instructions/wgmma.cuh"

namespace rc {

constexpr bool kTransposes = LOADS > 0;
constexpr int kWordPixels = 4 / sizeof(Input), kChunkChannels = kChunk / sizeof(Input);

static_assert(!kTransposes || sizeof(Input) > 1, "a word holds one or two pixels");

RC_DEVICE int is_odd(u32 plane) { return plane % kWordPixels; }

// What becomes of one pixel.
struct Destination {
  u32 address;  // of its first chunk, swizzled
  bool wanted, padding;
};

// One aligned word from each of `Row` bytes of channels: one or two pixels deep.
//
// Where planes hold an odd number of 16-bit values, the words of odd channels start one pixel earlier than those of
// even channels. A chunk then holds eight channels of one parity, and the weights are repacked to match.
template <int Row> class WordColumn {
  static constexpr int kChunks = Row / kChunk;

 public:
  static constexpr int kAtOnce = greater<int>(LOADS * sizeof(Input) / Row, 1);

  RC_DEVICE void load(const Input* first, u32 plane) {
    const u32 step = plane * sizeof(Input) << is_odd(plane);
    RC_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int late = is_odd(plane) & chunk, channel = chunk * kChunkChannels - late * (kChunkChannels - 1);
      const Input* from = first + u64(plane) * channel - late;
      RC_UNROLL for (int i = 0; i < kChunkChannels; ++i) {
        // In assembly, or the compiler keeps every channel's offset in a register.
        asm volatile("{.reg .u64 a; mad.wide.u32 a, %2, %3, %1; ld.global.b32 %0, [a];}"
                     : "=r"(words_[chunk][i])
                     : "l"(from), "r"(step), "r"(i));
      }
    }
  }

  // `place(offset)` is the Destination of the pixel that far from the first. Lanes with `reversed` take their second
  // pixel first, which lets eight neighbours write to different banks.
  template <bool Pads, class Place> RC_DEVICE void store(u32 plane, bool reversed, Place place) const {
    RC_UNROLL for (int turn = 0; turn < kWordPixels; ++turn) {
      const int half = kWordPixels == 2 ? turn ^ reversed : 0;
      const Destination to[2] = {place(half), place(half - is_odd(plane))};
      RC_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
        const Destination& own = to[chunk % kWordPixels];
        store_chunk_if(own.wanted && !own.padding, own.address ^ chunk * kChunk, gather(words_[chunk], half));
        if constexpr (Pads) store_chunk_if(own.wanted && own.padding, own.address ^ chunk * kChunk, {});
      }
    }
  }

 private:
  template <int Count> RC_DEVICE static uint4 gather(const u32 (&words)[Count], int half) {
    constexpr u32 kLowHalves = 0x5410, kHighHalves = 0x7632;
    u32 packed[4];
    RC_UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (Count == 8)
        packed[i] = __byte_perm(words[2 * i], words[2 * i + 1], half ? kHighHalves : kLowHalves);
      else packed[i] = kSplit ? words[i] : round_to_tf32(words[i]);
    }
    return {packed[0], packed[1], packed[2], packed[3]};
  }

  u32 words_[kChunks][kChunkChannels];
};

// Fills the stages of a ring. `warps` warps take batches of columns by turns, across stages, and each has its loads
// under way before it waits for room. The host sees to it that the ring holds a batch for each warp, so none can be a
// parity ahead.
class BatchLoader {
 public:
  RC_DEVICE BatchLoader(int warp, int warps) : batch_(warp), warps_(warps) {}

  // A Column has its `words`, load(index, context) and store(context).
  template <class Column, class Context>
  RC_DEVICE void fill(const Context& context, int batches, Mbarrier empty, u32 parity, Mbarrier full) {
    constexpr int kBatchColumns = decltype(Column::words)::kAtOnce;
    RC_ROLLED for (; batch_ < batches; batch_ += warps_) {
      Column columns[kBatchColumns];
      RC_UNROLL for (int i = 0; i < kBatchColumns; ++i) columns[i].load(
          (batch_ * kBatchColumns + i) * kWarp + lane_index(), context);
      empty.wait(parity ^ 1);
      RC_UNROLL for (int i = 0; i < kBatchColumns; ++i) columns[i].store(context);
      if constexpr (Column::kFeedsTensorCores) fence_proxy_async();
      __syncwarp();
      full.arrive_once_a_warp();
    }
    batch_ -= batches;
  }

 private:
  int batch_;
  const int warps_;
};

}  // namespace rc

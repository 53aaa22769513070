// Boxes of a tensor of either layout and any alignment, brought into shared memory in one form: a pixel is a row of
// 16-byte chunks of eight channels. ldmatrix then reaches any tap, stride or dilation by its row addresses alone.
#pragma once
#include "direct/gradients/arguments.h"
#include "direct/results.h"
#include "direct/runs.h"
#include "direct/words.h"

namespace rc {

static_assert(sizeof(In) == 2, "a chunk is eight 16-bit channels");

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
constexpr int kChunkChannels = 8;
using Chunk = Pack<u32, 4>;

// rawconv/kernels/direct/gradients/staging.py has the same numbers and places.
enum Loads : int {
  kWholeChunks,  // cp.async, where channels are last and in eights
  kElements,
  kPairs,   // two pixels of a channel at once, where channels are first and rows are even
  kFolded,  // a chunk's slots are the channels at each tap of a filter row, where the channels alone would not fill it
};
constexpr int kZerosAt = 0;  // a chunk of zeros, which stands for pixels past the edge
constexpr int kTableAt = kChunk;

// A slot of a folded chunk, relative to the window's first column.
struct alignas(8) FoldedSlot {
  int offset;
  int column;
};

struct Corner {
  u32 sample;
  int depth, row, column;
};

RC_DEVICE Corner corner_of(const Tiles& tiles, u32 tile) {
  const int column = split(tile, tiles.across) * tiles.width.value;
  const int row = split(tile, tiles.down) * tiles.height;
  const int depth = split(tile, tiles.planes);
  return {tile, depth, row, column};
}

// The channels of a block.
struct Slab {
  int first_bundle, first_chunk;
};

class Box {
 public:
  RC_DEVICE Box(const Staging& staging, const In* tensor, const Slab& slab, const Corner& corner, int stage)
      : staging(staging),
        sample(tensor + i64(corner.sample) * staging.sample_pitch),
        slab(slab),
        corner(corner),
        base(stage + staging.at) {}

  // Whole chunks are only started; `await_chunks` ends them.
  template <bool MayFold> RC_DEVICE void fetch() const {
    if (staging.loads == kWholeChunks) fetch_whole_chunks();
    else if (staging.loads == kPairs) gather<kPairs, 2>();
    else if (!MayFold || staging.loads == kElements) gather<kElements, 2>();
    else gather<kFolded, 2>();
  }

 private:
  struct Item {
    const In* from;
    int to, chunk, column;
    int channels;  // that exist; none outside the tensor
  };

  const Staging& staging;
  const In* sample;
  Slab slab;
  Corner corner;
  int base;

  // Neighbouring threads take neighbouring bytes of the tensor.
  template <int How> RC_DEVICE Item locate(u32 index) const {
    const bool exists = index < staging.items;
    const bool chunks_first = How == kWholeChunks || (How == kElements && staging.channel_pitch == 1);
    int chunk = chunks_first ? split(index, staging.chunks) : 0;
    const int column = split(index, staging.columns), row = split(index, staging.rows);
    if (!chunks_first) chunk = split(index, staging.chunks);
    const int pixel = ((index * staging.rows.value + row) * staging.columns.value + column) * (How == kPairs ? 2 : 1);
    const int to = base + pixel * staging.pitch + chunk * kChunk;

    const int d = corner.depth + index * staging.slice_step, h = corner.row + row;
    const int w = corner.column + column * staging.column_step;
    const bool in_rows = exists && within(d, staging.depth) && within(h, staging.height);
    const In* from = sample + ((d * staging.height + h) * staging.width + w) * staging.pixel_pitch;
    if constexpr (How == kFolded) return {from, to, exists ? chunk : 0, w, in_rows ? kChunkChannels : 0};

    u32 bundle = chunk;
    const int inside = (split(bundle, staging.bundle_chunks) + slab.first_chunk) * kChunkChannels;
    const int channel = (slab.first_bundle + bundle) * staging.bundle_channels + inside;
    const int channels = lesser(staging.bundle_channels - inside, staging.channels - channel);
    return {from + channel * staging.channel_pitch, to, chunk, w, in_rows && within(w, staging.width) ? channels : 0};
  }

  RC_DEVICE void fetch_whole_chunks() const {
#pragma unroll 2
    for (u32 index = thread_index(); index < staging.items; index += kThreads) {
      const Item item = locate<kWholeChunks>(index);
      const bool present = item.channels > 0;
      fetch_chunk(item.to, reinterpret_cast<const char*>(present ? item.from : sample), present ? kChunk : 0);
    }
  }

  template <int How> RC_DEVICE void load(const Item& item, u32 (&words)[kChunkChannels]) const {
    RC_UNROLL for (int slot = 0; slot < kChunkChannels; ++slot) {
      if constexpr (How == kFolded) {
        const auto folded = shared_at<FoldedSlot>(kTableAt + (item.chunk * kChunkChannels + slot) * sizeof(FoldedSlot));
        const bool wanted = item.channels && within(item.column + folded.column, staging.width);
        load_global(&words[slot], item.from + folded.offset, sizeof(In), wanted);
      } else {
        const int bytes = How == kPairs ? 2 * sizeof(In) : sizeof(In);
        load_global(&words[slot], item.from + slot * staging.channel_pitch, bytes, slot < item.channels);
      }
    }
  }

  static RC_DEVICE Chunk joined(const u32 (&words)[kChunkChannels], u32 halves) {
    Chunk chunk;
    RC_UNROLL for (int i = 0; i < 4; ++i) chunk.at[i] = permute_bytes(words[2 * i], words[2 * i + 1], halves);
    return chunk;
  }

  // Several items' loads are started before the first is used.
  template <int How, int AtOnce> RC_DEVICE void gather() const {
    RC_ROLLED for (u32 first = thread_index(); first < staging.items; first += AtOnce * kThreads) {
      u32 words[AtOnce][kChunkChannels];
      int to[AtOnce];
      RC_UNROLL for (int i = 0; i < AtOnce; ++i) {
        const Item item = locate<How>(first + i * kThreads);
        to[i] = item.to;
        load<How>(item, words[i]);
      }
      RC_UNROLL for (int i = 0; i < AtOnce; ++i) {
        if (first + i * kThreads >= staging.items) break;
        shared_at<Chunk>(to[i]) = joined(words[i], kLowHalves);
        if (How == kPairs) shared_at<Chunk>(to[i] + staging.pitch) = joined(words[i], kHighHalves);
      }
    }
  }
};

// Takes the tiles first, first + step and so on, fetching each while the one before it is used.
template <class Fetch, class Use>
RC_DEVICE void for_each_tile(const Tiles& tiles, u32 first, u32 count, u32 step, Fetch fetch, Use use) {
  int ready = tiles.stages_at, spare = ready + tiles.stage_bytes;
  RC_ROLLED for (u32 next = first; next < count + step; next += step) {
    await_chunks();
    if (next < count) fetch(corner_of(tiles, next), spare);
    if (next != first) use(corner_of(tiles, next - step), ready);
    const int used = ready;
    ready = spare;
    spare = used;
  }
}

// Count 8 x 8 matrices, whose rows are the chunks that the first 8 * Count lanes name.
template <int Count, bool Transposed> RC_DEVICE void ldmatrix(u32 (&to)[Count], int offset) {
  static_assert(Count == 2 || Count == 4, "the forms that are used");
  const u32 address = u32(__cvta_generic_to_shared(shared_bytes)) + offset;
#define RC_LDMATRIX(form, operands, ...) \
  asm volatile("ldmatrix.sync.aligned.m8n8." form ".shared.b16 " operands : __VA_ARGS__ : "r"(address) : "memory")
#define RC_LDMATRIX_2(form) RC_LDMATRIX(form, "{%0, %1}, [%2];", "=r"(to[0]), "=r"(to[1]))
#define RC_LDMATRIX_4(form) \
  RC_LDMATRIX(form, "{%0, %1, %2, %3}, [%4];", "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]))
  if constexpr (Count == 2 && Transposed) RC_LDMATRIX_2("x2.trans");
  else if constexpr (Count == 2) RC_LDMATRIX_2("x2");
  else if constexpr (Transposed) RC_LDMATRIX_4("x4.trans");
  else RC_LDMATRIX_4("x4");
#undef RC_LDMATRIX_4
#undef RC_LDMATRIX_2
#undef RC_LDMATRIX
}

}  // namespace rc

// Filling the patch kernel's shared memory. Whatever the input's layout, a patch holds ROW bytes of channels a pixel,
// swizzled. The host defines LOADS, the words that a thread has in flight from a channels-first input.
#pragma once
#include "hopper/patch_tile.cuh"
#include "hopper/tma.cuh"

namespace rc {

// Run by one thread.
RC_DEVICE void load_weights(const Shared& shared, const TensorMap& w, const PatchShape& shape, const Output& output) {
  const int layer_taps = shape.axis[0].taps.value * shape.axis[1].taps.value, taps = layer_taps * shape.axis[2].taps.value;
  Cursor cursor;
  for (int index = blockIdx.x; index < shape.tiles; index += gridDim.x) {
    u32 rest = index;
    const int filter = peel(rest, shape.channel_tiles) * TILE_K;
    RC_ROLLED for (int first_tap = 0; first_tap < taps; first_tap += layer_taps) {
      RC_ROLLED for (int block = 0; block < shape.channel_blocks; ++block) {
        RC_ROLLED for (int tap = first_tap; tap < first_tap + layer_taps; ++tap, cursor.advance(shape.weight_slots)) {
          const u32 to = shared.weights + cursor.slot * kWeightStepBytes;
          const Barrier full = shared.weights_full[cursor.slot];
          shared.weights_empty[cursor.slot].wait(cursor.lap ^ 1);
          full.arrive_expecting(kWeightStepBytes);
          load_box(to, w, full, block * kStepChannels, tap, filter);
          if constexpr (kSplit) load_box(to + kWeightBytes, w, full, block * kStepChannels, tap, output.channels + filter);
        }
      }
    }
    if (shape.resident) return;
  }
}

// From a channels-last input, by one thread. The map sees a flat tile's input as one long row.
RC_DEVICE void copy_patches(const Shared& shared, const TensorMap& x, const PatchShape& shape, const Output& output) {
  Cursor cursor;
  for (int index = blockIdx.x; index < shape.tiles; index += gridDim.x) {
    const Tile tile(index, shape, output);
    const int pieces = (tile.run_length(shape) + shape.piece - 1) / shape.piece, piece_bytes = shape.runs * shape.piece * ROW;
    RC_ROLLED for (int layer = 0; layer < shape.axis[2].taps.value; ++layer) {
      int row = row_of(tile.window, shape.axis) + layer * rows_between_layers(shape), column = tile.window.corner[0];
      if (shape.flat) column += row * shape.axis[0].inputs, row = 0;
      RC_ROLLED for (int block = 0; block < shape.channel_blocks; ++block, cursor.advance(shape.stages)) {
        const u32 patch = shared.patches + cursor.slot * shape.stage_bytes;
        const Barrier full = shared.patch_full[cursor.slot];
        shared.patch_empty[cursor.slot].wait(cursor.lap ^ 1);
        full.arrive_expecting(pieces * piece_bytes);
        RC_ROLLED for (int piece = 0; piece < pieces; ++piece) {
          load_box(patch + piece * piece_bytes, x, full, block * kStepChannels, column + piece * shape.piece, row);
        }
      }
    }
  }
}

constexpr int kWordPixels = 4 / sizeof(Input), kChunkChannels = kChunk / sizeof(Input), kChunks = ROW / kChunk;
constexpr int kColumns = greater(LOADS / kStepChannels, 1);  // that a thread loads in one batch

// One aligned word from each of a step's channels of a channels-first input: one or two pixels deep.
//
// Where planes hold an odd number of 16-bit values, the words of odd channels start one pixel earlier than those of even
// channels. A chunk then holds eight channels of one parity, and the weights are repacked to match.
class WordColumn {
 public:
  RC_DEVICE void load(u32 index, int origin, int run_length, int first_channel, const PatchShape& shape) {
    const u32 word_in_run = peel(index, shape.run_words), run = index;
    const int run_start = origin + run * shape.axis[0].inputs;
    u32 image = greater(run_start, 0);
    u32 further = peel(image, shape.plane) / kWordPixels + word_in_run;
    pixel_ = peel(further, shape.plane_words) * kWordPixels;
    image += further;
    position_ = image * shape.plane.value + pixel_ - run_start;
    run_place_ = run * shape.pitch;
    wanted_ = run < shape.runs && image < shape.images && position_ - odd(shape) < run_length;
    if (!wanted_) return;
    const Input* first = static_cast<const Input*>(shape.x) + (i64(image) * shape.channels + first_channel) * shape.plane.value + pixel_;
    const u32 step = shape.plane.value * sizeof(Input) << odd(shape);
    RC_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int late = odd(shape) & chunk, channel = chunk * kChunkChannels - late * (kChunkChannels - 1);
      const Input* from = first + u64(shape.plane.value) * channel - late;
      RC_UNROLL for (int i = 0; i < kChunkChannels; ++i) {
        // In assembly, or the compiler keeps every channel's offset in a register.
        asm volatile("{.reg .u64 a; mad.wide.u32 a, %2, %3, %1; ld.global.L1::no_allocate.b32 %0, [a];}"
                     : "=r"(words_[chunk][i]) : "l"(from), "r"(step), "r"(i));
      }
    }
  }

  RC_DEVICE void store(u32 patch, int run_length, const PatchShape& shape) const {
    if (!wanted_) return;
    RC_UNROLL for (int turn = 0; turn < kWordPixels; ++turn) {
      // Half of each eight lanes take their second pixel first, so that all eight write to different banks.
      const int half = kWordPixels == 2 ? (turn ^ lane_index() / 4) % 2 : 0;
      RC_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int offset = half - (odd(shape) & chunk), position = position_ + offset;
        const uint4 channels = gather(words_[chunk], half);
        if (u32(pixel_ + offset) < shape.plane.value && u32(position) < u32(run_length)) {
          shared_at<uint4>(swizzled<ROW>(patch + (run_place_ + position) * ROW) ^ chunk * kChunk) = channels;
        }
      }
    }
  }

 private:
  RC_DEVICE static int odd(const PatchShape& shape) { return shape.plane.value % kWordPixels; }

  template <int Count> RC_DEVICE static uint4 gather(const u32 (&words)[Count], int half) {
    u32 packed[4];
    RC_UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (Count == 8) packed[i] = __byte_perm(words[2 * i], words[2 * i + 1], half ? 0x7632 : 0x5410);
      else packed[i] = kSplit ? words[i] : round_to_tf32(words[i]);
    }
    return {packed[0], packed[1], packed[2], packed[3]};
  }

  u32 words_[kChunks][kChunkChannels];
  int pixel_, position_, run_place_;
  bool wanted_;
};

// From a channels-first input. `loaders` warps take batches by turns, across stages, and each has its loads under way
// before it waits for room. The host sees to it that the ring holds a batch for each warp, so none can be a lap ahead.
RC_DEVICE void transpose_patches(const Shared& shared, const PatchShape& shape, const Output& output, int loader, int loaders) {
  Cursor cursor;
  int batch = loader;
  for (int index = blockIdx.x; index < shape.tiles; index += gridDim.x) {
    const Tile tile(index, shape, output);
    const int run_length = tile.run_length(shape);
    int origin = origin_of(tile.window, shape.axis);
    RC_ROLLED for (int layer = 0; layer < shape.axis[2].taps.value; ++layer, origin += rows_between_layers(shape) * shape.axis[0].inputs) {
      RC_ROLLED for (int block = 0; block < shape.channel_blocks; ++block, batch -= shape.batches, cursor.advance(shape.stages)) {
        RC_ROLLED for (; batch < shape.batches; batch += loaders) {
          WordColumn columns[kColumns];
          RC_UNROLL for (int i = 0; i < kColumns; ++i) {
            columns[i].load((batch * kColumns + i) * kWarp + lane_index(), origin, run_length, block * kStepChannels, shape);
          }
          shared.patch_empty[cursor.slot].wait(cursor.lap ^ 1);
          RC_UNROLL for (int i = 0; i < kColumns; ++i) columns[i].store(shared.patches + cursor.slot * shape.stage_bytes, run_length, shape);
          __syncwarp();
          shared.patch_full[cursor.slot].arrive_once_a_warp();
        }
      }
    }
  }
}

}  // namespace rc

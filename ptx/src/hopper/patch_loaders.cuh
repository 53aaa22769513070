// Filling the patch kernel's shared memory. Whatever the input's layout, a patch holds ROW bytes of channels a pixel,
// swizzled.
#pragma once
#include "hopper/patch_tile.cuh"
#include "hopper/weights.cuh"
#include "hopper/word_column.cuh"

namespace rc {

// Run by one thread.
RC_DEVICE void load_weights(const Shared& shared, const TensorMap& w, const PatchShape& shape, const Output& output) {
  const int layer_taps = shape.axis[0].taps.value * shape.axis[1].taps.value,
            taps = layer_taps * shape.axis[2].taps.value;
  Cursor cursor;
  for (int index = blockIdx.x; index < shape.tiles; index += gridDim.x) {
    u32 rest = index;
    const int filter = peel(rest, shape.channel_tiles) * TILE_K;
    RC_ROLLED for (int first_tap = 0; first_tap < taps; first_tap += layer_taps) {
      RC_ROLLED for (int block = 0; block < shape.channel_blocks; ++block) {
        RC_ROLLED for (int tap = first_tap; tap < first_tap + layer_taps; ++tap, cursor.advance(shape.weight_slots)) {
          const u32 to = shared.weights + cursor.slot * kWeightStepBytes;
          const Mbarrier full = shared.weights_full[cursor.slot];
          shared.weights_empty[cursor.slot].wait(cursor.parity ^ 1);
          full.arrive_expect_tx(kWeightStepBytes);
          load_step_weights(to, w, full, {shape.transposed, block * kStepChannels, tap, taps, filter, output.channels});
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
    const int pieces = (tile.run_length(shape) + shape.piece - 1) / shape.piece,
              piece_bytes = shape.runs * shape.piece * ROW;
    RC_ROLLED for (int layer = 0; layer < shape.axis[2].taps.value; ++layer) {
      int row = row_of(tile.window, shape.axis) + layer * rows_between_layers(shape), column = tile.window.corner[0];
      if (shape.flat) column += row * shape.axis[0].inputs, row = 0;
      RC_ROLLED for (int block = 0; block < shape.channel_blocks; ++block, cursor.advance(shape.stages)) {
        const u32 patch = shared.patches + cursor.slot * shape.stage_bytes;
        const Mbarrier full = shared.patch_full[cursor.slot];
        shared.patch_empty[cursor.slot].wait(cursor.parity ^ 1);
        full.arrive_expect_tx(pieces * piece_bytes);
        RC_ROLLED for (int piece = 0; piece < pieces; ++piece) {
          tma_load(patch + piece * piece_bytes, x, full, block * kStepChannels, column + piece * shape.piece, row);
        }
      }
    }
  }
}

struct PatchStage {
  const PatchShape& shape;
  int origin, run_length, channel;
  u32 address;
};

// Words are counted along each run, and from one image's plane straight on to the next one's.
struct PatchColumn {
  static constexpr bool kFeedsTensorCores = false;
  WordColumn<ROW> words;
  int pixel, position, run_place;
  bool wanted;

  RC_DEVICE void load(u32 index, const PatchStage& stage) {
    const PatchShape& shape = stage.shape;
    const PlanarInput& x = shape.planar;
    const u32 word_in_run = peel(index, x.run_words), run = index;
    const int run_start = stage.origin + run * shape.axis[0].inputs;
    u32 image = greater(run_start, 0);
    u32 further = peel(image, x.plane) / kWordPixels + word_in_run;
    pixel = peel(further, x.plane_words) * kWordPixels;
    image += further;
    position = image * x.plane.value + pixel - run_start;
    run_place = run * shape.pitch;
    wanted = run < shape.runs && image < x.images && position - is_odd(x.plane.value) < stage.run_length;
    if (wanted)
      words.load(
          static_cast<const Input*>(x.values) + (i64(image) * x.channels + stage.channel) * x.plane.value + pixel,
          x.plane.value);
  }

  RC_DEVICE void store(const PatchStage& stage) const {
    const PatchShape& shape = stage.shape;
    words.store<false>(shape.planar.plane.value, lane_index() & shape.reversed_lanes, [&](int offset) {
      const bool inside =
          u32(pixel + offset) < shape.planar.plane.value && u32(position + offset) < u32(stage.run_length);
      return Destination{patch_address(stage.address + (run_place + position + offset) * ROW, shape), wanted && inside,
                         false};
    });
  }
};

// From a channels-first input, by whole warps.
RC_DEVICE void transpose_patches(const Shared& shared, const PatchShape& shape, const Output& output,
                                 BatchLoader loader) {
  Cursor cursor;
  for (int index = blockIdx.x; index < shape.tiles; index += gridDim.x) {
    const Tile tile(index, shape, output);
    const int run_length = tile.run_length(shape);
    int origin = origin_of(tile.window, shape.axis);
    RC_ROLLED for (int layer = 0; layer < shape.axis[2].taps.value;
                   ++layer, origin += rows_between_layers(shape) * shape.axis[0].inputs) {
      RC_ROLLED for (int block = 0; block < shape.channel_blocks; ++block, cursor.advance(shape.stages)) {
        const PatchStage stage{shape, origin, run_length, block * kStepChannels,
                               shared.patches + cursor.slot * shape.stage_bytes};
        loader.fill<PatchColumn>(stage, shape.planar.batches, shared.patch_empty[cursor.slot], cursor.parity,
                                 shared.patch_full[cursor.slot]);
      }
    }
  }
}

}  // namespace rc

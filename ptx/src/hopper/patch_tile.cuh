// The tiles of the patch kernel, and how a block lays out its shared memory. The host defines GROUPS (the warpgroups
// that multiply), MOST_STAGES, MOST_WEIGHT_SLOTS, and FIXED_BYTES: the shared memory that it leaves before the patches.
#pragma once
#include "hopper/epilogue/writer.cuh"
#include "hopper/instructions/mbarrier.cuh"
#include "hopper/window.cuh"

namespace rc {

constexpr int kGroupPixels = BLOCKS * kBlockPixels;
constexpr int kMostStages = MOST_STAGES, kMostWeightSlots = MOST_WEIGHT_SLOTS, kZeroBytes = 128, kHeaderBytes = 3072;

static_assert(kZeroBytes + (2 * kMostStages + 2 * kMostWeightSlots + 1) * kMbarrierBytes <= kHeaderBytes,
              "the mbarriers must fit");
static_assert(kHeaderBytes + GROUPS * kStagingBytes == FIXED_BYTES, "the host lays shared memory out otherwise");
static_assert(kMostWeightSlots <= GROUPS * kWarpgroup, "a thread initialises the mbarriers of one slot");

struct Shared {
  u32 zeros = shared_base(), staging = zeros + kHeaderBytes, patches = staging + GROUPS * kStagingBytes, weights;
  Mbarrier patch_full{zeros + kZeroBytes}, patch_empty = patch_full[kMostStages];
  Mbarrier weights_full = patch_empty[kMostStages], weights_empty = weights_full[kMostWeightSlots];
  Mbarrier head_start = weights_empty[kMostWeightSlots];

  RC_DEVICE explicit Shared(const PatchShape& shape) : weights(patches + shape.stages * shape.stage_bytes) {}
};

// Patches that the kernel transposes itself are swizzled to suit the stride; others as TMA leaves them.
RC_DEVICE u32 patch_address(u32 plain, const PatchShape& shape) {
  return LOADS ? plain ^ (plain >> shape.swizzle_shift & shape.swizzle_mask) : swizzled<ROW>(plain);
}

// The input row, counted through all images, and the flat input pixel of a window's corner.
RC_DEVICE int row_of(const Window& window, const Axis (&axes)[3]) {
  return (window.image * axes[2].inputs + window.corner[2]) * axes[1].inputs + window.corner[1];
}

RC_DEVICE int origin_of(const Window& window, const Axis (&axes)[3]) {
  return row_of(window, axes) * axes[0].inputs + window.corner[0];
}

struct Tile {
  int filter, first_pixel, rows, columns;
  Window window;  // of the first pixel

  RC_DEVICE Tile(u32 index, const PatchShape& shape, const Output& output) {
    filter = peel(index, shape.channel_tiles) * TILE_K;
    if (shape.flat) {
      first_pixel = index * shape.columns.value;
      rows = 1, columns = lesser<int>(shape.columns.value, output.pixels - first_pixel);
    } else {
      const int width = shape.axis[0].outputs.value, height = shape.axis[1].outputs.value;
      const int column = peel(index, shape.tiles_across) * shape.columns.value,
                row = peel(index, shape.tiles_down) * shape.rows;
      first_pixel = (index * height + row) * width + column;
      rows = lesser(shape.rows, height - row), columns = lesser<int>(shape.columns.value, width - column);
    }
    window = window_of(first_pixel, shape.axis);
  }

  // The flat output index of one of its pixels, or -1.
  RC_DEVICE int locate(u32 pixel, const PatchShape& shape) const {
    const int column = peel(pixel, shape.columns), row = pixel;
    return row < rows && column < columns ? first_pixel + row * int(shape.axis[0].outputs.value) + column : -1;
  }

  // The input pixels in each of its runs.
  RC_DEVICE int run_length(const PatchShape& shape) const {
    if (!shape.flat) return shape.run_length;
    const Axis &across = shape.axis[0], &down = shape.axis[1];
    const int reach =
        (down.taps.value - 1) * down.dilation.value * across.inputs + (across.taps.value - 1) * across.dilation.value;
    return origin_of(window_of(first_pixel + columns - 1, shape.axis), shape.axis) - origin_of(window, shape.axis) +
           reach + 1;
  }
};

// Input rows between the patches of neighbouring depth taps.
RC_DEVICE int rows_between_layers(const PatchShape& shape) {
  return shape.axis[2].dilation.value * shape.axis[1].inputs;
}

}  // namespace rc

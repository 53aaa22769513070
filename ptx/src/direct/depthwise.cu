// Channels-last convolution in groups of GROUP channels, each from INPUTS channels; depthwise when that is 1.
// A thread sums VECTOR neighbouring channels of a small tile with multiply-adds, and neighbouring threads take the
// next channels, so loads and stores coalesce. A block keeps one slab of channels' weights in shared memory, as fp32.
#include "direct/batches.h"
#include "direct/runs.h"
#include "direct/stencil.h"

using namespace rc;

static_assert(VECTOR % GROUP == 0, "a thread needs all the inputs of its outputs");

constexpr int kVectorBytes = VECTOR * sizeof(In);
constexpr int kInputBytes = VECTOR / GROUP * INPUTS * sizeof(In);  // of a pixel, for a thread

using Sums = f32[TILE_H][TILE_W][VECTOR];
using Weights = Pack<f32, VECTOR>;

// Weights lie as [tap][input of the group][channel]. The spare vector spreads the transposing writes over the banks.
RC_DEVICE int weight_pitch(const DepthwiseTiling& tiling) { return (tiling.lanes.value + 1) * sizeof(Weights); }

RC_DEVICE void keep_weights(const DepthwiseTiling& tiling, const In* w, bool flipped) {
  using Loaded = Pack<u32, words_in(kVectorBytes)>;
  const auto load = [&](u32 index) {
    Loaded words;
    load_global(words.at, w + index * VECTOR, kVectorBytes, true);
    return words;
  };
  const auto keep = [&](u32 index, const Loaded& words) {
    RC_UNROLL for (int i = 0; i < VECTOR; ++i) {
      const u32 element = index * VECTOR + i;
      u32 channel = flipped ? element / GROUP * INPUTS : element;
      u32 weight = split(channel, tiling.filter_weights);
      if (flipped) {  // they lie as [group][input][tap, backwards][output]
        weight = tiling.filter_weights.value - INPUTS - weight + channel % INPUTS;
        channel = channel / INPUTS * GROUP + element % GROUP;
      }
      shared_at<f32>(weight * weight_pitch(tiling) + channel * sizeof(f32)) = element_of<In>(words.at, i);
    }
  };
  in_batches<WEIGHTS_AT_ONCE>(thread_index(), tiling.lanes.value * tiling.filter_weights.value, THREADS, load, keep);
}

RC_DEVICE void add_band(const Shape& shape, const In* plane, int top, int left, int weights_at, int pitch, Sums& sums) {
  const int channels = shape.groups * INPUTS;
  const In* corner = plane + (top * shape.in_w + left) * channels;
  u32 words[kWindowH][kWindowW][words_in(kInputBytes)];
  RC_UNROLL for (int row = 0; row < kWindowH; ++row) {
    RC_UNROLL for (int column = 0; column < kWindowW; ++column) {
      const int down = row * row_step(shape), across = column * column_step(shape);
      const bool wanted = within(top + down, shape.in_h) && (WHOLE_ROW || within(left + across, shape.in_w));
      if (!is_padding(column)) {
        load_global(words[row][column], corner + (down * shape.in_w + across) * channels, kInputBytes, wanted);
      }
    }
  }
  RC_UNROLL for (int row = 0; row < kWindowH; ++row) {
    RC_UNROLL for (int input = 0; input < INPUTS; ++input) {
      f32 values[kWindowW][VECTOR / GROUP];
      RC_UNROLL for (int column = 0; column < kWindowW; ++column) {
        RC_UNROLL for (int group = 0; group < VECTOR / GROUP; ++group) {
          if (!is_padding(column)) values[column][group] = element_of<In>(words[row][column], group * INPUTS + input);
        }
      }
      RC_UNROLL for (int tap = 0; tap < BAND_H * FILTER_W; ++tap) {
        const int fed = fed_row(row, tap / FILTER_W);
        if (fed < 0) continue;
        const Weights weights = shared_at<Weights>(weights_at + (tap * INPUTS + input) * pitch);
        RC_UNROLL for (int output = 0; output < TILE_W; ++output) {
          const int column = window_column(output, tap % FILTER_W);
          if (is_padding(column)) continue;
          RC_UNROLL for (int i = 0; i < VECTOR; ++i) {
            sums[fed][output][i] = multiply_add(values[column][i / GROUP], weights.at[i], sums[fed][output][i]);
          }
        }
      }
    }
  }
}

// `corner` is the tile's first output, and `rows` and `columns` are left in the plane from there.
RC_DEVICE void store_tile(const Shape& shape, const Epilogue& epilogue, const Sums& sums, int channel, Out* corner,
                          int rows, int columns) {
  u32 results[TILE_H * TILE_W][VECTOR];
  RC_UNROLL for (int i = 0; i < VECTOR; ++i) {
    RC_UNROLL for (int slot = 0; slot < TILE_H * TILE_W; ++slot) {
      results[slot][i] = plain_result(sums[slot / TILE_W][slot % TILE_W][i]);
    }
  }
  if (!epilogue.plain) {
    RC_UNROLL for (int i = 0; i < VECTOR; ++i) {
      const Affine affine = affine_of(epilogue, channel + i);
      RC_UNROLL for (int slot = 0; slot < TILE_H * TILE_W; ++slot) {
        results[slot][i] = result_of(epilogue, sums[slot / TILE_W][slot % TILE_W][i], channel + i, affine);
      }
    }
  }
  RC_UNROLL for (int slot = 0; slot < TILE_H * TILE_W; ++slot) {
    const int row = slot / TILE_W, column = slot % TILE_W;
    Out* target = corner + (row * shape.out_w + column) * (shape.groups * GROUP);
    Packed<Out, VECTOR>(results[slot]).store_global(target, row < rows && column < columns);
  }
}

RC_KERNEL(THREADS, MIN_BLOCKS)
direct_depthwise(const In* x, const In* w, Out* y, Epilogue epilogue, u32 tiles, Shape shape, DepthwiseTiling tiling) {
  FIX_SIZES
  // 1. Keep the slab's weights.
  await_earlier_work();
  u32 block = block_x(), slot = thread_index();
  const int first_channel = split(block, tiling.slabs) * tiling.lanes.value * VECTOR;
  const int lane = split(slot, tiling.lanes), channel = first_channel + lane * VECTOR;
  keep_weights(tiling, w + first_channel * tiling.filter_weights.value, shape.flipped);
  sync_block();

  // 2. Sum and store each of the thread's tiles.
  const u32 slots = quotient(THREADS, tiling.lanes), first_tile = block * tiling.block_tiles;
  if (slot >= slots) return;
  const int channels = shape.groups * GROUP, plane = shape.in_h * shape.in_w * (shape.groups * INPUTS);
  const int pitch = weight_pitch(tiling), first_input = INPUTS == GROUP ? channel : channel / GROUP * INPUTS;
  RC_ROLLED for (u32 tile = first_tile + slot; tile < lesser(first_tile + tiling.block_tiles, tiles); tile += slots) {
    u32 sample = tile;
    const int column = split(sample, tiling.tiles_w) * TILE_W;
    const int row = split(sample, tiling.tiles_h) * TILE_H;
    const int depth = split(sample, tiling.out_d);
    const In* image = x + i64(sample) * (shape.in_d * plane) + first_input;
    Sums sums = {};
    RC_ROLLED for (int slice = 0; slice < shape.filter_d; ++slice) {
      const int in_depth = depth * shape.stride_d + slice * shape.dilation_d - shape.pad_d;
      if (!within(in_depth, shape.in_d)) continue;
      RC_ROLLED for (int band = 0; band < shape.filter_h; band += BAND_H) {
        const int top = window_top(shape, row, band);
        if (top + (kWindowH - 1) * row_step(shape) < 0 || top >= shape.in_h) continue;
#pragma unroll 2
        for (int tap = 0; tap < filter_width(shape); tap += FILTER_W) {
          const int first_tap = (slice * shape.filter_h + band) * filter_width(shape) + tap;
          const int weights_at = first_tap * INPUTS * pitch + lane * sizeof(Weights);
          add_band(shape, image + in_depth * plane, top, window_left(shape, column, tap), weights_at, pitch, sums);
        }
      }
    }
    const int outputs = shape.out_d * shape.out_h * shape.out_w * channels;
    const int corner = ((depth * shape.out_h + row) * shape.out_w + column) * channels + channel;
    store_tile(shape, epilogue, sums, channel, y + i64(sample) * outputs + corner, shape.out_h - row,
               shape.out_w - column);
  }
}

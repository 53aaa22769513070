// Convolution of channels-first planes by few filters each: depthwise, small groups, or one channel into a few.
// A thread sums FILTERS output channels of a small tile with multiply-adds, from rows loaded LOAD elements at a time.
// It stores STORE pixels at a time; with CHANNELS_LAST (one input channel, FILTERS in all) their channels too.
//
// A STAGED block first copies some whole groups to shared memory, and writes their outputs from there. That keeps
// global accesses wide and aligned when planes are small or rows are odd.
#include "direct/batches.h"
#include "direct/rows.h"
#include "direct/runs.h"

using namespace rc;

using Sums = f32[FILTERS][TILE_H][TILE_W];
using Weight = Choose<STAGED, f32, In>;

// FLIPPED is for data gradients whose groups have one channel here, which leaves just the taps to reverse.
constexpr int kTapStep = FLIPPED ? -1 : 1;

RC_DEVICE void add_band(const Shape& shape, const In* plane, int top, int left, const Weight* w, Sums& sums) {
  RowWords rows[kWindowH];
  const In* corner = plane + (top * shape.in_w + left - kLead);
  RC_UNROLL for (int row = 0; row < kWindowH; ++row) {
    const int down = row * row_step(shape);
    load_row<STAGED>(shape, corner + down * shape.in_w, left - kLead, within(top + down, shape.in_h), rows[row]);
  }
  const int filter_length = shape.c * shape.filter_d * shape.filter_h * filter_width(shape);
  f32 weights[FILTERS][BAND_H * FILTER_W];
  RC_UNROLL for (int filter = 0; filter < FILTERS; ++filter) {
    RC_UNROLL for (int tap = 0; tap < BAND_H * FILTER_W; ++tap) {
      weights[filter][tap] = to_float((w + filter * filter_length)[kTapStep * tap]);
    }
  }
  RC_UNROLL for (int row = 0; row < kWindowH; ++row) {
    f32 values[kWindowW];
    RC_UNROLL for (int column = 0; column < kWindowW; ++column) {
      if (!is_padding(column)) {
        values[column] = element_of<In>(rows[row][(kLead + column) / LOAD], (kLead + column) % LOAD);
      }
    }
    RC_UNROLL for (int tap = 0; tap < BAND_H * FILTER_W; ++tap) {
      const int fed = fed_row(row, tap / FILTER_W);
      if (fed < 0) continue;
      RC_UNROLL for (int output = 0; output < TILE_W; ++output) {
        const int column = window_column(output, tap % FILTER_W);
        if (is_padding(column)) continue;
        RC_UNROLL for (int filter = 0; filter < FILTERS; ++filter) {
          sums[filter][fed][output] = multiply_add(values[column], weights[filter][tap], sums[filter][fed][output]);
        }
      }
    }
  }
}

template <int N> RC_DEVICE void store(Out* target, const u32* results, bool wanted) {
  const Packed<Out, N> packed(results);
  if constexpr (!STAGED) packed.store_global(target, wanted);
  else if (wanted) packed.store_shared(target);
}

// `corner` is the tile's first output, and `rows` and `columns` are left in the plane from there.
RC_DEVICE void store_tile(const Shape& shape, const Epilogue& epilogue, const Sums& sums, int channel, Out* corner,
                          int rows, int columns) {
  u32 results[FILTERS][TILE_H * TILE_W];
  RC_UNROLL for (int filter = 0; filter < FILTERS; ++filter) {
    RC_UNROLL for (int i = 0; i < TILE_H * TILE_W; ++i) {
      results[filter][i] = plain_result(sums[filter][i / TILE_W][i % TILE_W]);
    }
  }
  if (!epilogue.plain) {
    RC_UNROLL for (int filter = 0; filter < FILTERS; ++filter) {
      const Affine affine = affine_of(epilogue, channel + filter);
      RC_UNROLL for (int i = 0; i < TILE_H * TILE_W; ++i) {
        results[filter][i] = result_of(epilogue, sums[filter][i / TILE_W][i % TILE_W], channel + filter, affine);
      }
    }
  }
  const int volume = shape.out_d * shape.out_h * shape.out_w;
  RC_UNROLL for (int row = 0; row < TILE_H; ++row) {
    RC_UNROLL for (int column = 0; column < TILE_W; column += STORE) {
      const bool wanted = row < rows && column < columns;
      const int pixel = row * shape.out_w + column, slot = row * TILE_W + column;
      if constexpr (CHANNELS_LAST) {
        u32 run[STORE * FILTERS];
        RC_UNROLL for (int i = 0; i < STORE * FILTERS; ++i) run[i] = results[i % FILTERS][slot + i / FILTERS];
        store<STORE * FILTERS>(corner + pixel * FILTERS, run, wanted);
      } else {
        RC_UNROLL for (int filter = 0; filter < FILTERS; ++filter) {
          store<STORE>(corner + (filter * volume + pixel), results[filter] + slot, wanted);
        }
      }
    }
  }
}

// An image is one group of one sample. `x` and `y` start at `first_image`, and so do the weights if they are staged.
RC_DEVICE void compute_item(const Shape& shape, const PlanesTiling& tiling, const Epilogue& epilogue, const In* x,
                            const Weight* w, Out* y, u32 first_image, u32 item) {
  using Offset = Choose<STAGED, int, i64>;
  const int column = split(item, tiling.tiles_w) * TILE_W;
  const int row = split(item, tiling.tiles_h) * TILE_H;
  const int depth = split(item, tiling.out_d);
  const int filter = split(item, tiling.filter_sets) * FILTERS;
  u32 sample = first_image + item;
  const int group = split(sample, tiling.groups);

  const int plane = shape.in_h * shape.in_w, slice_taps = shape.filter_h * filter_width(shape);
  x += Offset(item) * (shape.c * shape.in_d * plane);
  w += ((STAGED ? item : group) * shape.k + filter + FLIPPED) * (shape.c * shape.filter_d * slice_taps) - FLIPPED;
  Sums sums = {};
  RC_ROLLED for (int channel = 0; channel < shape.c; ++channel) {
    RC_ROLLED for (int slice = 0; slice < shape.filter_d; ++slice, w += kTapStep * slice_taps) {
      const int in_depth = depth * shape.stride_d + slice * shape.dilation_d - shape.pad_d;
      if (!within(in_depth, shape.in_d)) continue;
      RC_ROLLED for (int band = 0; band < shape.filter_h; band += BAND_H) {
#pragma unroll 4
        for (int tap = 0; tap < filter_width(shape); tap += FILTER_W) {
          add_band(shape, x + (channel * shape.in_d + in_depth) * plane, window_top(shape, row, band),
                   window_left(shape, column, tap), w + kTapStep * (band * filter_width(shape) + tap), sums);
        }
      }
    }
  }
  const int volume = shape.out_d * shape.out_h * shape.out_w;
  const int pixel = (depth * shape.out_h + row) * shape.out_w + column;
  y += Offset(item) * (shape.k * volume) + (CHANNELS_LAST ? pixel * FILTERS : filter * volume + pixel);
  store_tile(shape, epilogue, sums, group * shape.k + filter, y, shape.out_h - row, shape.out_w - column);
}

RC_KERNEL(THREADS, MIN_BLOCKS)
direct_planes(const In* x, const In* w, Out* y, Epilogue epilogue, u32 images, Shape shape, PlanesTiling tiling) {
  FIX_SIZES
  await_earlier_work();
  const u32 image_items = tiling.tiles_w.value * tiling.tiles_h.value * tiling.out_d.value * tiling.filter_sets.value;
#if STAGED
  // 1. Fetch whole groups, and their weights as fp32.
  const u32 first_image = block_x() * tiling.block_groups;
  const int count = lesser<u32>(images - first_image, tiling.block_groups);
  const int inputs = shape.c * shape.in_d * shape.in_h * shape.in_w;
  const int outputs = shape.k * shape.out_d * shape.out_h * shape.out_w;
  x += i64(first_image) * inputs;
  y += i64(first_image) * outputs;

  const int input_at = tiling.input_at + misalignment(x);
  fetch_run(input_at, x, count * inputs, thread_index(), THREADS);
  const auto load = [&](u32 image) {
    const int weight = split(image, tiling.group_weights);
    image += first_image;
    return load_element(w + (split(image, tiling.groups) * tiling.group_weights.value + weight));
  };
  const auto keep = [](u32 index, u32 word) { shared_at<f32>(index * sizeof(f32)) = element_of<In>(&word, 0); };
  in_batches<4>(thread_index(), count * tiling.group_weights.value, THREADS, load, keep);
  await_chunks();

  // 2. Sum from shared memory into shared memory.
  const int output_at = tiling.output_at + misalignment(y);
  RC_ROLLED for (u32 item = thread_index(); item < count * image_items; item += THREADS) {
    compute_item(shape, tiling, epilogue, &shared_at<In>(input_at), &shared_at<f32>(0), &shared_at<Out>(output_at),
                 first_image, item);
  }

  // 3. Write the outputs as one run.
  sync_block();
  store_run(y, output_at, count * outputs, thread_index(), THREADS);
#else
  const u32 item = block_x() * THREADS + thread_index();
  if (item < images * image_items) compute_item(shape, tiling, epilogue, x, w, y, 0, item);
#endif
}

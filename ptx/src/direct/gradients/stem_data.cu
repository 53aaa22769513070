// The data gradient of a strided layer with at most eight input channels, such as a network's first, by mma.
// Its rows are 16 strides of x, its columns x's channels, and it sums over the filters.
#include "direct/batches.h"
#include "direct/gradients/phases.h"
#include "direct/product.h"

using namespace rc;

constexpr int kRows = 16, kRowTiles = 2;
constexpr int kTaskStrides = kRowTiles * kRows;
constexpr int kStepBytes = 2 * kChunk;

using Sums = Accumulator[kSetPhases][kRowTiles];

// Weights lie as [tap][channel], in rows of all the filters that are like the pixels of y's box.
RC_DEVICE void keep_weights(const Shape& shape, const PhasesTiling& tiling, const In* w) {
  const u32 filter_weights = shape.c * tiling.taps.value;
  const auto load = [&](u32 index) { return load_element(w + index, index < shape.k * filter_weights); };
  const auto keep = [&](u32 filter, u32 word) {
    const int fastest = split(filter, CHANNELS_LAST ? tiling.channels : tiling.taps);
    const int next = split(filter, CHANNELS_LAST ? tiling.taps : tiling.channels);
    const int row = CHANNELS_LAST ? next * shape.c + fastest : fastest * shape.c + next;
    shared_at<u16>(tiling.weights_at + row * tiling.y.pitch + filter * sizeof(In)) = word;
  };
  in_batches<16>(thread_index(), tiling.y.chunks.value * kChunkChannels * filter_weights, kThreads, load, keep);
}

RC_DEVICE void add_reach(const Shape& shape, const PhasesTiling& tiling, int set, const int (&rows)[kRowTiles],
                         Sums& sums) {
  // Columns past the last channel repeat it, and are dropped.
  const int lane = lane_index(), tap_bytes = shape.c * tiling.y.pitch;
  const int weights = tiling.weights_at + lesser(lane % 8, shape.c - 1) * tiling.y.pitch + lane / 8 % 2 * kChunk;
  RC_ROLLED for (int pixel = 0; pixel < tiling.reach; ++pixel) {
    const Reached reached = shared_at<Reached>(reached_at(tiling, set, pixel));
    if ((reached.taps[0] & reached.taps[1] & reached.taps[2] & reached.taps[3]) == kNoTap) continue;
#pragma unroll 2
    for (int step = 0; step < tiling.y.chunks.value * kChunk; step += kStepBytes) {
      Operand y[kRowTiles][4];
      RC_UNROLL for (int tile = 0; tile < kRowTiles; ++tile) {
        u32 words[4];
        ldmatrix<4, false>(words, rows[tile] + reached.offset + step);
        RC_UNROLL for (int i = 0; i < 4; ++i) y[tile][i] = Operand::of(words[i]);
      }
      RC_UNROLL for (int phase = 0; phase < kSetPhases; ++phase) {
        if (reached.taps[phase] == kNoTap) continue;
        u32 words[2];
        ldmatrix<2, false>(words, weights + reached.taps[phase] * tap_bytes + step);
        const Operand w[] = {Operand::of(words[0]), Operand::of(words[1])};
        RC_UNROLL for (int tile = 0; tile < kRowTiles; ++tile) sums[phase][tile].add(y[tile], w);
      }
    }
  }
}

RC_DEVICE void store_task(const Shape& shape, const PhasesTiling& tiling, const Epilogue& epilogue,
                          const Corner& corner, int set, int first_stride, const Sums& sums, Out* x) {
  const int plane = shape.in_d * shape.in_h * shape.in_w, channel = lane_index() % kQuad * 2;
  const Affine affines[] = {affine_of(epilogue, lesser(channel, shape.c - 1)),
                            affine_of(epilogue, lesser(channel + 1, shape.c - 1))};
  RC_UNROLL for (int row = 0; row < 2 * kRowTiles; ++row) {
    const int stride = first_stride + row * (kRows / 2) + lane_index() / kQuad;
    RC_UNROLL for (int phase = 0; phase < kSetPhases; ++phase) {
      const int pixel = pixel_of(shape, tiling, corner, stride, set * kSetPhases + phase);
      RC_UNROLL for (int i = 0; i < 2; ++i) {
        const u32 result = result_of(epilogue, sums[phase][row / 2].sum(row % 2 * 2 + i), channel + i, affines[i]);
        const int at = CHANNELS_LAST ? pixel * shape.c + channel + i : (channel + i) * plane + pixel;
        Packed<Out, 1>(&result).store_global(x + at, pixel >= 0 && channel + i < shape.c);
      }
    }
  }
}

RC_KERNEL(kThreads, MIN_BLOCKS)
direct_stem_data(Out* x, const In* w, const In* y, Epilogue epilogue, u32 tiles, Shape shape, PhasesTiling tiling) {
  // 1. Keep all the weights and the table of taps.
  fill_reach(shape, tiling);
  await_earlier_work();
  keep_weights(shape, tiling, w);

  // 2. In each tile, a warp's task is some strides and a set of phases.
  for_each_box(shape, tiling, y, {}, block_x(), tiles, [&](const Corner& corner, int stage) {
    const int strides = tiling.tiles.height * tiling.tiles.width.value;
    const u32 tasks = (strides + kTaskStrides - 1) / kTaskStrides * tiling.phase_sets.value;
    Out* sample = x + i64(corner.sample) * (shape.in_d * shape.in_h * shape.in_w * shape.c);
    RC_ROLLED for (u32 task = warp_index(); task < tasks; task += kWarps) {
      u32 share = task;
      const int set = split(share, tiling.phase_sets), first_stride = share * kTaskStrides;
      int rows[kRowTiles];
      RC_UNROLL for (int tile = 0; tile < kRowTiles; ++tile) {
        const int stride = lesser(first_stride + tile * kRows + lane_index() % kRows, strides - 1);
        rows[tile] = stage + stride_in_box(tiling, stride) + lane_index() / kRows * kChunk;
      }
      Sums sums;
      add_reach(shape, tiling, set, rows, sums);
      store_task(shape, tiling, epilogue, corner, set, first_stride, sums, sample);
    }
  });
}

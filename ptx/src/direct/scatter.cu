// Convolution with few output channels, in one or two dimensions. The taps go into the product's columns instead of
// its reduction: each input pixel is read once, straight into fragments, and multiplied by every tap of every filter.
// Those partial sums go to shared memory, where each output adds up its own.
#include "direct/weights.h"
#include "direct/words.h"

using namespace rc;

constexpr int kWarps = THREADS / kWarpSize;
constexpr int kChunkLength = kChunk / sizeof(In), kWordLength = 4 / sizeof(In);

// A lane loads chunks: of a pixel's channels, which serve two steps, or of a channel's pixels.
constexpr int kLanePixels = CHANNELS_LAST ? 4 : kChunkLength;
constexpr int kLoadSteps = CHANNELS_LAST ? 2 : 1;
constexpr int kLoadChannels = kLoadSteps * kStepBytes / sizeof(In);
constexpr int kUnit = 8 * kLanePixels;  // a warp's pixels

using Sums = Accumulator[kLanePixels / 2][CHANNEL_TILES];
using Partial = Sum<In>;

// The first channel in one of a lane's two registers of a step.
RC_DEVICE int channel_at(int step, int half) {
  const int quad_lane = lane_index() % kQuad;
  if constexpr (CHANNELS_LAST)
    return step / 2 * kLoadChannels + quad_lane * kChunkLength + (step % 2 * 2 + half) * kWordLength;
  else return step * kLoadChannels + (half * kQuad + quad_lane) * kWordLength;
}

RC_DEVICE int pixel_in_unit(int slot) {
  return CHANNELS_LAST ? slot * 8 + lane_index() / kQuad : lane_index() / kQuad * kLanePixels + slot;
}

// Column k * taps + tap holds that tap of filter k.
RC_DEVICE void keep_weights(const Shape& shape, const ScatterTiling& tiling, const In* w) {
#pragma unroll 2
  for (int step = warp_index(); step < tiling.loads * kLoadSteps; step += kWarps) {
    StepWords words;
    RC_UNROLL for (int word = 0; word < 2 * CHANNEL_TILES; ++word) {
      const int column = word / 2 * 8 + lane_index() / kQuad, channel = channel_at(step, word % 2);
      u32 filter = column;
      const int tap = split(filter, tiling.taps);
      if constexpr (CHANNELS_LAST) {
        load_global(words.at + word, w + (column * shape.c + channel), 4, filter < shape.k && channel < shape.c);
      } else {
        RC_UNROLL for (int i = 0; i < kWordLength; ++i) {
          u32 weight;
          const In* source = w + ((filter * shape.c + channel + i) * tiling.taps.value + tap);
          load_global(&weight, source, sizeof(In), filter < shape.k && channel + i < shape.c);
          words.at[word] |= weight << 8 * i * sizeof(In);
        }
      }
    }
    keep_step(step, words);
  }
}

// A lane's pixels of the input: offsets into the sample, negative in the padding.
using Sources = int[CHANNELS_LAST ? kLanePixels : 1];
using Chunks = u32[CHANNELS_LAST ? kLanePixels : 2 * kWordLength][4];

RC_DEVICE void load_chunks(const Shape& shape, const In* image, const Sources& sources, int load, Chunks& chunks) {
  RC_UNROLL for (int i = 0; i < sizeof(Chunks) / kChunk; ++i) {
    const int source = sources[CHANNELS_LAST ? i : 0];
    const int channel = CHANNELS_LAST ? channel_at(2 * load, 0) : channel_at(load, i / kWordLength) + i % kWordLength;
    const In* chunk = image + (source + channel * (CHANNELS_LAST ? 1 : shape.in_h * shape.in_w));
    load_global(chunks[i], chunk, kChunk, source >= 0 && channel < shape.c);
  }
}

RC_DEVICE void multiply_chunks(const Chunks& chunks, int load, Sums& sums) {
  RC_UNROLL for (int step = 0; step < kLoadSteps; ++step) {
    Operand pixels[kLanePixels / 2][4];
    RC_UNROLL for (int slot = 0; slot < kLanePixels; ++slot) {
      RC_UNROLL for (int half = 0; half < 2; ++half) {
        u32 word;
        if constexpr (CHANNELS_LAST) word = chunks[slot][2 * step + half];
        else if constexpr (kWordLength == 1) word = chunks[half][slot];
        else
          word = permute_bytes(chunks[2 * half][slot / 2], chunks[2 * half + 1][slot / 2],
                               slot % 2 ? kHighHalves : kLowHalves);
        pixels[slot / 2][2 * half + slot % 2] = Operand::of(word);
      }
    }
    multiply_step(load * kLoadSteps + step, pixels, sums);
  }
}

RC_DEVICE void keep_partials(const Shape& shape, const ScatterTiling& tiling, const Sums& sums, int unit) {
  constexpr int kRun = CHANNELS_LAST ? 1 : 4;
  RC_UNROLL for (int slot = 0; slot < 2 * CHANNEL_TILES; ++slot) {
    const int column = slot / 2 * 8 + lane_index() % kQuad * 2 + slot % 2;
    if (column >= shape.k * tiling.taps.value) continue;
    RC_UNROLL for (int first = 0; first < kLanePixels; first += kRun) {
      Pack<Partial, kRun> run;
      RC_UNROLL for (int i = 0; i < kRun; ++i) run.at[i] = sum_at(sums, first + i, slot);
      const int pixel = unit + pixel_in_unit(first);
      shared_at<Pack<Partial, kRun>>(tiling.partials_at + column * tiling.column_pitch + pixel * sizeof(Partial)) = run;
    }
  }
}

RC_DEVICE void add_partials(const Shape& shape, const ScatterTiling& tiling, const Epilogue& epilogue, Out* image,
                            int top, int left) {
  const int row_pitch = tiling.patch_w.value * sizeof(Partial);
  RC_ROLLED for (u32 index = thread_index(); index < shape.k * tiling.tile_h.value * tiling.tile_w.value;
                 index += THREADS) {
    u32 filter = index;
    const int column = split(filter, tiling.tile_w), row = split(filter, tiling.tile_h);
    int at = tiling.partials_at + filter * tiling.taps.value * tiling.column_pitch + row * shape.stride_h * row_pitch +
             (column * shape.stride_w + tiling.lead) * sizeof(Partial);
    Partial sum = 0;
    for (int tap_h = 0; tap_h < shape.filter_h; ++tap_h, at += shape.dilation_h * row_pitch) {
      for (int tap_w = 0; tap_w < shape.filter_w; ++tap_w, at += tiling.column_pitch) {
        sum += shared_at<Partial>(at + tap_w * shape.dilation_w * sizeof(Partial));
      }
    }
    const u32 result =
        epilogue.plain ? plain_result(sum) : result_of(epilogue, sum, filter, affine_of(epilogue, filter));
    const int pixel = (top + row) * shape.out_w + left + column;
    Out* target = image + (CHANNELS_LAST ? pixel * shape.k + filter : filter * shape.out_h * shape.out_w + pixel);
    Packed<Out, 1>(&result).store_global(target, top + row < shape.out_h && left + column < shape.out_w);
  }
}

RC_KERNEL(THREADS, MIN_BLOCKS)
direct_scatter(const In* x, const In* w, Out* y, Epilogue epilogue, u32 tiles, Shape shape, ScatterTiling tiling) {
  FIX_SIZES
  await_earlier_work();
  keep_weights(shape, tiling, w);
  RC_ROLLED for (u32 tile = block_x(); tile < tiles; tile += gridDim.x) {
    u32 sample = tile;
    const int left = split(sample, tiling.tiles_w) * tiling.tile_w.value;
    const int top = split(sample, tiling.tiles_h) * tiling.tile_h.value;
    const In* image = x + i64(sample) * (shape.c * shape.in_h * shape.in_w);

    // 1. Multiply each pixel of the patch by every tap, and keep those partial sums.
    sync_block();
    RC_ROLLED for (int unit = warp_index() * kUnit; unit < tiling.patch_pixels; unit += kWarps * kUnit) {
      Sources sources;
      RC_UNROLL for (int slot = 0; slot < sizeof(Sources) / sizeof(int); ++slot) {
        const int pixel = unit + pixel_in_unit(slot);
        u32 in_patch = pixel;
        const int column = left * shape.stride_w - shape.pad_w - tiling.lead + split(in_patch, tiling.patch_w);
        const int row = top * shape.stride_h - shape.pad_h + in_patch;
        const bool inside = pixel < tiling.patch_pixels && within(row, shape.in_h) && within(column, shape.in_w);
        sources[slot] = inside ? (row * shape.in_w + column) * (CHANNELS_LAST ? shape.c : 1) : -1;
      }
      Sums sums;
      RC_ROLLED for (int first = 0; first < tiling.loads; first += LOADS_AT_ONCE) {
        Chunks chunks[LOADS_AT_ONCE];
        RC_UNROLL for (int i = 0; i < LOADS_AT_ONCE; ++i) load_chunks(shape, image, sources, first + i, chunks[i]);
        RC_UNROLL for (int i = 0; i < LOADS_AT_ONCE; ++i) multiply_chunks(chunks[i], first + i, sums);
      }
      keep_partials(shape, tiling, sums, unit);
    }

    // 2. Each output adds up its own.
    sync_block();
    add_partials(shape, tiling, epilogue, y + i64(sample) * (shape.k * shape.out_h * shape.out_w), top, left);
  }
}

// The data gradient of a strided layer with groups of GROUP channels in and out, by multiply-adds; depthwise when that
// is 1, and then each channel of x may have MULTIPLIER filters. A thread takes a chunk of y's channels at one stride.
#include "direct/batches.h"
#include "direct/gradients/phases.h"

using namespace rc;

using Weights = Pack<f32, kChunkChannels / 2>;
using Sums = f32[kSetPhases][kChunkChannels];

constexpr int kOwnChannels = kChunkChannels / MULTIPLIER;  // of x
constexpr int kRunChannels = kChunk / sizeof(Out) < kOwnChannels ? kChunk / sizeof(Out) : kOwnChannels;

static_assert(kChunkChannels % (GROUP * MULTIPLIER) == 0, "a thread needs all the filters of its channels");
static_assert(GROUP == 1 || MULTIPLIER == 1, "the weights are kept for square groups");

// Weights lie as [tap][turn][half of a chunk][chunk], so that neighbouring threads read neighbouring bytes. In each
// turn, a channel meets the filter of its group that is `channel ^ turn`.
RC_DEVICE int weights_at(const PhasesTiling& tiling, int tap, int turn, int half, int chunk) {
  return tiling.weights_at + (((tap * GROUP + turn) * 2 + half) * tiling.y.chunks.value + chunk) * sizeof(Weights);
}

RC_DEVICE void keep_weights(const PhasesTiling& tiling, const In* w, int first_channel) {
  const u32 filter_weights = GROUP * tiling.taps.value;
  const u32 present = (tiling.y.channels - first_channel) * filter_weights;
  const auto load = [&](u32 index) {
    return load_element(w + first_channel * filter_weights + index, index < present);
  };
  const auto keep = [&](u32 index, u32 word) {
    u32 filter = CHANNELS_LAST ? index / GROUP : index;
    const u32 tap = split(filter, tiling.taps), own = (CHANNELS_LAST ? index : filter) % GROUP;
    if (!CHANNELS_LAST) filter /= GROUP;
    const u32 channel = filter / GROUP * GROUP + own;
    const int place = weights_at(tiling, tap, filter ^ channel, channel / 4 % 2, channel / kChunkChannels);
    shared_at<f32>(place + channel % 4 * sizeof(f32)) = element_of<In>(&word, 0);
  };
  in_batches<8>(thread_index(), tiling.y.chunks.value * kChunkChannels * filter_weights, kThreads, load, keep);
}

RC_DEVICE void add_reach(const PhasesTiling& tiling, int set, int chunk, int first_pixel, Sums& sums) {
  RC_ROLLED for (int pixel = 0; pixel < tiling.reach; ++pixel) {
    const Reached reached = shared_at<Reached>(reached_at(tiling, set, pixel));
    const Chunk y = shared_at<Chunk>(first_pixel + reached.offset + chunk * kChunk);
    f32 values[kChunkChannels];
    RC_UNROLL for (int i = 0; i < kChunkChannels; ++i) values[i] = element_of<In>(y.at, i);
    RC_UNROLL for (int phase = 0; phase < kSetPhases; ++phase) {
      if (reached.taps[phase] == kNoTap) continue;
      RC_UNROLL for (int part = 0; part < 2 * GROUP; ++part) {
        const int turn = part / 2, first = part % 2 * 4;
        const Weights weights = shared_at<Weights>(weights_at(tiling, reached.taps[phase], turn, part % 2, chunk));
        RC_UNROLL for (int i = first; i < first + 4; ++i) {
          sums[phase][i] = multiply_add(values[i ^ turn], weights.at[i - first], sums[phase][i]);
        }
      }
    }
  }
}

// Leaves the sums of x's channels first.
RC_DEVICE void join_filters(Sums& sums) {
  RC_UNROLL for (int phase = 0; phase < kSetPhases; ++phase) {
    RC_UNROLL for (int i = 0; i < kChunkChannels; ++i) {
      f32& own = sums[phase][i / MULTIPLIER];
      own = i % MULTIPLIER ? own + sums[phase][i] : sums[phase][i];
    }
  }
}

// `pixels` are those of the set's phases, and `x` their sample.
RC_DEVICE void store_set(const Shape& shape, const Staging& y, const Epilogue& epilogue, const Sums& sums,
                         const int (&pixels)[kSetPhases], int channel, Out* x) {
  const int x_channels = y.channels / MULTIPLIER;
  u32 results[kSetPhases][kOwnChannels];
  RC_UNROLL for (int i = 0; i < kOwnChannels; ++i) {
    RC_UNROLL for (int phase = 0; phase < kSetPhases; ++phase) results[phase][i] = plain_result(sums[phase][i]);
  }
  if (!epilogue.plain) {
    RC_UNROLL for (int i = 0; i < kOwnChannels; ++i) {
      const int own = lesser(channel + i, x_channels - 1);
      const Affine affine = affine_of(epilogue, own);
      RC_UNROLL for (int phase = 0; phase < kSetPhases; ++phase) {
        results[phase][i] = result_of(epilogue, sums[phase][i], own, affine);
      }
    }
  }

  const int plane = shape.in_d * shape.in_h * shape.in_w, channels = x_channels - channel;
  if (CHANNELS_LAST && y.loads == kWholeChunks) {
    RC_UNROLL for (int phase = 0; phase < kSetPhases; ++phase) {
      RC_UNROLL for (int i = 0; i < kOwnChannels; i += kRunChannels) {
        Packed<Out, kRunChannels>(&results[phase][i])
            .store_global(x + pixels[phase] * x_channels + channel + i, pixels[phase] >= 0 && channels > 0);
      }
    }
  } else if (!CHANNELS_LAST && shape.stride_w % 2 == 0 && shape.in_w % 2 == 0) {
    RC_UNROLL for (int phase = 0; phase < kSetPhases; phase += 2) {
      RC_UNROLL for (int i = 0; i < kOwnChannels; ++i) {
        const u32 pair[] = {results[phase][i], results[phase + 1][i]};
        Packed<Out, 2>(pair).store_global(x + (channel + i) * plane + pixels[phase],
                                          pixels[phase] >= 0 && i < channels);
      }
    }
  } else {
    RC_UNROLL for (int phase = 0; phase < kSetPhases; ++phase) {
      RC_UNROLL for (int i = 0; i < kOwnChannels; ++i) {
        const int at = CHANNELS_LAST ? pixels[phase] * x_channels + channel + i : (channel + i) * plane + pixels[phase];
        Packed<Out, 1>(&results[phase][i]).store_global(x + at, pixels[phase] >= 0 && i < channels);
      }
    }
  }
}

RC_KERNEL(kThreads, MIN_BLOCKS)
direct_depthwise_data(Out* x, const In* w, const In* y, Epilogue epilogue, u32 tiles, Shape shape,
                      PhasesTiling tiling) {
  // 1. Keep the slab's weights and the table of taps.
  u32 first_tile = block_x();
  const Slab slab = {0, int(split(first_tile, tiling.slabs) * tiling.y.chunks.value)};
  fill_reach(shape, tiling);
  await_earlier_work();
  keep_weights(tiling, w, slab.first_chunk * kChunkChannels);

  // 2. In each tile, neighbouring threads write neighbouring bytes.
  for_each_box(shape, tiling, y, slab, first_tile, tiles, [&](const Corner& corner, int stage) {
    const u32 strides = tiling.tiles.height * tiling.tiles.width.value;
    Out* sample = x + i64(corner.sample) * (shape.in_d * shape.in_h * shape.in_w * (tiling.y.channels / MULTIPLIER));
    RC_ROLLED for (u32 task = thread_index(); task < strides * tiling.y.chunks.value; task += kThreads) {
      u32 stride = task, chunk;
      if (CHANNELS_LAST) {
        chunk = split(stride, tiling.y.chunks);
      } else {
        u32 row = task;
        const int column = split(row, tiling.tiles.width);
        chunk = split(row, tiling.y.chunks);
        stride = row * tiling.tiles.width.value + column;
      }
      RC_ROLLED for (int set = 0; set < tiling.phase_sets.value; ++set) {
        Sums sums = {};
        add_reach(tiling, set, chunk, stage + stride_in_box(tiling, stride), sums);
        join_filters(sums);
        int pixels[kSetPhases];
        RC_UNROLL for (int i = 0; i < kSetPhases; ++i) {
          pixels[i] = pixel_of(shape, tiling, corner, stride, set * kSetPhases + i);
        }
        store_set(shape, tiling.y, epilogue, sums, pixels, (slab.first_chunk + chunk) * kOwnChannels, sample);
      }
    }
  });
}

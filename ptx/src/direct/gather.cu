// Convolution with few input channels, as a matrix product of output pixels by filters over all taps and channels.
// A persistent block keeps its weights in shared memory, fetches the next tile's patch while it works on this one,
// and gathers the pixels' fragments straight from the patch.
//
// PIXEL_TILES x CHANNEL_TILES matrix tiles of 16 x 8 make up a warp's unit of work. Results go from registers to
// memory in wide stores where the output's alignment allows, and through shared memory (STAGED) where it does not.
#include "direct/taps.h"

using namespace rc;

constexpr int kWarps = THREADS / kWarpSize;
constexpr int kLanePixels = 2 * PIXEL_TILES;
constexpr int kUnit = 16 * PIXEL_TILES;  // a warp's pixels
constexpr int kPass = kUnit * kWarps;    // a block's

// With direct channels-first stores, a lane gets this many pixels in a row. More would make the gathers conflict.
constexpr int kPixelRun = !CHANNELS_LAST && !STAGED ? lesser(kLanePixels, 4) : 1;

// STAGED is how many channels go to shared memory in one store: 2 if they are last and even in number, else 1.
constexpr int kStagedRun = greater(STAGED, 1);

using Results = u32[kLanePixels][2 * CHANNEL_TILES];

RC_DEVICE int pixel_in_unit(int slot) {
  return slot / kPixelRun * (8 * kPixelRun) + lane_index() / kQuad * kPixelRun + slot % kPixelRun;
}

RC_DEVICE int channel_of(int slot) { return channel_in_slab(slot / 2, lane_index() % kQuad * 2 + slot % 2); }

using Entries = Pack<u32, kLanePieces>;

RC_DEVICE Entries entries_of(const GatherTiling& tiling, int step) {
  return shared_at<Entries>(tiling.taps_at + (step * kQuad + lane_index() % kQuad) * sizeof(Entries));
}

RC_DEVICE void add_step(const Entries& entries, const int (&windows)[kLanePixels], int step,
                        Accumulator (&sums)[PIXEL_TILES][CHANNEL_TILES]) {
  Operand pixels[PIXEL_TILES][4];
  RC_UNROLL for (int slot = 0; slot < kLanePixels; ++slot) {
    RC_UNROLL for (int half = 0; half < 2; ++half) {
      pixels[slot / 2][2 * half + slot % 2] = Operand::of(gather(windows[slot], entries.at + half * kParts));
    }
  }
  multiply_step(step, pixels, sums);
}

RC_DEVICE void compute(const GatherTiling& tiling, const Epilogue& epilogue, const int (&windows)[kLanePixels],
                       int slab, int first_filter, int channels, Results& results) {
  Accumulator sums[PIXEL_TILES][CHANNEL_TILES];
  Entries next = entries_of(tiling, 0);
#pragma unroll UNROLL_STEPS
  for (int step = 0; step < tiling.steps; ++step) {
    const Entries entries = next;
    next = entries_of(tiling, lesser(step + 1, tiling.steps - 1));
    add_step(entries, windows, slab * tiling.steps + step, sums);
  }

  if (epilogue.plain) {
    RC_UNROLL for (int channel = 0; channel < 2 * CHANNEL_TILES; ++channel) {
      RC_UNROLL for (int pixel = 0; pixel < kLanePixels; ++pixel) {
        results[pixel][channel] = plain_result(sum_at(sums, pixel, channel));
      }
    }
    return;
  }
  RC_UNROLL for (int channel = 0; channel < 2 * CHANNEL_TILES; ++channel) {
    const int in_block = slab * kSlab + channel_of(channel), filter = first_filter + lesser(in_block, channels - 1);
    const Affine affine = shared_at<Affine>(tiling.affine_at + in_block * sizeof(Affine));
    RC_UNROLL for (int pixel = 0; pixel < kLanePixels; ++pixel) {
      results[pixel][channel] = result_of(epilogue, sum_at(sums, pixel, channel), filter, affine);
    }
  }
}

// A corner of the output, and how many pixels and channels from there on are to be written.
struct Destination {
  Out* corner;
  int pitch;  // between pixels when channels are last, else between channels
  int pixels;
  int channels;
};

RC_DEVICE void store_direct(const Destination& to, const Results& results) {
  if constexpr (CHANNELS_LAST) {
    RC_UNROLL for (int slot = 0; slot < kLanePixels; ++slot) {
      const int pixel = pixel_in_unit(slot);
      Out* row = to.corner + pixel * to.pitch;
      RC_UNROLL for (int first = 0; first < 2 * CHANNEL_TILES; first += kLaneChannels) {
        const int channel = channel_of(first);
        Packed<Out, kLaneChannels>(results[slot] + first)
            .store_global(row + channel, pixel < to.pixels && channel < to.channels);
      }
    }
  } else {
    RC_UNROLL for (int slot = 0; slot < 2 * CHANNEL_TILES; ++slot) {
      const int channel = channel_of(slot);
      Out* row = to.corner + i64(channel) * to.pitch;
      RC_UNROLL for (int first = 0; first < kLanePixels; first += kPixelRun) {
        const int pixel = pixel_in_unit(first);
        u32 run[kPixelRun];
        RC_UNROLL for (int i = 0; i < kPixelRun; ++i) run[i] = results[first + i][slot];
        Packed<Out, kPixelRun>(run).store_global(row + pixel, pixel < to.pixels && channel < to.channels);
      }
    }
  }
}

// The whole block writes one pass, as runs that are as long as the layout allows.
// Memory takes part of a sector far more slowly than a whole one. So where channels start off a sector's boundary,
// passes overlap by a sector's worth of pixels, and each writes a channel from one boundary to another.
RC_DEVICE void store_staged(const GatherTiling& tiling, const Destination& to, const Results& results,
                            bool opens_sheet) {
  constexpr int kSector = 32;
  const int warp = warp_index();
  const int stage = tiling.stage_at + misalignment(to.corner);
  const int pixel_pitch = CHANNELS_LAST ? tiling.stage_pitch : sizeof(Out);
  const int channel_pitch = CHANNELS_LAST ? sizeof(Out) : tiling.stage_pitch;
  sync_block();
  RC_UNROLL for (int channel = 0; channel < 2 * CHANNEL_TILES; channel += kStagedRun) {
    if (CHANNELS_LAST && channel_of(channel) >= to.channels) continue;
    const int line = stage + channel_of(channel) * channel_pitch + warp * kUnit * pixel_pitch;
    RC_UNROLL for (int pixel = 0; pixel < kLanePixels; ++pixel) {
      Packed<Out, kStagedRun>(&results[pixel][channel])
          .store_shared(&shared_at<Out>(line + pixel_in_unit(pixel) * pixel_pitch));
    }
  }
  sync_block();
  const int pixels = lesser(to.pixels, kPass), channels = lesser(to.channels, kSlab);
  if (CHANNELS_LAST && to.pitch <= kSlab) {
    return store_run(to.corner, stage, pixels * to.pitch, thread_index(), THREADS);
  }
#pragma unroll 2
  for (int run = warp; run < (CHANNELS_LAST ? pixels : channels); run += kWarps) {
    Out* const target = to.corner + i64(run) * to.pitch;
    int begin = 0, end = CHANNELS_LAST ? channels : pixels;
    if (!CHANNELS_LAST && tiling.overlap) {
      const int boundary = (-u32(reinterpret_cast<u64>(target)) % kSector) / sizeof(Out);
      begin = opens_sheet ? 0 : boundary;
      end = lesser(to.pixels, kPass - tiling.overlap + boundary);
    }
    const int source = stage + run * tiling.stage_pitch + begin * sizeof(Out);
    store_run(target + begin, source, greater(end - begin, 0), lane_index(), kWarpSize);
  }
}

RC_KERNEL(THREADS, MIN_BLOCKS)
direct_gather(const In* x, const In* w, Out* y, Epilogue epilogue, u32 tiles, Shape shape, GatherTiling tiling) {
  FIX_SIZES
  await_earlier_work();
  u32 group = block_y();
  const int first_channel = split(group, tiling.group_blocks) * tiling.block_slabs * kSlab;
  const int channels = lesser(shape.k - first_channel, tiling.block_slabs * kSlab);
  const int first_filter = group * shape.k + first_channel;
  const auto fetch = [&](u32 index, int buffer) {
    Patch(shape, tiling, Tile(shape, tiling, index, group), x, buffer).fetch();
  };

  // 1. Start on the first patch, and keep the weights, the taps' offsets and the epilogue's values.
  fetch(block_x(), 0);
  keep_weights(tiling, w + i64(first_filter) * tiling.runs * tiling.run_length, channels);
  build_tap_table(shape, tiling);
  RC_ROLLED for (int channel = thread_index(); channel < tiling.block_slabs * kSlab; channel += THREADS) {
    const Affine affine = affine_of(epilogue, first_filter + lesser(channel, channels - 1));
    shared_at<Affine>(tiling.affine_at + channel * sizeof(Affine)) = affine;
  }

  // 2. For each tile, fetch the next patch, then multiply and store a pass of pixels by each slab of filters.
  const int warp = warp_index();
  const int plane = shape.out_h * shape.out_w, volume = shape.out_d * plane;
  int buffer = 0;
  RC_ROLLED for (u32 index = block_x(); index < tiles; index += gridDim.x, buffer ^= 1) {
    const Tile tile(shape, tiling, index, group);
    const Patch patch(shape, tiling, tile, x, buffer);
    patch.await();
    if (index + gridDim.x < tiles) fetch(index + gridDim.x, buffer ^ 1);

    Out* const image = y + i64(tile.image) * shape.k * volume;
    RC_ROLLED for (int pass = tile.begin; pass < tile.next; pass += kPass - (STAGED ? tiling.overlap : 0)) {
      const int unit = pass + warp * kUnit;
      if (!STAGED && unit >= tile.end) break;
      int windows[kLanePixels];
      RC_UNROLL for (int slot = 0; slot < kLanePixels; ++slot) {
        windows[slot] =
            patch.window(tile, lesser(unit + pixel_in_unit(slot), tile.end - 1)) - tiling.run_lead * sizeof(In);
      }
      RC_ROLLED for (int slab = 0; slab < tiling.block_slabs && slab * kSlab < channels; ++slab) {
        Results results;
        compute(tiling, epilogue, windows, slab, first_filter, channels, results);
        const int first = STAGED ? pass : unit;
        const i64 pixel = tile.depth * plane + first, channel = first_channel + slab * kSlab;
        const Destination to = {image + (CHANNELS_LAST ? pixel * shape.k + channel : channel * volume + pixel),
                                CHANNELS_LAST ? shape.k : volume, tile.end - first, channels - slab * kSlab};
        if constexpr (STAGED) store_staged(tiling, to, results, pass == tile.sheet_begin);
        else store_direct(to, results);
      }
    }
  }
}

// Convolution over a block of about 16 channels, on the matrix units, with no input passing through shared memory.
// The four lanes of a quad share a small tile of pixels. Each loads a quarter of the block's channels, LANE_WORDS words
// a pixel, for the tile's whole window; every tap's fragment is then a choice of registers. Pixels are the
// product's columns, since that operand's two registers are just what one load brings.
//
// A block of channels is all that a dense problem has, or (MIXED) several whole groups under block-diagonal weights.
#include "direct/batches.h"
#include "direct/recount.h"
#include "direct/rows.h"
#include "direct/weights.h"

using namespace rc;

constexpr int kWarps = THREADS / kWarpSize, kQuads = kWarpSize / kQuad;
constexpr int kWordLength = 4 / sizeof(In);
constexpr int kLaneInputs = LANE_WORDS * kWordLength, kInputs = kQuad * kLaneInputs;
constexpr int kLaneFilters = CHANNEL_TILES;
constexpr int kFilterRun = CHANNELS_LAST ? lesser<int>(kLaneFilters, kChunk / sizeof(Out)) : 1;
constexpr int kPixels = TILE_H * TILE_W;
constexpr int kBandWords = BAND_H * FILTER_W * LANE_WORDS, kBandSteps = (kBandWords + 1) / 2;

static_assert(!ANY_FILTER, "a band's taps are unrolled");
static_assert(CHANNEL_TILES % 2 == 0, "a matrix tile has 16 filters");
static_assert(CHANNELS_LAST || kWordLength <= 2, "bytes are not transposed");

using Sums = Accumulator[kPixels][kLaneFilters / 2];

// A lane's filters come in runs that it stores as one, and the quads' runs adjoin.
RC_DEVICE int filter_of(int slot) {
  return (slot / kFilterRun * kQuads + lane_index() / kQuad) * kFilterRun + slot % kFilterRun;
}

// A quad loads one of the warp's eight tiles, but a lane gets the sums of two. They are four apart, so that the
// lanes of one store write neighbouring tiles.
RC_DEVICE int loaded_tile() { return lane_index() / kQuad % 2 * kQuad + lane_index() / kQuad / 2; }
RC_DEVICE int summed_tile(int side) { return side * kQuad + lane_index() % kQuad; }

RC_DEVICE auto sum_of(const Sums& sums, int side, int pixel, int slot) {
  return sums[pixel][slot / 2].sum(slot % 2 * 2 + side);
}

RC_DEVICE int bands(const Shape& shape) { return ONE_BAND ? 1 : shape.filter_d * shape.filter_h / BAND_H; }

// Tiles run along a strip, down a stack of strips, and then across, so that a block's warps share their halo rows.
RC_DEVICE Place place_of(const BlocksTiling& tiling, u32 tile) {
  const int in_strip = split(tile, tiling.strip_tiles), in_stack = split(tile, tiling.stack_strips);
  const int column = (split(tile, tiling.stacks_w) * tiling.strip_tiles.value + in_strip) * TILE_W;
  const int row = (split(tile, tiling.stacks_h) * tiling.stack_strips.value + in_stack) * TILE_H;
  const int depth = split(tile, tiling.out_d);
  return {tile, depth, row, column};
}

// A bit for each row of the window that is not padding.
RC_DEVICE u32 rows_inside(int top, int height) {
  static_assert(kWindowH < 32, "the rows' bits must fit a word");
  const auto below = [](int rows) { return (1u << lesser(greater(rows, 0), kWindowH)) - 1; };
  return below(height - top) & ~below(-top);
}

class Window {
 public:
  RC_DEVICE void load(const Shape& shape, const BlocksTiling& tiling, const In* x, Place at, bool wanted, int block,
                      u32 band) {
    const int channels = shape.groups * shape.c, plane = shape.in_h * shape.in_w;
    const int channel = block * kInputs + lane_index() % kQuad * kLaneInputs;
    const int top = at.row * STRIDE_H + split(band, tiling.slice_bands) * DILATION_H - shape.pad_h;
    const int depth = at.depth * shape.stride_d + band * shape.dilation_d - shape.pad_d;
    const int left = window_left(shape, at.column, 0), corner = depth * plane + top * shape.in_w + left;
    x += i64(at.sample) * (channels * shape.in_d * plane);
    x += CHANNELS_LAST ? corner * channels + channel : channel * shape.in_d * plane + corner - kLead;
    const u32 rows = wanted && within(depth, shape.in_d) ? rows_inside(top, shape.in_h) : 0;
#if CHANNELS_LAST
    RC_UNROLL for (int row = 0; row < kWindowH; ++row) {
      RC_UNROLL for (int column = 0; column < kWindowW; ++column) {
        const u32 present = channel < channels && within(left + column, shape.in_w) ? rows : 0;
        load_global(words[row][column], x + row * shape.in_w * channels + column * channels, 4 * LANE_WORDS,
                    present >> row & 1);
      }
    }
#else
    RC_UNROLL for (int row = 0; row < kWindowH; ++row) {
      RC_UNROLL for (int i = 0; i < kLaneInputs; ++i) {
        const bool is_channel = (kSizesFixed && channels % kInputs == 0) || channel + i < channels;
        const In* line = x + i * shape.in_d * plane + row * shape.in_w;
        load_row<false>(shape, line, left - kLead, is_channel & (rows >> row & 1), words[row][i]);
      }
    }
#endif
  }

  // The lane's channels of one pixel, a word at a time.
  RC_DEVICE u32 word(int row, int column, int index) const {
#if CHANNELS_LAST
    return words[row][column][index];
#else
    const int load = (kLead + column) / LOAD, element = (kLead + column) % LOAD;
    const auto of_channel = [&](int i) { return words[row][index * kWordLength + i][load][element / kWordLength]; };
    if constexpr (kWordLength == 1) return of_channel(0);
    else return permute_bytes(of_channel(0), of_channel(1), element % 2 ? kHighHalves : kLowHalves);
#endif
  }

 private:
#if CHANNELS_LAST
  u32 words[kWindowH][kWindowW][LANE_WORDS];
#else
  RowWords words[kWindowH][kLaneInputs];
#endif
};

// The `teams` warps that share a block of channels keep its weights, from step `first_step` on.
template <int LoadLength>
RC_DEVICE void keep_weights(const Shape& shape, const BlocksTiling& tiling, const In* w, int block, int first_step,
                            int team, int teams) {
  const WeightPitches pitches(shape);
  const In* filters[kLaneFilters];
  int first_channels[kLaneFilters];  // the lane's, within the filter's group
  RC_UNROLL for (int slot = 0; slot < kLaneFilters; ++slot) {
    const int filter = block * kSlab + filter_of(slot);
    u32 group = filter;
    const int in_group = split(group, tiling.group_filters);
    const int own = block * kInputs + lane_index() % kQuad * kLaneInputs - group * shape.c;
    filters[slot] = w + (pitches.of_filter(shape, group, in_group) + own * pitches.channel);
    first_channels[slot] = filter < shape.groups * shape.k ? own : shape.c;
  }
  const auto load = [&](u32 step) {
    const u32 band = ONE_BAND ? 0 : step / kBandSteps;
    StepWords words;
    RC_UNROLL for (int index = 0; index < 2 * kLaneFilters; ++index) {
      const int slot = index / 4 * 2 + index % 2, half = index / 2 % 2;
      const u32 word = (step - band * kBandSteps) * 2 + half;
      const int channel = word % LANE_WORDS * kWordLength;
      const In* source =
          filters[slot] + (int(band * BAND_H * FILTER_W + word / LANE_WORDS) * pitches.tap + channel * pitches.channel);
      RC_UNROLL for (int i = 0; i < kWordLength; i += LoadLength) {
        const bool is_weight =
            (kBandWords % 2 == 0 || word < kBandWords) && within(first_channels[slot] + channel + i, shape.c);
        u32 weights;
        load_global(&weights, source + i * pitches.channel, LoadLength * sizeof(In), is_weight);
        words.at[index] |= weights << 8 * i * sizeof(In);
      }
    }
    return words;
  };
  const auto keep = [&](u32 step, const StepWords& words) { keep_step(first_step + step, words); };
  constexpr int kAtOnce = CHANNELS_LAST || STRIDE_W == 1 ? 3 : 1;  // the first window is in the registers already
  in_batches<kAtOnce>(team, bands(shape) * kBandSteps, teams, load, keep);
}

RC_DEVICE void add_band(const Window& window, int first_step, Sums& sums) {
  RC_UNROLL for (int step = 0; step < kBandSteps; ++step) {
    RC_UNROLL for (int tile = 0; tile < kLaneFilters / 2; ++tile) {
      Operand weights[4];
      read_weights(first_step + step, 4 * tile, weights);
      RC_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
        Operand inputs[2];
        RC_UNROLL for (int half = 0; half < 2; ++half) {
          const int word = 2 * step + half, tap = word / LANE_WORDS;
          const int row = pixel / TILE_W * STRIDE_H + tap / FILTER_W * DILATION_H;
          const int column = window_column(pixel % TILE_W, tap % FILTER_W);
          inputs[half] = Operand::of(word < kBandWords ? window.word(row, column, word % LANE_WORDS) : 0);
        }
        sums[pixel][tile].add(weights, inputs);
      }
    }
  }
}

RC_DEVICE void store_tile(const Shape& shape, const Epilogue& epilogue, const Sums& sums, int side, Out* y, Place at,
                          bool wanted, int block) {
  const int filters = shape.groups * shape.k, volume = shape.out_d * shape.out_h * shape.out_w;
  u32 results[kPixels][kLaneFilters];
  RC_UNROLL for (int slot = 0; slot < kLaneFilters; ++slot) {
    RC_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
      results[pixel][slot] = plain_result(sum_of(sums, side, pixel, slot));
    }
  }
  if (!epilogue.plain) {
    RC_UNROLL for (int slot = 0; slot < kLaneFilters; ++slot) {
      const int filter = lesser(block * kSlab + filter_of(slot), filters - 1);
      const Affine affine = affine_of(epilogue, filter);
      RC_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
        results[pixel][slot] = result_of(epilogue, sum_of(sums, side, pixel, slot), filter, affine);
      }
    }
  }
  constexpr int kRun = CHANNELS_LAST ? kFilterRun : STORE;
  const int corner = (at.depth * shape.out_h + at.row) * shape.out_w + at.column;
  const int pixel_pitch = CHANNELS_LAST ? filters : 1;
  y += i64(at.sample) * (filters * volume);
  RC_UNROLL for (int slot = 0; slot < kLaneFilters; slot += kFilterRun) {
    const int filter = block * kSlab + filter_of(slot);
    const int rows = wanted && filter < filters ? shape.out_h - at.row : 0;
    Out* const first = y + (corner * pixel_pitch + filter * (CHANNELS_LAST ? 1 : volume));
    RC_UNROLL for (int pixel = 0; pixel < kPixels; pixel += CHANNELS_LAST ? 1 : kRun) {
      const int row = pixel / TILE_W, column = pixel % TILE_W;
      u32 run[kRun];
      RC_UNROLL for (int i = 0; i < kRun; ++i) {
        run[i] = CHANNELS_LAST ? results[pixel][slot + i] : results[pixel + i][slot];
      }
      const bool inside = (row < rows) & (at.column + column < shape.out_w);
      Packed<Out, kRun>(run).store_global(first + (row * shape.out_w + column) * pixel_pitch, inside);
    }
  }
}

RC_DEVICE bool holds_nan(const Sums& sums) {
  bool found = false;
  RC_UNROLL for (int i = 0; i < 2 * kPixels * kLaneFilters; ++i) {
    const auto sum = sum_of(sums, i % 2, i / 2 % kPixels, i / 2 / kPixels);
    found |= sum != sum;
  }
  return found;
}

RC_DEVICE void recount_tile(const Shape& shape, const Epilogue& epilogue, const In* x, const In* w, Out* y,
                            Place corner, int block) {
  const int filters = shape.groups * shape.k, volume = shape.out_d * shape.out_h * shape.out_w;
  y += i64(corner.sample) * (filters * volume);
  RC_ROLLED for (int i = 0; i < kPixels * kLaneFilters; ++i) {
    const Place at = {corner.sample, corner.depth, corner.row + i % kPixels / TILE_W, corner.column + i % TILE_W};
    const int filter = block * kSlab + filter_of(i / kPixels);
    const int pixel = (at.depth * shape.out_h + at.row) * shape.out_w + at.column;
    if (filter >= filters || at.row >= shape.out_h || at.column >= shape.out_w) continue;
    const u32 result = recount(shape, epilogue, x, w, at, filter);
    Packed<Out, 1>(&result).store_global(y + (CHANNELS_LAST ? pixel * filters + filter : filter * volume + pixel),
                                         true);
  }
}

RC_KERNEL(THREADS, MIN_BLOCKS)
direct_blocks(const In* x, const In* w, Out* y, Epilogue epilogue, u32 tiles, Shape shape, BlocksTiling tiling) {
  FIX_SIZES
  await_earlier_work();
  // 1. Warps side by side take neighbouring blocks of channels, and then the next tiles.
  u32 team = warp_index(), rest = block_x();
  const int own_block = split(team, tiling.warp_blocks);
  const int block = split(rest, tiling.slabs) * tiling.warp_blocks.value + own_block;
  const int teams = kWarps / tiling.warp_blocks.value, first_step = own_block * bands(shape) * kBandSteps;
  const u32 advance = quotient(gridDim.x, tiling.slabs) * teams * kQuads;

  Window window;
  const auto load = [&](u32 first, int band) {
    const u32 tile = first + loaded_tile();
    window.load(shape, tiling, x, place_of(tiling, tile), tile < tiles, block, band);
  };
  // 2. Keep the weights. Each window is requested early, to arrive while the weights are kept or the last tiles are
  // stored.
  u32 first = (rest * teams + team) * kQuads;
  load(first, 0);
  constexpr int kLongestLoad = CHANNELS_LAST && !MIXED ? kWordLength : 1;
  if (kLongestLoad > 1 && !shape.flipped) keep_weights<kLongestLoad>(shape, tiling, w, block, first_step, team, teams);
  else keep_weights<1>(shape, tiling, w, block, first_step, team, teams);
  sync_block();

  // 3. Sum and store each tile.
  RC_ROLLED for (; first < tiles; first += advance) {
    Sums sums;
    RC_ROLLED for (int band = 0; band < bands(shape); ++band) {
      if (band > 0) load(first, band);
      add_band(window, first_step + band * kBandSteps, sums);
    }
    if (first + advance < tiles) load(first + advance, 0);
    RC_UNROLL for (int side = 0; side < 2; ++side) {
      const u32 tile = first + summed_tile(side);
      store_tile(shape, epilogue, sums, side, y, place_of(tiling, tile), tile < tiles, block);
    }
    if (MIXED && holds_nan(sums)) {
      RC_ROLLED for (u32 tile = first + summed_tile(0); tile < lesser(first + kQuads, tiles); tile += kQuad) {
        recount_tile(shape, epilogue, x, w, y, place_of(tiling, tile), block);
      }
    }
  }
}

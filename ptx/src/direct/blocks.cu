// Convolution over a block of about 16 channels, on the matrix units, with no input passing through shared memory.
// The four lanes of a quad share a small tile of pixels. Each loads a quarter of the block's channels, LANE_WORDS words
// a pixel, for the tile's whole window; every tap's fragment is then a choice of registers.
//
// A block of channels is all that a dense problem has, or (MIXED) several whole groups under block-diagonal weights.
#include "direct/recount.h"
#include "direct/rows.h"
#include "direct/weights.h"

using namespace rc;

constexpr int kWarps = THREADS / kWarpSize, kQuads = kWarpSize / kQuad;
constexpr int kWordLength = 4 / sizeof(In);
constexpr int kLaneInputs = LANE_WORDS * kWordLength, kInputs = kQuad * kLaneInputs;
constexpr int kLaneOutputs = CHANNELS_LAST ? lesser<int>(2 * CHANNEL_TILES, kChunk / sizeof(Out)) : 2;
constexpr int kPixels = TILE_H * TILE_W;
constexpr int kBandWords = BAND_H * FILTER_W * LANE_WORDS, kBandSteps = (kBandWords + 1) / 2;

static_assert(kPixels % 2 == 0, "a lane has two pixels in each matrix tile");
static_assert(CHANNELS_LAST || kWordLength <= 2, "bytes are not transposed");

using Sums = Accumulator[kPixels / 2][CHANNEL_TILES];

RC_DEVICE int output_of(int slot) { return channel_in_slab<kLaneOutputs>(slot / 2, lane_index() % kQuad * 2 + slot % 2); }

RC_DEVICE int bands(const Shape& shape) { return ONE_BAND ? 1 : shape.filter_d * shape.filter_h / BAND_H; }

// Tiles run along a strip, down a stack of strips, and then across, so that a block's warps share their halo rows.
RC_DEVICE Place place_of(const BlocksTiling& tiling, u32 tile) {
  const int in_strip = split(tile, tiling.strip_tiles), in_stack = split(tile, tiling.stack_strips);
  const int column = (split(tile, tiling.stacks_w) * tiling.strip_tiles.value + in_strip) * TILE_W;
  const int row = (split(tile, tiling.stacks_h) * tiling.stack_strips.value + in_stack) * TILE_H;
  const int depth = split(tile, tiling.out_d);
  return {tile, depth, row, column};
}

class Window {
 public:
  RC_DEVICE void load(const Shape& shape, const BlocksTiling& tiling, const In* x, Place at, bool wanted, int block, u32 band) {
    const int channels = shape.groups * shape.c, plane = shape.in_h * shape.in_w;
    const int channel = block * kInputs + lane_index() % kQuad * kLaneInputs;
    const int top = at.row * STRIDE_H + split(band, tiling.slice_bands) * DILATION_H - shape.pad_h;
    const int depth = at.depth * shape.stride_d + band * shape.dilation_d - shape.pad_d;
    const int left = at.column * STRIDE_W - PAD_W, corner = depth * plane + top * shape.in_w + left;
    x += i64(at.sample) * (channels * shape.in_d * plane);
    x += CHANNELS_LAST ? corner * channels + channel : channel * shape.in_d * plane + corner - kLead;
    RC_UNROLL for (int row = 0; row < kWindowH; ++row) {
      const bool inside = wanted && within(depth, shape.in_d) && within(top + row, shape.in_h);
#if CHANNELS_LAST
      RC_UNROLL for (int column = 0; column < kWindowW; ++column) {
        const bool present = inside && channel < channels && within(left + column, shape.in_w);
        load_global(words[row][column], x + row * shape.in_w * channels + column * channels, 4 * LANE_WORDS, present);
      }
#else
      RC_UNROLL for (int i = 0; i < kLaneInputs; ++i) {
        const In* line = x + (i * shape.in_d * plane + row * shape.in_w);
        load_row<false>(shape, line, left - kLead, inside && channel + i < channels, words[row][i]);
      }
#endif
    }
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

RC_DEVICE void keep_weights(const Shape& shape, const BlocksTiling& tiling, const In* w) {
  const int steps = bands(shape) * kBandSteps, taps = shape.filter_d * shape.filter_h * FILTER_W;
#pragma unroll 3
  for (u32 index = warp_index(); index < tiling.warp_blocks.value * steps; index += kWarps) {
    const int block = block_y() * tiling.warp_blocks.value + index / steps, step = index % steps;
    u32 words[2 * CHANNEL_TILES] = {};
    RC_UNROLL for (int slot = 0; slot < 2 * CHANNEL_TILES; ++slot) {
      const int word = step % kBandSteps * 2 + slot % 2, tap = step / kBandSteps * BAND_H * FILTER_W + word / LANE_WORDS;
      const int filter = block * kSlab + channel_in_slab<kLaneOutputs>(slot / 2, lane_index() / kQuad);
      const int channel = block * kInputs + lane_index() % kQuad * kLaneInputs + word % LANE_WORDS * kWordLength;
      RC_UNROLL for (int i = 0; i < kWordLength; ++i) {
        const int own = channel + i - quotient(filter, tiling.group_filters) * shape.c;
        const In* source = w + (filter * shape.c * taps + (CHANNELS_LAST ? tap * shape.c + own : own * taps + tap));
        u32 weight;
        load_global(&weight, source, sizeof(In), word < kBandWords && filter < shape.groups * shape.k && within(own, shape.c));
        words[slot] |= weight << 8 * i * sizeof(In);
      }
    }
    keep_step(index, words);
  }
}

RC_DEVICE void add_band(const Window& window, int first_step, Sums& sums) {
  RC_UNROLL for (int step = 0; step < kBandSteps; ++step) {
    Operand pixels[kPixels / 2][4];
    RC_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
      RC_UNROLL for (int half = 0; half < 2; ++half) {
        const int word = 2 * step + half, tap = word / LANE_WORDS;
        const int row = pixel / TILE_W * STRIDE_H + tap / FILTER_W * DILATION_H;
        const int column = window_column(pixel % TILE_W, tap % FILTER_W);
        pixels[pixel / 2][2 * half + pixel % 2] = Operand::of_input(word < kBandWords ? window.word(row, column, word % LANE_WORDS) : 0);
      }
    }
    multiply_step(first_step + step, pixels, sums);
  }
}

RC_DEVICE void store_tile(const Shape& shape, const Epilogue& epilogue, const Sums& sums, Out* y, Place at, bool wanted, int block) {
  const int filters = shape.groups * shape.k, volume = shape.out_d * shape.out_h * shape.out_w;
  u32 results[kPixels][2 * CHANNEL_TILES];
  RC_UNROLL for (int slot = 0; slot < 2 * CHANNEL_TILES; ++slot) {
    RC_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) results[pixel][slot] = plain_result(sum_at(sums, pixel, slot));
  }
  if (!epilogue.plain) {
    RC_UNROLL for (int slot = 0; slot < 2 * CHANNEL_TILES; ++slot) {
      const int filter = lesser(block * kSlab + output_of(slot), filters - 1);
      const Affine affine = affine_of(epilogue, filter);
      RC_UNROLL for (int pixel = 0; pixel < kPixels; ++pixel) {
        results[pixel][slot] = result_of(epilogue, sum_at(sums, pixel, slot), filter, affine);
      }
    }
  }
  constexpr int kRun = CHANNELS_LAST ? kLaneOutputs : STORE;
  const int corner = (at.depth * shape.out_h + at.row) * shape.out_w + at.column;
  y += i64(at.sample) * (filters * volume);
  RC_UNROLL for (int slot = 0; slot < 2 * CHANNEL_TILES; slot += CHANNELS_LAST ? kRun : 1) {
    const int filter = block * kSlab + output_of(slot);
    Out* const first = y + (CHANNELS_LAST ? corner * filters + filter : filter * volume + corner);
    RC_UNROLL for (int pixel = 0; pixel < kPixels; pixel += CHANNELS_LAST ? 1 : kRun) {
      const int row = pixel / TILE_W, column = pixel % TILE_W;
      u32 run[kRun];
      RC_UNROLL for (int i = 0; i < kRun; ++i) run[i] = CHANNELS_LAST ? results[pixel][slot + i] : results[pixel + i][slot];
      const bool inside = wanted && filter < filters && at.row + row < shape.out_h && at.column + column < shape.out_w;
      Packed<Out, kRun>(run).store_global(first + (row * shape.out_w + column) * (CHANNELS_LAST ? filters : 1), inside);
    }
  }
}

RC_DEVICE bool holds_nan(const Sums& sums) {
  bool found = false;
  RC_UNROLL for (int i = 0; i < kPixels * 2 * CHANNEL_TILES; ++i) {
    const auto sum = sum_at(sums, i % kPixels, i / kPixels);
    found |= sum != sum;
  }
  return found;
}

RC_DEVICE void recount_tile(const Shape& shape, const Epilogue& epilogue, const In* x, const In* w, Out* y, Place corner, int block) {
  const int filters = shape.groups * shape.k, volume = shape.out_d * shape.out_h * shape.out_w;
  y += i64(corner.sample) * (filters * volume);
  RC_ROLLED for (int i = 0; i < kPixels * 2 * CHANNEL_TILES; ++i) {
    const Place at = {corner.sample, corner.depth, corner.row + i % kPixels / TILE_W, corner.column + i % TILE_W};
    const int filter = block * kSlab + output_of(i / kPixels), pixel = (at.depth * shape.out_h + at.row) * shape.out_w + at.column;
    if (filter >= filters || at.row >= shape.out_h || at.column >= shape.out_w) continue;
    const u32 result = recount(shape, epilogue, x, w, at, filter);
    Packed<Out, 1>(&result).store_global(y + (CHANNELS_LAST ? pixel * filters + filter : filter * volume + pixel), true);
  }
}

RC_KERNEL(THREADS, MIN_BLOCKS) direct_blocks(const In* x, const In* w, Out* y, Epilogue epilogue, u32 tiles, Shape shape,
                                             BlocksTiling tiling) {
  FIX_SIZES
  await_earlier_work();
  // Warps side by side take neighbouring blocks of channels, and then the next tiles.
  u32 team = warp_index();
  const int own_block = split(team, tiling.warp_blocks), block = block_y() * tiling.warp_blocks.value + own_block;
  const u32 block_tiles = quotient(kWarps, tiling.warp_blocks) * kQuads, quad = lane_index() / kQuad;
  u32 tile = block_x() * block_tiles + team * kQuads + quad;

  // Each window is requested early, to arrive while the weights are kept or the last tile is stored.
  Window window;
  Place next = place_of(tiling, tile);
  window.load(shape, tiling, x, next, tile < tiles, block, 0);
  keep_weights(shape, tiling, w);
  sync_block();
  RC_ROLLED while (tile - quad < tiles) {
    const Place at = next;
    const bool wanted = tile < tiles;
    Sums sums;
    RC_ROLLED for (int band = 0; band < bands(shape); ++band) {
      if (band > 0) window.load(shape, tiling, x, at, wanted, block, band);
      add_band(window, (own_block * bands(shape) + band) * kBandSteps, sums);
    }
    tile += gridDim.x * block_tiles;
    next = place_of(tiling, tile);
    window.load(shape, tiling, x, next, tile < tiles, block, 0);
    store_tile(shape, epilogue, sums, y, at, wanted, block);
    if (MIXED && wanted && holds_nan(sums)) recount_tile(shape, epilogue, x, w, y, at, block);
  }
}

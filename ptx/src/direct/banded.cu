// Depthwise convolution of small 16-bit planes on the matrix units, for filters large enough to outrun multiply-adds.
// A block brings whole planes of some samples and channels to shared memory, and a warp takes one channel at a time.
// Each quad has a tile of 8 x TILE_W outputs, and its lanes every fourth row. One matrix instruction takes 4 x 4
// inputs of 16 such windows to 4 x 2 outputs, through weights laid out as a band.
#include "direct/product.h"
#include "direct/recount.h"
#include "direct/rows.h"
#include "direct/runs.h"

using namespace rc;

static_assert(sizeof(In) == 2 && sizeof(Out) == 2, "planes are moved in pairs of 16-bit pixels");
static_assert(TILE_W % 2 == 0 && !ANY_FILTER, "a band makes two columns of outputs from the whole filter");

static_assert(sizeof(In) == 2 && sizeof(Out) == 2, "a register holds two neighbouring pixels");
static_assert(TILE_H == 2 * kQuad && TILE_W % 2 == 0, "a matrix tile's two halves are the upper and lower four rows");

constexpr int kWarps = THREADS / kWarpSize, kQuads = kWarpSize / kQuad;
constexpr int kPairs = TILE_W / 2;
constexpr int kRowSteps = (3 * STRIDE_H + (BAND_H - 1) * DILATION_H) / kQuad + 1;
constexpr int kColumnSteps = (STRIDE_W + (FILTER_W - 1) * DILATION_W) / 4 + 1;
constexpr int kChunkChannels = kChunk / sizeof(In);

using Band = Operand[kRowSteps][kColumnSteps][2];

// The part of the problem that a block has.
struct Part {
  int first_sample;
  int samples;
  int first_channel;
};

RC_DEVICE void reverse_taps(In* filters, int channels) {
  constexpr int kTaps = BAND_H * FILTER_W, kSwaps = greater(kTaps / 2, 1);
  RC_ROLLED for (u32 index = thread_index(); index < channels * kSwaps; index += THREADS) {
    In* const filter = filters + index / kSwaps * kTaps;
    const In early = filter[index % kSwaps], late = filter[kTaps - 1 - index % kSwaps];
    filter[index % kSwaps] = late, filter[kTaps - 1 - index % kSwaps] = early;
  }
  sync_block();
}

RC_DEVICE void build_band(const In* filter, Band& band) {
  const int output_row = lane_index() / kQuad / 2;
  const bool second_column = lane_index() / kQuad % 2;
  RC_UNROLL for (int row_step = 0; row_step < kRowSteps; ++row_step) {
    const int down = row_step * kQuad + lane_index() % kQuad - output_row * STRIDE_H;
    const bool is_row = down % DILATION_H == 0 && within(down / DILATION_H, BAND_H);
    const In* row = filter + (is_row ? down / DILATION_H * FILTER_W : 0);
    const auto weight = [&](int across) -> u32 {
      return across % DILATION_W == 0 && within(across / DILATION_W, FILTER_W) ? row[across / DILATION_W].bits : 0;
    };
    const auto pair = [&](int across) { return permute_bytes(weight(across), weight(across + 1), kLowHalves); };
    RC_UNROLL for (int word = 0; word < 2 * kColumnSteps; ++word) {
      const u32 first = pair(2 * word), second = pair(2 * word - STRIDE_W);
      band[row_step][word / 2][word % 2] = Operand::of(is_row ? second_column ? second : first : 0);
    }
  }
}

// Two neighbouring pixels of a row of the window.
RC_DEVICE Operand pair_at(const RowWords& row, int column) {
  u32 words[2], selector = 0;
  RC_UNROLL for (int i = 0; i < 2; ++i) {
    const int at = kLead + column + i;
    words[i] = column + i >= kWindowW || is_padding(column + i) ? 0 : row[at / LOAD][at % LOAD / 2];
    const u32 first_byte = 4 * i + 2 * (at % LOAD % 2);
    selector |= (first_byte | (first_byte + 1) << 4) << 8 * i;
  }
  return Operand::of(permute_bytes(words[0], words[1], selector));
}

RC_DEVICE void add_tile(const Shape& shape, const In* plane, Place at, bool wanted, const Band& band,
                        Accumulator (&sums)[kPairs]) {
  const int top = at.row * STRIDE_H - shape.pad_h + lane_index() % kQuad, left = at.column * STRIDE_W - PAD_W - kLead;
  const In* corner = plane + (top * shape.in_w + left);
  RowWords rows[kRowSteps + STRIDE_H];
  RC_UNROLL for (int step = 0; step < kRowSteps + STRIDE_H; ++step) {
    const int row = top + step * kQuad;
    load_row<true>(shape, corner + step * kQuad * shape.in_w, left, wanted && within(row, shape.in_h), rows[step]);
  }
  // By column of the window, so that the products which share a fragment follow each other.
  RC_UNROLL for (int row_step = 0; row_step < kRowSteps; ++row_step) {
    const RowWords &upper = rows[row_step], &lower = rows[row_step + STRIDE_H];
    RC_UNROLL for (int column = 0; column < kWindowW; column += 2) {
      const Operand pixels[4] = {pair_at(upper, column), pair_at(lower, column), pair_at(upper, column + 2),
                                 pair_at(lower, column + 2)};
      RC_UNROLL for (int step = 0; step < kColumnSteps; ++step) {
        const int start = column - 4 * step, pair = start / (2 * STRIDE_W);
        if (start >= 0 && start % (2 * STRIDE_W) == 0 && pair < kPairs) sums[pair].add(pixels, band[row_step][step]);
      }
    }
  }
}

// `at` is the lane's first output. Returns whether any of its sums is NaN.
RC_DEVICE bool keep_tile(const Shape& shape, const Epilogue& epilogue, const Accumulator (&sums)[kPairs], int channel,
                         Out* plane, Place at, bool wanted) {
  u32 results[2][TILE_W];
  bool found_nan = false;
  const Affine affine = epilogue.plain ? Affine{} : affine_of(epilogue, channel);
  RC_UNROLL for (int half = 0; half < 2; ++half) {
    RC_UNROLL for (int column = 0; column < TILE_W; ++column) {
      const f32 sum = sums[column / 2].sum(2 * half + column % 2);
      results[half][column] = epilogue.plain ? plain_result(sum) : result_of(epilogue, sum, channel, affine);
      found_nan |= sum != sum;
    }
    const int row = at.row + half * kQuad;
    Out* const first = plane + (row * shape.out_w + at.column);
    RC_UNROLL for (int column = 0; column < TILE_W; column += STORE) {
      const Packed<Out, STORE> packed(results[half] + column);
      const bool inside = wanted && row < shape.out_h && at.column + column < shape.out_w;
      if (inside) packed.store_shared(first + column);
    }
  }
  return found_nan;
}

// With channels last, a thread moves eight channels of two pixels at a time, and transposes them on the way.
struct Piece {
  int sample;
  int channel;
  int pixel;
  i64 element;  // of the tensor

  RC_DEVICE Piece(const Shape& shape, const BandedTiling& tiling, const Part& part, const Divisor& pairs, int pixels,
                  u32 index) {
    channel = split(index, tiling.chunks) * kChunkChannels;
    pixel = 2 * split(index, pairs);
    sample = index;
    element = i64(part.first_sample + sample) * (pixels * shape.groups) +
              (pixel * shape.groups + part.first_channel + channel);
  }
};

RC_DEVICE void transpose_in(const Shape& shape, const BandedTiling& tiling, const Part& part, const In* x) {
  constexpr int kAtOnce = 4;
  const int pixels = shape.in_h * shape.in_w;
  const u32 pieces = part.samples * tiling.in_pairs.value * tiling.chunks.value;
  RC_ROLLED for (u32 first = thread_index(); first < pieces; first += kAtOnce * THREADS) {
    u32 words[kAtOnce][2][4];
    int targets[kAtOnce];
    RC_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      const Piece piece(shape, tiling, part, tiling.in_pairs, pixels, first + i * THREADS);
      targets[i] =
          piece.sample * tiling.in_sample_pitch + piece.channel * tiling.in_plane_pitch + piece.pixel * sizeof(In);
      load_global(words[i][0], x + piece.element, kChunk, piece.sample < part.samples);
      load_global(words[i][1], x + piece.element + shape.groups, kChunk,
                  piece.sample < part.samples && piece.pixel + 1 < pixels);
    }
    RC_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * THREADS >= pieces) break;
      RC_UNROLL for (int channel = 0; channel < kChunkChannels; ++channel) {
        const u32 pair =
            permute_bytes(words[i][0][channel / 2], words[i][1][channel / 2], channel % 2 ? kHighHalves : kLowHalves);
        shared_at<u32>(targets[i] + channel * tiling.in_plane_pitch) = pair;
      }
    }
  }
}

RC_DEVICE void transpose_out(const Shape& shape, const BandedTiling& tiling, const Part& part, Out* y) {
  const int pixels = shape.out_h * shape.out_w;
  RC_ROLLED for (u32 index = thread_index(); index < part.samples * tiling.out_pairs.value * tiling.chunks.value;
                 index += THREADS) {
    const Piece piece(shape, tiling, part, tiling.out_pairs, pixels, index);
    const int source = tiling.output_at + piece.sample * tiling.out_sample_pitch + piece.pixel * sizeof(Out);
    Pack<u32, 4> first, second;
    RC_UNROLL for (int word = 0; word < 4; ++word) {
      const u32 even = shared_at<u32>(source + (piece.channel + 2 * word) * tiling.out_plane_pitch);
      const u32 odd = shared_at<u32>(source + (piece.channel + 2 * word + 1) * tiling.out_plane_pitch);
      first.at[word] = permute_bytes(even, odd, kLowHalves);
      second.at[word] = permute_bytes(even, odd, kHighHalves);
    }
    *reinterpret_cast<Pack<u32, 4>*>(y + piece.element) = first;
    if (piece.pixel + 1 < pixels) *reinterpret_cast<Pack<u32, 4>*>(y + piece.element + shape.groups) = second;
  }
}

RC_KERNEL(THREADS, MIN_BLOCKS)
direct_banded(const In* x, const In* w, Out* y, Epilogue epilogue, u32 samples, Shape shape, BandedTiling tiling) {
  FIX_SIZES
  await_earlier_work();
  u32 block = block_x();
  const int first_channel = split(block, tiling.slabs) * tiling.block_channels;
  const int first_sample = block * tiling.block_samples;
  const Part part = {first_sample, lesser<int>(samples - first_sample, tiling.block_samples), first_channel};
  const int inputs = shape.in_h * shape.in_w, outputs = shape.out_h * shape.out_w, taps = BAND_H * FILTER_W;
  const i64 first_plane = i64(first_sample) * shape.groups + first_channel;
  const int input_at = CHANNELS_LAST ? 0 : misalignment(x + first_plane * inputs);
  const int output_at = tiling.output_at + (CHANNELS_LAST ? 0 : misalignment(y + first_plane * outputs));
  const int weights_at = tiling.weights_at + misalignment(w + first_channel * taps);

  // 1. Fetch the block's weights and planes. With channels first, a team of warps copies each sample's planes.
  u32 team = thread_index();
  const int team_threads = tiling.team_threads.value, in_team = split(team, tiling.team_threads);
  const int teams = THREADS / team_threads;

  fetch_run(weights_at, w + first_channel * taps, tiling.block_channels * taps, thread_index(), THREADS);
  if constexpr (CHANNELS_LAST) {
    transpose_in(shape, tiling, part, x);
  } else {
    RC_ROLLED for (int sample = team; sample < part.samples; sample += teams) {
      const In* run = x + (first_plane + i64(sample) * shape.groups) * inputs;
      fetch_run(input_at + sample * tiling.in_sample_pitch, run, tiling.block_channels * inputs, in_team, team_threads);
    }
  }
  await_chunks();
  if (shape.flipped) reverse_taps(&shared_at<In>(weights_at), tiling.block_channels);

  // 2. A warp multiplies each tile of a channel by its band, into shared memory.
  const u32 tiles = part.samples * tiling.tiles_h.value * tiling.tiles_w.value, quad = lane_index() / kQuad;
  RC_ROLLED for (int channel = warp_index(); channel < tiling.block_channels; channel += kWarps) {
    Band band;
    build_band(&shared_at<In>(weights_at) + channel * taps, band);
    RC_ROLLED for (u32 first = 0; first < tiles; first += kQuads) {
      u32 sample = first + quad;
      const bool wanted = sample < tiles;
      const int column = split(sample, tiling.tiles_w) * TILE_W, row = split(sample, tiling.tiles_h) * TILE_H;
      const In* input = &shared_at<In>(input_at + sample * tiling.in_sample_pitch + channel * tiling.in_plane_pitch);
      Out* output = &shared_at<Out>(output_at + sample * tiling.out_sample_pitch + channel * tiling.out_plane_pitch);
      Accumulator sums[kPairs];
      add_tile(shape, input, {sample, 0, row, column}, wanted, band, sums);
      const Place own = {first_sample + sample, 0, row + lane_index() % kQuad, column};
      if (!keep_tile(shape, epilogue, sums, first_channel + channel, output, own, wanted) || !wanted) continue;
      RC_ROLLED for (int i = 0; i < 2 * TILE_W; ++i) {
        const Place at = {own.sample, 0, own.row + i / TILE_W * kQuad, column + i % TILE_W};
        if (at.row >= shape.out_h || at.column >= shape.out_w) continue;
        const u32 result = recount(shape, epilogue, x, w, at, first_channel + channel);
        Packed<Out, 1>(&result).store_shared(output + (at.row * shape.out_w + at.column));
      }
    }
  }
  sync_block();

  // 3. Write the planes.
  if constexpr (CHANNELS_LAST) {
    transpose_out(shape, tiling, part, y);
  } else {
    RC_ROLLED for (int sample = team; sample < part.samples; sample += teams) {
      Out* run = y + (first_plane + i64(sample) * shape.groups) * outputs;
      store_run(run, output_at + sample * tiling.out_sample_pitch, tiling.block_channels * outputs, in_team,
                team_threads);
    }
  }
}

// Weights kept at the start of shared memory, in the order in which the matrix unit takes them.
// In each step of the reduction a lane has two registers for each of CHANNEL_TILES tiles of 8 columns.
#pragma once
#include "direct/product.h"
#include "direct/runs.h"

namespace rc {

constexpr int kSlab = 8 * CHANNEL_TILES;  // columns that a warp computes at once
constexpr int kStepBytes = 32;            // of reduction

constexpr int kWeightWords = CHANNEL_TILES % 2 ? 2 : 4;
using WeightVector = Pack<u32, kWeightWords>;

// The columns are shuffled so that a lane's sums for a pixel come in runs of `Run` channels, and a quad's runs adjoin.
template <int Run> RC_DEVICE constexpr int channel_in_slab(int tile, int column) {
  constexpr int kTiles = Run / 2;
  return tile / kTiles * (kQuad * Run) + column / 2 * Run + tile % kTiles * 2 + column % 2;
}

RC_DEVICE WeightVector& weight_vector(int step, int first_word) {
  return shared_at<WeightVector>(step * kSlab * kStepBytes + 4 * (first_word * kWarpSize + lane_index() * kWeightWords));
}

RC_DEVICE void keep_step(int step, const u32 (&words)[2 * CHANNEL_TILES]) {
  RC_UNROLL for (int first = 0; first < 2 * CHANNEL_TILES; first += kWeightWords) {
    WeightVector vector;
    RC_UNROLL for (int i = 0; i < kWeightWords; ++i) vector.at[i] = Operand::for_keeping(words[first + i]);
    weight_vector(step, first) = vector;
  }
}

template <int Tiles>
RC_DEVICE void multiply_step(int step, const Operand (&pixels)[Tiles][4], Accumulator (&sums)[Tiles][CHANNEL_TILES]) {
  RC_UNROLL for (int first = 0; first < 2 * CHANNEL_TILES; first += kWeightWords) {
    const WeightVector vector = weight_vector(step, first);
    RC_UNROLL for (int word = 0; word < kWeightWords; word += 2) {
      const Operand weights[2] = {Operand::of_weights(vector.at[word]), Operand::of_weights(vector.at[word + 1])};
      RC_UNROLL for (int tile = 0; tile < Tiles; ++tile) sums[tile][(first + word) / 2].add(pixels[tile], weights);
    }
  }
}

// A lane's sum for one of its pixels and one of its columns: it has two of each in a tile.
template <int Tiles> RC_DEVICE auto sum_at(const Accumulator (&sums)[Tiles][CHANNEL_TILES], int pixel, int column) {
  return sums[pixel / 2][column / 2].sum(pixel % 2 * 2 + column % 2);
}

}  // namespace rc

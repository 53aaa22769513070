// Weights kept at the start of shared memory, in the order in which the matrix unit takes them.
// In each step of the reduction a lane has two registers for each of CHANNEL_TILES tiles of 8 output channels.
#pragma once
#include "direct/product.h"
#include "direct/runs.h"

namespace rc {

constexpr int kSlab = 8 * CHANNEL_TILES;  // output channels that a warp computes at once
constexpr int kStepBytes = 32;            // of reduction

constexpr int kWeightWords = CHANNEL_TILES % 2 ? 2 : 4;
using WeightVector = Pack<u32, kWeightWords>;

RC_DEVICE WeightVector& weight_vector(int step, int part, int first_word) {
  const int in_step = 4 * (first_word * kWarpSize + lane_index() * kWeightWords);
  return shared_at<WeightVector>((step * Operand::kParts + part) * kSlab * kStepBytes + in_step);
}

struct StepWords {
  u32 at[2 * CHANNEL_TILES] = {};
};

RC_DEVICE void keep_step(int step, const StepWords& words) {
  RC_UNROLL for (int part = 0; part < Operand::kParts; ++part) {
    RC_UNROLL for (int first = 0; first < 2 * CHANNEL_TILES; first += kWeightWords) {
      WeightVector vector;
      RC_UNROLL for (int i = 0; i < kWeightWords; ++i) vector.at[i] = Operand::of(words.at[first + i]).part[part];
      weight_vector(step, part, first) = vector;
    }
  }
}

RC_DEVICE void read_weights(int step, int first_word, Operand (&weights)[kWeightWords]) {
  RC_UNROLL for (int part = 0; part < Operand::kParts; ++part) {
    const WeightVector vector = weight_vector(step, part, first_word);
    RC_UNROLL for (int i = 0; i < kWeightWords; ++i) weights[i].part[part] = vector.at[i];
  }
}

// With pixels as the product's rows.
template <int Tiles>
RC_DEVICE void multiply_step(int step, const Operand (&pixels)[Tiles][4], Accumulator (&sums)[Tiles][CHANNEL_TILES]) {
  RC_UNROLL for (int first = 0; first < 2 * CHANNEL_TILES; first += kWeightWords) {
    Operand weights[kWeightWords];
    read_weights(step, first, weights);
    RC_UNROLL for (int word = 0; word < kWeightWords; word += 2) {
      const Operand columns[2] = {weights[word], weights[word + 1]};
      RC_UNROLL for (int tile = 0; tile < Tiles; ++tile) sums[tile][(first + word) / 2].add(pixels[tile], columns);
    }
  }
}

// A lane's sum for one of its pixels and one of its columns: it has two of each in a tile.
template <int Tiles> RC_DEVICE auto sum_at(const Accumulator (&sums)[Tiles][CHANNEL_TILES], int pixel, int column) {
  return sums[pixel / 2][column / 2].sum(pixel % 2 * 2 + column % 2);
}

}  // namespace rc

// The sums of one block, and how a pair of tiles is added to them: by matrix instructions, or by plain fp32 ones.
//
// Both cores hold sums[i][j][e], where i moves down the block kRowStep rows at a time.
#pragma once
#include "portable/tile.h"

namespace rc {

template <class T, bool Tf32, int Rows, int Columns> struct MatrixCore {
  using Instruction = MatrixInstruction<T, Tf32>;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kWarpsAcross = kWarps == 8 && Columns >= Rows ? 4 : 2;
  static constexpr int kRowStep = kWarps / kWarpsAcross * kFragment;
  static constexpr int kColumnStep = kWarpsAcross * kFragment;
  static constexpr int kDown = Rows / kRowStep, kAcross = Columns / kColumnStep, kSums = Instruction::kSums;
  static_assert(Rows % kRowStep == 0 && Columns % kColumnStep == 0, "every warp needs whole fragments");

  Sum<T> sums[kDown][kAcross][kSums] = {};

  static RC_DEVICE u32 lane() { return thread_index() % kWarpSize; }
  static RC_DEVICE u32 warp_row() { return thread_index() / kWarpSize / kWarpsAcross * kFragment; }
  static RC_DEVICE u32 warp_column() { return thread_index() / kWarpSize % kWarpsAcross * kFragment; }
  static RC_DEVICE u32 row_of(int e) { return warp_row() + Instruction::row_of(lane(), e); }
  static RC_DEVICE u32 column_of(int j, int e) {
    return j * kColumnStep + warp_column() + Instruction::column_of(lane(), e);
  }

  RC_DEVICE void multiply(const u8* x_tile, const u8* w_tile) {
    RC_UNROLL for (int step = 0; step < Instruction::kSteps; ++step) {
      const u32 x_offset = warp_row() * kRowBytes + Instruction::template offset<false>(lane(), step);
      const u32 w_offset = warp_column() * kRowBytes + Instruction::template offset<true>(lane(), step);
      typename Instruction::Fragment w[kAcross];
      RC_UNROLL for (int j = 0; j < kAcross; ++j) {
        w[j] = Instruction::load(w_tile + j * kColumnStep * kRowBytes, w_offset);
      }
      RC_UNROLL for (int i = 0; i < kDown; ++i) {
        const auto x = Instruction::load(x_tile + i * kRowStep * kRowBytes, x_offset);
        RC_UNROLL for (int j = 0; j < kAcross; ++j) Instruction::multiply(sums[i][j], x, w[j]);
      }
    }
  }
};

// fp32 at its full accuracy, for chips whose matrix units would round it. The threads form a 16 x 16 square.
template <int Rows, int Columns> struct ScalarCore {
  static constexpr int kRowStep = 16;
  static constexpr int kDown = Rows / kRowStep, kAcross = Columns / kRowStep, kSums = 1;
  using Floats = Pack<f32, 4>;

  f32 sums[kDown][kAcross][kSums] = {};

  static RC_DEVICE u32 row_of(int) { return thread_index() / kRowStep; }
  static RC_DEVICE u32 column_of(int j, int) { return j * kRowStep + thread_index() % kRowStep; }

  RC_DEVICE void multiply(const u8* x_tile, const u8* w_tile) {
    // The largest tile has a multiprocessor to itself, and so hides its own latency: unrolled, it reads ahead.
    constexpr int kUnrolled = kDown * kAcross < 64 ? 1 : kRowChunks;
    _Pragma("unroll kUnrolled") for (int chunk = 0; chunk < kRowChunks; ++chunk) {
      const u8* x_first = x_tile + chunk_offset(row_of(0), chunk);
      const u8* w_first = w_tile + chunk_offset(column_of(0, 0), chunk);
      Floats w[kAcross];
      RC_UNROLL for (int j = 0; j < kAcross; ++j) w[j] = read_shared<Floats>(w_first + j * kRowStep * kRowBytes);
      RC_UNROLL for (int i = 0; i < kDown; ++i) {
        const Floats x = read_shared<Floats>(x_first + i * kRowStep * kRowBytes);
        RC_UNROLL for (int k = 0; k < 4; ++k) {
          RC_UNROLL for (int j = 0; j < kAcross; ++j) sums[i][j][0] = multiply_add(x.at[k], w[j].at[k], sums[i][j][0]);
        }
      }
    }
  }
};

template <class T, bool Tf32, int Rows, int Columns>
using Core = Choose<MatrixInstruction<T, Tf32>::kExists, MatrixCore<T, Tf32, Rows, Columns>, ScalarCore<Rows, Columns>>;

}  // namespace rc

// Scale, bias, residual, activation and rounding, on sums that are still in registers.
//
// The host defines OUTPUT (the element type), ACTIVATION (one that is compiled in; ReLU needs none) and TIES_AWAY.
// A thread's sums 4j to 4j + 3 belong to channels 8j + 2 * (lane % 4) and the next, at pixel lane / 4 and 8 beyond.
#pragma once
#include "common/epilogue.h"
#include "hopper/arguments.h"
#include "hopper/instructions/sync.cuh"
#include "hopper/step.cuh"

namespace rc {

using Out = OUTPUT;
using Value = Choose<same<Out, i32>, i32, f32>;

static_assert(!same<Out, i32> || same<Input, i8>, "int32 outputs are the exact sums of int8 inputs");

// The largest tiles have no registers left for one, and the host offers them none.
constexpr bool kTakesResidual = !same<Out, i32> && !same<Out, i8> && BLOCKS * kSums <= MOST_SUMS_WITH_RESIDUAL;

RC_DEVICE int pair_channel() { return threadIdx.x % 4 * 2; }
RC_DEVICE int pair_pixel() { return threadIdx.x % 32 / 4; }

RC_DEVICE f32 affine(f32 sum, f32 scale, f32 bias) { return fmaf(sum, scale, bias); }
RC_DEVICE i32 affine(i32 sum, f32, f32 bias) {
  asm("add.sat.s32 %0, %0, %1;" : "+r"(sum) : "r"(from_float<i32>(bias)));
  return sum;
}

RC_DEVICE f32 activated(f32 value, bool rectify) {
  constexpr u32 kMinusInfinity = 0xff800000;
  if constexpr (ACTIVATION == kSilu) return silu(value);
  if constexpr (ACTIVATION == kGelu) return gelu(value);
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(rectify ? 0.0f : __uint_as_float(kMinusInfinity)));
  return value;
}

RC_DEVICE i32 activated(i32 value, bool rectify) { return rectify ? greater(value, 0) : value; }

// The values of a few channels, in the order of their sums. Finishing a whole tile at once would need it in registers
// twice.
template <int Channels> struct Piece {
  Value values[Channels / 2];

  RC_DEVICE Value whole(int i) const {
    if constexpr (TIES_AWAY && !same<Value, i32>) return round_ties_away(values[i]);
    else return values[i];
  }

  template <class T = Out> RC_DEVICE T element(int i) const {
    if constexpr (same<T, i32>) return values[i];
    else return from_float<T>(whole(i));
  }

  // Elements 2i and 2i + 1 as they lie in memory.
  template <class T = Out> RC_DEVICE Bits<2 * sizeof(T)> pair(int i) const {
    if constexpr (sizeof(T) == 2) {
      return pack_pair<T>(values[2 * i], values[2 * i + 1]);
    } else if constexpr (sizeof(T) == 4) {
      return {bit_cast<u32>(element(2 * i)), bit_cast<u32>(element(2 * i + 1))};
    } else {
      u32 bytes;
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
          : "=r"(bytes)
          : "r"(from_float<i32>(whole(2 * i + 1))), "r"(from_float<i32>(whole(2 * i))));
      return bytes;
    }
  }

  RC_DEVICE void add(int i, Out residual) { values[i] += to_float(residual); }

  RC_DEVICE void add_pair(int i, Bits<2 * sizeof(Out)> residuals) {
    const auto pair = bit_cast<Pack<Out, 2>>(residuals);
    add(2 * i, pair.at[0]);
    add(2 * i + 1, pair.at[1]);
  }

  RC_DEVICE void add_matrices(const u32 (&matrices)[4]) {
    if constexpr (sizeof(Out) == 2 && Channels == 16) {
      RC_UNROLL for (int i = 0; i < 4; ++i) add_pair(i, {matrices[i]});
    }
  }

  // The four 8 x 8 matrices that 16 channels of a 16-bit type make.
  RC_DEVICE void as_matrices(u32 (&matrices)[4]) const {
    if constexpr (sizeof(Out) == 2 && Channels == 16) {
      RC_UNROLL for (int i = 0; i < 4; ++i) matrices[i] =
          pack_pair<Choose<sizeof(Out) == 2, Out, f16>>(values[2 * i], values[2 * i + 1]);
    }
  }
};

// Keeps a tile's scales and biases in shared memory, in pairs, for one warpgroup.
class Finisher {
 public:
  static constexpr int kTableBytes = TILE_K > 128 ? 2048 : 1024;

  RC_DEVICE Finisher(const Output& output, u32 table) : output_(output), table_(table) {}

  RC_DEVICE void prepare(int first_channel, int group) {
    if (output_.epilogue.plain || first_channel == first_channel_) return;
    first_channel_ = first_channel;
    sync_warpgroup(group);
    RC_ROLLED for (int i = threadIdx.x % kWarpgroup; i < TILE_K; i += kWarpgroup) {
      const int channel = lesser(first_channel + i, output_.channels - 1);
      shared_at<float2>(table_ + i * sizeof(float2)) = {scale_of(output_.epilogue, channel),
                                                        bias_of(output_.epilogue, channel)};
    }
    sync_warpgroup(group);
  }

  RC_DEVICE bool has_residual() const { return kTakesResidual && output_.epilogue.residual; }

  // `first` counts from the tile's first channel. `add_residual(piece)` runs only if there is one.
  template <int Channels, class AddResidual>
  RC_DEVICE Piece<Channels> piece(const Sums& sums, int first, AddResidual add_residual) const {
    Piece<Channels> piece;
    RC_UNROLL for (int i = 0; i < Channels / 2; ++i) piece.values[i] = Value(sums[first / 2 + i]);
    if (output_.epilogue.plain) return piece;
    RC_UNROLL for (int eighth = 0; eighth < Channels / 8; ++eighth) {
      const float4 two = shared_at<float4>(table_ + (first + 8 * eighth + pair_channel()) * sizeof(float2));
      RC_UNROLL for (int i = 4 * eighth; i < 4 * eighth + 4; ++i) {
        piece.values[i] = i % 2 ? affine(piece.values[i], two.z, two.w) : affine(piece.values[i], two.x, two.y);
      }
    }
    if constexpr (kTakesResidual) {
      if (has_residual()) add_residual(piece);
    }
    const bool rectify = output_.epilogue.activation == kRelu;
    RC_UNROLL for (int i = 0; i < Channels / 2; ++i) piece.values[i] = activated(piece.values[i], rectify);
    return piece;
  }

 private:
  const Output& output_;
  const u32 table_;
  int first_channel_ = -1;
};

}  // namespace rc

// Scale, bias, activation and rounding, on sums that are still in registers.
//
// The host defines OUTPUT (the element type), SCALED, ACTIVATION (one that is compiled in; ReLU needs none) and TIES_AWAY.
// A thread's sums 4j to 4j + 3 belong to channels 8j + 2 * (lane % 4) and the next, at pixel lane / 4 and 8 beyond.
#pragma once
#include "common/epilogue.h"
#include "hopper/arguments.h"
#include "hopper/wgmma.cuh"

namespace rc {

using Out = OUTPUT;
using Value = Choose<same<Out, i32>, i32, f32>;

static_assert(!same<Out, i32> || same<Input, i8>, "int32 outputs are the exact sums of int8 inputs");

RC_DEVICE int pair_channel() { return threadIdx.x % 4 * 2; }
RC_DEVICE int pair_pixel() { return threadIdx.x % 32 / 4; }

// A thread's view of the scales or the biases, which may be absent.
struct ChannelValues {
  const f32* first;
  int count;

  RC_DEVICE ChannelValues(const f32* values, int first_channel, const Output& output)
      : first(values + first_channel + pair_channel()), count(values ? output.channels - first_channel - pair_channel() : 0) {}

  // In assembly because the compiler would branch round each load, and hold them all in registers at once.
  RC_DEVICE f32 at(int offset, f32 otherwise) const {
    asm volatile("{.reg .pred p; setp.lt.s32 p, %2, %3; @p ld.global.f32 %0, [%1];}" : "+f"(otherwise) : "l"(first + offset), "r"(offset), "r"(count));
    return otherwise;
  }
};

RC_DEVICE f32 adjust(f32 sum, f32 scale, f32 bias, bool rectify) {
  constexpr u32 kMinusInfinity = 0xff800000;
  f32 value = fmaf(sum, scale, bias);
  if constexpr (ACTIVATION == kSilu) return silu(value);
  if constexpr (ACTIVATION == kGelu) return gelu(value);
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(rectify ? 0.0f : __uint_as_float(kMinusInfinity)));
  return value;
}

RC_DEVICE i32 adjust(i32 sum, f32, f32 bias, bool rectify) {
  const i32 value = sum + from_float<i32>(bias);
  return rectify ? greater(value, 0) : value;
}

// The values of a few channels, in the order of their sums. Finishing a whole tile at once would need it in registers twice.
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
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(bytes) : "r"(from_float<i32>(whole(2 * i + 1))), "r"(from_float<i32>(whole(2 * i))));
      return bytes;
    }
  }

  // The four 8 x 8 matrices that 16 channels of a 16-bit type make.
  RC_DEVICE void as_matrices(u32 (&matrices)[4]) const {
    if constexpr (sizeof(Out) == 2 && Channels == 16) {
      RC_UNROLL for (int i = 0; i < 4; ++i) matrices[i] = pack_pair<Choose<sizeof(Out) == 2, Out, f16>>(values[2 * i], values[2 * i + 1]);
    }
  }
};

class Finisher {
 public:
  RC_DEVICE Finisher(const Output& output, int first_channel)
      : epilogue_(output.epilogue), scales_(epilogue_.scale, first_channel, output), biases_(epilogue_.bias, first_channel, output) {}

  // `first` counts from the tile's first channel.
  template <int Channels> RC_DEVICE Piece<Channels> piece(const Sums& sums, int first) const {
    Piece<Channels> piece;
    RC_UNROLL for (int i = 0; i < Channels / 2; ++i) piece.values[i] = Value(sums[first / 2 + i]);
    if (!SCALED && epilogue_.plain) return piece;
    RC_UNROLL for (int column = 0; column < Channels / 4; ++column) {
      const int offset = first + column / 2 * 8 + column % 2;
      const f32 scale = SCALED ? scales_.at(offset, 1.0f) : 1.0f, bias = biases_.at(offset, 0.0f);
      RC_UNROLL for (int half = 0; half < 2; ++half) {
        Value& value = piece.values[column / 2 * 4 + half * 2 + column % 2];
        value = adjust(value, scale, bias, epilogue_.activation == kRelu);
      }
    }
    return piece;
  }

 private:
  const Epilogue& epilogue_;
  const ChannelValues scales_, biases_;
};

}  // namespace rc

// From a sum to a result that only needs narrowing. This is unrolled over every accumulator, so the costly choices
// are made at compile time: ACTIVATION is kSilu or kGelu, or kIdentity, which also serves ReLU.
#pragma once
#include "common/epilogue.h"

namespace rc {

using In = IN_TYPE;
using Out = OUT_TYPE;

constexpr bool kIntegerOut = same<Out, i8> || same<Out, i32>;

struct alignas(8) Affine {
  f32 scale;
  f32 bias;
};

RC_DEVICE Affine affine_of(const Epilogue& epilogue, int channel) {
  return {scale_of(epilogue, channel), bias_of(epilogue, channel)};
}

// The result when there is no scale, bias or activation.
template <class S> RC_DEVICE u32 plain_result(S sum) {
  if constexpr (kIntegerOut && same<S, i32>) return sum;
  else if constexpr (kIntegerOut) return from_float<i32>(TIES_AWAY ? round_ties_away(sum) : sum);
  else return bit_cast<u32>(f32(sum));
}

template <class S> RC_DEVICE u32 result_of(const Epilogue& epilogue, S sum, int channel, Affine affine) {
  if constexpr (same<Out, i32>) {
    if (stays_integer(epilogue)) return finish_integer(epilogue, i32(sum), channel);
  }
  f32 value = multiply_add(f32(sum), affine.scale, affine.bias);
  if constexpr (ACTIVATION == kSilu) value = silu(value);
  else if constexpr (ACTIVATION == kGelu) value = gelu(value);
  else {
    // 0 for ReLU, else minus infinity. Written as a choice, it makes the compiler copy the whole epilogue.
    constexpr u32 kMinusInfinity = 0xff800000;
    const f32 least = bit_cast<f32>((epilogue.activation - kRelu) & kMinusInfinity);
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(least));
  }
  return plain_result(value);
}

}  // namespace rc

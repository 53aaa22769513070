// From a sum to an output element: scale, bias, residual, activation, the user's RC_OUTPUT_OP(v) if defined, and one
// rounding.
#pragma once
#include "common/arguments.h"
#include "common/elements.h"

namespace rc {

// rawconv/kernels/arguments.py has the same numbers.
enum Activation : u32 { kIdentity, kRelu, kSilu, kGelu };

constexpr f32 kLog2E = 1.44269504f;

// Not a maximum, which would turn NaN into 0.
RC_DEVICE f32 relu(f32 x) { return x < 0.0f ? 0.0f : x; }

RC_DEVICE f32 silu(f32 x) { return x * fast_reciprocal(1.0f + fast_exp2(-kLog2E * x)); }

// x * Phi(x). The tail comes from a Chebyshev fit of erfc with a relative error near 1e-7, so that negative x,
// where 1 + erf cancels, keeps its digits.
RC_DEVICE f32 gelu(f32 x) {
  constexpr f32 kRootHalf = 0.707106781f;
  constexpr f32 kFit[] = {0.17087277f,  -0.82215223f, 1.48851587f, -1.13520398f, 0.27886807f,
                          -0.18628806f, 0.09678418f,  0.37409196f, 1.00002368f,  -1.26551223f};
  const f32 t = fast_reciprocal(multiply_add(0.5f * kRootHalf, magnitude(x), 1.0f));
  f32 fit = kFit[0];
  RC_UNROLL for (int power = 1; power < 10; ++power) fit = multiply_add(fit, t, kFit[power]);
  const f32 tail = 0.5f * t * fast_exp2(kLog2E * multiply_add(-0.5f * x, x, fit));
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// One branch for N values. Call it from a rolled loop: each copy holds every activation.
template <int N> RC_DEVICE void activate(u32 activation, f32 (&values)[N]) {
  if (activation == kRelu) {
    RC_UNROLL for (int i = 0; i < N; ++i) values[i] = relu(values[i]);
  } else if (activation == kSilu) {
    RC_UNROLL for (int i = 0; i < N; ++i) values[i] = silu(values[i]);
  } else if (activation == kGelu) {
    RC_UNROLL for (int i = 0; i < N; ++i) values[i] = gelu(values[i]);
  }
#ifdef RC_OUTPUT_OP
  RC_UNROLL for (int i = 0; i < N; ++i) values[i] = RC_OUTPUT_OP(values[i]);
#endif
}

RC_DEVICE f32 widened(u16 bits, u32 type) { return type == kF16 ? to_float(f16{bits}) : to_float(bf16{bits}); }

// One of an array of floats whose type is chosen at run time.
RC_DEVICE f32 float_at(const void* values, u32 type, i64 index) {
  if (type == kF32) return static_cast<const f32*>(values)[index];
  return widened(static_cast<const u16*>(values)[index], type);
}

RC_DEVICE f32 scale_of(const Epilogue& epilogue, u32 channel) {
  return epilogue.scale ? float_at(epilogue.scale, epilogue.scale_type, channel) : 1.0f;
}

RC_DEVICE f32 bias_of(const Epilogue& epilogue, u32 channel) {
  return epilogue.bias ? float_at(epilogue.bias, epilogue.bias_type, channel) : 0.0f;
}

// Adds the N residuals from `index` on, which must be aligned to all N. There must be a residual.
template <int N> RC_DEVICE void add_residual(const Epilogue& epilogue, i64 index, f32 (&values)[N]) {
  if (epilogue.out_type == kF32) {
    const auto pack = *reinterpret_cast<const Pack<f32, N>*>(static_cast<const f32*>(epilogue.residual) + index);
    RC_UNROLL for (int i = 0; i < N; ++i) values[i] += pack.at[i];
  } else {
    const auto pack = *reinterpret_cast<const Pack<u16, N>*>(static_cast<const u16*>(epilogue.residual) + index);
    RC_UNROLL for (int i = 0; i < N; ++i) values[i] += widened(pack.at[i], epilogue.out_type);
  }
}

template <class Out, int N> RC_DEVICE void store_as(void* y, i64 index, const f32 (&values)[N]) {
  Pack<Out, N> pack;
  RC_UNROLL for (int i = 0; i < N; ++i) pack.at[i] = from_float<Out>(values[i]);
  *reinterpret_cast<Pack<Out, N>*>(static_cast<Out*>(y) + index) = pack;
}

// Rounds N finished values to the output's type and stores them at y[index], which must be aligned to all N.
template <int N> RC_DEVICE void store_rounded(const Epilogue& epilogue, void* y, i64 index, f32 (&values)[N]) {
  if (epilogue.out_type == kF16) return store_as<f16>(y, index, values);
  if (epilogue.out_type == kBf16) return store_as<bf16>(y, index, values);
  if (epilogue.out_type == kF32) return store_as<f32>(y, index, values);
  if (epilogue.ties_away) {
    RC_UNROLL for (int i = 0; i < N; ++i) values[i] = round_ties_away(values[i]);
  }
  if (epilogue.out_type == kI8) return store_as<i8>(y, index, values);
  store_as<i32>(y, index, values);
}

// Whether integer sums go to the output without passing through fp32, which holds only 24 bits.
RC_DEVICE bool stays_integer(const Epilogue& epilogue) {
#ifdef RC_OUTPUT_OP
  return false;
#else
  return epilogue.out_type == kI32 && !epilogue.scale && epilogue.activation <= kRelu;
#endif
}

// round(relu(sum + bias)), exactly. A fraction in the bias is rounded together with a stand-in for the whole part,
// of the same sign and parity, which is all that a tie depends on.
RC_DEVICE i32 finish_integer(const Epilogue& epilogue, i32 sum, u32 channel) {
  if (epilogue.plain) return sum;
  constexpr i64 kLargest = 0x7fffffff;
  const f32 bias = bias_of(epilogue, channel);
  const i64 whole = i64(sum) + from_float<i32>(round_toward_zero(bias));
  const i32 stand_in = (whole > 0 ? 2 : whole < 0 ? -2 : 0) + i32(whole & 1);
  const f32 near = f32(stand_in) + (magnitude(bias) < 1e9f ? bias - round_toward_zero(bias) : 0.0f);
  const i64 total = whole - stand_in + from_float<i32>(epilogue.ties_away ? round_ties_away(near) : near);
  return i32(greater(epilogue.activation == kRelu ? 0 : -kLargest - 1, lesser(total, kLargest)));
}

// The whole epilogue for N sums that lie side by side at y[index]. Sum i belongs to `channel + i * channel_step`.
template <class S, int N>
RC_DEVICE void store_outputs(const Epilogue& epilogue, void* y, i64 index, const S (&sums)[N], u32 channel,
                             u32 channel_step) {
  if constexpr (same<S, i32>) {
    if (stays_integer(epilogue)) {
      Pack<i32, N> pack;
      RC_UNROLL for (int i = 0; i < N; ++i) pack.at[i] = finish_integer(epilogue, sums[i], channel + i * channel_step);
      *reinterpret_cast<Pack<i32, N>*>(static_cast<i32*>(y) + index) = pack;
      return;
    }
  }
  f32 values[N];
  RC_UNROLL for (int i = 0; i < N; ++i) values[i] = to_float(sums[i]);
  if (!epilogue.plain) {
    RC_UNROLL for (int i = 0; i < N; ++i) {
      const u32 own = channel + i * channel_step;
      values[i] = multiply_add(values[i], scale_of(epilogue, own), bias_of(epilogue, own));
    }
    if (epilogue.residual) add_residual(epilogue, index, values);
  }
  activate(epilogue.activation, values);
  store_rounded(epilogue, y, index, values);
}

template <class S> RC_DEVICE void store_output(const Epilogue& epilogue, void* y, i64 index, S sum, u32 channel) {
  const S sums[1] = {sum};
  store_outputs(epilogue, y, index, sums, channel, 0);
}

}  // namespace rc

// One warp's 16 x 8 matrix product over 32 bytes of reduction, for each kind of arithmetic.
// `Operand` is a register of either side made ready once, and `Accumulator` a thread's four sums.
#pragma once
#include "direct/results.h"

namespace rc {

// The host defines SPLIT_FP32 for fp32 inputs that may not be rounded to tf32.
#define RC_MMA(shape_and_types, kind, d, a, b, a_part, b_part)                                                        \
  asm volatile("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3])                                                       \
               : "r"(a[0].part[a_part]), "r"(a[1].part[a_part]), "r"(a[2].part[a_part]), "r"(a[3].part[a_part]),      \
                 "r"(b[0].part[b_part]), "r"(b[1].part[b_part]))
#define RC_MMA_TF32(...) RC_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", __VA_ARGS__)

// Adds half of tf32's last place; the matrix unit then drops the low bits. Rounding toward zero keeps the largest
// numbers finite, and a NaN comes out quiet, so that dropping bits cannot turn it into an infinity.
RC_DEVICE u32 nudge_to_tf32(f32 value) {
  constexpr u32 kSignAndExponent = 0xff800000;
  constexpr f32 kHalfPlace = 0x1p-11f;
  return bit_cast<u32>(__fmaf_rz(bit_cast<f32>(bit_cast<u32>(value) & kSignAndExponent), kHalfPlace, value));
}

#if SPLIT_FP32

// fp32 as the sum of two tf32 numbers.
struct Operand {
  enum { kHigh, kLow, kParts };
  u32 part[kParts];

  static RC_DEVICE Operand of(u32 bits) {
    constexpr u32 kTf32Bits = 0xffffe000, kHalfPlace = 0x1000;
    const f32 value = bit_cast<f32>(bits);
    const u32 high = nudge_to_tf32(value) & kTf32Bits;
    return {{high, bit_cast<u32>(value - bit_cast<f32>(high)) + kHalfPlace}};
  }
};

struct Accumulator {
  f32 large[4] = {};
  f32 small[4] = {};

  RC_DEVICE void add(const Operand (&a)[4], const Operand (&b)[2]) {
    RC_MMA_TF32(small, a, b, Operand::kLow, Operand::kHigh);
    RC_MMA_TF32(small, a, b, Operand::kHigh, Operand::kLow);
    // The matrix unit truncates as it adds, so the large terms are summed outside it.
    f32 term[4] = {};
    RC_MMA_TF32(term, a, b, Operand::kHigh, Operand::kHigh);
    RC_UNROLL for (int i = 0; i < 4; ++i) large[i] += term[i];
  }

  // An infinite operand spoils the small terms, but leaves the large ones right.
  RC_DEVICE f32 sum(int i) const {
    constexpr f32 kLargestFinite = 3.4028234663852886e38f;
    return magnitude(large[i]) <= kLargestFinite ? large[i] + small[i] : large[i];
  }
};

#else

struct Operand {
  enum { kWhole, kParts };
  u32 part[kParts];

  static RC_DEVICE Operand of(u32 bits) { return {{same<In, f32> ? nudge_to_tf32(bit_cast<f32>(bits)) : bits}}; }
};

template <class T> struct PlainAccumulator {
  Sum<T> sums[4] = {};

  RC_DEVICE void add(const Operand (&a)[4], const Operand (&b)[2]) {
    if constexpr (same<T, f16>) RC_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", sums, a, b, 0, 0);
    if constexpr (same<T, bf16>) RC_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", sums, a, b, 0, 0);
    if constexpr (same<T, i8>) RC_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", sums, a, b, 0, 0);
    if constexpr (same<T, f32>) RC_MMA_TF32(sums, a, b, 0, 0);
  }

  RC_DEVICE Sum<T> sum(int i) const { return sums[i]; }
};

using Accumulator = PlainAccumulator<In>;

#endif

}  // namespace rc

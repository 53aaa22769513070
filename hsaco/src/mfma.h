// 16 x 16 products on CDNA. A lane holds one 16-byte chunk of one row. Depth may be taken in any order that both
// operands share, so a chunk feeds one, two or four instructions with no exchange between lanes.
#pragma once
#include "vectors.h"

namespace rc {

constexpr int kWarpSize = 64;

template <class T, bool Tf32> struct MatrixInstruction {
  static constexpr bool kExists = true;
  static constexpr int kSteps = 1;
  static constexpr int kSums = 4;
  using Fragment = Chunk;
  using Sums = Vector<Sum<T>, kSums>;

  template <bool Weights> static RC_DEVICE u32 offset(u32 lane, int) { return chunk_offset(lane % 16, lane / 16); }
  static RC_DEVICE Fragment load(const u8* tile, u32 offset) { return read_shared<Chunk>(tile + offset); }

  static RC_DEVICE void multiply(Sum<T> (&sums)[kSums], const Fragment& x, const Fragment& w) {
    Sums s = as_vector(sums);
#define RC_MFMA(instruction, ...)                                                                            \
  RC_UNROLL for (u32 i = 0; i < kChunkBytes / sizeof(__VA_ARGS__); ++i) {                                    \
    s = __builtin_amdgcn_mfma_##instruction(piece<__VA_ARGS__>(x, i), piece<__VA_ARGS__>(w, i), s, 0, 0, 0); \
  }
    if constexpr (same<T, f32>) {
      RC_MFMA(f32_16x16x4f32, f32)
    } else if constexpr (same<T, f16>) {
#if defined(__gfx950__)
      RC_MFMA(f32_16x16x32_f16, Vector<_Float16, 8>)
#else
      RC_MFMA(f32_16x16x16f16, Vector<_Float16, 4>)
#endif
    } else if constexpr (same<T, bf16>) {
#if defined(__gfx950__)
      RC_MFMA(f32_16x16x32_bf16, Vector<__bf16, 8>)
#elif defined(__gfx908__)
      RC_MFMA(f32_16x16x8bf16, Vector<i16, 2>)
#else
      RC_MFMA(f32_16x16x16bf16_1k, Vector<i16, 4>)
#endif
    } else {
#if defined(__gfx950__)
      RC_MFMA(i32_16x16x64_i8, Vector<i32, 4>)
#elif defined(__gfx908__) || defined(__gfx90a__)
      RC_MFMA(i32_16x16x16i8, i32)
#else
      RC_MFMA(i32_16x16x32_i8, i64)
#endif
    }
#undef RC_MFMA
    RC_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = s[i];
  }

  static RC_DEVICE u32 row_of(u32 lane, int sum) { return lane / 16 * 4 + sum; }
  static RC_DEVICE u32 column_of(u32 lane, int) { return lane % 16; }
};

}  // namespace rc

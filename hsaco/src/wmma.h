// 16 x 16 x 16 products on RDNA, which has no instruction for fp32.
#pragma once
#include "vectors.h"

namespace rc {

constexpr int kWarpSize = 32;

#if defined(__GFX12__)
// A lane holds one 16-byte chunk of one row, and the other half of the wave holds the next.
template <class T, bool Tf32> struct MatrixInstruction {
  static constexpr bool kExists = !same<T, f32>;
  static constexpr int kSteps = kRowChunks / 2;
  static constexpr int kSums = 8;
  using Fragment = Chunk;

  template <bool Weights> static RC_DEVICE u32 offset(u32 lane, int step) {
    return chunk_offset(lane % 16, 2 * step + lane / 16);
  }

  static RC_DEVICE Fragment load(const u8* tile, u32 offset) { return read_shared<Chunk>(tile + offset); }

  static RC_DEVICE void multiply(Sum<T> (&sums)[kSums], const Fragment& x, const Fragment& w) {
    auto s = as_vector(sums);
    if constexpr (same<T, f16>) {
      using Halves = Vector<_Float16, 8>;
      s = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(piece<Halves>(x, 0), piece<Halves>(w, 0), s);
    } else if constexpr (same<T, bf16>) {
      using Halves = Vector<i16, 8>;
      s = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(piece<Halves>(x, 0), piece<Halves>(w, 0), s);
    } else {
      using Bytes = Vector<i32, 2>;
      constexpr bool kSigned = true, kClamp = false;
      RC_UNROLL for (int i = 0; i < 2; ++i) {
        s = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(kSigned, piece<Bytes>(x, i), kSigned, piece<Bytes>(w, i),
                                                             s, kClamp);
      }
    }
    RC_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = s[i];
  }

  static RC_DEVICE u32 row_of(u32 lane, int sum) { return lane / 16 * kSums + sum; }
  static RC_DEVICE u32 column_of(u32 lane, int) { return lane % 16; }
};
#else
// A lane holds 16 elements of one row, and a wave's two halves hold the same ones.
template <class T, bool Tf32> struct MatrixInstruction {
  static constexpr bool kExists = !same<T, f32>;
  static constexpr int kChunks = sizeof(T);  // that 16 elements fill
  static constexpr int kSteps = kRowChunks / kChunks;
  static constexpr int kSums = 8;
  using Fragment = Pack<u32, 4 * kChunks>;

  template <bool Weights> static RC_DEVICE u32 offset(u32 lane, int step) {
    return chunk_offset(lane % 16, step * kChunks);
  }

  // A row's chunks are permuted by an exclusive or, so the second of a pair differs from the first in one bit.
  static RC_DEVICE Fragment load(const u8* tile, u32 offset) {
    Pack<Chunk, kChunks> chunks;
    RC_UNROLL for (int i = 0; i < kChunks; ++i) chunks.at[i] = read_shared<Chunk>(tile + (offset ^ i * kChunkBytes));
    return __builtin_bit_cast(Fragment, chunks);
  }

  static RC_DEVICE void multiply(Sum<T> (&sums)[kSums], const Fragment& x, const Fragment& w) {
    auto s = as_vector(sums);
    if constexpr (same<T, f16>) {
      using Halves = Vector<_Float16, 16>;
      s = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(piece<Halves>(x, 0), piece<Halves>(w, 0), s);
    } else if constexpr (same<T, bf16>) {
      using Halves = Vector<i16, 16>;
      s = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(piece<Halves>(x, 0), piece<Halves>(w, 0), s);
    } else {
      using Bytes = Vector<i32, 4>;
      constexpr bool kSigned = true, kClamp = false;
      s = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(kSigned, piece<Bytes>(x, 0), kSigned, piece<Bytes>(w, 0), s,
                                                     kClamp);
    }
    RC_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = s[i];
  }

  static RC_DEVICE u32 row_of(u32 lane, int sum) { return 2 * sum + lane / 16; }
  static RC_DEVICE u32 column_of(u32 lane, int) { return lane % 16; }
};
#endif

}  // namespace rc

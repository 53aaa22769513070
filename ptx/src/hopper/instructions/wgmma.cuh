// wgmma: a warpgroup's product of 64 rows (A) by TILE_K columns (B), over 32 bytes of depth.
//
// The host defines MATH (fp16, bf16, tf32, fp32 or int8) and TILE_K. Operands in shared memory are K-major, unless the
// kernel defines TRANSPOSE_A or TRANSPOSE_B as 1 before it includes this file.
#pragma once
#include "common/elements.h"
#include "hopper/instructions/shared_memory.cuh"
#include "hopper/instructions/wgmma_operands.cuh"

#define RC_PASTE(a, b) a##b
#define RC_JOIN(a, b) RC_PASTE(a, b)
#define RC_QUOTE(text) #text
#define RC_TEXT(macro) RC_QUOTE(macro)
#define RC_EXPAND(macro, ...) macro(__VA_ARGS__)

#ifndef TRANSPOSE_A
#define TRANSPOSE_A 0
#endif
#ifndef TRANSPOSE_B
#define TRANSPOSE_B 0
#endif

// The input type, the instruction's suffix, the sums' constraint, the flags with A in shared memory and in registers,
// and the last flag for a B that is not transposed.
#define RC_FLAGS_16_BIT ", 1, 1, " RC_TEXT(TRANSPOSE_A), ", 1, 1", ", 0"
#define RC_MATH_fp16 f16, "k16.f32.f16.f16", "+f", RC_FLAGS_16_BIT
#define RC_MATH_bf16 bf16, "k16.f32.bf16.bf16", "+f", RC_FLAGS_16_BIT
#define RC_MATH_tf32 f32, "k8.f32.tf32.tf32", "+f", ", 1, 1", ", 1, 1", ""
#define RC_MATH_fp32 RC_MATH_tf32
#define RC_MATH_int8 i8, "k32.s32.s8.s8", "+r", "", "", ""

namespace rc {

enum class Math { fp16, bf16, tf32, fp32, int8 };

constexpr bool kSplit = Math::MATH == Math::fp32;   // three tf32 products stand for each fp32 one
constexpr int kBlockPixels = 64, kWarpPixels = 16;  // the rows of a wgmma, and those whose sums one warp holds
constexpr int kSliceBytes = 32, kSliceChunks = kSliceBytes / kChunk, kSums = TILE_K / 2;

#define RC_WGMMA(suffix, kind, add, operands, ...)                                                               \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " add ", 0; wgmma.mma_async.sync.aligned.m64n" RC_TEXT(TILE_K) \
                   suffix " {" RC_JOIN(RC_NAMES_, TILE_K) "}, " operands ";}"                                    \
               : RC_JOIN(RC_SUMS_, TILE_K)(kind, sums)                                                           \
               : __VA_ARGS__)

#define RC_WGMMA_EITHER_WAY(suffix, kind, add, operands, k_major, ...)                       \
  static_assert(!TransposeB || sizeof(Input) == 2, "wgmma transposes only 16-bit operands"); \
  if constexpr (TransposeB) RC_WGMMA(suffix, kind, add, operands ", 1", __VA_ARGS__);        \
  else RC_WGMMA(suffix, kind, add, operands k_major, __VA_ARGS__)

// `wgmma` sets sums to a * b, or adds that to them. `a` is a descriptor or a warp's fragment; `b` a descriptor.
#define RC_DEFINE_WGMMA(input, suffix, kind, shared_flags, register_flags, k_major, r0, r1, r2, r3, r4, r5)        \
  using Input = input;                                                                                             \
  using Sums = Sum<Input>[kSums];                                                                                  \
  template <bool TransposeB = TRANSPOSE_B> RC_DEVICE void wgmma(Sums& sums, u64 a, u64 b, u32 add) {               \
    RC_WGMMA_EITHER_WAY(suffix, kind, r2, r0 ", " r1 ", add" shared_flags, k_major, "l"(a), "l"(b), "r"(add));     \
  }                                                                                                                \
  template <bool TransposeB = TRANSPOSE_B> RC_DEVICE void wgmma(Sums& sums, const u32(&a)[4], u64 b, u32 add) {    \
    RC_WGMMA_EITHER_WAY(suffix, kind, r5, "{" r0 ", " r1 ", " r2 ", " r3 "}, " r4 ", add" register_flags, k_major, \
                        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));                             \
  }                                                                                                                \
  /* Keeps the compiler from reading sums before the wait that completes them. */                                  \
  RC_DEVICE void pin(Sums& sums) { asm volatile("" : RC_JOIN(RC_SUMS_, TILE_K)(kind, sums)::"memory"); }

RC_EXPAND(RC_DEFINE_WGMMA, RC_JOIN(RC_MATH_, MATH), RC_JOIN(RC_REST_, TILE_K))

static_assert(TILE_K % 8 == 0 && TILE_K <= 256, "wgmma's widths");
static_assert(!TRANSPOSE_A || sizeof(Input) == 2, "wgmma transposes only 16-bit operands");

RC_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
RC_DEVICE void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> RC_DEVICE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Describes swizzled rows of `Row` bytes from `address` on. Adding n moves it on by n chunks. The swizzle goes by the
// address itself, so the start may be any row. `stride_bytes` parts groups of eight rows. A transposed operand has a
// row for each step of depth, and where it is wider than a row, it goes on `leading_bytes` further.
template <int Row>
RC_DEVICE u64 matrix_descriptor(u32 address, u32 stride_bytes = 8 * Row, u32 leading_bytes = kChunk) {
  static_assert(Row == 128 || Row == 64 || Row == 32, "the swizzles that wgmma reads");
  constexpr u64 kSwizzle = Row == 128 ? 1 : Row == 64 ? 2 : 3;
  return (address & 0x3ffff) / kChunk | u64(leading_bytes / kChunk) << 16 | u64(stride_bytes / kChunk) << 32 |
         kSwizzle << 62;
}

template <int Blocks> RC_DEVICE void clear(Sums (&sums)[Blocks]) {
  RC_UNROLL for (int block = 0; block < Blocks; ++block) {
    RC_UNROLL for (int i = 0; i < kSums; ++i) sums[block][i] = 0;
  }
}

template <int Blocks> RC_DEVICE void pin(Sums (&sums)[Blocks]) {
  RC_UNROLL for (int block = 0; block < Blocks; ++block) pin(sums[block]);
}

}  // namespace rc

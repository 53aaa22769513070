// Warpgroup matrix products: 64 pixels by TILE_K output channels, over 32 bytes of input channels.
//
// The host defines MATH (fp16, bf16, tf32, fp32 or int8), TILE_K, ROW (the bytes of input channels in a step)
// and BLOCKS (of 64 pixels, for each warpgroup).
#pragma once
#include "common/elements.h"
#include "hopper/instructions/shared_memory.cuh"
#include "hopper/instructions/tf32.cuh"
#include "hopper/instructions/wgmma_operands.cuh"

#define RC_PASTE(a, b) a##b
#define RC_JOIN(a, b) RC_PASTE(a, b)
#define RC_QUOTE(text) #text
#define RC_TEXT(macro) RC_QUOTE(macro)
#define RC_EXPAND(macro, ...) macro(__VA_ARGS__)

// With PIXEL_MAJOR, a 16-bit A operand in shared memory has a row of 64 pixels for each channel.
#ifndef PIXEL_MAJOR
#define PIXEL_MAJOR 0
#endif

// The input type, the instruction's suffix, the sums' constraint, and the flags with A in shared memory and in
// registers.
#define RC_MATH_fp16 f16, "k16.f32.f16.f16", "+f", ", 1, 1, " RC_TEXT(PIXEL_MAJOR) ", 0", ", 1, 1, 0"
#define RC_MATH_bf16 bf16, "k16.f32.bf16.bf16", "+f", ", 1, 1, " RC_TEXT(PIXEL_MAJOR) ", 0", ", 1, 1, 0"
#define RC_MATH_tf32 f32, "k8.f32.tf32.tf32", "+f", ", 1, 1", ", 1, 1"
#define RC_MATH_fp32 RC_MATH_tf32
#define RC_MATH_int8 i8, "k32.s32.s8.s8", "+r", "", ""

namespace rc {

enum class Math { fp16, bf16, tf32, fp32, int8 };

constexpr bool kSplit = Math::MATH == Math::fp32;  // three tf32 products stand for each fp32 one
constexpr int kBlockPixels = 64, kWarpPixels = 16, kSliceBytes = 32;
constexpr int kSlices = ROW / kSliceBytes, kSums = TILE_K / 2;
constexpr int kWeightBytes = TILE_K * ROW, kWeightStepBytes = kWeightBytes * (kSplit ? 2 : 1);

// `multiply` sets sums to a * b, or adds that to them. `a` is a descriptor or a warp's fragment; `b` a descriptor.
#define RC_DEFINE_MULTIPLY(input, suffix, kind, shared_flags, register_flags, r0, r1, r2, r3, r4, r5)             \
  using Input = input;                                                                                            \
  using Sums = Sum<Input>[kSums];                                                                                 \
  RC_DEVICE void multiply(Sums& sums, u64 a, u64 b, u32 add) {                                                    \
    asm volatile("{.reg .pred add; setp.ne.b32 add, " r2 ", 0; wgmma.mma_async.sync.aligned.m64n" RC_TEXT(TILE_K) \
                     suffix " {" RC_JOIN(RC_NAMES_, TILE_K) "}, " r0 ", " r1 ", add" shared_flags ";}"            \
                 : RC_JOIN(RC_SUMS_, TILE_K)(kind, sums)                                                          \
                 : "l"(a), "l"(b), "r"(add));                                                                     \
  }                                                                                                               \
  RC_DEVICE void multiply(Sums& sums, const u32(&a)[4], u64 b, u32 add) {                                         \
    asm volatile("{.reg .pred add; setp.ne.b32 add, " r5 ", 0; wgmma.mma_async.sync.aligned.m64n" RC_TEXT(TILE_K) \
                     suffix " {" RC_JOIN(RC_NAMES_, TILE_K) "}, {" r0 ", " r1 ", " r2 ", " r3 "}, " r4            \
                                                            ", add" register_flags ";}"                           \
                 : RC_JOIN(RC_SUMS_, TILE_K)(kind, sums)                                                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));                                 \
  }                                                                                                               \
  /* Keeps the compiler from reading sums before the wait that completes them. */                                 \
  RC_DEVICE void pin(Sums& sums) { asm volatile("" : RC_JOIN(RC_SUMS_, TILE_K)(kind, sums)::"memory"); }

RC_EXPAND(RC_DEFINE_MULTIPLY, RC_JOIN(RC_MATH_, MATH), RC_JOIN(RC_REST_, TILE_K))

constexpr int kStepChannels = ROW / sizeof(Input);

RC_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
RC_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> RC_DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Describes swizzled rows of `Row` bytes from `address` on, in groups of eight. Adding n moves it on by n chunks.
// The swizzle goes by the address itself, so the start may be any row.
template <int Row = ROW> RC_DEVICE u64 descriptor(u32 address, u32 group_bytes = 8 * Row) {
  constexpr u64 kSwizzle = Row == 128 ? 1 : Row == 64 ? 2 : 3;
  return (address & 0x3ffff) / kChunk | 1ull << 16 | u64(group_bytes / kChunk) << 32 | kSwizzle << 62;
}

constexpr int kSliceChunks = kSliceBytes / kChunk;

// The pixel of its warp's 16, and the byte of that pixel's first slice, whose address a lane gives to `load_matrices`.
RC_DEVICE int fragment_pixel() { return threadIdx.x % kWarpPixels; }
RC_DEVICE int fragment_byte() { return threadIdx.x & kWarpPixels ? kChunk : 0; }

// One step at fp32 accuracy. Tensor cores truncate as they add, so they sum only this step, the small products first,
// and ordinary additions carry the total.
RC_DEVICE void add_split_products(Sums& sums, u32 row, u32 weights) {
  u32 high[kSlices][4], low[kSlices][4];
  RC_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
    u32 whole[4];
    load_matrices(whole, row ^ slice * kSliceBytes);
    RC_UNROLL for (int i = 0; i < 4; ++i) split_tf32(whole[i], high[slice][i], low[slice][i]);
  }
  const u64 high_weights = descriptor(weights), low_weights = descriptor(weights + kWeightBytes);
  Sums step;
  begin_products();
  RC_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
    multiply(step, low[slice], high_weights + slice * kSliceChunks, slice);
    multiply(step, high[slice], low_weights + slice * kSliceChunks, true);
  }
  RC_UNROLL for (int slice = 0; slice < kSlices; ++slice)
      multiply(step, high[slice], high_weights + slice * kSliceChunks, true);
  commit_products();
  await_products<0>();
  pin(step);
  RC_UNROLL for (int i = 0; i < kSums; ++i) sums[i] += step[i];
}

RC_DEVICE void clear(Sums (&sums)[BLOCKS]) {
  RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
    RC_UNROLL for (int i = 0; i < kSums; ++i) sums[block][i] = 0;
  }
}

}  // namespace rc

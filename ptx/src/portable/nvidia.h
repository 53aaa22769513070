// What the tiled kernels need from sm_80 and later: cp.async, ldmatrix and mma.sync. hsaco/src/amd.h is its twin.
#pragma once
#include "portable/tile.h"

namespace rc {

constexpr int kWarpSize = 32;
constexpr int kStages = RC_STAGES;
constexpr bool kCopiesAsync = true;
constexpr int kMostBandRows = 128;  // a whole tile, which frees the sums' registers for the epilogue

// The host passes `Bytes` at the launch, since static shared memory ends at 48 KB.
template <int Bytes> RC_DEVICE u8* tile_memory() {
  extern __shared__ __align__(128) u8 dynamic_shared[];
  return dynamic_shared;
}

RC_DEVICE u32 shared_address(const u8* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Zeros are written, and nothing is read, unless `present`.
RC_DEVICE void copy_chunk_async(u8* to, const void* from, bool present) {
  asm volatile(
      "{.reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent;}" ::"r"(
          shared_address(to)),
      "l"(from), "r"(u32(present))
      : "memory");
}

RC_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending> RC_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// What is computed from it cannot be moved out of a loop.
RC_DEVICE u32 thread_index_afresh() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

RC_DEVICE void settle(u32&) {}

// Up to four bytes, zero-extended; zero unless `present`. Predicated, since a branch would keep loads from overlapping.
template <int Bytes> RC_DEVICE u32 load_or_zero(const void* from, bool present, const void*) {
  u32 value = 0;
#define RC_LOAD(type)                                                            \
  asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc." type " %0, [%1];}" \
      : "+r"(value)                                                              \
      : "l"(from), "r"(u32(present)))
  if constexpr (Bytes == 1) RC_LOAD("u8");
  else if constexpr (Bytes == 2) RC_LOAD("u16");
  else RC_LOAD("u32");
#undef RC_LOAD
  return value;
}

template <class T, bool Tf32> struct MatrixInstruction {
  static constexpr bool kExists = Tf32 || !same<T, f32>;
  static constexpr int kSteps = 2;  // to cover a tile's depth
  static constexpr int kSums = 8;
  using Fragment = Chunk;

  // Four 8 x 16-byte blocks. Weights take them in another order, so that each half's two registers are neighbours.
  template <bool Weights> static RC_DEVICE u32 offset(u32 lane, int step) {
    if constexpr (Weights) return chunk_offset(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2);
    else return chunk_offset(lane % 16, 2 * step + lane / 16);
  }

  static RC_DEVICE Fragment load(const u8* tile, u32 offset) {
    Fragment f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
                 : "r"(shared_address(tile) + offset)
                 : "memory");
    if constexpr (Tf32) {  // the tensor cores would truncate, which biases a sum
      RC_UNROLL for (int i = 0; i < 4; ++i) {
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(f.at[i]) : "f"(bit_cast<f32>(f.at[i])));
      }
    }
    return f;
  }

  static RC_DEVICE void multiply(Sum<T> (&sums)[kSums], const Fragment& x, const Fragment& w) {
    RC_UNROLL for (int half = 0; half < 2; ++half) {
      Sum<T>* s = sums + 4 * half;
#define RC_MMA(shape, types, sum)                                                                                    \
  asm("mma.sync.aligned." shape ".row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(s[0]), sum(s[1]), sum(s[2]), sum(s[3])                                                                   \
      : "r"(x.at[0]), "r"(x.at[1]), "r"(x.at[2]), "r"(x.at[3]), "r"(w.at[2 * half]), "r"(w.at[2 * half + 1]))
      if constexpr (same<T, f16>) RC_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
      else if constexpr (same<T, bf16>) RC_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
      else if constexpr (same<T, f32>) RC_MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
      else RC_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
#undef RC_MMA
    }
  }

  static RC_DEVICE u32 row_of(u32 lane, int sum) { return lane / 4 + sum / 2 % 2 * 8; }
  static RC_DEVICE u32 column_of(u32 lane, int sum) { return lane % 4 * 2 + sum % 2 + sum / 4 * 8; }
};

}  // namespace rc

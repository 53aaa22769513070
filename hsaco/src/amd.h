// What the tiled kernels in ptx/src/portable need from an AMD chip. ptx/src/portable/nvidia.h is its twin.
//
// Tiles are double-buffered in LDS: the next one travels to registers while the present one is multiplied.
// Waits and hazards are left to the compiler.
#pragma once
#include "portable/tile.h"

#if defined(__GFX9__)
#include "mfma.h"
#elif defined(__GFX11__) || defined(__GFX12__)
#include "wmma.h"
#else
#error "rawconv's matrix kernels need MFMA (gfx908, gfx90a, gfx942, gfx950) or WMMA (gfx11, gfx12)"
#endif

namespace rc {

constexpr int kStages = 2;
constexpr bool kCopiesAsync = false;
constexpr int kMostBandRows = 64;  // so that the epilogue needs no more LDS than the main loop

template <int Bytes> RC_DEVICE u8* tile_memory() {
  RC_SHARED Chunk tiles[Bytes / kChunkBytes];
  return reinterpret_cast<u8*>(tiles);
}

__attribute__((device)) void copy_chunk_async(u8*, const void*, bool);  // named only in discarded branches
RC_DEVICE u32 thread_index_afresh() { return thread_index(); }
RC_DEVICE void commit_copies() {}
template <int Pending> RC_DEVICE void await_copies() {}

// Has the value worked out here, in a vector register. Else its conditions stay in scalar ones, which run out.
RC_DEVICE void settle(u32& value) { asm volatile("" : "+v"(value)); }

// Up to four bytes, zero-extended; zero unless `present`. An absent element is read from `safe` and dropped, since a
// branch would keep loads from overlapping.
template <int Bytes> RC_DEVICE u32 load_or_zero(const void* from, bool present, const void* safe) {
  using Bits = Choose<Bytes == 1, u8, Choose<Bytes == 2, u16, u32>>;
  const u32 value = *static_cast<const Bits*>(present ? from : safe);
  u32 mask = present ? ~0u : 0;
  settle(mask);
  return value & mask;
}

}  // namespace rc

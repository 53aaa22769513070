// A tile of an operand in shared memory: rows of 64 bytes of depth, as four 16-byte chunks, whatever the type.
#pragma once
#include "common/elements.h"

namespace rc {

constexpr int kThreads = 256;
constexpr int kChunkBytes = 16;
constexpr int kRowChunks = 4;
constexpr int kRowBytes = kRowChunks * kChunkBytes;
constexpr int kFragment = 16;  // the side of the square of sums that a warp's matrix instructions give

template <class T> inline constexpr int kTileDepth = kRowBytes / sizeof(T);

using Chunk = Pack<u32, 4>;

// Chunks are permuted within their row, so that the same chunk of eight rows covers every bank. The pattern repeats
// each 16 rows, so a fragment's address is one register and a constant.
RC_DEVICE u32 chunk_offset(u32 row, u32 chunk) {
  return row * kRowBytes + (chunk ^ (row >> 1 & 3) ^ (row >> 2 & 2)) * kChunkBytes;
}

template <class T> RC_DEVICE T read_shared(const u8* address) { return *reinterpret_cast<const T*>(address); }
template <class T> RC_DEVICE void write_shared(u8* address, const T& value) { *reinterpret_cast<T*>(address) = value; }

}  // namespace rc

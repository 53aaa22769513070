// How a block's tile of outputs is divided between its waves, and the 32 x 32 MFMA that each of them repeats.
//
// Built with RC_TYPE (the element), RC_PIXELS x RC_FILTERS (the tile) and RC_WAVES.
#pragma once
#include "vectors.h"

namespace rc::large {

using Element = RC_TYPE;

constexpr int kPixels = RC_PIXELS, kFilters = RC_FILTERS, kWaves = RC_WAVES;
constexpr int kLanes = 64, kBlockThreads = kWaves * kLanes;
constexpr int kSide = 32;  // of an instruction's square of sums
constexpr int kWaveFilters = 2 * kSide, kWavesAcross = kFilters / kWaveFilters;
constexpr int kWavePixels = kPixels / (kWaves / kWavesAcross);
constexpr int kDown = kWavePixels / kSide, kAcross = kWaveFilters / kSide;
constexpr int kPixelBytes = kPixels * kRowBytes, kStageBytes = kPixelBytes + kFilters * kRowBytes;

static_assert(kFilters % kWaveFilters == 0 && kWaves % kWavesAcross == 0, "waves form a whole grid");
static_assert(kWavePixels % kSide == 0, "a wave has whole squares");

using Words = Vector<u32, 4>;  // a chunk in registers
using Square = Vector<Sum<Element>, kSide * kSide / kLanes>;

RC_DEVICE u32 lane() { return thread_index() % kLanes; }
RC_DEVICE u32 wave() { return thread_index() / kLanes; }
RC_DEVICE u32 wave_pixel() { return wave() / kWavesAcross * kWavePixels; }
RC_DEVICE u32 wave_filter() { return wave() % kWavesAcross * kWaveFilters; }

// The part of a chunk that one instruction takes from each lane. rawconv/kernels/amd/tiles.py has the same sizes.
#if defined(__gfx950__)
using Piece = Choose<same<Element, f32>, f32, Words>;
#elif defined(__gfx908__)
using Piece = Choose<same<Element, f16>, u64, u32>;
#elif defined(__gfx90a__)
using Piece = Choose<sizeof(Element) == 2, u64, u32>;
#else
using Piece = Choose<same<Element, f32>, u32, u64>;
#endif
constexpr int kPieces = kChunkBytes / sizeof(Piece);

// The weights are the first operand, so that a lane's sums come in fours of neighbouring channels of one pixel.
template <class T = Element, class S> RC_DEVICE S mfma(const Words& filters, const Words& pixels, int index, S sums) {
  const Chunk w = __builtin_bit_cast(Chunk, filters), x = __builtin_bit_cast(Chunk, pixels);
#define RC_MFMA(instruction, ...) \
  __builtin_amdgcn_mfma_##instruction(piece<__VA_ARGS__>(w, index), piece<__VA_ARGS__>(x, index), sums, 0, 0, 0)
  if constexpr (same<T, f32>) return RC_MFMA(f32_32x32x2f32, f32);
#if defined(__gfx950__)
  else if constexpr (same<T, f16>) return RC_MFMA(f32_32x32x16_f16, Vector<_Float16, 8>);
  else if constexpr (same<T, bf16>) return RC_MFMA(f32_32x32x16_bf16, Vector<__bf16, 8>);
  else return RC_MFMA(i32_32x32x32_i8, Vector<i32, 4>);
#else
  else if constexpr (same<T, f16>) return RC_MFMA(f32_32x32x8f16, Vector<_Float16, 4>);
#if defined(__gfx908__)
  else if constexpr (same<T, bf16>) return RC_MFMA(f32_32x32x4bf16, Vector<i16, 2>);
#else
  else if constexpr (same<T, bf16>) return RC_MFMA(f32_32x32x8bf16_1k, Vector<i16, 4>);
#endif
#if defined(__gfx908__) || defined(__gfx90a__)
  else return RC_MFMA(i32_32x32x8i8, i32);
#else
  else return RC_MFMA(i32_32x32x16_i8, i64);
#endif
#endif
#undef RC_MFMA
}

// A wave's operands for half of a stage's depth: each half of the wave holds one chunk of 32 rows.
struct Fragments {
  Words pixels[kDown], filters[kAcross];

  RC_DEVICE void read(const u8* stage, int half) {
    const u32 own = chunk_offset(lane() % kSide, 2 * half + lane() / kSide);
    RC_UNROLL for (int j = 0; j < kAcross; ++j) {
      filters[j] = read_shared<Words>(stage + kPixelBytes + j * kSide * kRowBytes + (wave_filter() * kRowBytes + own));
    }
    RC_UNROLL for (int i = 0; i < kDown; ++i) {
      pixels[i] = read_shared<Words>(stage + i * kSide * kRowBytes + (wave_pixel() * kRowBytes + own));
    }
  }
};

struct Sums {
  static constexpr int kInstructions = kPieces * kDown * kAcross;  // for one set of fragments

  Square at[kDown][kAcross] = {};

  RC_DEVICE void add(const Fragments& fragments) {
    RC_UNROLL for (int index = 0; index < kPieces; ++index) {
      RC_UNROLL for (int i = 0; i < kDown; ++i) {
        RC_UNROLL for (int j = 0; j < kAcross; ++j) {
          at[i][j] = mfma(fragments.filters[j], fragments.pixels[i], index, at[i][j]);
        }
      }
    }
  }
};

// A block's tile, and its part of the sum.
struct Place {
  u32 pixel, filter, group, part;
};

}  // namespace rc::large

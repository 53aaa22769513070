// What both weight-gradient kernels do alike: finding a block's work, and storing its sums.
#pragma once
#include "common/divisor.h"
#include "hopper/instructions/sync.cuh"
#include "hopper/instructions/wgmma.cuh"
#include "hopper/weight_gradient/arguments.h"

namespace rc {

constexpr bool kWide = sizeof(Input) == 4;
using Half = Choose<kWide, f16, Input>;  // wide sums are never stored so

static_assert(TILE_K % 16 == 0, "y comes in swizzled rows of at least 32 bytes");

constexpr int kSlicePixels = kSliceBytes / sizeof(Input), kChunkElements = kChunk / sizeof(Input);

// One tile, and one split's steps. Neighbouring blocks have the same steps, so they share what they read in L2.
struct Item {
  u32 row_tile, filter, group, split;  // `filter` counts within the group
  int first_step, steps;

  RC_DEVICE Item(u32 index, const Division& division) {
    row_tile = peel(index, division.row_tiles);
    filter = peel(index, division.column_tiles) * TILE_K;
    group = peel(index, division.groups);
    split = index;
    first_step = split * division.steps + lesser<int>(split, division.longer_splits);
    steps = division.steps + (split < division.longer_splits);
  }
};

// Of each 16 channels that were stored as the 8 even ones and then the 8 odd ones, the one at a place.
RC_DEVICE u32 interleaved(u32 place) { return (place & ~15u) + place % 8 * 2 + place / 8 % 2; }

// The offset of a row of the product in a filter, or -1 if it has none.
RC_DEVICE int row_offset(const SumTarget& target, u32 tap, u32 channel, bool real_tap) {
  return real_tap && channel < target.channels ? tap * target.tap_pitch + channel : -1;
}

// In assembly, or the compiler makes a branch of each.
RC_DEVICE void store_if(bool wanted, f32* to, f32 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(u32(wanted)), "l"(to),
               "f"(value));
}

RC_DEVICE void store_if(bool wanted, Half* to, u32 low, u32 high) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}" ::"r"(u32(wanted)), "l"(to),
               "r"(low), "r"(high));
}

RC_DEVICE u32 movmatrix_trans(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

using RowOffsets = int[BLOCKS][2];  // of the two rows that a thread has in each block

template <class T> RC_DEVICE T* filter_at(const SumTarget& target, const Item& item, int filter) {
  return static_cast<T*>(target.values) + item.split * target.split_pitch +
         (item.group * target.filters + filter) * target.filter_pitch;
}

// A thread's sums 4j to 4j + 3 belong to columns 8j + 2 * (lane % 4) and the next, in its two rows. Eight lanes fill a
// sector. With `even_first`, the columns are to be interleaved.
RC_DEVICE void store_floats(const Sums (&sums)[BLOCKS], const SumTarget& target, const Item& item,
                            const RowOffsets& rows, bool even_first) {
  const int spacing = afresh(1 + even_first), second_half = spacing == 2 ? 1 : 8;
  const int filter = item.filter + threadIdx.x % 4 * 2 * spacing, room = target.filters - filter;
  const int pitch = afresh(int(target.filter_pitch));
  f32* const first = filter_at<f32>(target, item, filter);
  RC_UNROLL for (int own = 0; own < kSums / 2; ++own) {
    const int column = own / 4 * 16 + own / 2 % 2 * second_half + own % 2 * spacing;
    f32* const to = afresh(first + i64(column) * pitch);
    RC_UNROLL for (int i = 0; i < 2 * BLOCKS; ++i) {
      const int row = rows[i / 2][i % 2];
      store_if(column < room && row >= 0, to + row, sums[i / 2][own / 2 * 4 + i % 2 * 2 + own % 2]);
    }
  }
}

// Halves are stored transposed, so that a lane has four channels of one filter and four lanes fill a sector. Channels
// come in fours. This is the offset of a lane's four: an odd lane's are among the warp's second eight rows.
RC_DEVICE int row_of_halves(const int (&rows)[2]) {
  const int owner = (lane_index() & 2) * 8;
  const int first = __shfl_sync(~0u, rows[0], owner), second = __shfl_sync(~0u, rows[1], owner);
  return lane_index() % 2 ? second : first;
}

RC_DEVICE void store_eight_as_halves(const f32* own, bool wanted, Half* to) {
  const bool later = lane_index() % 2;
  const u32 first = movmatrix_trans(pack_pair<Half>(own[0], own[1]));
  const u32 second = movmatrix_trans(pack_pair<Half>(own[2], own[3]));
  const u32 swapped = __shfl_xor_sync(~0u, later ? first : second, 1);
  store_if(wanted, to, later ? swapped : first, later ? second : swapped);
}

RC_DEVICE void store_halves(const Sums (&sums)[BLOCKS], const SumTarget& target, const Item& item,
                            const RowOffsets& rows) {
  const int filter = item.filter + lane_index() / 4, room = target.filters - filter;
  const i64 step = 8 * afresh(target.filter_pitch);
  RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
    const int row = row_of_halves(rows[block]);
    Half* to = filter_at<Half>(target, item, filter) + row;
    RC_UNROLL for (int column = 0; column < TILE_K; column += 8, to = afresh(to + step)) {
      store_eight_as_halves(sums[block] + column / 2, column < room && row >= 0, to);
    }
  }
}

}  // namespace rc

// A shift convolution's input as an operand; see loader.h for the interface.
#pragma once
#include "portable/indexing.h"

namespace rc {

// x is C,H,W,N: one row for each (h, w, n), and one column a channel.
struct ShiftRow {
  u32 index, h, w;
  u32 moves;  // all ones, or zero for a pixel that is not shifted
};

RC_DEVICE ShiftRow shift_row(const Planes& planes, u32 index) {
  u32 h = index;
  peel(h, planes.batch);
  const u32 w = peel(h, planes.width);
  const bool inner_h = h >= planes.margin_h && h + planes.margin_h < planes.height;
  const bool inner_w = w >= planes.margin_w && w + planes.margin_w < planes.width.value;
  return {index, h, w, inner_h && inner_w ? ~0u : 0};
}

template <class T> struct ShiftedPlanes : InputElements<T> {
  using Row = ShiftRow;
  struct alignas(16) Column {
    u32 channel;
    u32 rows, h, w;  // the shift, which wraps if it is negative
  };

  const T* base;
  const Planes& planes;
  const Product& product;
  const i32* shifts;  // (h, w) for each channel, no larger than the image

  RC_DEVICE Row row(u32 index) const { return shift_row(planes, index); }

  RC_DEVICE Column column(u32 k) const {
    const auto shift = reinterpret_cast<const Pack<u32, 2>*>(shifts)[lesser(k, product.depth - 1)];
    return {k, (shift.at[0] * planes.width.value + shift.at[1]) * planes.batch.value, shift.at[0], shift.at[1]};
  }

  RC_DEVICE void enter(Row&, u32) const {}

  RC_DEVICE bool holds(const Row& row, const Column& column) const {
    const bool h = row.h + (column.h & row.moves) < planes.height;
    const bool w = row.w + (column.w & row.moves) < planes.width.value;
    return h && w && column.channel < product.depth;
  }

  RC_DEVICE const T* address(const Row& row, const Column& column) const {
    return base + u64(column.channel) * product.rows + (row.index + (column.rows & row.moves));
  }
};

}  // namespace rc

// Where a convolution's elements lie in x, w and y. Every portable kernel of both vendors finds them here.
#pragma once
#include "common/divisor.h"
#include "common/elements.h"
#include "portable/parameters.h"

namespace rc {

struct Position {
  u32 image, d, h, w;
};

RC_DEVICE Position output_position(const Image& image, u32 row) {
  const u32 w = peel(row, image.w.outputs), h = peel(row, image.h.outputs), d = peel(row, image.d.outputs);
  return {row, d, h, w};
}

// The corner of an output's window. It may lie in the padding: coordinates then wrap, and fail an unsigned comparison.
struct Corner {
  i64 offset;
  u32 d, h, w;
};

RC_DEVICE Corner corner_of(const Image& image, const Position& at) {
  const u32 d = at.d * image.d.stride - image.d.padding;
  const u32 h = at.h * image.h.stride - image.h.padding;
  const u32 w = at.w * image.w.stride - image.w.padding;
  const i64 within = i32(d) * image.d.pitch + i32(h) * image.h.pitch + i32(w) * image.w.pitch;
  return {at.image * image.image_pitch + within, d, h, w};
}

RC_DEVICE i64 filter_offset(const Filter& filter, u32 depth) {
  const u32 within = peel(depth, filter.run);
  return depth * filter.run_pitch + within;
}

RC_DEVICE i64 output_offset(const Output& output, u32 row, u32 channel) {
  const u32 pixel = peel(row, output.pixels), inner = peel(channel, output.inner);
  return row * output.image_pitch + pixel * output.pixel_pitch + channel * output.outer_pitch + inner;
}

// What operands have in common. See loader.h for the rest of their interface.
template <class T> struct InputElements {
  using Element = T;
  static constexpr bool kWalks = false;
  template <class Row> static RC_DEVICE void drop(Row&) {}
#ifdef RC_INPUT_OP
  static constexpr bool kTransforms = true;
  static RC_DEVICE T transform(T value) { return from_float<T>(RC_INPUT_OP(to_float(value))); }
#else
  static constexpr bool kTransforms = false;
  static RC_DEVICE T transform(T value) { return value; }
#endif
};

template <class T> struct WeightElements {
  using Element = T;
#ifdef RC_WEIGHT_OP
  static constexpr bool kTransforms = true;
  static RC_DEVICE T transform(T value) { return from_float<T>(RC_WEIGHT_OP(to_float(value))); }
#else
  static constexpr bool kTransforms = false;
  static RC_DEVICE T transform(T value) { return value; }
#endif
};

// The weights of one group, as an operand whose rows are output channels.
template <class T> struct Weights : WeightElements<T> {
  using Row = const T*;
  struct alignas(16) Column {
    i64 offset;
    u32 exists;
  };

  static constexpr bool kWalks = false;

  const T* base;
  const Filter& filter;
  u32 depth;

  RC_DEVICE Row row(u32 index) const { return base + index * filter.row_pitch; }
  RC_DEVICE Column column(u32 k) const { return {filter_offset(filter, k), k < depth}; }
  RC_DEVICE void enter(Row&, u32) const {}
  // With few channels every block would read the last row many times over, queueing at one line of the cache.
  RC_DEVICE void drop(Row& row) const { row = nullptr; }
  RC_DEVICE bool holds(Row row, const Column& column) const { return column.exists && row; }
  RC_DEVICE const T* address(Row row, const Column& column) const { return row + column.offset; }
};

}  // namespace rc

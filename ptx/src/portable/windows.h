// A convolution's input as an operand; see loader.h for the interface.
#pragma once
#include "portable/product.h"

namespace rc {

// The matrix that is never formed: one row an output pixel, one column an element of its window.
struct Windows : InputElements<Element> {
  struct Row {
    const Element* corner;
    u32 d, h, w;
  };
  struct alignas(16) Column {
    u32 d, h, w, unused;
    i64 offset;
  };
  // Added to any corner, it lands outside the image: a padded extent is under 2^31.
  static constexpr u32 kNowhere = 1u << 31;

  const Element* base;
  const Image& image;
  u32 depth;

  RC_DEVICE Row row(u32 index) const {
    const Corner corner = corner_of(image, output_position(image, index));
    return {base + corner.offset, corner.d, corner.h, corner.w};
  }

  RC_DEVICE Column column(u32 k) const {
    u32 outer = k;
    const u32 inner = peel(outer, image.inner);
    const u32 w = peel(outer, image.w.taps) * image.w.dilation;
    const u32 h = peel(outer, image.h.taps) * image.h.dilation;
    const u32 d = peel(outer, image.d.taps) * image.d.dilation;
    const i64 offset = outer * image.outer_pitch + d * image.d.pitch + h * image.h.pitch + w * image.w.pitch + inner;
    return {k < depth ? d : kNowhere, h, w, 0, offset};
  }

  RC_DEVICE void enter(Row&, u32) const {}

  RC_DEVICE bool holds(const Row& row, const Column& column) const {
    const bool d = row.d + column.d < image.d.size, h = row.h + column.h < image.h.size;
    const bool w = row.w + column.w < image.w.size;
    return d && h && w;
  }

  RC_DEVICE const Element* address(const Row& row, const Column& column) const { return row.corner + column.offset; }
};

}  // namespace rc

// Implicit GEMM that knows nothing of filters or padding: the host's tables give each pointer's step from one tile to
// the next, and one bit for each element that lies inside the image. rawconv/kernels/tables.py builds them.
#include "portable/product.h"

namespace rc {

struct TabledWindows : InputElements<Element> {
  using Mask = Choose<(kDepth > 32), u64, u32>;
  static constexpr bool kWalks = true;
  struct Row {
    const Element* corner;
    u32 d, h, w;  // where its masks for each axis start
    Mask inside;
  };
  struct alignas(16) Column {
    i64 offset;
    Mask bit;
  };

  const Element* base;
  const Image& image;
  const Tables& tables;
  i64 offset;  // of this thread's column, so far

  RC_DEVICE Row row(u32 index) const {
    const Position at = output_position(image, index);
    return {base + corner_of(image, at).offset, tables.rows_d[at.d], tables.rows_h[at.h], tables.rows_w[at.w], 0};
  }

  RC_DEVICE Column column(u32 k) {
    offset += tables.steps[k];
    return {offset, Mask(1) << k % kDepth};
  }

  RC_DEVICE void enter(Row& row, u32 tile) const {
    row.inside = Mask(tables.masks[row.d + tile] & tables.masks[row.h + tile] & tables.masks[row.w + tile]);
  }

  RC_DEVICE bool holds(const Row& row, const Column& column) const { return row.inside & column.bit; }
  RC_DEVICE const Element* address(const Row& row, const Column& column) const { return row.corner + column.offset; }
};

RC_KERNEL(kThreads, RC_BLOCKS)
RC_NAME(const Element* x, const Element* w, void* y, ConvShape shape, Epilogue epilogue, Tables tables) {
  RC_FIX_SIZES(shape, epilogue);
  const Place place = place_of_block(shape.product);
  TabledWindows windows = {{}, x + place.group * shape.image.group_pitch, shape.image, tables, 0};
  multiply_tile(windows, shape.image.access, Parameters<Element, ConvShape>{x, w, y, shape, epilogue}, place,
                Patterns<kChunks, kChunks>(), Patterns<kElements, kChunks>());
}

}  // namespace rc

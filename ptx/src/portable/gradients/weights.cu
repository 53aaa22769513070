// The weight gradient as an implicit GEMM: the forward pass's windows, transposed, times y. Its depth is the pixels,
// which blocks share out. y takes the place of the weights, and the weights that of the output.
#include "portable/windows.h"

namespace rc {

// One row an element of a window, and one column an output pixel.
struct TransposedWindows : InputElements<Element> {
  struct Row {
    const Element* element;  // of the window whose corner is the image's
    u32 d, h, w;
  };
  using Column = Windows::Column;

  const Element* base;
  const Image& image;
  const Product& product;

  RC_DEVICE Row row(u32 index) const {
    const Column tap = Windows{{}, base, image, product.rows}.column(index);
    return {base + tap.offset, tap.d, tap.h, tap.w};
  }

  RC_DEVICE Column column(u32 pixel) const {
    const Corner corner = corner_of(image, output_position(image, pixel));
    return {pixel < product.depth ? corner.d : Windows::kNowhere, corner.h, corner.w, 0, corner.offset};
  }

  RC_DEVICE void enter(Row&, u32) const {}

  RC_DEVICE bool holds(const Row& row, const Column& column) const {
    const bool d = row.d + column.d < image.d.size, h = row.h + column.h < image.h.size;
    const bool w = row.w + column.w < image.w.size;
    return d && h && w;
  }

  RC_DEVICE const Element* address(const Row& row, const Column& column) const { return row.element + column.offset; }
};

RC_KERNEL(kThreads, RC_BLOCKS)
RC_NAME(const Element* x, const Element* y, void* w, ConvShape shape, Epilogue epilogue) {
  const Place place = place_of_block(shape.product);
  TransposedWindows windows = {{}, x + place.group * shape.image.group_pitch, shape.image, shape.product};
#if RC_AMD
  asm("" : "+v"(windows.base));  // the main loop has no scalar registers to spare
#endif
  multiply_tile(windows, shape.image.access, Parameters<Element, ConvShape>{x, y, w, shape, epilogue}, place,
                Patterns<kAcross, kAcross>());
}

}  // namespace rc

// Convolution as an implicit GEMM, in any layout and up to three dimensions. With no spatial extent it is a plain GEMM.
#include "portable/windows.h"

namespace rc {

RC_KERNEL(kThreads, RC_BLOCKS)
RC_NAME(const Element* x, const Element* w, void* y, ConvShape shape, Epilogue epilogue) {
  RC_FIX_SIZES(shape, epilogue);
  const Place place = place_of_block(shape.product);
  Windows windows = {{}, x + place.group * shape.image.group_pitch, shape.image, shape.product.depth};
  multiply_tile(windows, shape.image.access, Parameters<Element, ConvShape>{x, w, y, shape, epilogue}, place,
                Patterns<kChunks, kChunks>(), Patterns<kElements, kChunks>());
}

}  // namespace rc

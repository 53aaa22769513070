// Shift convolution in one kernel: a GEMM over the channels, each of which is moved as it is loaded.
#include "portable/product.h"
#include "portable/shifted_planes.h"

namespace rc {

RC_KERNEL(kThreads, RC_BLOCKS)
RC_NAME(const Element* x, const Element* w, void* y, ShiftShape shape, Epilogue epilogue, const i32* shifts) {
  RC_FIX_SIZES(shape, epilogue);
  ShiftedPlanes<Element> planes = {{}, x, shape.planes, shape.product, shifts};
  multiply_tile(planes, shape.planes.access, Parameters<Element, ShiftShape>{x, w, y, shape, epilogue},
                place_of_block(shape.product), Patterns<kAcross, kAcross>());
}

}  // namespace rc

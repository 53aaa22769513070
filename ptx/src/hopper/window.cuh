// Where an output pixel's window lies in the input.
#pragma once
#include "common/divisor.h"
#include "hopper/arguments.h"

namespace rc {

struct Window {
  int corner[3];  // negative in the padding
  int image;
};

RC_DEVICE Window window_of(u32 pixel, const Axis (&axes)[3]) {
  Window window;
  RC_UNROLL for (int i = 0; i < 3; ++i) window.corner[i] =
      int(peel(pixel, axes[i].outputs)) * axes[i].stride - axes[i].pad;
  window.image = pixel;
  return window;
}

// How many of an axis's taps lie before input position `edge`, for a window at `corner`.
RC_DEVICE u32 taps_before(int edge, int corner, const Axis& axis) {
  return lesser(quotient(greater(edge - corner, 0) + axis.dilation.value - 1, axis.dilation), axis.taps.value);
}

}  // namespace rc

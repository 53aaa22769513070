// The parameters that every portable product starts with, and how sizes are compiled in.
#pragma once
#include "common/platform.h"
#include "portable/arguments.h"

// The host may define this as assignments to the parameters' fields, which the compiler then propagates.
#ifndef RC_FIX_SIZES
#define RC_FIX_SIZES(shape, epilogue)
#endif

namespace rc {

template <class T, class Shape> struct Parameters {
  const T* x;
  const T* w;
  void* y;
  Shape shape;
  Epilogue epilogue;
};

// The same values, for use after the main loop. AMD's compiler would hold them in scalar registers all through it,
// and run out, so they are read again from the argument segment by a pointer that it cannot see through.
template <class T, class Shape> RC_DEVICE Parameters<T, Shape> read_again(const Parameters<T, Shape>& parameters) {
#if RC_AMD
  auto segment = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(segment));
  auto again = *(const Parameters<T, Shape>*)segment;
  RC_FIX_SIZES(again.shape, again.epilogue);
  // What goes only into addresses moves to vector registers, of which the main loop has left plenty.
  asm("" : "+v"(again.epilogue.bias), "+v"(again.epilogue.scale), "+v"(again.epilogue.residual));
  if constexpr (same<Shape, ConvShape>) {
    Output& output = again.shape.output;
    asm("" : "+v"(output.image_pitch), "+v"(output.pixel_pitch), "+v"(output.outer_pitch));
  }
  return again;
#else
  return parameters;
#endif
}

}  // namespace rc

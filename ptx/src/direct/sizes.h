// Sizes come at run time, unless the host defines FIX_SIZES as assignments that overwrite them with constants.
#pragma once
#include "common/divisor.h"
#include "common/overlap.h"
#include "direct/arguments.h"

namespace rc {

#ifdef FIX_SIZES
constexpr bool kSizesFixed = true;
#else
constexpr bool kSizesFixed = false;
#define FIX_SIZES
#endif

constexpr int kWarpSize = 32;
constexpr int kQuad = 4;  // lanes that share a row of a matrix fragment

RC_DEVICE int lane_index() { return thread_index() % kWarpSize; }
RC_DEVICE int warp_index() { return thread_index() / kWarpSize; }

// As `peel`, but a constant divisor is left to the compiler, which then knows the remainder's range.
RC_DEVICE int split(u32& number, const Divisor& by) {
  if constexpr (!kSizesFixed) return peel(number, by);
  const u32 remainder = number % by.value;
  number /= by.value;
  return remainder;
}

RC_DEVICE bool within(int index, int size) { return u32(index) < u32(size); }

}  // namespace rc

// Division of a number under 2^31 by a Divisor, in three instructions (Granlund and Montgomery's method).
#pragma once
#include "common/arguments.h"
#include "common/platform.h"

namespace rc {

RC_DEVICE u32 quotient(u32 number, const Divisor& by) {
  return (multiply_high(number, by.multiplier) + number) >> by.shift;
}

// Returns the remainder and leaves the quotient in `number`: it peels the fastest coordinate off a flat index.
RC_DEVICE u32 peel(u32& number, const Divisor& by) {
  const u32 rest = quotient(number, by);
  const u32 remainder = number - rest * by.value;
  number = rest;
  return remainder;
}

}  // namespace rc

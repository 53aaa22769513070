// fp32 values for tensor cores, which read only the top 19 bits.
#pragma once
#include "common/platform.h"

namespace rc {

RC_DEVICE u32 round_to_tf32(u32 bits) {
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
  return rounded;
}

// value = high + low. An infinity or a NaN goes whole into `low`, which meets only the other operand's high part:
// against a low part, of either sign or zero, an infinity would turn into NaN.
RC_DEVICE void split_tf32(u32 bits, u32& high, u32& low) {
  constexpr u32 kHalfUnit = 0x1000, kKept = 0xffffe000, kInfinity = 0x7f800000;
  const f32 rounded = __uint_as_float((bits + kHalfUnit) & kKept);
  const f32 finite = fabsf(rounded) < __uint_as_float(kInfinity) ? rounded : 0.0f;
  high = __float_as_uint(finite);
  low = __float_as_uint(__uint_as_float(bits) - finite);
}

}  // namespace rc

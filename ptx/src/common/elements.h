// The element types of tensors, and correctly rounded conversions between them and fp32.
#pragma once
#include "common/platform.h"

namespace rc {

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// A type chosen at run time. rawconv/kernels/arguments.py has the same numbers.
enum ElementType : u32 { kF16, kBf16, kF32, kI8, kI32 };

RC_DEVICE u32 size_of(u32 type) { return type == kI8 ? 1 : type == kF16 || type == kBf16 ? 2 : 4; }

// What products of T are summed in.
template <class T> using Sum = Choose<same<T, i8>, i32, f32>;

RC_DEVICE f32 to_float(f32 value) { return value; }
RC_DEVICE f32 to_float(i32 value) { return f32(value); }
RC_DEVICE f32 to_float(i8 value) { return f32(value); }
RC_DEVICE f32 to_float(bf16 value) { return bit_cast<f32>(u32(value.bits) << 16); }
RC_DEVICE f32 to_float(f16 value) {
#if RC_AMD
  return f32(bit_cast<_Float16>(value.bits));
#else
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#endif
}

template <class T> RC_DEVICE Sum<T> widen(T value) {
  if constexpr (same<T, i8>) return value;
  else return to_float(value);
}

// Rounds to nearest, ties to even. Integers saturate, and NaN becomes 0.
template <class T> RC_DEVICE T from_float(f32 value);

template <> RC_DEVICE f32 from_float<f32>(f32 value) { return value; }

#if RC_AMD
template <> RC_DEVICE f16 from_float<f16>(f32 value) { return {bit_cast<u16>(_Float16(value))}; }

template <> RC_DEVICE bf16 from_float<bf16>(f32 value) {
  constexpr u32 kQuietNan = 0x7fff, kJustUnderHalf = 0x7fff;
  const u32 bits = bit_cast<u32>(value);
  return {u16(value != value ? kQuietNan : (bits + kJustUnderHalf + (bits >> 16 & 1)) >> 16)};
}

template <> RC_DEVICE i32 from_float<i32>(f32 value) {
  constexpr f32 kLimit = 2147483648.0f;
  if (value != value) return 0;
  if (value >= kLimit) return 0x7fffffff;
  return i32(round_to_even(greater(value, -kLimit)));
}
#else
template <> RC_DEVICE f16 from_float<f16>(f32 value) {
  f16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
}

template <> RC_DEVICE bf16 from_float<bf16>(f32 value) {
  bf16 narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
}

template <> RC_DEVICE i32 from_float<i32>(f32 value) { return __float2int_rn(value); }
#endif

template <> RC_DEVICE i8 from_float<i8>(f32 value) { return i8(greater(-128, lesser(127, from_float<i32>(value)))); }

// Two 16-bit values in one word, `low` at the lower address.
template <class T> RC_DEVICE u32 pack_pair(f32 low, f32 high) {
  static_assert(sizeof(T) == 2, "only 16-bit types come in pairs");
#if RC_AMD
  return from_float<T>(low).bits | u32(from_float<T>(high).bits) << 16;
#else
  u32 pair;
  if constexpr (same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#endif
}

// Adding a half and truncating would be wrong for the float just under a half.
RC_DEVICE f32 round_ties_away(f32 value) {
  const f32 whole = round_toward_zero(value);
  return magnitude(value - whole) >= 0.5f ? whole + (value < 0 ? -1.0f : 1.0f) : whole;
}

}  // namespace rc

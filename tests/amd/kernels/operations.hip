// Each expression of operations.h over arrays: on the host, with one element a lane, and with one element a workgroup,
// for which the compiler chooses scalar instructions.
#include "common.h"

#ifdef __HIP_DEVICE_COMPILE__
#define ENTRY_POINTS(name, Result, Operand)                                                  \
  KERNEL void vector_##name(Result* out, const Operand* a, const Operand* b, const Operand* c) { \
    u32 i = block_x() * 64 + thread_x();                                                     \
    out[i] = name(a[i], b[i], c[i]);                                                         \
  }                                                                                          \
  KERNEL void scalar_##name(Result* out, const Operand* a, const Operand* b, const Operand* c) { \
    u32 i = block_x();                                                                       \
    out[i] = name(a[i], b[i], c[i]);                                                         \
  }
#else
// clang calls this to round to bf16, and libgcc has it only from GCC 13. With a bf16 result it would call itself.
extern "C" f16 __truncsfbf2(f32 value) {
  u32 bits = __builtin_bit_cast(u32, value);
  return __builtin_bit_cast(f16, u16(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}

#define ENTRY_POINTS(name, Result, Operand)                                                  \
  extern "C" void host_##name(Result* out, const Operand* a, const Operand* b, const Operand* c, int count) { \
    for (int i = 0; i < count; ++i) out[i] = name(a[i], b[i], c[i]);                         \
  }                                                                                          \
  extern "C" const char types_##name[] = #Result " " #Operand;
#endif

#define OPERATION(name, Result, Operand, ...)                                                \
  DEVICE Result name(Operand a, Operand b, Operand c) { return __VA_ARGS__; }                \
  ENTRY_POINTS(name, Result, Operand)

#include "operations.h"

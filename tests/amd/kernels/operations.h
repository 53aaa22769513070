// Expressions that are compiled both for the host and for each AMD target, so that the host's processor judges the
// interpreter. OPERATION(name, result type, operand type, expression in a, b and c). None has undefined behaviour.

#define INTEGER_OPERATIONS(T, U, BITS)                                                     \
  OPERATION(add_##T, T, T, U(a) + U(b) + U(c))                                             \
  OPERATION(subtract_##T, T, T, U(a) - U(b) - 77)                                          \
  OPERATION(multiply_add_##T, T, T, 1u * U(a) * U(b) + U(c))                               \
  OPERATION(divide_##T, T, T, a / T((b & ~T(1)) | 2))                                      \
  OPERATION(remainder_##T, T, T, a % T((b & ~T(1)) | 2))                                   \
  OPERATION(divide_by_constant_##T, T, T, a / 7 + b % 3)                                   \
  OPERATION(shift_left_##T, T, T, (U(a) << (b & (BITS - 1))) + (U(c) << 3))                \
  OPERATION(shift_right_##T, T, T, (a >> (b & (BITS - 1))) ^ (c >> 5))                     \
  OPERATION(logic_##T, T, T, ((a & b) | (~a & c)) ^ (b | ~c))                              \
  OPERATION(field_##T, T, T, T(U(a) << 2) >> 4 | (b >> 3 & 7))                             \
  OPERATION(least_##T, T, T, __builtin_elementwise_min(__builtin_elementwise_min(a, b), c)) \
  OPERATION(greatest_##T, T, T, __builtin_elementwise_max(__builtin_elementwise_max(a, b), c)) \
  OPERATION(clamp_##T, T, T, a < 3 ? 3 : a > 100 ? 100 : a)                                \
  OPERATION(compare_##T, u32, T, (a < b) + 2 * (a <= c) + 4 * (b == c) + 8 * (a > 9) + 16 * (a != b && c >= b)) \
  OPERATION(saturate_##T, T, T, __builtin_elementwise_add_sat(a, b) ^ __builtin_elementwise_sub_sat(b, c)) \
  OPERATION(widen_##T, i64, T, a)                                                          \
  OPERATION(to_float_##T, f32, T, f32(a))

INTEGER_OPERATIONS(i8, u8, 8)
INTEGER_OPERATIONS(u8, u8, 8)
INTEGER_OPERATIONS(i16, u16, 16)
INTEGER_OPERATIONS(u16, u16, 16)
INTEGER_OPERATIONS(i32, u32, 32)
INTEGER_OPERATIONS(u32, u32, 32)
INTEGER_OPERATIONS(i64, u64, 64)
INTEGER_OPERATIONS(u64, u64, 64)

OPERATION(magic_division, u32, u32, (u32(u64(a) * b >> 32) + a) >> (c & 31))
OPERATION(signed_high_product, i32, i32, i64(a) * b >> 32)
OPERATION(wide_index, i64, i32, u64(i64(a) * b) + c)
OPERATION(narrow_product, u32, u32, (a & 0xffffff) * (b & 0xffff) + c)
OPERATION(narrow_signed_product, i32, i32, u32((a >> 16) * (b >> 18)) + c)
OPERATION(count_bits, u32, u32, __builtin_popcount(a) + 64 * __builtin_clz(b | 1) + 4096 * __builtin_ctz(c | 1u << 31))
OPERATION(reverse, u32, u32, __builtin_bitreverse32(a) ^ __builtin_bswap32(b))
OPERATION(rotate, u32, u32, __builtin_rotateleft32(a, b) + __builtin_rotateright32(c, 8))
OPERATION(pack_bytes, u32, u32, (a & 0xff) | (b >> 8 & 0xff00) | (c << 16))
OPERATION(absolute, i32, i32, __builtin_abs(a | 1))

#define FLOAT_OPERATIONS(T)                                                                  \
  OPERATION(add_##T, T, T, a + b)                                                            \
  OPERATION(subtract_##T, T, T, T(__builtin_elementwise_abs(a)) - b)                         \
  OPERATION(multiply_##T, T, T, -a * b)                                                      \
  OPERATION(scale_##T, T, T, a * T(0.5))                                                     \
  OPERATION(relu_##T, T, T, a < T(0) ? T(0) : a)                                             \
  OPERATION(compare_##T, u32, T, (a < b) + 2 * !(a <= c) + 4 * (b == c) + 8 * (a != a) + 16 * (a >= T(1))) \
  OPERATION(to_f32_##T, f32, T, f32(a))                                                      \
  OPERATION(from_f32_##T, T, f32, T(a))                                                      \
  OPERATION(mixed_##T, f32, T, __builtin_fmaf(f32(a), f32(b), f32(c)))

FLOAT_OPERATIONS(f16)
FLOAT_OPERATIONS(bf16)
FLOAT_OPERATIONS(f32)
FLOAT_OPERATIONS(f64)

OPERATION(fused, f32, f32, __builtin_fmaf(a, -b, c))
OPERATION(fused_constant, f32, f32, __builtin_fmaf(__builtin_fmaf(a, 1.7f, b), c, 0.3f))
OPERATION(divide_f32, f32, f32, a / b)
OPERATION(limits_f32, f32, f32, __builtin_fminf(__builtin_fmaxf(a, -128.0f), 127.0f))
OPERATION(round_f32, f32, f32, __builtin_rintf(a) + __builtin_floorf(b) + __builtin_ceilf(c) + __builtin_truncf(a))
OPERATION(to_int, i32, f32, __builtin_fabsf(a) < 1e9f ? i32(a) : 0)
OPERATION(to_unsigned, u32, f32, a > 0 && a < 4e9f ? u32(a) : 0)
OPERATION(copy_sign, f32, f32, __builtin_copysignf(a, b))
OPERATION(is_finite, u32, f32, __builtin_isfinite(a) + 2 * __builtin_isnormal(b))
OPERATION(power_of_two, f32, f32, __builtin_ldexpf(a, b > 0 ? 9 : -9))
OPERATION(square_root, f32, f32, __builtin_sqrtf(a))
OPERATION(approximate_exp, f32, f32, __builtin_expf(a))
OPERATION(approximate_log, f32, f32, __builtin_logf(__builtin_fabsf(a) + 2))

// Pairs, which the compiler turns into packed instructions.
#define PAIR(T, x) __builtin_bit_cast(vec<T, 2>, x)
OPERATION(pair_i16, u32, u32, __builtin_bit_cast(u32, PAIR(u16, a).yx * PAIR(u16, b) + (PAIR(u16, c) >> 3) - u16(5)))
OPERATION(pair_f16, f32, f16, f32((vec<f16, 2>{a, b} * vec<f16, 2>{c, -a}).y) - f32((vec<f16, 2>{a, b} * vec<f16, 2>{c, -a}).x))
OPERATION(pair_f32, f32, f32, __builtin_reduce_max(vec<i32, 2>(vec<f32, 2>{a, b} * vec<f32, 2>{c, c} + 1.0f > 2.0f) * vec<i32, 2>{-1, -2}))

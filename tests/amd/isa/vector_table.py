"""What each plain vector instruction computes."""

import functools

import numpy as np

from tests.amd.isa import arithmetic as alu

INTEGERS = "u16 i16 u32 i32"
FLOATS = "f16 f32 f64"
EXACT = {np.dtype("f2"): np.float64, np.dtype("f4"): np.float64, np.dtype("f8"): np.longdouble}


def fused(a, b, c):
    return a.astype(EXACT[a.dtype]) * b + c


def least(*values):
    return functools.reduce(np.fmin, values)


def greatest(*values):
    return functools.reduce(np.fmax, values)


def median(a, b, c):
    return np.where((a != a) | (b != b) | (c != c), least(a, b, c), greatest(least(a, b), least(greatest(a, b), c)))


def to_integer(values, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, limits.max).astype(dtype)


def half_bits(values):
    return values.astype(np.float16).view(np.uint16).astype(np.uint32)


def to_bfloat_bits(values):
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), bits >> 16 | 0x40, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def from_bfloat_bits(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def permute_bytes(high, low, selectors):
    pair = alu.wide(high) << 32 | low
    result = 0
    for position in (0, 8, 16, 24):
        selector = selectors >> position & 0xFF
        byte = pair >> 8 * (selector & 7) & 0xFF
        if selector.max() >= 8:  # 8 to 11 spread the sign of a 16-bit part; 12 is 0x00; the rest are 0xff
            sign = (pair >> 16 * (selector & 3) + 15 & 1) * 0xFF
            byte = np.where(selector < 8, byte, np.where(selector < 12, sign, (selector > 12) * np.uint64(0xFF)))
        result = result | byte << position
    return result


def dot(element):
    def parts(bits):
        values = bits[..., None].view(element)
        return values.astype(np.float64 if values.dtype.kind == "f" else np.int64)

    return lambda a, b, c: (parts(a) * parts(b)).sum(axis=-1) + c


def in_class(value, mask):
    """The mask's bits: signalling and quiet NaN; -inf, -normal, -subnormal, -0; +0, +subnormal, +normal, +inf."""
    size = np.abs(value)
    rank = (size > 0).astype(np.int8) + (size >= np.finfo(value.dtype).smallest_normal) + np.isinf(size)
    quiet = value.view(f"u{value.itemsize}") >> np.finfo(value.dtype).nmant - 1 & 1
    position = np.where(np.isnan(value), quiet.astype(np.int8), np.where(np.signbit(value), 5 - rank, 6 + rank))
    return mask >> position & 1 == 1


OPERATIONS = alu.Table()
define = OPERATIONS.define

# Moves and logic.
define("v_mov_{} v_accvgpr_read_{} v_accvgpr_write_{} v_accvgpr_mov_{}", "b16 b32 b64", lambda a: a)
define("v_not_{}", "b16 b32", np.invert)
define("v_and_{}", "b16 b32", np.bitwise_and)
define("v_or_{}", "b16 b32", np.bitwise_or)
define("v_xor_{}", "b16 b32", np.bitwise_xor)
define("v_xnor_{}", "b32", lambda a, b: ~(a ^ b))
define("v_or3_{}", "b32", lambda a, b, c: a | b | c)
define("v_xor3_{}", "b32", lambda a, b, c: a ^ b ^ c)
define("v_and_or_{}", "b32", lambda a, b, c: a & b | c)
define("v_xad_{}", "u32", lambda a, b, c: (a ^ b) + c)
define("v_cndmask_{}", "b16 b32", lambda a, b, mask: np.where(mask, b, a), "T = T T mask")

# Shifts and bit fields.
define("v_lshlrev_{}", "b16 b32 b64", lambda count, a: alu.shift_left(a, count), "T = u32 T")
define("v_lshrrev_{}", "b16 b32 b64", lambda count, a: alu.shift_right(a, count), "T = u32 T")
define("v_ashrrev_{}", "i16 i32 i64", lambda count, a: alu.shift_right(a, count), "T = u32 T")
define("v_lshl_or_{}", "b32", lambda a, count, c: alu.shift_left(a, count) | c)
define("v_lshl_add_{}", "u32", lambda a, count, c: alu.shift_left(a, count) + c)
define("v_lshl_add_{}", "u64", lambda a, count, c: alu.shift_left(a, count & 7) + c, "T = T u32 T")
define("v_add_lshl_{}", "u32", lambda a, b, count: alu.shift_left(a + b, count))
define("v_alignbit_{}", "b32", lambda high, low, count: (alu.wide(high) << 32 | low) >> (count & 31))
define("v_alignbyte_{}", "b32", lambda high, low, count: (alu.wide(high) << 32 | low) >> 8 * (count & 3))
define("v_bfe_{}", "u32 i32", lambda a, offset, width: alu.bit_field(a, offset, width & 31), "T = T u32")
define("v_bfi_{}", "b32", lambda mask, a, b: mask & a | ~mask & b)
define("v_bfm_{}", "b32", alu.ones)
define("v_bfrev_{}", "b32", alu.reverse_bits)
define("v_perm_{}", "b32", permute_bytes)
define("v_bcnt_u32_{}", "b32", lambda a, b: np.bitwise_count(a) + b)
define("v_ffbh_{} v_clz_i32_{}", "u32", alu.leading_zeros)
define("v_ffbh_{} v_cls_{}", "i32", alu.leading_sign_bits)
define("v_ffbl_{} v_ctz_i32_{}", "b32", alu.trailing_zeros)

# Arithmetic.
define("v_add_{} v_add_nc_{}", f"{INTEGERS} {FLOATS}", np.add)
define("v_sub_{} v_sub_nc_{}", f"{INTEGERS} {FLOATS}", np.subtract)
define("v_subrev_{} v_subrev_nc_{}", f"{INTEGERS} {FLOATS}", lambda a, b: b - a)
define("v_add3_{}", "u32", lambda a, b, c: a + b + c)
define("v_mul_lo_{} v_mul_{}", f"u16 u32 {FLOATS}", np.multiply)
define("v_mul_hi_{}", "u32 i32", alu.high_product)
define("v_mad_{} v_mad_legacy_{} v_mac_{} v_madak_{} v_madmk_{}", "u16 i16 f16 f32", lambda a, b, c: a * b + c)
define("v_fma_{} v_fmac_{} v_fmaak_{} v_fmamk_{}", FLOATS, fused)
define("v_sad_{}", "u32", lambda a, b, c: greatest(a, b) - least(a, b) + c)
for _sign in "ui":
    _word, _half = f"{_sign}32", f"{_sign}16"
    define(f"v_mul_{{}}_{_sign}24", _word, lambda a, b: alu.low_24(a) * alu.low_24(b))
    define(f"v_mul_hi_{{}}_{_sign}24", _word, lambda a, b: alu.high_product(alu.low_24(a), alu.low_24(b)))
    define(f"v_mad_{{}}_{_sign}24", _word, lambda a, b, c: alu.low_24(a) * alu.low_24(b) + c)
    define(f"v_mad_{{}}_{_half}", _word, lambda a, b, c: alu.wide(a) * b + c, f"T = {_half} {_half} T")
define("v_min_{} v_min3_{}", f"{INTEGERS} {FLOATS}", least)
define("v_max_{} v_max3_{}", f"{INTEGERS} {FLOATS}", greatest)
define("v_med3_{}", f"{INTEGERS} {FLOATS}", median)
define("v_minmax_{}", f"{INTEGERS} {FLOATS}", lambda a, b, c: greatest(least(a, b), c))
define("v_maxmin_{}", f"{INTEGERS} {FLOATS}", lambda a, b, c: least(greatest(a, b), c))
define("v_minimum3_{}", "f32", lambda a, b, c: np.minimum(np.minimum(a, b), c))
define("v_maximum3_{}", "f32", lambda a, b, c: np.maximum(np.maximum(a, b), c))
define("v_dot2_{}_f16 v_dot2c_{}_f16 v_dot2acc_{}_f16", "f32", dot(np.float16), "T = b32 b32 T")
define("v_dot4_{}_i8 v_dot4c_{}_i8", "i32", dot(np.int8), "T = b32 b32 T")
define("v_dot4_{}_u8", "u32", dot(np.uint8))

# Functions. The hardware's are within 1 ULP of these, not equal to them.
define("v_rcp_{} v_rcp_iflag_{}", FLOATS, lambda a: 1 / a)
define("v_sqrt_{}", FLOATS, np.sqrt)
define("v_rsq_{}", FLOATS, lambda a: 1 / np.sqrt(a.astype(np.float64)))
define("v_exp_{}", FLOATS, lambda a: np.exp2(a.astype(np.float64)))
define("v_log_{}", FLOATS, lambda a: np.log2(a.astype(np.float64)))
define("v_floor_{}", FLOATS, np.floor)
define("v_ceil_{}", FLOATS, np.ceil)
define("v_trunc_{}", FLOATS, np.trunc)
define("v_rndne_{}", FLOATS, np.rint)
define("v_ldexp_{}", "f32 f64", np.ldexp, "T = T i32")
define("v_frexp_mant_{}", FLOATS, lambda a: np.frexp(a)[0])
define("v_frexp_exp_i32_{}", "f32 f64", lambda a: np.frexp(a)[1], "i32 = T")
# The division sequence yields the IEEE quotient, so its last step computes that outright, from the original operands.
define("v_div_fmas_{}", FLOATS, fused)
define("v_div_fixup_{}", FLOATS, lambda estimate, divisor, dividend: dividend / divisor)

# Conversions.
for _type in FLOATS.split():
    define(f"v_cvt_{_type}_{{}}", f"{INTEGERS} {FLOATS}", lambda a: a, f"{_type} = T")
for _type, _dtype in {"i16": np.int16, "u16": np.uint16, "i32": np.int32, "u32": np.uint32}.items():
    define(f"v_cvt_{_type}_{{}}", FLOATS, functools.partial(to_integer, dtype=_dtype), f"{_type} = T")
for _byte in range(4):
    define(f"v_cvt_f32_ubyte{_byte}", "u32", lambda a, shift=8 * _byte: a >> shift & 0xFF, "f32 = T")
define("v_cvt_{}_i16", "i32", lambda a: a, "T = i16")
define("v_cvt_{}_u16", "u32", lambda a: a, "T = u16")
define("v_cvt_f32_bf16", "b16", from_bfloat_bits, "f32 = T")
define("v_cvt_pk_bf16_{}", "f32", lambda a, b: to_bfloat_bits(a) | to_bfloat_bits(b) << 16, "b32 = T")
define("v_cvt_pk_f16_{} v_pack_b32_{}", "f16 f32", lambda a, b: half_bits(a) | half_bits(b) << 16, "b32 = T")

ACCUMULATES = ("v_mac_", "v_fmac_", "v_pk_fmac_", "v_dot2c_", "v_dot4c_", "v_dot2acc_")


def _carrying(compute):
    def with_carry(*values):
        exact = compute(*(value.astype(np.int64) for value in values))
        return exact, exact >> 32 != 0

    return with_carry


def _multiply_add_64(a, b, c):
    total = alu.wide(a) * b + c
    return total, total < c


# These also write a lane mask, named by their second operand.
WITH_CARRY = alu.Table()
for _names, _compute in {
    "v_add_co_{} v_addc_co_{} v_add_co_ci_{}": lambda a, b, carry=0: a + b + carry,
    "v_sub_co_{} v_subb_co_{} v_sub_co_ci_{}": lambda a, b, borrow=0: a - b - borrow,
    "v_subrev_co_{} v_subbrev_co_{} v_subrev_co_ci_{}": lambda a, b, borrow=0: b - a - borrow,
}.items():
    WITH_CARRY.define(_names, "u32", _carrying(_compute), "T = T T mask")
WITH_CARRY.define("v_mad_u64_{}", "u32", _multiply_add_64, "u64 = T T u64")
WITH_CARRY.define("v_mad_i64_{}", "i32", _multiply_add_64, "i64 = T T i64")
WITH_CARRY.define("v_div_scale_{}", "f32 f64", lambda a, divisor, dividend: (a, False))

_FLOAT_COMPARISONS = {
    **{name: alu.INTEGER_COMPARISONS[name] for name in ("lt", "le", "gt", "ge", "eq")},
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
}
COMPARISONS = alu.Table()
for _name, _function in alu.INTEGER_COMPARISONS.items():
    COMPARISONS.define(f"v_cmp_{_name}_{{}}", f"{INTEGERS} u64 i64", _function)
for _name, _function in _FLOAT_COMPARISONS.items():
    _opposite = "u" if _name == "o" else f"n{_name}"
    COMPARISONS.define(f"v_cmp_{_name}_{{}}", FLOATS, _function)
    COMPARISONS.define(f"v_cmp_{_opposite}_{{}}", FLOATS, lambda a, b, holds=_function: ~holds(a, b))
COMPARISONS.define("v_cmp_class_{}", FLOATS, in_class, "T = T u32")

"""What each plain vector instruction computes."""

import functools

import numpy as np

from rawconv.cpu.amdgpu.instructions.arithmetic import bits, floats
from rawconv.cpu.amdgpu.instructions.arithmetic.floats import greatest, least, maximum, minimum
from rawconv.cpu.amdgpu.instructions.arithmetic.table import Function, Table
from rawconv.cpu.machine.values import F64, U32, Value
from rawconv.numerics import rounding
from rawconv.numerics.types import FLOATS as FORMS

INTEGERS = "u16 i16 u32 i32"
FLOATS = "f16 f32 f64"
NUMBERS = f"{INTEGERS} {FLOATS}"

# These take their destination as a last source.
ACCUMULATES = ("v_mac_", "v_fmac_", "v_pk_fmac_", "v_dot2c_", "v_dot4c_", "v_dot8c_", "v_dot2acc_")


def _permute_bytes(high: Value, low: Value, selectors: Value) -> Value:
    pair = bits.wide(high) << 32 | low
    result: Value = 0
    for position in (0, 8, 16, 24):
        selector = selectors >> position & 0xFF
        byte = pair >> 8 * (selector & 7) & 0xFF
        if selector.max() >= 8:  # 8 to 11 spread the sign of a 16-bit part; 12 is 0x00; the rest are 0xff
            sign = (pair >> 16 * (selector & 3) + 15 & 1) * 0xFF
            byte = np.where(selector < 8, byte, np.where(selector < 12, sign, (selector > 12) * np.uint64(0xFF)))
        result = result | byte << position
    return result


def integer_dot(width: int, a_signed: bool, b_signed: bool) -> Function:
    def dot(a: Value, b: Value, c: Value) -> Value:
        left, right = (bits.as_bytes(word.astype(U32, copy=False)) for word in (a, b))
        return (bits.integers(left, width, a_signed) * bits.integers(right, width, b_signed)).sum(axis=-1) + c

    return dot


def _float_dot(a_type: str, b_type: str) -> Function:
    def numbers(word: Value, name: str) -> Value:
        return rounding.decode(bits.items(bits.as_bytes(word), FORMS[name].bits), FORMS[name]).astype(F64)

    return lambda a, b, c: (numbers(a, a_type) * numbers(b, b_type)).sum(axis=-1) + c


def _bfloat_dot(a: Value, b: Value, c: Value) -> Value:
    form = FORMS["bf16"]
    return rounding.encode(_float_dot("bf16", "bf16")(a, b, rounding.decode(c, form)), form)


def _differences(a: Value, b: Value, width: int, masked: bool = False) -> Value:
    left, right = (bits.integers(bits.as_bytes(word), width, signed=False) for word in (a, b))
    return (np.abs(left - right) * ((right != 0) | (not masked))).sum(axis=-1)


def _average_bytes(a: Value, b: Value, roundings: Value) -> Value:
    x, y, up = (bits.integers(bits.as_bytes(word), 8, signed=False) for word in (a, b, roundings))
    return bits.packed(x + y + (up & 1) >> 1, 8).view(U32)[..., 0]


def _pair(convert: Function, width: int = 16) -> Function:
    mask = (1 << width) - 1
    return lambda a, b: convert(a).astype(U32) & mask | (convert(b).astype(U32) & mask) << width


def _saturating(dtype: str, mode: str = "rz") -> Function:
    return lambda values: rounding.round_to(values, dtype, mode)


def _normalised(dtype: str) -> Function:
    largest = np.iinfo(dtype).max
    return lambda values: rounding.round_to(np.clip(values.astype(F64), -1, 1) * largest, dtype)


def _encoding(name: str, mode: str = "rn") -> Function:
    return lambda values: rounding.encode(values, FORMS[name], mode)


def _shifted_bytes(dtype: str) -> Function:
    return lambda a, b, count: _pair(_saturating(dtype), 8)(bits.shift_right(a, count), bits.shift_right(b, count))


def _insert_byte(value: Value, position: Value, word: Value) -> Value:
    shift = 8 * (position & 3)
    return word & ~(np.uint32(0xFF) << shift) | rounding.round_to(value, "uint8").astype(U32) << shift


OPERATIONS = Table()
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
define("v_prng_{}", "b32", lambda a: a << 1 ^ (a >> 31) * 197)

# Shifts and bit fields.
define("v_lshlrev_{}", "b16 b32 b64", lambda count, a: bits.shift_left(a, count), "T = u32 T")
define("v_lshrrev_{}", "b16 b32 b64", lambda count, a: bits.shift_right(a, count), "T = u32 T")
define("v_ashrrev_{}", "i16 i32 i64", lambda count, a: bits.shift_right(a, count), "T = u32 T")
define("v_lshl_or_{}", "b32", lambda a, count, c: bits.shift_left(a, count) | c)
define("v_lshl_add_{}", "u32", lambda a, count, c: bits.shift_left(a, count) + c)
define("v_lshl_add_{}", "u64", lambda a, count, c: bits.shift_left(a, count & 7) + c, "T = T u32 T")
define("v_add_lshl_{}", "u32", lambda a, b, count: bits.shift_left(a + b, count))
define("v_alignbit_{}", "b32", lambda high, low, count: (bits.wide(high) << 32 | low) >> (count & 31))
define("v_alignbyte_{}", "b32", lambda high, low, count: (bits.wide(high) << 32 | low) >> 8 * (count & 3))
define("v_bfe_{}", "u32 i32", lambda a, offset, width: bits.bit_field(a, offset, width & 31), "T = T u32")
define("v_bfi_{}", "b32", lambda mask, a, b: mask & a | ~mask & b)
define("v_bfm_{}", "b32", bits.ones)
define("v_bfrev_{}", "b32", bits.reverse_bits)
define("v_perm_{}", "b32", _permute_bytes)
define("v_bcnt_u32_{}", "b32", lambda a, b: np.bitwise_count(a) + b)
define("v_ffbh_{} v_clz_i32_{}", "u32", bits.leading_zeros)
define("v_ffbh_{} v_cls_{}", "i32", bits.leading_sign_bits)
define("v_ffbl_{} v_ctz_i32_{}", "b32", bits.trailing_zeros)

# Sums and products.
define("v_add_{} v_add_nc_{}", NUMBERS, np.add)
define("v_sub_{} v_sub_nc_{}", NUMBERS, np.subtract)
define("v_subrev_{} v_subrev_nc_{}", NUMBERS, floats.subtract_reversed)
define("v_add3_{}", "u32", lambda a, b, c: a + b + c)
define("v_mul_lo_{} v_mul_{}", f"u16 u32 {FLOATS}", np.multiply)
define("v_mul_hi_{}", "u32 i32", bits.high_product)
define("v_mad_{} v_mad_legacy_{}", "u16 i16", lambda a, b, c: a * b + c)
define("v_mad_{} v_mad_legacy_{} v_mac_{} v_madak_{} v_madmk_{}", "f16 f32", floats.unfused)
define("v_fma_{} v_fma_legacy_{} v_fmac_{} v_fmaak_{} v_fmamk_{}", FLOATS, floats.fused)
define("v_mul_legacy_{} v_mul_dx9_zero_{}", "f32", lambda a, b: np.multiply(*floats.zero_wins(a, b)))
define("v_mad_legacy_{}", "f32", lambda a, b, c: np.multiply(*floats.zero_wins(a, b)) + c)
define("v_fma_dx9_zero_{} v_fmac_dx9_zero_{}", "f32", lambda a, b, c: floats.fused(*floats.zero_wins(a, b), c))
for _word, _sign in ("u32", "u"), ("i32", "i"):
    _half = f"{_sign}16"
    define(f"v_mul_{{}}_{_sign}24", _word, lambda a, b: bits.low_24(a) * bits.low_24(b))
    define(f"v_mul_hi_{{}}_{_sign}24", _word, lambda a, b: bits.high_product(bits.low_24(a), bits.low_24(b)))
    define(f"v_mad_{{}}_{_sign}24", _word, lambda a, b, c: bits.low_24(a) * bits.low_24(b) + c)
    define(f"v_mad_{{}}_{_half}", _word, lambda a, b, c: bits.wide(a) * b + c, f"T = {_half} {_half} T")
    for _count in (2, 4, 8):
        _names = f"v_dot{_count}_{{}}_{_sign}{32 // _count} v_dot{_count}c_{{}}_{_sign}{32 // _count}"
        define(_names, _word, integer_dot(32 // _count, _sign == "i", _sign == "i"), "T = b32 b32 T")
for _type, _form in ("f16", "fp16"), ("bf16", "bf16"):
    _dot = _float_dot(_form, _form)
    define("v_dot2_f32_{} v_dot2c_f32_{} v_dot2acc_f32_{}", _type, _dot, "f32 = Tx2 Tx2 f32")
define("v_dot2_f16_{}", "f16", _float_dot("fp16", "fp16"), "T = Tx2 Tx2 T")
define("v_dot2_bf16_{}", "bf16", _bfloat_dot, "T = Tx2 Tx2 T")
for _type, _form in ("fp8", "e4m3"), ("bf8", "e5m2"):
    define("v_dot4_f32_fp8_{}", _type, _float_dot("e4m3", _form), "f32 = b32 b32 f32")
    define("v_dot4_f32_bf8_{}", _type, _float_dot("e5m2", _form), "f32 = b32 b32 f32")
define("v_sad_{}", "u32", lambda a, b, c: greatest(a, b) - least(a, b) + c)
define("v_sad_u8", "u32", lambda a, b, c: _differences(a, b, 8) + c)
define("v_sad_hi_u8", "u32", lambda a, b, c: (_differences(a, b, 8) << 16) + c)
define("v_sad_u16", "u32", lambda a, b, c: _differences(a, b, 16) + c)
define("v_msad_u8", "u32", lambda a, b, c: _differences(a, b, 8, masked=True) + c)
define("v_lerp_u8", "u32", _average_bytes)

# Order.
define("v_min_{} v_min3_{} v_min_num_{} v_min3_num_{}", NUMBERS, least)
define("v_max_{} v_max3_{} v_max_num_{} v_max3_num_{}", NUMBERS, greatest)
define("v_med3_{} v_med3_num_{}", NUMBERS, floats.median)
define("v_minmax_{} v_minmax_num_{}", NUMBERS, lambda a, b, c: greatest(least(a, b), c))
define("v_maxmin_{} v_maxmin_num_{}", NUMBERS, lambda a, b, c: least(greatest(a, b), c))
define("v_minimum_{} v_minimum3_{}", FLOATS, minimum)
define("v_maximum_{} v_maximum3_{}", FLOATS, maximum)
define("v_minimummaximum_{}", FLOATS, lambda a, b, c: maximum(minimum(a, b), c))
define("v_maximumminimum_{}", FLOATS, lambda a, b, c: minimum(maximum(a, b), c))

# Functions. The hardware's are approximations of these.
define("v_rcp_{} v_rcp_iflag_{} v_s_rcp_{}", FLOATS, lambda a: 1 / a)
define("v_sqrt_{} v_s_sqrt_{}", FLOATS, np.sqrt)
define("v_rsq_{} v_s_rsq_{}", FLOATS, lambda a: 1 / np.sqrt(a.astype(F64)))
define("v_exp_{} v_exp_legacy_{} v_s_exp_{}", FLOATS, lambda a: np.exp2(a.astype(F64)))
define("v_log_{} v_log_legacy_{} v_s_log_{}", FLOATS, lambda a: np.log2(a.astype(F64)))
define("v_sin_{}", FLOATS, lambda a: np.sin(floats.turns(a)))
define("v_cos_{}", FLOATS, lambda a: np.cos(floats.turns(a)))
define("v_trig_preop_{}", "f64", floats.segment_of_two_over_pi, "T = T u32")
define("v_floor_{}", FLOATS, np.floor)
define("v_ceil_{}", FLOATS, np.ceil)
define("v_trunc_{}", FLOATS, np.trunc)
define("v_rndne_{}", FLOATS, np.rint)
define("v_fract_{}", FLOATS, floats.fraction)
define("v_ldexp_{}", "f32 f64", floats.scale, "T = T i32")
define("v_ldexp_{}", "f16", floats.scale, "T = T i16")
define("v_frexp_mant_{}", FLOATS, lambda a: np.frexp(a)[0])
define("v_frexp_exp_i32_{}", "f32 f64", lambda a: np.frexp(a)[1], "i32 = T")
define("v_frexp_exp_i16_{}", "f16", lambda a: np.frexp(a)[1], "i16 = T")
define("v_div_fmas_{}", FLOATS, floats.fused)
define("v_div_fixup_{} v_div_fixup_legacy_{}", FLOATS, floats.quotient)

# Conversions.
for _type in FLOATS.split():
    define(f"v_cvt_{_type}_{{}}", NUMBERS, floats.convert, f"{_type} = T")
for _type, _dtype in {"i16": "int16", "u16": "uint16", "i32": "int32", "u32": "uint32"}.items():
    define(f"v_cvt_{_type}_{{}}", FLOATS, _saturating(_dtype), f"{_type} = T")
for _type, _dtype in {"i16": "int16", "u16": "uint16"}.items():
    define(f"v_cvt_{_type[0]}32_{{}}", _type, floats.convert, f"{_type[0]}32 = T")
    define(f"v_cvt_pk_{_type}_{{}}", f"{_type[0]}32 f32", _pair(_saturating(_dtype)), "b32 = T")
    define(f"v_cvt_norm_{_type}_{{}}", "f16", _normalised(_dtype), f"{_type} = T")
    define(f"v_cvt_pknorm_{_type}_{{}} v_cvt_pk_norm_{_type}_{{}}", "f16 f32", _pair(_normalised(_dtype)), "b32 = T")
for _byte in range(4):
    define(f"v_cvt_f32_ubyte{_byte}", "u32", functools.partial(lambda n, a: a >> 8 * n & 0xFF, _byte), "f32 = T")
define("v_cvt_flr_i32_{} v_cvt_floor_i32_{}", "f32", _saturating("int32", "rm"), "i32 = T")
define(
    "v_cvt_rpi_i32_{} v_cvt_nearest_i32_{}", "f32", lambda a: _saturating("int32", "rm")(F64.type(0.5) + a), "i32 = T"
)
define("v_cvt_off_f32_i4", "i32", lambda a: (a << 28 >> 28) / 16, "f32 = T")
define("v_cvt_f32_{}", "bf16", lambda a: rounding.decode(a, FORMS["bf16"]), "f32 = T")
define("v_cvt_pk_bf16_{}", "f32", _pair(_encoding("bf16")), "b32 = T")
define("v_cvt_pk_f16_{}", "f32", _pair(_encoding("fp16")), "b32 = T")
define("v_cvt_pkrtz_f16_{} v_cvt_pk_rtz_f16_{}", "f32", _pair(_encoding("fp16", "rz")), "b32 = T")
define("v_pack_b32_{}", "f16", _pair(lambda a: a.view(np.uint16)), "b32 = T")
define("v_cvt_pk_u8_{}", "f32", _insert_byte, "b32 = T u32")
define("v_sat_pk_u8_i16", "i32", lambda a: _pair(_saturating("uint8"), 8)(a << 16 >> 16, a >> 16), "b16 = T")
define("v_ashr_pk_i8_{}", "i32", _shifted_bytes("int8"), "b16 = T T u32")
define("v_ashr_pk_u8_{}", "i32", _shifted_bytes("uint8"), "b16 = T T u32")


def _carrying(compute: Function) -> Function:
    def with_carry(*values: Value) -> Value:
        exact = compute(*(value.astype(np.int64) for value in values))
        return exact, exact >> 32 != 0

    return with_carry


def _multiply_add_64(a: Value, b: Value, c: Value) -> Value:
    product = bits.wide(a) * b
    total = product + c
    is_negative = (product < 0) & (c < 0) | ((product < 0) != (c < 0)) & (total < 0)
    return total, is_negative if c.dtype.kind == "i" else total < c  # bit 64 of the sum


# These also write a lane mask, named by their second operand.
WITH_CARRY = Table()
WITH_CARRY.define(
    "v_add_co_{} v_addc_co_{} v_add_co_ci_{}", "u32", _carrying(lambda a, b, carry=0: a + b + carry), "T = T T mask"
)
WITH_CARRY.define(
    "v_sub_co_{} v_subb_co_{} v_sub_co_ci_{}", "u32", _carrying(lambda a, b, borrow=0: a - b - borrow), "T = T T mask"
)
WITH_CARRY.define(
    "v_subrev_co_{} v_subbrev_co_{} v_subrev_co_ci_{}",
    "u32",
    _carrying(lambda a, b, borrow=0: b - a - borrow),
    "T = T T mask",
)
WITH_CARRY.define("v_mad_u64_{} v_mad_co_u64_{}", "u32", _multiply_add_64, "u64 = T T u64")
WITH_CARRY.define("v_mad_i64_{} v_mad_co_i64_{}", "i32", _multiply_add_64, "i64 = T T i64")
WITH_CARRY.define("v_div_scale_{}", "f32 f64", lambda a, divisor, dividend: (a, np.False_))

COMPARISONS = Table()
for _name, _function in bits.COMPARISONS.items():
    COMPARISONS.define(f"v_cmp_{_name}_{{}}", f"{INTEGERS} u64 i64", _function)
for _name, _function in floats.COMPARISONS.items():
    COMPARISONS.define(f"v_cmp_{_name}_{{}}", FLOATS, _function)
COMPARISONS.define("v_cmp_f_{}", f"{NUMBERS} u64 i64", lambda a, b: np.False_)
COMPARISONS.define("v_cmp_t_{} v_cmp_tru_{}", f"{NUMBERS} u64 i64", lambda a, b: np.True_)
COMPARISONS.define("v_cmp_class_{}", FLOATS, floats.in_class, "T = T u32")

"""What each scalar integer instruction computes, sorted by what it does to SCC."""

import functools

import numpy as np

from rawconv.cpu.amdgpu.instructions.arithmetic import bits
from rawconv.cpu.amdgpu.instructions.arithmetic.table import Function, Table
from rawconv.cpu.machine.values import Value

READS_SCC = ("s_addc_", "s_subb_", "s_add_co_ci_", "s_sub_co_ci_", "s_cselect_", "s_cmov")
READS_DESTINATION = ("s_addk_", "s_mulk_", "s_bitset", "s_cmov")

LOGIC: dict[str, Function] = {
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"nand": lambda a, b: ~(a & b), "nor": lambda a, b: ~(a | b), "xnor": lambda a, b: ~(a ^ b)},
    **dict.fromkeys(("andn1", "and_not0"), lambda a, b: ~a & b),
    **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
    **dict.fromkeys(("orn1", "or_not0"), lambda a, b: ~a | b),
    **dict.fromkeys(("orn2", "or_not1"), lambda a, b: a | ~b),
}


def _one(like: Value, position: Value) -> Value:
    return bits.shift_left(np.ones_like(like), position)


def _quads(value: Value) -> Value:
    return bits.items(bits.as_bytes(value), 4) != 0


def _whole_quads(value: Value) -> Value:
    return bits.packed(15 * _quads(value), 4).view(value.dtype)[..., 0]


def _quad_mask(value: Value) -> Value:
    return bits.packed(_quads(value), 1).view(f"u{value.itemsize // 4}")[..., 0]


def _doubled_bits(value: Value) -> Value:
    return bits.packed(3 * bits.items(bits.as_bytes(value), 1), 2).view(np.uint64)[..., 0]


KEEPS_SCC = Table()
KEEPS_SCC.define("s_mov_{}", "b32 b64", lambda a: a)
KEEPS_SCC.define("s_movk_{} s_sext_{}_i16", "i32", lambda a: a, "T = i16")
KEEPS_SCC.define("s_cselect_{}", "b32 b64", lambda a, b, scc: np.where(scc, a, b))
KEEPS_SCC.define("s_cmov_{}", "b32 b64", lambda old, new, scc: np.where(scc, new, old))
KEEPS_SCC.define("s_cmovk_{}", "i32", lambda old, new, scc: np.where(scc, new, old), "T = T i16")
KEEPS_SCC.define("s_sext_{}_i8", "i32", lambda a: a.astype(np.int8))
KEEPS_SCC.define("s_add_nc_{}", "u64", np.add)
KEEPS_SCC.define("s_sub_nc_{}", "u64", np.subtract)
KEEPS_SCC.define("s_mul_{}", "i32 u64", np.multiply)
KEEPS_SCC.define("s_mulk_{}", "i32", np.multiply, "T = T i16")
KEEPS_SCC.define("s_mul_hi_{}", "u32 i32", bits.high_product)
KEEPS_SCC.define("s_brev_{}", "b32 b64", bits.reverse_bits)
KEEPS_SCC.define("s_bitreplicate_b64_{}", "b32", _doubled_bits, "b64 = T")
KEEPS_SCC.define("s_bfm_{}", "b32", bits.ones)
KEEPS_SCC.define("s_bfm_{}", "b64", lambda count, offset: bits.ones(bits.wide(count), offset), "T = u32")
KEEPS_SCC.define("s_bitset1_{}", "b32 b64", lambda a, position: a | _one(a, position), "T = T u32")
KEEPS_SCC.define("s_bitset0_{}", "b32 b64", lambda a, position: a & ~_one(a, position), "T = T u32")
KEEPS_SCC.define("s_ff0_i32_{}", "b32 b64", lambda a: bits.trailing_zeros(~a), "i32 = T")
KEEPS_SCC.define("s_ff1_i32_{} s_ctz_i32_{}", "b32 b64", bits.trailing_zeros, "i32 = T")
KEEPS_SCC.define("s_flbit_i32_{} s_clz_i32_{}", "b32 b64 u32 u64", bits.leading_zeros, "i32 = T")
KEEPS_SCC.define("s_flbit_{} s_cls_{} s_flbit_i32_{} s_cls_i32_{}", "i32 i64", bits.leading_sign_bits, "i32 = T")
KEEPS_SCC.define("s_pack_ll_b32_b16", "b32", lambda a, b: a & 0xFFFF | b << 16)
KEEPS_SCC.define("s_pack_lh_b32_b16", "b32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
KEEPS_SCC.define("s_pack_hl_b32_b16", "b32", lambda a, b: a >> 16 | b << 16)
KEEPS_SCC.define("s_pack_hh_b32_b16", "b32", lambda a, b: a >> 16 | b & 0xFFFF0000)

SCC_IF_NONZERO = Table()
for _name, _function in LOGIC.items():
    SCC_IF_NONZERO.define(f"s_{_name}_{{}}", "b32 b64", _function)
SCC_IF_NONZERO.define("s_not_{}", "b32 b64", np.invert)
SCC_IF_NONZERO.define("s_lshl_{}", "b32 b64", bits.shift_left, "T = T u32")
SCC_IF_NONZERO.define("s_lshr_{}", "b32 b64", bits.shift_right, "T = T u32")
SCC_IF_NONZERO.define("s_ashr_{}", "i32 i64", bits.shift_right, "T = T u32")
SCC_IF_NONZERO.define("s_abs_{}", "i32", np.abs)
SCC_IF_NONZERO.define("s_absdiff_{}", "i32", lambda a, b: np.abs(a - b))
SCC_IF_NONZERO.define("s_bcnt0_i32_{}", "b32 b64", lambda a: np.bitwise_count(~a), "i32 = T")
SCC_IF_NONZERO.define("s_bcnt1_i32_{}", "b32 b64", np.bitwise_count, "i32 = T")
SCC_IF_NONZERO.define("s_bfe_{}", "u32 i32 u64 i64", lambda a, b: bits.bit_field(a, b, b >> 16 & 0x7F), "T = T u32")
SCC_IF_NONZERO.define("s_wqm_{}", "b32 b64", _whole_quads)
SCC_IF_NONZERO.define("s_quadmask_{}", "b32 b64", _quad_mask)


def _with_overflow(exact: Value, like: Value) -> tuple[Value, Value]:
    result = exact.astype(like.dtype)
    return result, exact != result


def _sum(a: Value, b: Value, *carry: Value) -> tuple[Value, Value]:
    return _with_overflow(sum(carry, a.astype(np.int64) + b), a)


def _difference(a: Value, b: Value, borrow: Value = 0) -> tuple[Value, Value]:
    return _with_overflow(a.astype(np.int64) - b - borrow, a)


def _shifted_sum(shift: int, a: Value, b: Value) -> tuple[Value, Value]:
    return _with_overflow((bits.wide(a) << shift) + b, a)


# These return the result and SCC.
SETS_SCC = Table()
SETS_SCC.define("s_add_{} s_addc_{} s_add_co_{} s_add_co_ci_{}", "u32 i32", _sum)
SETS_SCC.define("s_sub_{} s_subb_{} s_sub_co_{} s_sub_co_ci_{}", "u32 i32", _difference)
SETS_SCC.define("s_addk_{} s_addk_co_{}", "i32", _sum, "T = T i16")
SETS_SCC.define("s_min_{}", "u32 i32", lambda a, b: (np.minimum(a, b), a < b))
SETS_SCC.define("s_max_{}", "u32 i32", lambda a, b: (np.maximum(a, b), a >= b))
for _shift in (1, 2, 3, 4):
    SETS_SCC.define(f"s_lshl{_shift}_add_{{}}", "u32", functools.partial(_shifted_sum, _shift))

COMPARISONS = Table()
for _name, _function in bits.COMPARISONS.items():
    COMPARISONS.define(f"s_cmp_{_name}_{{}}", "u32 i32 u64", _function)
    COMPARISONS.define(f"s_cmpk_{_name}_{{}}", "u32", _function, "T = T u16")
    COMPARISONS.define(f"s_cmpk_{_name}_{{}}", "i32", _function, "T = T i16")
COMPARISONS.define("s_bitcmp0_{}", "b32 b64", lambda a, position: bits.shift_right(a, position) & 1 == 0, "T = T u32")
COMPARISONS.define("s_bitcmp1_{}", "b32 b64", lambda a, position: bits.shift_right(a, position) & 1 == 1, "T = T u32")

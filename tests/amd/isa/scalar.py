"""The scalar unit: s_* instructions other than loads and branches."""

import re

import numpy as np

from tests.amd.isa import arithmetic as alu
from tests.amd.isa.operands import reader, writer

# These only wait, order or tune.
NO_EFFECT = re.compile(
    r"(s_(waitcnt\w*|nop|clause|delay_alu|setprio|sleep|set_inst_prefetch_distance|dcache_inv|icache_inv|code_end)"
    r"|s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS\)|buffer_(inv|invl2|wbl2|wbinvl1\w*|gl[01]_inv)|v_nop)( |$)"
)

LOGIC = {
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn2": lambda a, b: a & ~b,
    "and_not1": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "or_not1": lambda a, b: a | ~b,
}

KEEPS_SCC = alu.Table()
KEEPS_SCC.define("s_mov_{}", "b32 b64", lambda a: a)
KEEPS_SCC.define("s_movk_{}", "i32", lambda a: a, "T = i16")
KEEPS_SCC.define("s_sext_{}_i16", "i32", lambda a: a, "T = i16")
KEEPS_SCC.define("s_sext_{}_i8", "i32", lambda a: a.astype(np.int8))
KEEPS_SCC.define("s_mul_{}", "i32", np.multiply)
KEEPS_SCC.define("s_mulk_{}", "i32", np.multiply, "T = T i16")
KEEPS_SCC.define("s_mul_hi_{}", "u32 i32", alu.high_product)
KEEPS_SCC.define("s_brev_{}", "b32 b64", alu.reverse_bits)
KEEPS_SCC.define("s_bfm_{}", "b32", alu.ones)
KEEPS_SCC.define("s_bfm_{}", "b64", lambda count, offset: alu.ones(alu.wide(count), offset), "T = u32")
KEEPS_SCC.define("s_bitset1_{}", "b32 b64", lambda a, bit: a | alu.shift_left(np.ones_like(a), bit), "T = T u32")
KEEPS_SCC.define("s_bitset0_{}", "b32 b64", lambda a, bit: a & ~alu.shift_left(np.ones_like(a), bit), "T = T u32")
KEEPS_SCC.define("s_ff1_i32_{} s_ctz_i32_{}", "b32 b64", alu.trailing_zeros, "i32 = T")
KEEPS_SCC.define("s_flbit_i32_{}", "b32 b64", alu.leading_zeros, "i32 = T")
KEEPS_SCC.define("s_clz_i32_{}", "u32 u64", alu.leading_zeros, "i32 = T")
KEEPS_SCC.define("s_flbit_{} s_cls_{}", "i32", alu.leading_sign_bits)
KEEPS_SCC.define("s_pack_ll_b32_b16", "b32", lambda a, b: a & 0xFFFF | b << 16)
KEEPS_SCC.define("s_pack_lh_b32_b16", "b32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
KEEPS_SCC.define("s_pack_hl_b32_b16", "b32", lambda a, b: a >> 16 | b << 16)
KEEPS_SCC.define("s_pack_hh_b32_b16", "b32", lambda a, b: a >> 16 | b & 0xFFFF0000)

SCC_IF_NONZERO = alu.Table()
for _name, _function in LOGIC.items():
    SCC_IF_NONZERO.define(f"s_{_name}_{{}}", "b32 b64", _function)
SCC_IF_NONZERO.define("s_not_{}", "b32 b64", np.invert)
SCC_IF_NONZERO.define("s_lshl_{}", "b32 b64", alu.shift_left, "T = T u32")
SCC_IF_NONZERO.define("s_lshr_{}", "b32 b64", alu.shift_right, "T = T u32")
SCC_IF_NONZERO.define("s_ashr_{}", "i32 i64", alu.shift_right, "T = T u32")
SCC_IF_NONZERO.define("s_abs_{}", "i32", np.abs)
SCC_IF_NONZERO.define("s_absdiff_{}", "i32", lambda a, b: np.abs(a - b))
SCC_IF_NONZERO.define("s_bcnt1_i32_{}", "b32 b64", np.bitwise_count, "i32 = T")
SCC_IF_NONZERO.define("s_bfe_{}", "u32 i32 u64 i64", lambda a, b: alu.bit_field(a, b, b >> 16 & 0x7F), "T = T u32")


def _with_overflow(exact, like):
    return exact, exact != exact.astype(like.dtype)


def _sum(a, b, carry=0):
    return _with_overflow(a.astype(np.int64) + b + carry, a)


def _difference(a, b, borrow=0):
    return _with_overflow(a.astype(np.int64) - b - borrow, a)


# These return the result and SCC.
SETS_SCC = alu.Table()
SETS_SCC.define("s_add_{} s_addc_{}", "u32 i32", _sum)
SETS_SCC.define("s_sub_{} s_subb_{}", "u32 i32", _difference)
SETS_SCC.define("s_addk_{}", "i32", _sum, "T = T i16")
SETS_SCC.define("s_min_{}", "u32 i32", lambda a, b: (np.minimum(a, b), a < b))
SETS_SCC.define("s_max_{}", "u32 i32", lambda a, b: (np.maximum(a, b), a > b))
for _n in (1, 2, 3, 4):
    SETS_SCC.define(f"s_lshl{_n}_add_{{}}", "u32", lambda a, b, n=_n: _with_overflow((alu.wide(a) << n) + b, a))

KEEPS_SCC.define("s_cselect_{}", "b32 b64", lambda a, b, scc: np.where(scc, a, b))
READS_SCC = ("s_addc_", "s_subb_", "s_cselect_")
READS_DESTINATION = ("s_addk_", "s_mulk_", "s_bitset")

COMPARISONS = alu.Table()
for _name, _function in alu.INTEGER_COMPARISONS.items():
    COMPARISONS.define(f"s_cmp_{_name}_{{}}", "u32 i32 u64", _function)
    COMPARISONS.define(f"s_cmpk_{_name}_{{}}", "u32", _function, "T = T u16")
    COMPARISONS.define(f"s_cmpk_{_name}_{{}}", "i32", _function, "T = T i16")
COMPARISONS.define("s_bitcmp0_{}", "b32 b64", lambda a, bit: alu.shift_right(a, bit) & 1 == 0, "T = T u32")
COMPARISONS.define("s_bitcmp1_{}", "b32 b64", lambda a, bit: alu.shift_right(a, bit) & 1 == 1, "T = T u32")


def _evaluator(name, operation, sources):
    readers = [reader(*pair) for pair in zip(sources, operation.source_types(len(sources)), strict=True)]
    if name.startswith(READS_SCC):
        readers.append(lambda waves: waves.scc)
    return lambda waves: operation.function(*[read(waves) for read in readers])


def decode_arithmetic(instruction):
    name, operands = instruction.name, instruction.operands
    operation = KEEPS_SCC.get(name) or SCC_IF_NONZERO.get(name) or SETS_SCC.get(name)
    if not operation:
        return None
    evaluate = _evaluator(name, operation, operands if name.startswith(READS_DESTINATION) else operands[1:])
    write = writer(operands[0], operation.result)
    if name in KEEPS_SCC:
        return lambda waves: write(waves, evaluate(waves))
    outcome = (lambda result: (result, result != 0)) if name in SCC_IF_NONZERO else (lambda pair: pair)

    def step(waves):
        result, scc = outcome(evaluate(waves))
        write(waves, result)
        waves.write_scc(scc)

    return step


def decode_comparison(instruction):
    if not (operation := COMPARISONS.get(instruction.name)):
        return None
    evaluate = _evaluator(instruction.name, operation, instruction.operands)
    return lambda waves: waves.write_scc(evaluate(waves))


def decode_save_exec(instruction):
    match = re.fullmatch(r"s_(\w+)_saveexec_(b32|b64)", instruction.name)
    if not match or match[1] not in LOGIC:
        return None
    combine, type_name = LOGIC[match[1]], match[2]
    save, read = writer(instruction.operands[0], type_name), reader(instruction.operands[1], type_name)
    read_exec, write_exec = reader("exec", type_name), writer("exec", type_name)

    def step(waves):
        old = read_exec(waves)
        new = combine(read(waves), old)
        save(waves, old)
        write_exec(waves, new)
        waves.write_scc(new != 0)

    return step


DECODERS = (decode_arithmetic, decode_comparison, decode_save_exec)

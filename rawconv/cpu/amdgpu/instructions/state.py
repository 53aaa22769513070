"""Instructions that read a wave's state, and those that only wait, order or tune."""

import re

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import EXEC, M0, VCC, Unsupported
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.operands import reader, writer
from rawconv.cpu.amdgpu.waves import Reader, Step, Waves
from rawconv.cpu.machine.memory import WINDOWS
from rawconv.cpu.machine.values import U32, U64, Value

MODE_REGISTER = 1

_NO_EFFECT = re.compile(
    r"s_(wait\w+|nop|clause|delay_alu|setprio|sleep\w*|wakeup|version|set_inst_prefetch_distance|\w*prefetch\w+"
    r"|[di]cache_\w+|gl1_inv|atc_probe\w*|(inc|dec)perflevel|ttracedata\w*)"
    r"|buffer_(inv|invl2|wbl2|wbinvl1\w*|gl[01]_inv)|global_(inv|wb|wbinv)|v_(nop|pipeflush|clrexcp)|ds_nop"
)
_STATUS, _TRAP_STATUS, _COUNTERS, _APERTURES, _CHIPLET, _SCHEDULING_MODE, _CYCLES = 2, 3, 7, 15, 20, 26, 29
_FREE_REGISTERS = 3  # the message with which RDNA gives up its registers early
_INTERRUPT, _GET_REAL_TIME = 1, 0x83
_DEBUG_TRAP = 3
_WHOLE_WORKGROUP = "-1"  # as a barrier's number
_INDEX_BITS, _INDEXED_OPERAND_BITS = 0x00FF, 0xF000  # of M0


def register_field(simm16: int) -> tuple[int, int, int]:
    """The hardware register, the first bit and the mask that s_getreg and s_setreg name."""
    return simm16 & 63, simm16 >> 6 & 31, (2 << (simm16 >> 11)) - 1


def has_no_effect(context: Context) -> bool:
    name, number = context.name, context.modifiers.get("simm16", 0)
    if name == "s_barrier_signal":  # the wait that follows stands for the whole barrier
        return context["src0"].name == _WHOLE_WORKGROUP
    if name.startswith("s_setreg"):
        return register_field(number)[0] in (_TRAP_STATUS, _SCHEDULING_MODE)
    if name == "s_sendmsg":
        return context.chip.is_rdna and number == _FREE_REGISTERS
    return (name == "s_trap" and number == _DEBUG_TRAP) or _NO_EFFECT.fullmatch(name) is not None


def _constant(value: int) -> Reader:
    return lambda waves: np.full((1, 1), value, U64)


def _clock(waves: Waves) -> Value:
    """It counts instructions, so that a kernel that waits for it gets on."""
    return np.full((1, 1), waves.clock, U64)


def _status(waves: Waves) -> Value:
    return waves.scc + (~waves.has_any_bit(EXEC) << 9) + (~waves.has_any_bit(VCC) << 10)


def _hardware_register(context: Context, number: int) -> Reader:
    def place(waves: Waves) -> Value:
        """Each workgroup is on the first compute unit, with its waves spread over the four SIMDs."""
        slot, simd = np.divmod(np.arange(waves.count)[:, None] % waves.per_block, 4)
        return slot | simd << (8 if context.chip.is_rdna else 4)

    readers = {
        **{MODE_REGISTER: _constant(context.mode), _STATUS: _status},
        **{_TRAP_STATUS: _constant(0), _COUNTERS: _constant(0)},
        _APERTURES: _constant(WINDOWS["shared"] >> 48 << 16 | WINDOWS["local"] >> 48),
    }
    if context.chip.is_rdna:
        readers |= {23: place, 24: _constant(0), _CYCLES: _clock, _CYCLES + 1: _constant(0)}
    else:
        readers |= {4: place, _CHIPLET: _constant(0)}
    if number not in readers:
        raise Unsupported(f"hardware register {number}")
    return readers[number]


def read_state(context: Context) -> Step | None:
    name = context.name
    if name == "s_getreg_b32":
        number, shift, mask = register_field(context.take("simm16"))
        read, write = _hardware_register(context, number), writer(context["sdst"], "b32")
        return lambda waves: write(waves, read(waves).astype(U32) >> shift & mask)
    if name == "s_getpc_b64":
        write = writer(context["sdst"], "b64")
        return lambda waves: write(waves, np.full((1, 1), waves.base + waves.site + 4, U64))
    is_message = name.startswith("s_sendmsg_rtn_") and context.take("simm16") == _GET_REAL_TIME
    if is_message or name in ("s_memtime", "s_memrealtime"):
        write = writer(context.operands[0], f"b{32 * context.operands[0].count}")
        return lambda waves: write(waves, _clock(waves))
    return None


def call_host(context: Context) -> Step | None:
    """Many kernels hold a printf that few runs reach, so this is no reason to refuse them."""
    if context.name != "s_sendmsg" or context.take("simm16") != _INTERRUPT:
        return None

    def step(waves: Waves) -> None:
        raise waves.fault("the CPU device cannot emulate a message to the host", kind="unsupported")

    return step


def set_index(context: Context) -> Step | None:
    """M0 holds the index that is added to vector registers' numbers, and which operands get it."""
    if context.name not in ("s_set_gpr_idx_on", "s_set_gpr_idx_idx", "s_set_gpr_idx_mode"):
        return None
    source, operands = context.get("src0"), (context.take("simm16") & 15) << 12
    index = reader(source, "b32") if source else _constant(0)
    replaced = _INDEX_BITS * bool(source) | _INDEXED_OPERAND_BITS * (context.name != "s_set_gpr_idx_idx")

    def step(waves: Waves) -> None:
        new = index(waves).astype(U32) & _INDEX_BITS | operands
        waves.write_scalar(M0, waves.scalar[M0] & ~np.uint32(replaced) | new)

    return step


BUILDERS = (read_state, call_host, set_index)

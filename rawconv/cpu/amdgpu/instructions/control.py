"""Instructions that end a block: they decide where each wave goes next, and in which mode."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rawconv.cpu.amdgpu import mode as modes
from rawconv.cpu.amdgpu.decoding import flow
from rawconv.cpu.amdgpu.decoding.instruction import EXEC, VCC, Unsupported
from rawconv.cpu.amdgpu.instructions import state
from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.operands import reader, writer
from rawconv.cpu.amdgpu.waves import Reader, Waves
from rawconv.cpu.machine.values import U64, Value


class Way(NamedTuple):
    address: int
    mode: int
    waves: Value


Control = Callable[[Waves], list[Way]]

_CONDITIONS: dict[str, Reader] = {
    "s_cbranch_scc1": lambda waves: waves.scc,
    "s_cbranch_scc0": lambda waves: ~waves.scc,
    "s_cbranch_vccnz": lambda waves: waves.has_any_bit(VCC),
    "s_cbranch_vccz": lambda waves: ~waves.has_any_bit(VCC),
    "s_cbranch_execnz": lambda waves: waves.has_any_bit(EXEC),
    "s_cbranch_execz": lambda waves: ~waves.has_any_bit(EXEC),
}
_WHOLE_WORKGROUP = -1


def is_barrier(context: Context) -> bool:
    is_wait = context.name == "s_barrier_wait" and context.instruction.immediate == _WHOLE_WORKGROUP
    return is_wait or context.name == "s_barrier"


def go_to(address: int, mode: int) -> Control:
    return lambda waves: [Way(address, mode, waves.active)]


def _branch(condition: Reader, target: int, following: int, mode: int) -> Control:
    def branch(waves: Waves) -> list[Way]:
        taken = condition(waves) & waves.active
        if not taken.any():
            return [Way(following, mode, waves.active)]
        rest = waves.active & ~taken
        return (
            [Way(target, mode, taken), Way(following, mode, rest)] if rest.any() else [Way(target, mode, waves.active)]
        )

    return branch


def _jump(context: Context, target: int | None, following: int) -> Control:
    source, link = context.get("src0"), context.get("sdst")

    def jump(waves: Waves) -> list[Way]:
        targets = reader(source, "i64")(waves) - waves.base if source else target
        if link:
            writer(link, "b64")(waves, np.full((1, 1), waves.base + following, U64))
        return [Way(address, context.mode, waves.active) for address in waves.grouped_by(targets)]

    return jump


def _trap(waves: Waves) -> list[Way]:
    raise waves.fault("the kernel trapped, as abort() and a failed assertion do", kind="trap")


def _mode_change(context: Context) -> tuple[int, Reader] | None:
    """The bits of MODE that change, and their new values."""
    name, number = context.name, context.modifiers.get("simm16", 0)
    fixed = {
        "s_round_mode": (modes.ROUNDING_BITS, number),
        "s_denorm_mode": (modes.DENORMAL_BITS, number << 4),
        "s_set_gpr_idx_on": (modes.INDEXING, modes.INDEXING),
        "s_set_gpr_idx_off": (modes.INDEXING, 0),
    }
    if name in fixed:
        return fixed[name][0], lambda waves: np.uint32(fixed[name][1])
    if name == "s_setvskip":
        value, position = (reader(operand, "b32") for operand in context.operands)
        return modes.SKIP_VECTOR, lambda waves: (value(waves) >> (position(waves) & 31) & 1) * modes.SKIP_VECTOR
    if not name.startswith("s_setreg"):
        return None
    register, shift, mask = state.register_field(number)
    if register != state.MODE_REGISTER:
        raise Unsupported(f"hardware register {register}")
    value = reader(context.operands[0], "b32")
    return mask << shift & 0xFFFF_FFFF, lambda waves: value(waves) << shift


def _set_mode(context: Context, changed: int, read: Reader, following: int) -> Control:
    also, kept = state.set_index(context), context.mode & ~changed

    def set_mode(waves: Waves) -> list[Way]:
        if also:
            also(waves)
        return [Way(following, kept | bits, waves.active) for bits in waves.grouped_by(read(waves) & changed)]

    return set_mode


def build(context: Context, address: int) -> Control | None:
    name, following = context.name, address + context.instruction.size
    if context.instruction.encoding not in ("SOPP", "SOPK", "SOP1", "SOPC") or state.has_no_effect(context):
        return None
    target = flow.branch_target(context.instruction, address)
    if name in _CONDITIONS and target is not None:
        return _branch(_CONDITIONS[name], target, following, context.mode)
    if name == "s_branch" and target is not None:
        return go_to(target, context.mode)
    if is_barrier(context) or name.startswith("s_cbranch_cdbg"):  # no debugger is attached
        return go_to(following, context.mode)
    if name in ("s_setpc_b64", "s_swappc_b64", "s_call_b64"):
        return _jump(context, target, following)
    if name == "s_endpgm":
        return lambda waves: []
    if name in ("s_trap", "s_sethalt"):
        return _trap
    change = _mode_change(context)
    return _set_mode(context, *change, following) if change else None

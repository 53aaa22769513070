"""Where control can go, as far as the code alone shows."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from rawconv.cpu.amdgpu.chips import Chip
from rawconv.cpu.amdgpu.decoding.decoder import decode
from rawconv.cpu.amdgpu.decoding.instruction import Instruction, Unsupported

_LONGEST_UPDATE = 100  # instructions
_SPILLS = ("scratch_store", "buffer_store", "v_accvgpr_write")
_SPILLED = ("vdata", "src0")
_ADDRESS_FIELDS = ("vaddr", "saddr", "rsrc", "soffset")
_NEVER_CONTINUES = ("s_branch", "s_endpgm", "s_setpc", "s_trap", "s_code_end", "s_sethalt")


def branch_target(instruction: Instruction, address: int) -> int | None:
    if not instruction.name.startswith(("s_branch", "s_cbranch", "s_call")):
        return None
    return address + instruction.size + 4 * instruction.immediate


def continues(instruction: Instruction) -> bool:
    return not instruction.name.startswith(_NEVER_CONTINUES)


@dataclass
class Reached:
    instructions: dict[int, Instruction] = field(default_factory=dict)
    targets: set[int] = field(default_factory=set)
    undecodable: dict[int, str] = field(default_factory=dict)


def reach(chip: Chip, code: bytes, entries: Iterable[int]) -> Reached:
    """Everything that branches lead to. Jumps through registers are not followed, and calls are taken to return."""
    found, starts = Reached(), list(entries)
    while starts:
        address = starts.pop()
        while address not in found.instructions:
            try:
                if not 0 <= address < len(code):
                    raise Unsupported("a branch leads outside the object")
                instruction = found.instructions[address] = decode(chip, code, address)
            except Unsupported as reason:
                found.undecodable[address] = str(reason)
                break
            if (target := branch_target(instruction, address)) is not None:
                found.targets.add(target)
                starts.append(target)
            if not continues(instruction):
                break
            address += instruction.size
    return found


def is_first_guess(reached: Reached, address: int) -> bool:
    """Whether it is the plain load that a compiler puts before a loop of compare-and-swap. Any value will do there."""
    load = reached.instructions[address]
    if not re.match(r"(global|flat|buffer|ds)_(load|read)_", load.name):
        return False
    instruction: Instruction | None = load
    is_spilled = False  # as without optimisation, where the address comes back in other registers
    for _ in range(_LONGEST_UPDATE):
        if instruction is None or instruction.name.startswith(("s_barrier", "s_endpgm")):
            break
        if instruction is not load and instruction.encoding == load.encoding:
            if re.search("cmpswap|cmpst", instruction.name) and (is_spilled or _place(instruction) == _place(load)):
                return True
            is_spilled = False
        elif instruction.name.startswith(_SPILLS) and (loaded := load.get("vdst")):
            is_spilled |= any(each.name == loaded.name for each in instruction.operands if each.field in _SPILLED)
        address += instruction.size
        instruction = reached.instructions.get(address)
    return False


def _place(instruction: Instruction) -> tuple[object, ...]:
    return instruction.encoding, instruction.modifiers.get("offset"), *map(instruction.get, _ADDRESS_FIELDS)

"""Where control can go, as far as the code alone shows."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rawconv.cpu.amdgpu.chips import Chip
from rawconv.cpu.amdgpu.decoding.decoder import decode
from rawconv.cpu.amdgpu.decoding.instruction import Instruction, Unsupported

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

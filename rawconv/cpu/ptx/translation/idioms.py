"""The loop that atomicAdd on 16-bit floats compiles to, where the target has no such atom.

Of n threads at one address, one leaves that loop in each turn, so running it as written takes n * n steps.
"""

import dataclasses
import re

from rawconv.cpu.ptx.instructions.families import look_up
from rawconv.cpu.ptx.syntax import Immediate, Label, Operand
from rawconv.cpu.ptx.translation.flow import Decoded

_SUM = re.compile(r"(add|fma)(?:\.rn)?\.(b?f16(?:x2)?)")
_ONES = {"f16": 0x3C00, "f16x2": 0x3C003C00, "bf16": 0x3F80, "bf16x2": 0x3F803F80}


def fold_atomic_sums(code: list[Decoded], jumped_to: set[int]) -> None:
    """In place, and with as many instructions, so that labels stay right. The loop then runs once."""
    for end, step in enumerate(code, 1):
        if step.opcode.name == "bra" and isinstance(label := step.operands[-1], Label):
            start = label.position
            if end - start in (5, 6) and jumped_to.isdisjoint(range(start + 1, end)):
                code[start:end] = _folded(code[start:end]) or code[start:end]


def _folded(loop: list[Decoded]) -> list[Decoded] | None:
    """[one = 1;] new = old + value [* one]; found = cas(address, old, new); again = old != found; old = found"""
    *setup, add, swap, compare, move, branch = loop
    kind = _SUM.fullmatch(add.instruction.opcode)
    names = swap.opcode.name, compare.opcode.name, compare.opcode.modifiers, move.opcode.name
    if not kind or names != ("atom", "setp", ("ne",), "mov") or any(step.guard for step in loop[:-1]):
        return None
    if not swap.opcode.has("cas") or len(swap.operands) != 4 or len(setup) != (kind[1] == "fma"):
        return None
    found, address, old, new = swap.operands
    result, *terms = add.operands
    if setup:
        one = terms.pop(1) if len(terms) == 3 and terms[2] is old else None
        if setup[0].opcode.name != "mov" or setup[0].operands != [one, Immediate(_ONES[kind[2]])]:
            return None
    values = [term for term in terms if term is not old]
    changing = {register for step in loop for register in step.writes}
    steady = [register for register in (*add.reads, *swap.reads) if register not in changing]
    if result is not new or len(terms) != 2 or len(values) != 1 or values[0] not in steady:
        return None
    if compare.operands not in ([branch.guard, old, found], [branch.guard, found, old]):
        return None
    if move.operands != [old, found] or not changing.isdisjoint(swap.reads[:-2]):
        return None
    opcode = ".".join(["atom", *("add.noftz" if word == "cas" else word for word in swap.opcode.modifiers), kind[2]])
    operands: list[Operand] = [old, address, *values]
    atomic = Decoded(swap.instruction, *look_up(opcode), operands, None, [*swap.reads[:-2], *steady], move.writes)
    copy = dataclasses.replace(move, operands=[found, old], reads=move.writes, writes=move.reads)
    return [atomic, *setup, add, copy, compare, branch]

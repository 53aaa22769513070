"""From a function's instructions to its graph of basic blocks."""

import contextlib
from collections.abc import Iterator

from rawconv.cpu.ptx.instructions.families import look_up
from rawconv.cpu.ptx.instructions.table import WHOLE_WARP
from rawconv.cpu.ptx.syntax import (
    Address,
    Function,
    Instruction,
    Label,
    Negated,
    Operand,
    Register,
    Scope,
    Several,
    Unsupported,
)
from rawconv.cpu.ptx.translation.flow import Decoded, Node
from rawconv.cpu.ptx.translation.idioms import fold_atomic_sums
from rawconv.errors import LoadError

_CARRY = Register("the carry flag", "pred")


def refusal(instruction: Instruction, reason: Unsupported) -> LoadError:
    return LoadError(f"cannot run {instruction.opcode} at PTX line {instruction.line}: {reason}")


@contextlib.contextmanager
def blaming(instruction: Instruction) -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        raise refusal(instruction, reason) from None


def _registers(operands: list[Operand] | tuple[Operand, ...]) -> list[Register]:
    found = []
    for operand in operands:
        if type(operand) is Register:
            found.append(operand)
        elif type(operand) is Several:
            found += _registers(operand.items)
        elif type(operand) is Address or type(operand) is Negated:
            found += _registers(operand[:1])
    return found


def _decode(instruction: Instruction) -> Decoded:
    try:
        opcode, semantics = look_up(instruction.opcode)
        operands = instruction.scope.operands(instruction.operands)
        guard = instruction.scope.operand(instruction.guard) if instruction.guard else None
        if semantics.writes and not operands:
            raise Unsupported("it has no operands")
    except Unsupported as reason:
        raise refusal(instruction, reason) from None
    if semantics.carry_out:
        operands[0] = Several((operands[0], _CARRY))
    if semantics.carry_in:
        operands.append(_CARRY)
    has_result = semantics.writes and (opcode.name != "call" or isinstance(operands[0], Several))
    writes = _registers(operands[:1]) if has_result else []
    reads = _registers(operands[1:] if has_result else operands)
    if semantics.accumulates:
        reads += writes
    if guard:
        reads += _registers([guard]) + writes  # threads that skip it keep the old value
    return Decoded(instruction, opcode, semantics, operands, guard, reads, writes)


def _targets(step: Decoded) -> list[Label]:
    """Where a branch may go."""
    with blaming(step.instruction):
        label = step.operands[-1] if step.operands else None
        found: list[Operand | None] = [label]
        if step.opcode.name == "brx" and isinstance(label, Label):
            found = [step.instruction.scope.find(name) for name in label.targets]
        labels = [target for target in found if isinstance(target, Label)]
        if not labels or len(labels) < len(found):
            raise Unsupported("its target is not a label")
    return labels


def _skip_unless(step: Decoded) -> Decoded:
    """The branch around a guarded instruction that the scheduler must see."""
    assert step.guard is not None
    opposite = step.guard.register if isinstance(step.guard, Negated) else Negated(step.guard)
    return Decoded(step.instruction, *look_up("bra"), [], opposite, _registers([opposite]), [])


def build_graph(function: Function) -> Node:
    body = function.body or []
    line, site = (body[-1].line, body[-1].site) if body else (0, 0)
    closing = Instruction("ret", "", None, Scope(), line, (), site)
    code = [_decode(instruction) for instruction in (*body, closing)]
    jumps = {index: _targets(step) for index, step in enumerate(code) if step.opcode.name in ("bra", "brx")}
    fold_atomic_sums(code, {label.position for labels in jumps.values() for label in labels})
    labelled = {label.position: Node() for labels in jumps.values() for label in labels}
    entry = node = Node()

    def continue_in(following: Node) -> Node:
        node.successors.append(following)
        return following

    for index, step in enumerate(code):
        semantics = step.semantics
        if index in labelled:
            node = continue_in(labelled[index])
        waits = semantics.members is not None
        if semantics.members == WHOLE_WARP and node.code and node.code[0].semantics.members == WHOLE_WARP:
            waits = step.guard is not None  # the warp was gathered at the top of this block
        after = None
        if step.guard and step.opcode.name != "bra" and (semantics.steers or waits):
            after = Node()
            node.code.append(_skip_unless(step))
            node.successors.append(after)
            node = continue_in(Node())
            step.guard = None
        elif waits and node.code:
            node = continue_in(Node())
        node.code.append(step)
        if semantics.steers:
            node.successors += [labelled[label.position] for label in jumps.get(index, ())]
            falls_through = step.guard or step.opcode.name not in ("bra", "brx", "ret", "exit")
            node = continue_in(Node()) if falls_through else Node()
        elif waits and semantics.members != WHOLE_WARP:
            node = continue_in(Node())
        if after:
            node = continue_in(after)
    return entry

"""A function's basic blocks: their order, the registers live in each, and which registers can share a place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from rawconv.cpu.ptx.instructions.table import Opcode, Semantics
from rawconv.cpu.ptx.syntax import Instruction, Operand, Register


@dataclass(slots=True)
class Decoded:
    instruction: Instruction
    opcode: Opcode
    semantics: Semantics
    operands: list[Operand]
    guard: Operand | None
    reads: list[Register]
    writes: list[Register]
    run: list[Decoded] | None = None  # the like instructions that are done as one, this first


@dataclass(eq=False)
class Node:
    """A basic block. After a branch, the last successor is where control falls through."""

    code: list[Decoded] = field(default_factory=list)
    successors: list[Node] = field(default_factory=list)
    polls: bool = False  # it closes a loop that may be waiting for another thread
    in_polling_loop: bool = False
    live: int = 0  # a bit for each register that is live on entry


def schedule(entry: Node) -> list[Node]:
    """The reachable blocks in the order that makes threads reconverge if the earliest always runs first.

    A block comes after all that lead to it, and a loop before all that follows it. Each loop gains an empty last block
    through which it repeats, so that no thread starts a new turn while others are in the old one.
    """
    return _order(_reverse_postorder([entry], None))


def _reverse_postorder(roots: list[Node], within: set[Node] | None) -> list[Node]:
    finished: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        node, successors = stack[-1]
        following = next((n for n in successors if n not in seen and (within is None or n in within)), None)
        if following:
            seen.add(following)
            stack.append((following, iter(following.successors)))
        else:
            stack.pop()
            finished += [node] if node else []
    return finished[::-1]


def _order(nodes: list[Node]) -> list[Node]:
    """Kosaraju's algorithm, applied again inside each loop."""
    predecessors: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for successor in node.successors:
            if successor in predecessors:
                predecessors[successor].append(node)
    ordered: list[Node] = []
    placed: set[Node] = set()
    for head in nodes:
        if head in placed:
            continue
        component = [head]
        placed.add(head)
        for node in component:
            fresh = dict.fromkeys(n for n in predecessors[node] if n not in placed)
            placed.update(fresh)
            component += fresh
        if len(component) == 1 and head not in head.successors:
            ordered.append(head)
            continue
        latch = Node(successors=[head], polls=any(step.semantics.polls for node in component for step in node.code))
        for node in component:
            node.in_polling_loop |= latch.polls
            node.successors = [latch if successor is head else successor for successor in node.successors]
        ordered += [*_order(_reverse_postorder([head], set(component))), latch]
    return ordered


def set_bits(bits: int) -> Iterator[int]:
    while bits:
        position = bits.bit_length() - 1
        yield position
        bits ^= 1 << position


def find_live(nodes: list[Node]) -> list[Register]:
    """Set each block's `live`, and return the registers in the order of its bits.

    Only a register that some block reads before writing gets a bit, which leaves out most.
    """
    numbers: dict[Register, int] = {}
    written: dict[Node, set[Register]] = {}
    for node in nodes:
        own = written[node] = set()
        for step in node.code:
            for register in step.reads:
                if register not in own:
                    node.live |= 1 << numbers.setdefault(register, len(numbers))
            own.update(step.writes)
    killed = {node: sum(1 << numbers[register] for register in written[node] if register in numbers) for node in nodes}
    changed = True
    while changed:
        changed = False
        for node in reversed(nodes):
            live = node.live | _live_after(node) & ~killed[node]
            changed |= live != node.live
            node.live = live
    return list(numbers)


def _live_after(node: Node) -> int:
    live = 0
    for successor in node.successors:
        live |= successor.live
    return live


def assign_slots(nodes: list[Node], numbered: list[Register], pinned: list[Register]) -> dict[Register, int]:
    """Linear scan. Reusing a place frees the array that was in it, which keeps the working set in the cache."""
    events: list[list[Register]] = []  # the registers in use at each point, each at least at its first and last
    borders: list[tuple[int, int]] = []
    for node in nodes:
        borders.append((len(events), node.live))
        events += [[], *(step.reads + step.writes for step in node.code), []]
        borders.append((len(events) - 1, _live_after(node)))
    for sweep in (borders, borders[::-1]):
        seen = 0
        for point, live in sweep:
            events[point] += [numbered[bit] for bit in set_bits(live & ~seen)]
            seen |= live
    events = [pinned, *events, pinned]
    last = {register: point for point, registers in enumerate(events) for register in registers}
    slots: dict[Register, int] = {}
    free: list[int] = []
    count = 0
    for point, registers in enumerate(events):
        for register in registers:
            if register not in slots:
                slots[register] = free.pop() if free else count
                count = max(count, slots[register] + 1)
        for register in registers:
            if last[register] == point:
                last[register] = -1
                free.append(slots[register])
    return slots

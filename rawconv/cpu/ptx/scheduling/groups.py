"""Threads that took the same path. Each group has its own list of registers, so divergence costs nothing per step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rawconv.cpu.machine.values import Mask, Value, any_set, blend, both, first_set, value_at
from rawconv.cpu.ptx.batch import Batch, Registers, Threads
from rawconv.cpu.ptx.places import IN_THE_KERNEL
from rawconv.cpu.ptx.translation.program import Block, Program


class Caller(NamedTuple):
    """A function that waits for a call to return."""

    program: Program
    block: Block  # the one that ends in the call
    registers: Registers
    frame: int
    calls: int


class Group(Threads):
    __slots__ = ("block", "callers", "calls", "frame", "path", "program", "registers", "turns")

    def __init__(self, batch: Batch, mask: Mask, program: Program, registers: Registers) -> None:
        super().__init__(batch, mask)
        self.program = program
        self.block = program.blocks[0]
        self.registers = registers
        self.frame = 0  # where the function's variables start in local memory
        self.callers: tuple[Caller, ...] = ()
        self.calls = IN_THE_KERNEL  # for messages; it joins an instruction's site
        self.path: tuple[int, ...] = ()  # the rank of each call, and the serial of what it called
        self.turns = 0

    @property
    def place(self) -> tuple[int, ...]:
        """Equal for groups that can merge, and lower for the one that should run first."""
        return (*self.path, self.block.rank)

    def fork(self, mask: Value) -> Group:
        twin = Group(self.batch, mask, self.program, self.registers.copy())
        twin.block, twin.frame, twin.callers, twin.path = self.block, self.frame, self.callers, self.path
        twin.calls = self.calls
        return twin

    def divide(self, condition: Value) -> tuple[Group | None, Group | None]:
        """The threads where the condition holds, and the others. One of the two is this group."""
        holding = np.count_nonzero(condition)
        if holding == condition.size:
            return self, None
        if not holding or not any_set(chosen := both(self.mask, condition)):
            return None, self
        if not any_set(others := both(self.mask, ~condition)):
            return self, None
        self.mask = chosen
        return self, self.fork(others)

    def divide_by(self, value: Value) -> Iterator[tuple[int, Group]]:
        """One group for each value that active threads hold."""
        rest: Group | None = self
        while rest:
            first = value_at(value, first_set(rest.active))
            same, rest = rest.divide(value == first)
            assert same is not None
            yield int(first), same

    def absorb(self, other: Group) -> None:
        """Take in a group that is at the same place."""
        theirs = other.active
        _merge(self.registers, other.registers, theirs, self.block.live)
        if self.callers is not other.callers:
            callers = []
            for mine, their in zip(self.callers, other.callers, strict=True):
                registers = mine.registers.copy()
                _merge(registers, their.registers, theirs, mine.block.successors[0].live)
                callers.append(mine._replace(registers=registers))
            self.callers = tuple(callers)
        self.mask = self.active | theirs


def _merge(mine: Registers, theirs: Registers, their_mask: Value, live: list[int]) -> None:
    for slot in live:
        if mine[slot] is not theirs[slot]:
            mine[slot] = blend(their_mask, theirs[slot], mine[slot])

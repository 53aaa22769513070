"""Do a run of like instructions as one NumPy operation.

Unrolled code has dozens of independent multiply-adds in a row. Exact rounding takes about ten NumPy calls for each, and
with few threads the calls, not the arithmetic, are the cost.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from rawconv.cpu.machine.values import DType, Shape, Value, reinterpret
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.site import Layout, Site
from rawconv.cpu.ptx.syntax import Register
from rawconv.cpu.ptx.translation.decode import blaming
from rawconv.cpu.ptx.translation.flow import Decoded

_SHORTEST_RUN = 4
_MOST_ELEMENTS = 12288  # in one operation, so that its temporaries stay in the cache


def _can_join(step: Decoded) -> bool:
    if step.semantics.together:
        return not step.guard
    if step.semantics.elementwise is None or step.guard:
        return False
    return isinstance(step.operands[0], Register) and step.operands[0].size == step.opcode.dtype.itemsize


class _Delayed:
    """Like instructions that have been put off, in runs of which each depends only on earlier ones."""

    def __init__(self) -> None:
        self.runs: list[list[Decoded]] = []
        self._read_by: dict[Register, int] = {}  # the last run that reads each
        self._written_by: dict[Register, int] = {}

    def earliest_run(self, step: Decoded) -> int:
        """The first run that the step could join; -1 if it could go before them all."""
        after = [
            self._written_by[register] + 1 for register in step.reads + step.writes if register in self._written_by
        ]
        return max(after + [self._read_by.get(register, -1) for register in step.writes], default=-1)

    def add(self, step: Decoded) -> None:
        number = max(self.earliest_run(step), 0)
        if number == len(self.runs):
            self.runs.append([])
        self.runs[number].append(step)
        self._read_by.update({register: max(number, self._read_by.get(register, 0)) for register in step.reads})
        self._written_by.update(dict.fromkeys(step.writes, number))

    def release(self) -> Iterator[Decoded]:
        for run in self.runs:
            if len(run) < _SHORTEST_RUN:
                yield from run
            else:
                reads = [register for step in run for register in step.reads]
                writes = [register for step in run for register in step.writes]
                yield dataclasses.replace(run[0], reads=reads, writes=writes, run=run)


def gather_runs(code: list[Decoded]) -> list[Decoded]:
    """Delay like instructions past those that do not depend on them, and join them into runs."""
    result: list[Decoded] = []
    delayed = _Delayed()
    for step in code:
        joins = _can_join(step) and not (step is code[0] and step.semantics.members)  # that one gathers the warp
        if delayed.runs:
            blocked = step.opcode != delayed.runs[0][0].opcode if joins else delayed.earliest_run(step) >= 0
            if blocked or step.semantics.steers:
                result += delayed.release()
                delayed = _Delayed()
        if joins:
            delayed.add(step)
        else:
            result.append(step)
    return [*result, *delayed.release()]


def _stack(values: list[Value], dtype: DType, shape: Shape) -> Value:
    stacked = np.empty((len(values), *shape), dtype)
    for position, value in enumerate(values):
        stacked[position] = value if value.dtype is dtype else reinterpret(value, dtype)
    return stacked


def bind_run(run: list[Decoded], layout: Layout) -> Step:
    if together := run[0].semantics.together:
        return together([Site(member.instruction, member.operands, layout) for member in run])
    assert run[0].semantics.elementwise is not None
    operation, inputs = run[0].semantics.elementwise
    targets, sources = [], []
    for member in run:
        site = Site(member.instruction, member.operands, layout)
        with blaming(member.instruction):
            site.expect(len(inputs) + 1)
            targets.append(site.target(member.operands[0]))
            sources.append([site.source(*pair) for pair in zip(member.operands[1:], inputs, strict=True)])
    columns = list(zip(*sources, strict=True))

    def step(registers: Registers, threads: Threads) -> None:
        shape = threads.batch.memory.shape
        count = _MOST_ELEMENTS // (shape[0] * shape[1])
        if count < _SHORTEST_RUN:
            for target, slots in zip(targets, sources, strict=True):
                registers[target] = operation(*map(reinterpret, [registers[slot] for slot in slots], inputs))
            return
        for start in range(0, len(targets), count):
            stacks = [
                _stack([registers[slot] for slot in column[start : start + count]], dtype, shape)
                for column, dtype in zip(columns, inputs, strict=True)
            ]
            for target, result in zip(targets[start : start + count], operation(*stacks), strict=True):
                registers[target] = result

    return step

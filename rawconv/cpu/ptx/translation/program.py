"""A function made ready to run: blocks of closures, each block with what follows it."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rawconv.cpu.machine.values import PRED, U32, blend, both
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.instructions.control import Branch, bind_ending
from rawconv.cpu.ptx.instructions.table import WHOLE_WARP, Ending
from rawconv.cpu.ptx.site import Layout, Reader, Site
from rawconv.cpu.ptx.syntax import Function, Immediate, Instruction, Register, Unit, Unsupported, Variable
from rawconv.cpu.ptx.translation.analysis import find_facts
from rawconv.cpu.ptx.translation.checking import with_checks
from rawconv.cpu.ptx.translation.decode import blaming, build_graph, refusal
from rawconv.cpu.ptx.translation.flow import Decoded, Node, assign_slots, find_live, schedule, set_bits
from rawconv.cpu.ptx.translation.runs import bind_run, gather_runs
from rawconv.cpu.ptx.types import TYPES
from rawconv.objects.formats.binary import align_up

FRAME_ALIGN = 16

_serials = itertools.count()


class Exchange(NamedTuple):
    """The operands of a shuffle or a vote, for when its partners are at another."""

    sources: list[Reader]
    targets: list[int]


@dataclass(eq=False)
class Block:
    rank: int  # of two groups of threads, the one at the lower rank runs first
    node: Node
    numbered_slots: list[int]
    steps: list[Step] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)  # one for each step
    successors: list[Block] = field(default_factory=list)
    members: Reader | None = None  # the lanes that must all be here before it starts
    exchange: Exchange | None = None  # if that is all the block does
    multiplies: bool = False  # it has a wgmma, so the whole warpgroup should be here too
    ending: Ending | None = None  # None: go on to the only successor

    @functools.cached_property
    def live(self) -> list[int]:
        """The places that matter on entry."""
        return [self.numbered_slots[bit] for bit in set_bits(self.node.live)]


class Program:
    def __init__(self, unit: Unit, function: Function, thorough: bool) -> None:
        self.function = function
        self.serial = next(_serials)
        nodes = schedule(build_graph(function))
        results = [result for result in function.results if isinstance(result, Register)]
        for node in nodes:
            node.code = gather_runs(node.code)
            if node.code and node.code[-1].opcode.name == "ret":
                node.code[-1].reads += results
        numbered = find_live(nodes)
        pinned = [param for param in function.params if isinstance(param, Register)] + results
        slots = assign_slots(nodes, numbered, pinned)
        initial: Registers = [None] * (max(slots.values(), default=-1) + 1)
        for bit in set_bits(nodes[0].live):
            initial[slots[numbered[bit]]] = TYPES[numbered[bit].type].type(0)
        unread = set(slots).difference(*(step.reads for node in nodes for step in node.code))
        self.layout = Layout(unit, function, slots, initial, unread, _argument_offsets(function, unit.chip.bank_start))
        self.layout.facts = find_facts(nodes, bool(function.results)) if thorough else None
        self.registers = max(slots.values(), default=0) + 1
        self.frame_offsets, self.frame_size = _lay_out_frame(function)

        numbered_slots = [slots[register] for register in numbered]
        blocks = {node: Block(rank, node, numbered_slots) for rank, node in enumerate(nodes)}
        for node, block in blocks.items():
            block.successors = [blocks[successor] for successor in node.successors]
            self._fill(block)
        self.blocks = list(blocks.values())
        self.multiplies = any(block.multiplies for block in self.blocks)

    def _fill(self, block: Block) -> None:
        code = block.node.code
        block.multiplies = any(step.opcode.name == "wgmma" and step.writes for step in code)
        for step in code:
            site = Site(step.instruction, step.operands, self.layout)
            try:
                if step.opcode.name == "bra":
                    block.ending = Branch(step.instruction, site.reader(step.guard, PRED)) if step.guard else None
                elif step.semantics.awaits:
                    block.ending = step.semantics.awaits(site)
                elif step.semantics.steers:
                    block.ending = bind_ending(step.opcode, site)
                elif step.semantics.bind:
                    bound = bind_run(step.run, self.layout) if step.run else step.semantics.bind(site)
                    bound = with_checks(bound, step, site) if self.layout.facts else bound
                    block.steps.append(_guarded(bound, step, site) if step.guard else bound)
                    block.instructions.append(step.instruction)
                    if step.semantics.members is not None:
                        block.steps.append(_converge)
                        block.instructions.append(step.instruction)
            except Unsupported as reason:
                raise refusal(step.instruction, reason) from None
        if code and (members := code[0].semantics.members) is not None:
            with blaming(code[0].instruction):
                _bind_gathering(block, members, Site(code[0].instruction, code[0].operands, self.layout))


def _converge(registers: Registers, threads: Threads) -> None:
    threads.batch.memory.order.converge(threads.mask)


def _bind_gathering(block: Block, members: int, site: Site) -> None:
    block.members = site.reader(Immediate(-1) if members == WHOLE_WARP else site.operands[members], U32)
    if members != WHOLE_WARP and len(site.operands) > 2:
        opcode = block.node.code[0].opcode
        result, value, *rest = site.operands
        read_value = site.reader(value, PRED if opcode.name == "vote" else opcode.dtype)
        block.exchange = Exchange([read_value, *(site.reader(operand, U32) for operand in rest)], site.targets(result))


def _guarded(inner: Step, step: Decoded, site: Site) -> Step:
    assert step.guard is not None
    read_guard = site.reader(step.guard, PRED)
    targets = [site.target(register) for register in step.writes]

    def guarded(registers: Registers, threads: Threads) -> None:
        guard = read_guard(registers)
        passing = np.count_nonzero(guard)
        if passing == guard.size:
            inner(registers, threads)
        elif passing and np.count_nonzero(mask := both(threads.mask, guard)):
            before = [registers[target] for target in targets]
            inner(registers, Threads(threads.batch, mask))
            for target, old in zip(targets, before, strict=True):
                registers[target] = blend(guard, registers[target], old)

    return guarded


def _argument_offsets(function: Function, bank_start: int) -> dict[Variable, int]:
    offsets = {}
    position = bank_start
    for param in function.params:
        if function.is_kernel and isinstance(param, Variable):
            position = align_up(position, param.align)
            offsets[param] = position - bank_start
            position += param.size
    return offsets


def _lay_out_frame(function: Function) -> tuple[dict[Variable, int], int]:
    """Local variables, then the arguments of calls, which live in local memory too."""
    offsets = {}
    size = 0
    for variable in function.variables:
        offsets[variable] = align_up(size, variable.align)
        size = offsets[variable] + variable.size
    return offsets, align_up(size, FRAME_ALIGN)

"""Run a batch of blocks to its end: split threads at branches, merge them where their paths meet."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import WARP, Value, ballot, both, first_set, spread
from rawconv.cpu.ptx.batch import Batch, Registers
from rawconv.cpu.ptx.checks import exits
from rawconv.cpu.ptx.checks import warps as warp_checks
from rawconv.cpu.ptx.instructions.control import Barrier, Branch, Call, Exit, Return, Switch, WarpBarrier
from rawconv.cpu.ptx.instructions.matrix.wgmma import WARPGROUP
from rawconv.cpu.ptx.instructions.table import Await
from rawconv.cpu.ptx.linker import LinkedKernel
from rawconv.cpu.ptx.places import IN_THE_KERNEL
from rawconv.cpu.ptx.scheduling.barriers import Barriers
from rawconv.cpu.ptx.scheduling.groups import Caller, Group
from rawconv.cpu.ptx.scheduling.rendezvous import meet
from rawconv.cpu.ptx.scheduling.waits import Waits
from rawconv.cpu.ptx.special import SPECIAL_REGISTERS
from rawconv.cpu.ptx.syntax import Instruction, Name, Register, Variable
from rawconv.cpu.ptx.system_calls import SYSTEM_CALLS
from rawconv.cpu.ptx.translation.program import Block, Program

_TURNS_BEFORE_YIELDING = 4  # of a loop that may be waiting for another thread
_DEEPEST_CALL = 256

Place = tuple[int, ...]


class Scheduler:
    def __init__(self, kernel: LinkedKernel, batch: Batch) -> None:
        self._kernel = kernel
        self._batch = batch
        self._history = batch.memory.checker.history
        self._barriers = Barriers(batch)
        self._ready: dict[Place, Group] = {}
        self._gathering: dict[Place, Group] = {}  # they wait for the rest of their warp
        self._ahead: dict[Place, Group] = {}  # they wait for the rest of their warpgroup, while anything else can run
        self._goes_alone: Group | None = None  # one of those, once nothing else can
        self._waits = Waits(batch)
        self._yielded: list[Group] = []
        self._specials: dict[str, Value] = {}
        self._block = kernel.program.blocks[0]  # the last that ran
        self.stopped_at: Instruction | None = None  # where an exception, an interrupt included, found it

    def run(self) -> None:
        program = self._kernel.program
        everyone = Group(self._batch, self._batch.alive, program, self._enter(program, 0, {}))
        for group in _teams(everyone, any(each.multiplies for each in self._kernel.programs.values())):
            self._enqueue(group)
        try:
            while self._ready or self._wake():
                self._advance(self._ready.pop(min(self._ready)))
        except BaseException:
            self.stopped_at = self.stopped_at or _last_instruction(self._block)
            raise
        if stuck := self._waits.deadlock():
            raise stuck
        if not self._alone():
            raise self._barriers.deadlock(list(self._gathering.values()))
        if self._batch.memory.thorough:
            self._history.calls = IN_THE_KERNEL
            exits.check_finished(self._batch)

    def _wake(self) -> bool:
        """When nothing else can run: pair off the shuffles that wait in different places, and resume polling."""
        if len(self._gathering) > 1:
            done, held = meet(list(self._gathering.values()))
            self._gathering = {group.place: group for group in held}
            self._resume(done)
        self._resume(self._waits.release())
        if not self._ready and self._ahead:
            self._goes_alone = self._ahead.pop(min(self._ahead))
            self._enqueue(self._goes_alone)
        if not self._ready:
            self._resume(self._waits.time_out(others_poll=bool(self._yielded)))
        yielded, self._yielded = self._yielded, []
        for group in yielded:
            self._enqueue(group)
        return bool(self._ready)

    def _alone(self) -> bool:
        """Whether the running group holds every living thread."""
        barriers = self._barriers
        if self._ready or self._gathering or self._ahead or self._yielded or self._waits.waiting:
            return False
        return not (barriers.waiters or barriers.warp_waiters)

    def _enqueue(self, group: Group) -> None:
        place = group.place
        for waiting in (self._ready, self._gathering, self._ahead):
            if other := waiting.pop(place, None):
                other.absorb(group)
                group = other
        self._ready[place] = group

    def _advance(self, group: Group) -> None:
        """Run a group for as long as it is the earliest."""
        self._history.calls = group.calls
        if self._alone():
            group.mask = self._batch.alive  # the same threads, often in a smaller shape
        while True:
            block = group.block
            if block.members and not self._alone() and not self._gather(group):
                return
            if block.multiplies and not self._alone() and not self._gather_warpgroups(group):
                return
            if block.members and self._batch.memory.thorough:
                warp_checks.check_members(group, block.members(group.registers), block.node.code[0].instruction.site)
            self.run_block(group)
            ending = block.ending
            following = _ENDINGS[type(ending)](self, group, ending) if ending else block.successors[0]
            if following is None:
                return
            group.block = following
            if following.rank <= block.rank:
                self._batch.place.tick()
            if block.node.polls and self._yields(group):
                return
            if self._gathering or self._ahead or (self._ready and min(self._ready) <= group.place):
                self._enqueue(group)
                return

    def run_block(self, group: Group) -> None:
        self._block = block = group.block
        registers, step = group.registers, None
        try:
            for step in block.steps:
                step(registers, group)
        except BaseException:
            self.stopped_at = block.instructions[block.steps.index(step)] if step else None
            raise

    def _yields(self, group: Group) -> bool:
        group.turns += 1
        if group.turns % _TURNS_BEFORE_YIELDING or self._alone():
            return False
        self._yielded.append(group)
        return True

    def _gather(self, group: Group) -> bool:
        """Hold back the lanes whose partners are elsewhere. True if all may go on."""
        assert group.block.members is not None
        alive = self._batch.alive
        absent = ballot(~group.active if alive is None else alive & ~group.active, self._batch.threads)
        complete, held = group.divide(group.block.members(group.registers) & absent == 0)
        if held:
            self._gathering[held.place] = held
        return complete is not None

    def _gather_warpgroups(self, group: Group) -> bool:
        """Kernels let one thread release a stage after its wait, so no warp may be far behind at a wgmma."""
        batch = self._batch
        if group is self._goes_alone:
            self._goes_alone = None
            return True
        absent = spread(both(batch.alive, ~group.active), batch.memory.shape)
        late = np.logical_or.reduceat(absent, np.arange(0, batch.threads, WARPGROUP), axis=1)
        complete, held = group.divide(~np.repeat(late, WARPGROUP, axis=1)[:, : batch.threads])
        if held:
            self._ahead[held.place] = held
        return complete is not None

    def _branch(self, group: Group, branch: Branch) -> Block:
        target, following = group.block.successors
        condition = branch.taken(group.registers)
        if condition.ndim == 0:
            return target if condition else following
        taken, others = group.divide(condition)
        if taken and others:
            others.block = following
            self._enqueue(others)
        return target if taken else following

    def _switch(self, group: Group, switch: Switch) -> None:
        targets = group.block.successors
        for index, part in list(group.divide_by(switch.index(group.registers))):
            if index >= len(targets):
                raise Fault(f"branch to entry {index} of a table of {len(targets)}", first_set(part.active))
            part.block = targets[index]
            self._enqueue(part)

    def _exit(self, group: Group, ending: Exit) -> None:
        if self._alone():
            return
        alive = self._batch.alive
        self._batch.alive = ~group.active if alive is None else alive & ~group.active
        gathering, self._gathering = self._gathering, {}
        for waiting in gathering.values():
            self._enqueue(waiting)
        self._resume(self._barriers.release())

    def _barrier(self, group: Group, barrier: Barrier) -> Block | None:
        if barrier.count is None and barrier.waits and self._alone() and barrier.number(group.registers).ndim == 0:
            self._barriers.pass_together(group, barrier)
            return group.block.successors[0]
        self._resume(self._barriers.arrive(group, barrier))
        return None

    def _warp_barrier(self, group: Group, barrier: WarpBarrier) -> Block | None:
        if self._batch.memory.thorough:
            warp_checks.check_members(group, barrier.members(group.registers), barrier.instruction.site)
        if self._alone():
            self._batch.memory.order.join_lanes(group.mask, barrier.members(group.registers))
            return group.block.successors[0]
        self._barriers.warp_waiters.append((group, barrier))
        self._resume(self._barriers.release())
        return None

    def _await(self, group: Group, wait: Await) -> Block | None:
        going = self._waits.arrive(group)
        return going.block.successors[0] if going else None

    def _resume(self, groups: list[Group]) -> None:
        for group in groups:
            group.block = group.block.successors[0]
            self._enqueue(group)

    def _enter(self, program: Program, frame: int, passed: dict[Variable | Register, Value]) -> Registers:
        """A function's registers as it starts."""
        layout = program.layout
        registers = layout.initial.copy()
        for symbol, slot in layout.symbols.items():
            if isinstance(symbol, Name) and symbol.text in SPECIAL_REGISTERS:
                if symbol.text not in self._specials:
                    self._specials[symbol.text] = SPECIAL_REGISTERS[symbol.text](self._batch)
                registers[slot] = self._specials[symbol.text]
            elif isinstance(symbol, Variable) and symbol in passed:
                registers[slot] = passed[symbol]
            elif isinstance(symbol, Variable) and symbol in program.frame_offsets:
                registers[slot] = np.uint64(frame + program.frame_offsets[symbol])
            else:
                registers[slot] = np.uint64(self._kernel.addresses[symbol])
        for param, value in passed.items():
            if isinstance(param, Register):
                registers[layout.slots[param]] = value
        return registers

    def _call(self, group: Group, call: Call) -> None:
        if isinstance(call.callee, str):
            self._call_function(group, call, call.callee)
            return
        for address, part in list(group.divide_by(call.callee(group.registers))):
            if address not in self._kernel.functions_by_address:
                raise Fault(f"call through a pointer, {address:#x}, that is no function's", first_set(part.active))
            self._call_function(part, call, self._kernel.functions_by_address[address])

    def _call_function(self, group: Group, call: Call, name: str) -> None:
        arguments = [read(group.registers) for read in call.arguments]
        results = [read(group.registers) for read in call.result_addresses]
        if name not in self._kernel.programs:
            self._batch.memory.checker.doubts.repeatable = False
            SYSTEM_CALLS[name](group, arguments, results)
            self._resume([group])
            return
        callee = self._kernel.programs[name]
        frame = group.frame + group.program.frame_size
        if frame + callee.frame_size > self._kernel.stack_size or len(group.callers) >= _DEEPEST_CALL:
            raise Fault(f"stack overflow, {len(group.callers) + 1} calls deep", first_set(group.active))
        returned = [result for result in callee.function.results if isinstance(result, Variable)]
        if (len(arguments), len(results)) != (len(callee.function.params), len(returned)):
            raise Fault(f"call of {name} with the wrong number of arguments", first_set(group.active))
        passed = dict(zip([*callee.function.params, *returned], [*arguments, *results], strict=True))
        group.callers += (Caller(group.program, group.block, group.registers, group.frame, group.calls),)
        group.calls = self._kernel.module.source.places.after_call(group.calls, call.instruction.site)
        group.path += (group.block.rank, callee.serial)
        group.program, group.block, group.frame = callee, callee.blocks[0], frame
        group.registers = self._enter(callee, frame, passed)
        self._enqueue(group)

    def _return(self, group: Group, ending: Return) -> Block:
        caller, callee = group.callers[-1], group.program
        call = caller.block.ending
        assert isinstance(call, Call)
        registers = caller.registers.copy()  # other groups may return to the same caller
        results = [result for result in callee.function.results if isinstance(result, Register)]
        for slot, result in zip(call.result_slots, results, strict=False):
            registers[slot] = group.registers[callee.layout.slots[result]]
        group.program, group.registers, group.frame = caller.program, registers, caller.frame
        group.callers, group.path = group.callers[:-1], group.path[:-2]
        self._history.calls = group.calls = caller.calls
        return caller.block.successors[0]


# Not bound methods: those would make a cycle, which keeps a batch's arrays alive until the collector comes.
_ENDINGS: dict[type, Callable[[Scheduler, Group, Any], Block | None]] = {
    Branch: Scheduler._branch,
    Switch: Scheduler._switch,
    Call: Scheduler._call,
    Return: Scheduler._return,
    Exit: Scheduler._exit,
    Barrier: Scheduler._barrier,
    WarpBarrier: Scheduler._warp_barrier,
    Await: Scheduler._await,
}


def _teams(everyone: Group, by_warpgroups: bool) -> list[Group]:
    """For another order: half of the warps, drawn at random, run until they must wait, and never join the others."""
    batch = everyone.batch
    if not batch.place.shuffler:
        return [everyone]
    drawn = batch.place.shuffler.random((batch.blocks, batch.threads // WARP)) < 0.5
    early = np.repeat(drawn, WARPGROUP if by_warpgroups else WARP, axis=1)[:, : batch.threads]
    teams = [team for team in everyone.divide(early) if team]
    for number, team in enumerate(teams):
        team.path = (number,)
    return teams


def _last_instruction(block: Block) -> Instruction | None:
    for candidate in (block, *block.successors):
        if candidate.node.code:
            return candidate.node.code[-1].instruction
    return None

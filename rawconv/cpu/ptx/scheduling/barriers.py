"""Threads that wait at barriers, and when they may go on."""

from typing import NamedTuple

import numpy as np

from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import U32, WARP, Value, any_set, ballot, by_warp, first_set, for_each_lane, spread
from rawconv.cpu.ptx.batch import Batch
from rawconv.cpu.ptx.instructions.control import Barrier, WarpBarrier
from rawconv.cpu.ptx.scheduling.groups import Group

_BARRIERS_A_BLOCK = 16


class _Waiter(NamedTuple):
    group: Group
    barrier: Barrier
    number: int
    expected: int | None  # threads; None is all

    @property
    def site(self) -> int:
        return self.barrier.instruction.site | self.group.calls


class Barriers:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._shape = (batch.blocks, batch.threads)
        self.waiters: list[_Waiter] = []
        self.warp_waiters: list[tuple[Group, WarpBarrier]] = []
        self._announced: dict[int, Value] = {}  # for each barrier, how often each warp arrived without waiting

    def pass_together(self, group: Group, barrier: Barrier) -> None:
        """The usual case: every living thread of the batch is in this group."""
        if barrier.reduction:
            self._reduce([_Waiter(group, barrier, 0, None)], np.True_)
        self._batch.memory.barrier()

    def arrive(self, group: Group, barrier: Barrier) -> list[Group]:
        """The groups that may go on now."""
        going = []
        for number, part in group.divide_by(barrier.number(group.registers)):
            if number >= _BARRIERS_A_BLOCK:
                raise Fault(f"there is no barrier {number}; a block has {_BARRIERS_A_BLOCK}", first_set(part.active))
            if not barrier.waits:
                self._announced[number] = self._announced.get(number, 0) + self._warps(part.active).astype(int)
                going.append(part)
            elif barrier.count is None:
                self.waiters.append(_Waiter(part, barrier, number, None))
            else:
                counts = part.divide_by(barrier.count(part.registers))
                self.waiters += [_Waiter(same, barrier, number, count) for count, same in counts]
        return going + self.release()

    def release(self) -> list[Group]:
        going = self._release_warps() if self.warp_waiters else []
        for number, count in dict.fromkeys((waiter.number, waiter.expected) for waiter in self.waiters):
            going += self._release_blocks(number, count)
        return going

    def _alive(self) -> Value:
        return np.True_ if self._batch.alive is None else self._batch.alive

    def _warps(self, mask: Value) -> Value:
        return by_warp(mask, self._batch.threads).any(axis=2)

    def _union(self, groups: list[Group]) -> Value:
        union = np.zeros((1, self._batch.threads), bool)
        for group in groups:
            union = union | group.active
        return union

    def _release_blocks(self, number: int, count: int | None) -> list[Group]:
        waiters = [waiter for waiter in self.waiters if (waiter.number, waiter.expected) == (number, count)]
        waiting = self._union([waiter.group for waiter in waiters])
        absent = self._warps(self._alive() & ~waiting)
        whole = self._warps(waiting) & ~absent
        announced = self._announced.get(number, np.zeros_like(whole, int))
        if count is None:
            complete = ~(absent & (announced == 0)).any(axis=1, keepdims=True)
        else:
            complete = (whole + announced).sum(axis=1, keepdims=True) * WARP >= count
        passing = whole & complete
        if not any_set(passing):
            return []
        self._check_alignment(waiters, passing)
        heard = (announced > 0) & passing.any(axis=1, keepdims=True)
        if number in self._announced:
            self._announced[number] = announced - heard
        exited = ~self._warps(self._alive()) if count is None or not self._batch.memory.thorough else False
        self._batch.memory.barrier(passing, passing | heard | exited)
        lanes = for_each_lane(passing)
        self._reduce(waiters, lanes)
        self.waiters = [waiter for waiter in self.waiters if (waiter.number, waiter.expected) != (number, count)]
        going = []
        for waiter in waiters:
            passed, held = waiter.group.divide(lanes)
            going += [passed] if passed else []
            self.waiters += [waiter._replace(group=held)] if held else []
        return going

    def _check_alignment(self, waiters: list[_Waiter], passing: Value) -> None:
        for position, waiter in enumerate(waiters):
            for other in waiters[:position]:
                if waiter.barrier is other.barrier or not (waiter.barrier.aligned or other.barrier.aligned):
                    continue
                torn = passing & self._warps(waiter.group.active) & self._warps(other.group.active)
                if any_set(torn):
                    line = other.barrier.instruction.line
                    what = f"a barrier cannot complete: other threads of this warp wait at another, at PTX line {line}"
                    advice = "All threads of a warp must reach the same __syncthreads."
                    fault = Fault(what, first_set(for_each_lane(torn) & waiter.group.active), advice=advice)
                    fault.site = waiter.site
                    raise fault
                if _is_syncthreads(waiter) and other.barrier.aligned:
                    self._check_same_barrier(waiter, other, for_each_lane(passing))

    def _check_same_barrier(self, waiter: _Waiter, other: _Waiter, passing: Value) -> None:
        """It works on today's GPUs, but CUDA leaves it undefined, and it usually means that a barrier is missing."""
        theirs = passing & other.group.active
        mine = passing & waiter.group.active & theirs.any(axis=1, keepdims=True)
        if self._batch.memory.thorough and any_set(mine):
            what, advice = "warps of one block meet at different __syncthreads", "All must reach the same one."
            fault = Fault(what, first_set(mine), kind="divergent-barrier", site=waiter.site, advice=advice)
            fault.other = int(spread(theirs, self._shape)[fault.where[0]].argmax()), other.site
            self._batch.memory.report(fault)

    def _reduce(self, waiters: list[_Waiter], passing: Value) -> None:
        votes = voters = np.zeros((1, 1), U32)
        for group, barrier, _, _ in waiters:
            if barrier.vote:
                voting = spread(group.active & passing, self._shape)
                voters = voters + voting.sum(axis=1, keepdims=True, dtype=U32)
                votes = votes + (voting & barrier.vote(group.registers)).sum(axis=1, keepdims=True, dtype=U32)
        for group, barrier, _, _ in waiters:
            if barrier.reduction:
                result = {"popc": votes, "and": votes == voters, "or": votes > 0}[barrier.reduction]
                group.registers[barrier.target] = result

    def _release_warps(self) -> list[Group]:
        absent = ballot(self._alive() & ~self._union([group for group, _ in self.warp_waiters]), self._batch.threads)
        waiters, self.warp_waiters = self.warp_waiters, []
        going: list[Group] = []
        members: Value = ~np.uint32(0)
        for group, barrier in waiters:
            passed, held = group.divide(barrier.members(group.registers) & absent == 0)
            if passed:
                going.append(passed)
                members = np.where(passed.active, barrier.members(passed.registers), members)
            self.warp_waiters += [(held, barrier)] if held else []
        if going:
            self._batch.memory.order.join_lanes(self._union(going), members)
        return going

    def deadlock(self, gathering: list[Group]) -> Fault:
        """Why no thread can go on. `gathering` are the groups that wait for the rest of their warp."""
        stuck = [(waiter.group, waiter.barrier.instruction, _describe(waiter)) for waiter in self.waiters]
        stuck += [(group, barrier.instruction, "for their warp") for group, barrier in self.warp_waiters]
        stuck += [(group, group.block.node.code[0].instruction, "for their warp") for group in gathering]
        where = first_set(stuck[0][0].active)
        counts = [int(spread(group.active, self._shape)[where[0]].sum()) for group, _, _ in stuck]
        waits = [
            f"{count} threads wait {reason} at PTX line {instruction.line}"
            for count, (_, instruction, reason) in zip(counts, stuck, strict=True)
            if count
        ]
        fault = Fault(f"a barrier cannot complete: {'; '.join(waits)}; no other thread of the block is running", where)
        fault.site = stuck[0][1].site | stuck[0][0].calls
        return fault


def _is_syncthreads(waiter: _Waiter) -> bool:
    """Any other barrier is written in PTX, which lets each warp come to it by an instruction of its own."""
    return waiter.number == 0 and waiter.expected is None and waiter.barrier.aligned


def _describe(waiter: _Waiter) -> str:
    return f"for {waiter.expected or 'all'} threads on barrier {waiter.number}"

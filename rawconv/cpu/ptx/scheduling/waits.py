"""Threads that wait for an mbarrier's phase or for their cluster.

A try_wait blocks until nothing else can run, and only then fails. That is a time-out that PTX allows, and it keeps the
loop around it from spinning.
"""

import numpy as np

from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.ptx.batch import Batch
from rawconv.cpu.ptx.instructions.table import Await
from rawconv.cpu.ptx.scheduling.groups import Group

_MOST_IDLE_TIME_OUTS = 300  # in a row, with nothing written anywhere


def _wait_of(group: Group) -> Await:
    assert isinstance(group.block.ending, Await)
    return group.block.ending


class Waits:
    def __init__(self, batch: Batch) -> None:
        self._memory = batch.memory
        self.waiting: list[Group] = []
        self._idle = self._stores = 0

    def arrive(self, group: Group) -> Group | None:
        """The group, if any of its threads may go on; it then holds only those."""
        wait = _wait_of(group)
        self._memory.checker.history.calls = group.calls
        try:
            going, held = group.divide(wait.ready(group.registers, group))
            if going:
                wait.finish(going.registers, going)
        except Fault as fault:
            fault.site = wait.instruction.site
            raise
        if held:
            self.waiting.append(held)
        if going and wait.target is not None:
            going.registers[wait.target] = np.True_
        return going

    def release(self) -> list[Group]:
        waiting, self.waiting = self.waiting, []
        return [going for group in waiting if (going := self.arrive(group))]

    def time_out(self, others_poll: bool) -> list[Group]:
        """The groups whose wait fails. None, once it is plain that failing changes nothing."""
        self._idle = 0 if others_poll or self._memory.stores != self._stores else self._idle + 1
        self._stores = self._memory.stores
        if self._idle > _MOST_IDLE_TIME_OUTS:
            return []
        failed, waiting, self.waiting = [], self.waiting, []
        for group in waiting:
            if (target := _wait_of(group).target) is None:
                self.waiting.append(group)
            else:
                group.registers[target] = np.False_
                failed.append(group)
        return failed

    def deadlock(self) -> Fault | None:
        """Why the waiting threads never go on. A wrong byte count stalls others too, so it is named first."""
        faults = []
        for group in self.waiting:
            faults.append(_wait_of(group).explain(group.registers, group))
            faults[-1].site = _wait_of(group).instruction.site | group.calls
        return min(faults, key=lambda fault: fault.kind != "byte-count", default=None)

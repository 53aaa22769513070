"""Find races, although the threads run in lockstep.

Two accesses to a byte race if one writes, they are not both synchronizing, and neither happens before the other.
Threads that write the same value do not race.
"""

from collections.abc import Callable

import numpy as np

from rawconv.cpu.machine.access import Piece, Transfer
from rawconv.cpu.machine.checks.history import ACTOR_MASK, ASYNCHRONOUS, TIME_SHIFT, History, time_of
from rawconv.cpu.machine.checks.order import Order
from rawconv.cpu.machine.checks.shadow import READS, UPDATES, WRITES, Cells, Shadow, Touch
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import U8, Value, any_set, spread, value_at

_DOES = ("writes", "reads", "updates")
_WITHIN_A_BLOCK = "Put a barrier (__syncthreads, or __syncwarp within a warp) between the two accesses."
_BETWEEN_BLOCKS = (
    "Use atomics; or hand the data over with __threadfence and a flag, a barrier of both blocks, or a second launch."
)
_PROXY = "Put fence.proxy.async after the write, before the barrier that hands it over."


class RaceDetector:
    def __init__(self, history: History, order: Order, report: Callable[[Fault], None]) -> None:
        self._history, self._order, self._report = history, order, report
        self._threads = order.shape[1]

    def read(self, shadow: Shadow, touch: Touch) -> None:
        if shadow.is_near(WRITES, touch) or shadow.is_near(UPDATES, touch):
            self._check(shadow, touch, self._locate(shadow, touch), READS, WRITES, UPDATES)
        shadow.list_read(touch)

    def poll(self, shadow: Shadow, touch: Touch) -> None:
        """A synchronizing read. It puts its thread behind the updates that it saw."""
        if shadow.is_near(WRITES, touch) or shadow.is_near(UPDATES, touch):
            cells = self._locate(shadow, touch)
            self._check(shadow, touch, cells, READS, WRITES)
            shadow.erase(UPDATES, touch, cells)

    def write(self, shadow: Shadow, touch: Touch, new: Value = None) -> None:
        """Call this before memory changes."""
        shadow.stamp_reads(touch.chunks)
        cells = self._locate(shadow, touch)
        self._check(shadow, touch, cells, WRITES, READS, UPDATES)
        if not isinstance(place := touch.place, Piece):
            if not place.repeats:  # in CUTLASS, every lane of a warp starts the same store
                self._check(shadow, touch, cells, WRITES, WRITES)
            shadow.mark(WRITES, touch, cells)
            return
        for stamps in shadow.stamps(WRITES, touch, cells) if shadow.is_near(WRITES, touch) else ():
            rows, columns = self._racing(shadow, cells, stamps, WRITES)
            if len(rows):
                actors = cells.actor[rows]
                changed = self._bytes(shadow, place, new, actors) != self._bytes(
                    shadow, place, place.read(touch.size), actors
                )
                changed = changed.reshape(len(changed), len(rows), stamps.shape[1], -1).any(axis=3)
                self._refuse_writes(touch, actors, stamps[rows, columns], changed[:, np.arange(len(rows)), columns])
        stamps, winners = shadow.mark(WRITES, touch, cells)
        if len(lost := np.flatnonzero(winners != stamps)):
            actors, rivals = cells.actor[lost], winners[lost] & ~ASYNCHRONOUS
            differs = self._bytes(shadow, place, new, actors) != self._bytes(shadow, place, new, rivals & ACTOR_MASK)
            self._refuse_writes(touch, actors, rivals, differs.any(axis=2))

    def update(self, shadow: Shadow, touch: Touch, observed: bool) -> None:
        """An atomic operation or a synchronizing write, which races only with plain accesses."""
        shadow.stamp_reads(touch.chunks)
        cells = self._locate(shadow, touch)
        self._check(shadow, touch, cells, UPDATES, READS, WRITES)
        if observed:  # the last thread has seen all earlier updates
            shadow.erase(UPDATES, touch, cells)
            shadow.mark(UPDATES, touch, cells)
        else:
            shadow.mark_two(UPDATES, touch, cells)

    def check_proxy(self, shadow: Shadow, touch: Touch) -> None:
        """An agent reads through the async proxy, which sees a thread's writes only after a proxy fence."""
        cells = self._locate(shadow, touch)
        for stamps in shadow.stamps(WRITES, touch, cells):
            plain = (stamps > 0) & (stamps < ASYNCHRONOUS)
            unfenced = plain & (stamps >> TIME_SHIFT >= self._order.proxy_fenced.ravel()[stamps & ACTOR_MASK])
            for stamp in np.unique(stamps[unfenced] & ~ACTOR_MASK).tolist() if any_set(unfenced) else ():
                if self._history.events[time_of(stamp)].agent is None:  # compilers put no fence after cp.async
                    row, column = np.argwhere(unfenced & (stamps & ~ACTOR_MASK == stamp))[0]
                    fault = self._fault(touch, int(cells.actor[row]), row, int(stamps[row, column]))
                    fault.what = (
                        f"{self._describe(touch, row, READS, fault)}, which a thread wrote with no proxy fence since"
                    )
                    fault.kind, fault.advice = "proxy-fence", _PROXY
                    self._report(fault)
                    return

    def _locate(self, shadow: Shadow, touch: Touch) -> Cells:
        return shadow.locate(touch, self._order.blocks_agree)

    def _racing(self, shadow: Shadow, cells: Cells, stamps: Value, kind: int) -> tuple[Value, Value]:
        """The rows and columns of the stamps that are not ordered before their cells' actors."""
        suspect = stamps >= shadow.floor
        if any_set(suspect):
            elsewhere = stamps & (ACTOR_MASK | ASYNCHRONOUS) != cells.actor[:, None]
            suspect &= elsewhere | (stamps < self._history.starts[-1] << TIME_SHIFT)
        if suspect.shape[1] > 1 and any_set(suspect):  # one wide access usually left all of a row's stamps
            suspect[:, 1:] &= stamps[:, 1:] != stamps[:, :-1]
        rows, columns = np.divmod(np.flatnonzero(suspect), suspect.shape[1])
        if not len(rows):
            return rows, columns
        racing = self._order.unordered(cells.actor[rows], stamps[rows, columns], kind == READS)
        return rows[racing], columns[racing]

    def _check(self, shadow: Shadow, touch: Touch, cells: Cells, does: int, *kinds: int) -> None:
        for kind in kinds:
            for stamps in shadow.stamps(kind, touch, cells) if shadow.is_near(kind, touch) else ():
                rows, columns = self._racing(shadow, cells, stamps, kind)
                if len(rows):
                    self._race(touch, int(cells.actor[rows[0]]), rows[0], int(stamps[rows[0], columns[0]]), does, kind)
                    break

    def _bytes(self, shadow: Shadow, place: Piece, cells: Value, actors: Value) -> Value:
        """What the actors hold, as bytes: [blocks that the stamps stand for, actor, byte]."""
        whole = spread(cells, self._order.shape)[..., None].view(U8)
        stands_for_all = place.region.owners is not None and shadow.copies == 1
        return whole[:, actors] if stands_for_all else whole.reshape(1, -1, whole.shape[2])[:, actors]

    def _refuse_writes(self, touch: Touch, actors: Value, stamps: Value, racing: Value) -> None:
        if any_set(racing):
            block, row = np.argwhere(racing)[0].tolist()
            shift = block * self._threads
            self._race(touch, int(actors[row]) + shift, 0, int(stamps[row]) + shift, WRITES, WRITES)

    def _fault(self, touch: Touch, actor: int, row: int, stamp: int) -> Fault:
        block, other = divmod(stamp & ACTOR_MASK, self._threads)
        fault = Fault("", divmod(actor, self._threads), site=self._history.events[time_of(touch.stamp)].site)
        fault.other = other, self._history.events[time_of(stamp)].site
        if (number := self._history.block_number(time_of(stamp), block)) != self._order.numbers[fault.where[0]]:
            fault.other_block = number
        if touch.place.region.owners is None:
            fault.address = touch.place.region.start + _offset(touch, row, fault.where)
        return fault

    def _describe(self, touch: Touch, row: int, does: int, fault: Fault) -> str:
        who = touch.place.agent.name if isinstance(touch.place, Transfer) else "this thread"
        if fault.address is not None:
            return f"race in global memory: {who} {_DOES[does]} {fault.address:#x}"
        return f"race in shared memory: {who} {_DOES[does]} address {_offset(touch, row, fault.where)}"

    def _race(self, touch: Touch, actor: int, row: int, stamp: int, does: int, did: int) -> None:
        fault = self._fault(touch, actor, row, stamp)
        opening, agent = self._describe(touch, row, does, fault), self._history.events[time_of(stamp)].agent
        if agent and stamp >= ASYNCHRONOUS:
            fault.what = f"{opening}, which {agent.name} may still be {'reading' if did == READS else 'writing'}"
            fault.kind, fault.advice = "async-race", agent.advice
        else:
            who, between = (
                ("another thread", "no barrier")
                if fault.other_block is None
                else ("another block", "no synchronisation")
            )
            fault.what = f"{opening}, which {who} {'read' if did == READS else 'wrote'} with {between} in between"
            fault.kind = "shared-race" if fault.address is None else "global-race"
            fault.advice = _WITHIN_A_BLOCK if fault.other_block is None else _BETWEEN_BLOCKS
        self._report(fault)


def _offset(touch: Touch, row: int, where: tuple[int, int]) -> int:
    place = touch.place
    return int(place.cell[row] if isinstance(place, Transfer) else value_at(place.cell, where)) * touch.size

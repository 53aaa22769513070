"""What all bulk copies share: one thread's operands, the writing of the bytes, and how completion is told."""

from collections.abc import Callable

import numpy as np

from rawconv.cpu.machine.access import Access, Agent
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.memory import RANK_SHIFT
from rawconv.cpu.machine.values import Value, value_at
from rawconv.cpu.ptx import mbarrier_state
from rawconv.cpu.ptx.async_groups import BulkGroups
from rawconv.cpu.ptx.batch import Batch, Registers, Step, Threads
from rawconv.cpu.ptx.instructions.atomic import update_of
from rawconv.cpu.ptx.instructions.mbarrier import barrier_at
from rawconv.cpu.ptx.instructions.table import Opcode
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.syntax import Operand, Unsupported
from rawconv.cpu.ptx.types import TYPES

SPACES = "global shared::cta shared::cluster"
REDUCTIONS = "add min max inc dec and or xor"
MODIFIERS = f"async bulk reduce bulk_group mbarrier::complete_tx::bytes multicast::cluster L2::cache_hint {SPACES}"
OFFSET_BITS = (1 << RANK_SHIFT) - 1

_AWAIT_PHASE = "Wait for the phase of the copy's mbarrier first, and expect all the phase's bytes."
_AWAIT_GROUP = (
    "Commit the copy and wait for it (cp.async.bulk.wait_group), then pass a barrier if another thread goes on."
)


class Issue:
    """One thread that starts a copy."""

    def __init__(self, registers: Registers, batch: Batch, where: tuple[int, int], site: int) -> None:
        self.batch, self.memory, self.where, self.site = batch, batch.memory, where, site
        self._registers = registers

    def number(self, slot: int, *, signed: bool = False) -> int:
        value = value_at(self._registers[slot], self.where)
        return int(value.view(f"{'i' if signed else 'u'}{value.itemsize}"))

    def address(self, place: tuple[int, int]) -> int:
        return (self.number(place[0]) + place[1]) & (1 << 8 * int(self._registers[place[0]].itemsize)) - 1

    def shared_address(self, place: tuple[int, int]) -> int:
        """From a shared address or a generic one."""
        return self.address(place) & 0xFFFFFFFF

    def access(self, space: str, size: int, verb: str) -> Access:
        return Access(space, 0, size, verb, self.site)

    def require_aligned(self, what: str, value: int, alignment: int) -> None:
        if value % alignment:
            raise Fault(f"misaligned bulk copy: {what}, {value}, is not a multiple of {alignment}", self.where)

    def group_agent(self, name: str, part: str) -> Agent:
        """`part` is "read" for the copy's source, which is free sooner, and "write" for its destination."""
        if self.memory.thorough and part == "read":
            history, groups = self.memory.checker.history, self.batch.bulk_groups.setdefault(self.where, BulkGroups())
            groups.latest = history.now, history.with_calls(self.site)
        return Agent(name, group_completion(self.batch, self.where, part), _AWAIT_GROUP)

    def write(self, space: str, addresses: Value, cells: Value, agent: Agent, reduction: Opcode | None) -> None:
        access = self.access(space, cells.itemsize, "atomic update" if reduction else "write")
        memory, index = self.memory.transfer(access, self.where, addresses, agent, cells)
        if reduction:
            old, operand = (np.ascontiguousarray(part).view(reduction.dtype) for part in (memory[index], cells))
            cells = update_of(reduction, space, old, operand)(old, operand).astype(reduction.dtype).view(cells.dtype)
        memory[index] = cells


def group_completion(batch: Batch, where: tuple[int, int], part: str) -> tuple[str, int, int]:
    return part, int(batch.place.numbers[where[0]]), where[1]


class Delivery:
    """The operands that say where a copy into shared memory lands, and which mbarrier counts its bytes."""

    def __init__(self, opcode: Opcode, site: Site, barrier: Operand, rest: list[Operand]) -> None:
        multicasts = opcode.has("multicast::cluster")
        if len(rest) != multicasts + opcode.has("L2::cache_hint"):
            raise Unsupported("its operands do not suit its modifiers")
        self._barrier = site.address(barrier)
        self._ranks = site.source(rest[0], TYPES["u16"]) if multicasts else None

    def deliver(
        self,
        issue: Issue,
        name: str,
        addresses: Value,
        fetch: Callable[[Agent], Value],
        reduction: Opcode | None = None,
    ) -> None:
        """`fetch` reads the cells that go to those addresses."""
        barrier_address, cells = issue.shared_address(self._barrier), None
        for rank_bits in self._destinations(issue):
            if rank_bits:
                addresses, barrier_address = (at & OFFSET_BITS | rank_bits for at in (addresses, barrier_address))
            access = issue.access("shared", mbarrier_state.SIZE, "atomic update")
            location = issue.memory.locate(access, issue.where, barrier_address, access.size)
            barrier = barrier_at(issue.batch, location, issue.where)
            agent = Agent(name, barrier, _AWAIT_PHASE)
            cells = fetch(agent) if cells is None else cells
            issue.write("shared", addresses, cells, agent, reduction)
            barrier.complete(cells.nbytes, issue.where, issue.site)

    def _destinations(self, issue: Issue) -> list[int]:
        if self._ranks is None:
            return [0]
        mask, size = issue.number(self._ranks) & 0xFFFF, issue.memory.cluster
        if mask >> size:
            raise Fault(f"a multicast to the blocks {mask:#b}, in a cluster of {size}", issue.where)
        return [rank + 1 << RANK_SHIFT for rank in range(size) if mask >> rank & 1]


def for_each_thread(site: Site, copy: Callable[[Issue], None]) -> Step:
    def step(registers: Registers, threads: Threads) -> None:
        for where in threads.each():
            copy(Issue(registers, threads.batch, where, site.instruction.site))

    return step


def spaces_of(opcode: Opcode) -> list[str]:
    """The destination's, then the source's."""
    spaces = [modifier.partition("::")[0] for modifier in opcode.modifiers if modifier in SPACES.split()]
    if len(spaces) != 2:
        raise Unsupported("it needs two state spaces")
    return spaces

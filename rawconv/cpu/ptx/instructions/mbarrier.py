"""mbarrier: arrivals, transaction counts and waits, in a block's own shared memory or a neighbour's."""

from collections.abc import Callable

import numpy as np

from rawconv.cpu.machine.access import Access, Location
from rawconv.cpu.machine.checks.views import join
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import U32, U64, Value, first_set, spread, value_at
from rawconv.cpu.ptx.batch import Batch, Registers, Step, Threads
from rawconv.cpu.ptx.instructions.cp_async import complete_copies
from rawconv.cpu.ptx.instructions.moves import bind_access, space_of
from rawconv.cpu.ptx.instructions.table import Await, Opcode, Semantics, instruction, pure
from rawconv.cpu.ptx.mbarrier_state import LARGEST_COUNT, PHASE_SHIFT, SIZE, MBarrier
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.syntax import Operand, Register

_QUALIFIERS = "shared shared::cta shared::cluster cta cluster acquire release relaxed"

Callers = list[tuple[MBarrier, Value]]  # each barrier, with the flat numbers of the threads that name it


def barrier_at(batch: Batch, location: Location, where: tuple[int, int]) -> MBarrier:
    barrier = batch.mbarriers.get((location.copy, location.offset))
    if barrier is None or location.region.space not in ("shared", "cluster"):
        raise Fault(f"no mbarrier was initialised at shared address {location.offset}", where, kind="mbarrier")
    return barrier


def _locations(threads: Threads, access: Access, base: Value) -> list[tuple[Location, Value]]:
    memory, found = threads.batch.memory, []
    for piece in memory.resolve(access, base, threads.mask):
        if piece.region.space not in ("shared", "cluster"):
            raise Fault("an mbarrier must be in shared memory", first_set(threads.active), kind="mbarrier")
        if memory.thorough and access.verb == "write":  # every use must come after this
            memory.checker.write(access._replace(synchronizing=False), piece, np.uint64(0))
        elif memory.thorough and access.verb != "read":
            memory.checker.read(access, piece)
        callers = np.flatnonzero(spread(np.True_ if piece.mask is None else piece.mask, memory.shape))
        cells = spread(piece.flat_cell(SIZE), memory.shape).ravel()[callers]
        order = np.argsort(cells, kind="stable")
        for same in np.split(order, np.flatnonzero(np.diff(cells[order])) + 1):
            block, offset = divmod(int(cells[same[0]]) * SIZE, piece.region.data.shape[1])
            found.append((Location(piece.region, block, offset), callers[same]))
    return found


def _bind_barriers(opcode: Opcode, site: Site, operand: Operand) -> Callable[[Registers, Threads], Callers]:
    base, access = bind_access(site, space_of(opcode), operand, SIZE, "atomic update", True)

    def find(registers: Registers, threads: Threads) -> Callers:
        batch = threads.batch
        return [
            (barrier_at(batch, location, divmod(int(callers[0]), batch.threads)), callers)
            for location, callers in _locations(threads, access, registers[base])
        ]

    return find


def _by_block(batch: Batch, callers: Value) -> list[tuple[int, Value]]:
    blocks, numbers = np.divmod(callers, batch.threads)
    return [(block, numbers[blocks == block]) for block in set(blocks.tolist())]


def _release(threads: Threads, found: Callers) -> None:
    memory = threads.batch.memory
    memory.order.publish(threads.mask)
    for barrier, callers in found if memory.thorough else ():
        views = [memory.order.view_of(*some) for some in _by_block(threads.batch, callers)]
        barrier.released = join([barrier.released, *views])


def _flat(value: Value, threads: Threads) -> Value:
    return spread(value, threads.batch.memory.shape).ravel()


@instruction("mbarrier", "b64", f"init inval {_QUALIFIERS}")
def _initialize(opcode: Opcode) -> Semantics:
    starts = opcode.choice("init inval") == "init"

    def bind(site: Site) -> Step:
        site.expect(1 + starts)
        base, access = bind_access(site, space_of(opcode), site.operands[0], SIZE, "write", True)
        read_count = site.reader(site.operands[1], U32) if starts else lambda _: np.uint32(0)

        def step(registers: Registers, threads: Threads) -> None:
            batch, counts = threads.batch, _flat(read_count(registers), threads)
            for location, callers in _locations(threads, access, registers[base]):
                batch.mbarriers.pop((location.copy, location.offset), None)
                if starts:
                    batch.mbarriers[location.copy, location.offset] = MBarrier(
                        location, int(counts[callers[-1]]), batch.memory.checker.history
                    )

        return step

    return Semantics(bind, writes=False)


@instruction("mbarrier", "b64", f"arrive arrive_drop noComplete expect_tx complete_tx {_QUALIFIERS}")
def _arrive(opcode: Opcode) -> Semantics:
    drops, expects = opcode.has("arrive_drop"), opcode.has("expect_tx")
    arrives = drops or opcode.has("arrive")

    def bind(site: Site) -> Step:
        site.expect(*((2, 3) if arrives else (2,)))
        address, *amount = site.operands[arrives:]
        find = _bind_barriers(opcode, site, address)
        read_amount = site.reader(amount[0], U32) if amount else lambda _: np.uint32(1)
        returns = arrives and isinstance(site.operands[0], Register)
        target = site.target(site.operands[0]) if arrives else 0

        def apply(barrier: MBarrier, total: int, count: int, where: tuple[int, int]) -> None:
            if expects:
                barrier.expect(total)
            if arrives:
                barrier.expected -= drops * (count if expects else total)
                barrier.arrive(count if expects else total, where)
            elif not expects:
                barrier.complete(total, where, site.instruction.site)

        def step(registers: Registers, threads: Threads) -> None:
            batch, amounts = threads.batch, _flat(read_amount(registers), threads)
            states = np.zeros(amounts.shape, U64)
            batch.memory.stores += 1
            found = find(registers, threads)
            if arrives:
                _release(threads, found)
            for barrier, callers in found:
                arrivals = len(callers) if expects else int(amounts[callers].sum())
                at_once = arrives and arrivals <= barrier.pending and not opcode.has("noComplete")
                for together in [callers] if at_once else callers[:, None]:
                    states[together] = barrier.state
                    apply(barrier, int(amounts[together].sum()), len(together), divmod(int(together[0]), batch.threads))
            if returns:
                registers[target] = states.reshape(batch.memory.shape)

        return step

    return Semantics(bind, writes=arrives)


@instruction("cp", "b64", f"async mbarrier arrive noinc {_QUALIFIERS}")
def _arrive_after_copies(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(1)
        find = _bind_barriers(opcode, site, site.operands[0])

        def step(registers: Registers, threads: Threads) -> None:
            batch = threads.batch
            complete_copies(threads, None)
            batch.memory.stores += 1
            _release(threads, found := find(registers, threads))
            for barrier, callers in found:
                left = len(callers) if opcode.has("noinc") else 0  # otherwise it adds the arrival that it makes
                while left:
                    count = min(left, max(barrier.pending, 1))
                    barrier.arrive(count, divmod(int(callers[0]), batch.threads))
                    left -= count

        return step

    return Semantics(bind, writes=False)


@instruction("mbarrier", "b64", f"test_wait try_wait parity {_QUALIFIERS}")
def _wait(opcode: Opcode) -> Semantics:
    by_parity = opcode.has("parity")

    def bind(site: Site) -> Await:
        site.expect(3, 4)
        read_awaited = site.reader(site.operands[2], U32 if by_parity else U64)
        base, access = bind_access(site, space_of(opcode), site.operands[1], SIZE, "read", True)

        def ready(registers: Registers, threads: Threads) -> Value:
            phase = threads.batch.memory.load(access, registers[base], threads.mask) >> PHASE_SHIFT
            return phase != (read_awaited(registers) & 1 if by_parity else read_awaited(registers) >> PHASE_SHIFT)

        def finish(registers: Registers, threads: Threads) -> None:
            batch = threads.batch
            for location, callers in _locations(threads, access, registers[base]) if batch.memory.thorough else ():
                barrier = barrier_at(batch, location, divmod(int(callers[0]), batch.threads))
                for block, numbers in _by_block(batch, callers):
                    batch.memory.order.acquire(block, numbers, barrier.completed)

        def explain(registers: Registers, threads: Threads) -> Fault:
            batch, where = threads.batch, first_set(threads.active)
            address = int(value_at(registers[base], where)) + access.offset
            barrier = barrier_at(batch, batch.memory.locate(access, where, address, SIZE), where)
            what = f"phase {barrier.phase} of {barrier} cannot complete: {barrier.describe_phase()}"
            if barrier.pending == 0:
                advice = "expect_tx must count the bytes of all the phase's copies, each with its whole box."
                return Fault(what, where, kind="byte-count", advice=advice)
            return Fault(what, where, kind="deadlock")

        return Await(site.instruction, ready, finish, explain, site.target(site.operands[0]))

    return Semantics(None, steers=True, awaits=bind)


@instruction("mbarrier", "b64", "pending_count")
def _pending(opcode: Opcode) -> Semantics:
    return pure(lambda state: state.astype(U32) & LARGEST_COUNT, U64)

"""Clusters of blocks: their barrier, and the addresses of distributed shared memory."""

import numpy as np

from rawconv.cpu.machine.checks.views import join
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.memory import RANK_SHIFT
from rawconv.cpu.machine.values import U32, Value, any_set, both, first_set, spread, value_at
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.instructions.table import Await, Opcode, Semantics, instruction
from rawconv.cpu.ptx.site import Site

RANK_BITS = 0xFF << RANK_SHIFT


@instruction("mapa", "u32 u64", "shared::cluster")
def _map_address(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(3)
        target, read_address = site.target(site.operands[0]), site.reader(site.operands[1], opcode.dtype)
        read_rank, kept = site.reader(site.operands[2], U32), ~opcode.dtype.type(RANK_BITS)

        def step(registers: Registers, threads: Threads) -> None:
            registers[target] = read_address(registers) & kept | read_rank(registers) + 1 << RANK_SHIFT

        return step

    return Semantics(bind)


@instruction("getctarank", "u32 u64", "shared::cluster")
def _rank_of_address(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(2)
        target, read_address = site.target(site.operands[0]), site.reader(site.operands[1], opcode.dtype)

        def step(registers: Registers, threads: Threads) -> None:
            named = read_address(registers).astype(U32) >> RANK_SHIFT
            registers[target] = np.where(named == 0, threads.batch.ranks, named - 1)[()]

        return step

    return Semantics(bind)


def _phases(threads: Threads) -> list[tuple[tuple[int, int], int, Value]]:
    """In a thorough run: each block's cluster and phase, the block, and its threads."""
    batch = threads.batch
    return [
        ((block // batch.memory.cluster, int(value_at(batch.cluster_waits, (block, numbers[0])))), block, numbers)
        for block, numbers in (threads.by_block() if batch.memory.thorough else ())
    ]


@instruction("barrier", modifiers="cluster arrive wait release relaxed acquire aligned")
def _cluster_barrier(opcode: Opcode) -> Semantics:
    opcode.choice("cluster")

    def arrive(registers: Registers, threads: Threads) -> None:
        batch = threads.batch
        if any_set(early := threads.active & (batch.cluster_arrivals > batch.cluster_waits)):
            raise Fault("barrier.cluster.arrive comes twice with no barrier.cluster.wait between", first_set(early))
        for key, block, numbers in _phases(threads):
            released = batch.memory.order.view_of(block, numbers)
            batch.cluster_views[key] = join([batch.cluster_views.get(key, {}), released])
        batch.cluster_arrivals = batch.cluster_arrivals + threads.active
        batch.memory.stores += 1
        batch.memory.order.publish(threads.mask)

    def ready(registers: Registers, threads: Threads) -> Value:
        batch = threads.batch
        size = batch.memory.cluster
        arrivals = batch.cluster_arrivals
        if batch.alive is not None:
            arrivals = np.where(batch.alive, arrivals, np.iinfo(np.int64).max)
        fewest = spread(arrivals, batch.memory.shape).reshape(-1, size * batch.threads).min(axis=1)
        return np.repeat(fewest, size)[:, None] > batch.cluster_waits

    def finish(registers: Registers, threads: Threads) -> None:
        for key, block, numbers in _phases(threads):
            threads.batch.memory.order.acquire(block, numbers, threads.batch.cluster_views[key])
        threads.batch.cluster_waits = threads.batch.cluster_waits + threads.active

    def explain(registers: Registers, threads: Threads) -> Fault:
        batch, where = threads.batch, first_set(threads.active)
        size = batch.memory.cluster
        absent = spread(
            both(batch.alive, batch.cluster_arrivals <= value_at(batch.cluster_waits, where)), batch.memory.shape
        )
        count = np.count_nonzero(absent.reshape(-1, size * batch.threads)[where[0] // size])
        return Fault(f"the cluster's barrier cannot complete: {count} threads never arrive", where, kind="deadlock")

    if opcode.choice("arrive wait") == "arrive":
        return Semantics(lambda site: arrive, writes=False)
    return Semantics(
        None, writes=False, steers=True, awaits=lambda site: Await(site.instruction, ready, finish, explain)
    )

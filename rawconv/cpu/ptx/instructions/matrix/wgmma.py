"""wgmma. The product is formed at once, each warp's 16 rows from what that warp holds."""

import re
from typing import NamedTuple

import numpy as np

from rawconv.cpu.machine.access import Access, Agent
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import U32, U64, WARP, Value, any_set, first_set, spread
from rawconv.cpu.ptx.async_groups import Product
from rawconv.cpu.ptx.batch import Batch, Registers, Step, Threads
from rawconv.cpu.ptx.checks.products import check_fenced
from rawconv.cpu.ptx.instructions.bulk.boxes import CHUNK
from rawconv.cpu.ptx.instructions.matrix import descriptors
from rawconv.cpu.ptx.instructions.matrix.fragments import (
    ELEMENTS,
    accumulator,
    element_types,
    factor,
    multiplier,
    registers_of,
)
from rawconv.cpu.ptx.instructions.table import WHOLE_WARP, Opcode, Semantics, instruction
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.syntax import Several, Unsupported

WARPGROUP = 128

_ROWS = 64
_WARPS = WARPGROUP // WARP
_WARP_ROWS = _ROWS // _WARPS
_SHAPES = " ".join(f"m64n{n}k{k}" for n in range(8, 257, 8) for k in (8, 16, 32, 256))
_ADVICE = "Wait for the wgmma (wgmma.commit_group, wgmma.wait_group) before its shared memory is released or written."


def completion(batch: Batch, where: tuple[int, int]) -> tuple[str, int, int]:
    return "wgmma", int(batch.place.numbers[where[0]]), where[1] // WARPGROUP


class _SharedOperand(NamedTuple):
    descriptor: int  # its place among the registers
    rows: int
    type_name: str
    transposed: bool
    access: Access

    def read(self, registers: Registers, batch: Batch, leaders: list[tuple[int, int]]) -> Value:
        """[leader, row, depth]"""
        given, matrices = spread(registers[self.descriptor].view(U64), batch.memory.shape), []
        for where in leaders:
            addresses = descriptors.chunk_addresses(int(given[where]), self.rows, self.transposed)
            agent = Agent("a wgmma", completion(batch, where), _ADVICE)
            matrices.append(batch.memory.gather(self.access, where, addresses, agent))
        numbers = ELEMENTS[self.type_name][1](np.stack(matrices).view(U32))
        return numbers.swapaxes(1, 2) if self.transposed else numbers


def _present_warps(threads: Threads) -> Value:
    """[block, warpgroup, warp]"""
    batch = threads.batch
    present = spread(threads.active, batch.memory.shape)[:, ::WARP]
    whole = batch.threads // WARPGROUP * _WARPS
    if any_set(present[:, whole:]):
        where = first_set(present[:, whole:])[0], whole * WARP
        raise Fault(f"wgmma needs a whole warpgroup of {WARPGROUP} threads", where)
    return present[:, :whole].reshape(batch.blocks, -1, _WARPS)


@instruction("wgmma", modifiers="fence commit_group wait_group sync aligned")
def _manage(opcode: Opcode) -> Semantics:
    action = opcode.choice("fence commit_group wait_group")

    def bind(site: Site) -> Step:
        site.expect(1 if action == "wait_group" else 0)
        left_open = site.integer(site.operands[0]) if site.operands else 0
        carry_out = {"fence": _fence, "commit_group": _commit}.get(action, lambda threads: _wait(threads, left_open))

        def step(registers: Registers, threads: Threads) -> None:
            if threads.batch.memory.thorough:
                carry_out(threads)

        return step

    return Semantics(bind, writes=False, members=WHOLE_WARP)


def _fence(threads: Threads) -> None:
    products = threads.batch.products
    products.fenced = products.fenced | threads.active
    products.fenced_since_wait = products.fenced_since_wait | threads.active


def _commit(threads: Threads) -> None:
    batch, products = threads.batch, threads.batch.products
    for block, group, warp in np.argwhere(_present_warps(threads)).tolist():
        first = group * WARPGROUP + warp * WARP
        key = block, group, int(products.commits[block, first])
        products.times[key] = batch.memory.checker.history.now
    products.commits = products.commits + threads.active


def _wait(threads: Threads, left_open: int) -> None:
    """One warp's wait stands for its warpgroup's: CUTLASS lets a single thread release a stage after it."""
    batch, products = threads.batch, threads.batch.products
    products.retire(threads.active, left_open)
    products.fenced_since_wait = products.fenced_since_wait & ~threads.active
    for block, numbers in threads.by_block():
        for group in set((numbers // WARPGROUP).tolist()):
            own = numbers[numbers // WARPGROUP == group]
            if time := products.times.get((block, group, int(products.commits[block, own[0]]) - 1 - left_open)):
                batch.memory.order.acquire(block, own, {completion(batch, (block, int(own[0]))): time})


@instruction(
    "wgmma",
    "f16 bf16 tf32 f32 s32 s8 u8",
    f"mma_async sync aligned satfinite e4m3 e5m2 b1 and popc {_SHAPES}",
    type_counts=(1, 3),
)
def _multiply(opcode: Opcode) -> Semantics:
    _, columns, depth = map(int, re.findall(r"\d+", opcode.choice(_SHAPES)))
    type_d, type_a, type_b, *_ = (*element_types(opcode), "", "")
    if not type_b or depth * ELEMENTS[type_a][0] != 8 * descriptors.DEPTH_BYTES:
        raise Unsupported("its shape does not suit its types")

    def bind(site: Site) -> Step:
        in_registers = len(site.operands) > 1 and isinstance(site.operands[1], Several)
        flag_count = 0 if type_d == "s32" else 2 if ELEMENTS[type_a][0] != 16 else 4 - in_registers
        site.expect(4 + flag_count)
        sums, a_operand, b_operand, adds, *constants = site.operands
        flags = [site.integer(constant) for constant in constants]
        sign = flags[0] * flags[1] if flags else 1
        targets, slots_a, adds_slot = site.targets(sums), site.sources(a_operand, U64), site.source(adds, U32)
        if len(targets) != columns // (4 if type_d == "f16" else 2) or len(slots_a) != (4 if in_registers else 1):
            raise Unsupported("a fragment has the wrong number of registers")
        access = Access("shared", 0, CHUNK, "read", site.instruction.site)
        shared_a = _SharedOperand(slots_a[0], _ROWS, type_a, flag_count == 4 and bool(flags[2]), access)
        shared_b = _SharedOperand(
            site.source(b_operand, U64), columns, type_b, flag_count > 2 and bool(flags[-1]), access
        )
        multiply = multiplier(opcode, site.layout.unit.chip, type_a, type_b, type_d)
        writer = site.layout.facts.unfenced.get(access.site) if site.layout.facts else None

        def step(registers: Registers, threads: Threads) -> None:
            batch, present = threads.batch, _present_warps(threads)
            blocks, groups = np.nonzero(present.any(axis=2))
            firsts = groups * WARPGROUP + present[blocks, groups].argmax(axis=1) * WARP
            leaders = list(zip(blocks.tolist(), firsts.tolist(), strict=True))
            chosen = blocks[:, None], groups[:, None] * _WARPS + np.arange(_WARPS)
            everyone = (batch.blocks, batch.threads // WARP, _WARP_ROWS)

            if in_registers:
                a = factor(batch, [registers[slot] for slot in slots_a], type_a, _WARP_ROWS, False)
                a = np.broadcast_to(a, (*everyone, depth))[chosen].reshape(-1, _ROWS, depth)
            else:
                a = shared_a.read(registers, batch, leaders)
            b = shared_b.read(registers, batch, leaders).swapaxes(1, 2)
            d = accumulator([registers[slot] for slot in targets], type_d, _WARP_ROWS, batch.threads)
            d = spread(d, (*everyone, columns))
            kept = spread(registers[adds_slot] != 0, batch.memory.shape)[blocks, firsts]
            c = np.where(kept[:, None, None], d[chosen].reshape(-1, _ROWS, columns), 0)
            d[chosen] = multiply(-a if sign < 0 else a, b, c).reshape(-1, _WARPS, _WARP_ROWS, columns)
            results = list(registers_of(d, type_d))
            for target, result in zip(targets, results, strict=True):
                registers[target] = result
            if batch.memory.thorough:
                check_fenced(threads, access.site, writer)
                by_id, active = {id(result): result for result in results}, spread(threads.active, batch.memory.shape)
                batch.products.pending.append(Product(access.site, by_id, active, batch.products.commits))

        return step

    return Semantics(bind, members=WHOLE_WARP, accumulates=True)

"""The checks that a thorough run puts in front of an instruction, by what is known of its operands."""

import numpy as np

from rawconv.cpu.machine.checks.checker import unwritten_fault
from rawconv.cpu.machine.checks.gaps import SharedArray
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.memory import RANK_SHIFT, WINDOW_SHIFT, WINDOWS
from rawconv.cpu.machine.values import S32, U32, U64, any_set, both, first_set, reinterpret, value_at
from rawconv.cpu.ptx.batch import Registers, Step, Threads, Unwritten
from rawconv.cpu.ptx.instructions.moves import bind_access, space_of
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.syntax import Address, Register, Variable, items
from rawconv.cpu.ptx.translation.analysis import is_generic_store, is_kept, origin_of
from rawconv.cpu.ptx.translation.flow import Decoded

_MOST_UNWRITTEN = 512
_ACCESSES = ("ld", "st", "atom", "red", "cp")
_AWAIT_PRODUCT = "Wait for it first (wgmma.commit_group, wgmma.wait_group)."


def with_checks(inner: Step, step: Decoded, site: Site) -> Step:
    facts, name = site.layout.facts, step.opcode.name
    assert facts is not None
    checks, uses = [], []
    if name not in ("mov", "wgmma") and (read := facts.accumulators.intersection(step.reads)):
        uses.append(_accumulator_check([site.layout.slots[register] for register in read], site))
    if name != "mov" and not is_kept(step) and (read := facts.hoisted.intersection(step.reads)):
        uses.append(_use_check([site.layout.slots[register] for register in read]))
    checks += [_unless_kept(use, site) for use in uses] if is_generic_store(step) else uses
    if name == "ld" and not facts.hoisted.isdisjoint(step.writes):
        inner = _noting_unwritten(inner, step, site, facts.hoisted)
    for operand in step.operands if name in _ACCESSES and not step.opcode.has("bulk") else ():
        if isinstance(operand, Address) and (variable := origin_of(operand, facts.origins)):
            checks.append(_bounds_check(operand, variable, site))
    if not checks:
        return inner

    def checked(registers: Registers, threads: Threads) -> None:
        for check in checks:
            check(registers, threads)
        inner(registers, threads)

    return checked


def _unless_kept(check: Step, store: Site) -> Step:
    """To put a value in local memory is not to use it."""
    base, _ = store.address(store.operands[0])

    def checking(registers: Registers, threads: Threads) -> None:
        elsewhere = reinterpret(registers[base], U64) >> WINDOW_SHIFT != WINDOWS["local"] >> WINDOW_SHIFT
        if any_set(users := np.atleast_2d(both(threads.mask, elsewhere))):
            check(registers, Threads(threads.batch, users))

    return checking


def _noting_unwritten(load: Step, step: Decoded, site: Site, hoisted: set[Register]) -> Step:
    results, size = items(step.operands[0]), step.opcode.dtype.itemsize
    base, access = bind_access(site, space_of(step.opcode), step.operands[1], size * len(results), "read", False)
    slots = {at * size: site.target(result) for at, result in enumerate(results) if result in hoisted}
    access = access._replace(needed=tuple(slice(start, start + size) for start in slots))

    def noting(registers: Registers, threads: Threads) -> None:
        batch, address = threads.batch, registers[base]
        load(registers, threads)
        if len(batch.unwritten) > _MOST_UNWRITTEN:
            batch.unwritten = dict(list(batch.unwritten.items())[_MOST_UNWRITTEN // 2 :])
        for piece in batch.memory.resolve(access, address, threads.mask):
            for part, unwritten in batch.memory.checker.unwritten(access, piece):
                value = registers[slots[part.start]]
                batch.unwritten[id(value)] = Unwritten(value, unwritten, access, piece, part)

    return noting


def _use_check(slots: list[int]) -> Step:
    def check(registers: Registers, threads: Threads) -> None:
        for slot in slots:
            found = threads.batch.unwritten.get(id(registers[slot]))
            if found and any_set(users := both(threads.mask, found.threads)):
                threads.batch.memory.checker.doubt(unwritten_fault(found.access, found.piece, found.part, users))

    return check


def _accumulator_check(slots: list[int], site: Site) -> Step:
    def check(registers: Registers, threads: Threads) -> None:
        for product in threads.batch.products.pending:
            touched = any(id(registers[slot]) in product.results for slot in slots)
            if touched and any_set(early := both(threads.mask, product.threads)):
                what = "an accumulator is used while its wgmma may still be writing it"
                fault = Fault(
                    what, first_set(early), kind="accumulator", site=site.instruction.site, advice=_AWAIT_PRODUCT
                )
                fault.other = fault.where[1], product.site
                threads.batch.memory.report(fault)

    return check


def _bounds_check(address: Address, variable: Variable, site: Site) -> Step:
    """Past the block's last byte is a fault of its own. Dynamic shared memory has only a start."""
    (base, offset), start = site.address(address), site.source(variable, U32)
    size = 1 << RANK_SHIFT if variable.external else variable.size

    def check(registers: Registers, threads: Threads) -> None:
        first = int(registers[start])
        within = reinterpret(registers[base], U32) + np.uint32((offset - first) % (1 << 32))
        if within.max() < size:
            return
        in_block = within + np.uint32(first) < threads.batch.memory.sizes["shared"]
        if any_set(outside := both(threads.mask, (within >= size) & in_block)):
            where = first_set(outside)
            array = SharedArray(variable.name, 0, None if variable.external else size)
            what = array.describe(int(value_at(within.view(S32), where)))
            threads.batch.memory.report(Fault(what, where, kind="shared-overrun", site=site.instruction.site))

    return check

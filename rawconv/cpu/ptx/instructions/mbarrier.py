"""mbarrier as sm_80 has it, which cuda::barrier and cuda::pipeline compile to.

Its 64 bits are opaque to a kernel. Here they hold, from the low end, the arrivals still pending, the arrivals that
each phase expects, and the phase. To the race check, an arrival is a fence.
"""

import numpy as np

from rawconv.cpu.machine.atomics import update_in_turns
from rawconv.cpu.machine.values import U32, U64, Value
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.instructions.cp_async import complete_copies
from rawconv.cpu.ptx.instructions.moves import bind_access, space_of
from rawconv.cpu.ptx.instructions.table import Opcode, Semantics, instruction, pure
from rawconv.cpu.ptx.site import Site

_SIZE = 8
_COUNT_BITS = 20
_COUNT_MASK = (1 << _COUNT_BITS) - 1
_PHASE_SHIFT = 2 * _COUNT_BITS
_QUALIFIERS = "shared shared::cta cta acquire release relaxed"


def _arrived(state: Value, count: Value) -> Value:
    state = state - count
    renewed = state + (state >> _COUNT_BITS & _COUNT_MASK) + (1 << _PHASE_SHIFT)
    return np.where(state & _COUNT_MASK == 0, renewed, state)


def _dropped(state: Value, count: Value) -> Value:
    return _arrived(state - (count << _COUNT_BITS), count)


@instruction("mbarrier", "b64", f"init inval {_QUALIFIERS}")
def _initialize(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(2)
        base, access = bind_access(site, space_of(opcode), site.operands[0], _SIZE, "write", True)
        read_count = site.reader(site.operands[1], U32)

        def step(registers: Registers, threads: Threads) -> None:
            count = read_count(registers).astype(U64)
            threads.batch.memory.store(access, registers[base], count << _COUNT_BITS | count, threads.mask)

        return step

    return Semantics(bind if opcode.choice("init inval") == "init" else None, writes=False)


@instruction("mbarrier", "b64", f"arrive arrive_drop noComplete {_QUALIFIERS}")
def _arrive(opcode: Opcode) -> Semantics:
    update = _dropped if opcode.has("arrive_drop") else _arrived

    def bind(site: Site) -> Step:
        site.expect(2, 3)
        target = site.target(site.operands[0])
        base, access = bind_access(site, space_of(opcode), site.operands[1], _SIZE, "atomic update", True)
        read_count = site.reader(site.operands[2], U32) if len(site.operands) == 3 else lambda _: np.uint32(1)

        def step(registers: Registers, threads: Threads) -> None:
            if races := threads.batch.memory.races:
                races.publish(threads.mask)
            count = read_count(registers).astype(U64)
            registers[target] = update_in_turns(
                threads.batch.memory, access, registers[base], threads.mask, update, count, tracked=False
            )

        return step

    return Semantics(bind)


@instruction("cp", "b64", f"async mbarrier arrive noinc {_QUALIFIERS}")
def _arrive_after_copies(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(1)
        base, access = bind_access(site, space_of(opcode), site.operands[0], _SIZE, "atomic update", True)

        def step(registers: Registers, threads: Threads) -> None:
            complete_copies(threads, None)
            if races := threads.batch.memory.races:
                races.publish(threads.mask)
            if opcode.has("noinc"):  # otherwise it adds an arrival to those pending, and makes it at once
                update_in_turns(
                    threads.batch.memory, access, registers[base], threads.mask, _arrived, np.uint64(1), tracked=False
                )

        return step

    return Semantics(bind, writes=False)


@instruction("mbarrier", "b64", f"test_wait parity {_QUALIFIERS}")
def _test(opcode: Opcode) -> Semantics:
    by_parity = opcode.has("parity")

    def bind(site: Site) -> Step:
        site.expect(3)
        target, read_awaited = site.target(site.operands[0]), site.reader(site.operands[2], U32 if by_parity else U64)
        base, access = bind_access(site, space_of(opcode), site.operands[1], _SIZE, "read", True)

        def step(registers: Registers, threads: Threads) -> None:
            phase = threads.batch.memory.load(access, registers[base], threads.mask) >> _PHASE_SHIFT
            awaited = read_awaited(registers) >> (0 if by_parity else _PHASE_SHIFT)
            registers[target] = (phase ^ awaited) & 1 == 1

        return step

    return Semantics(bind, polls=True)


@instruction("mbarrier", "b64", "pending_count")
def _pending(opcode: Opcode) -> Semantics:
    return pure(lambda state: state.astype(U32) & _COUNT_MASK, U64)

"""Runs a batch's waves to their end. Those at the lowest address go first, so that waves which parted meet again."""

from typing import NamedTuple

import numpy as np

from rawconv.cpu.amdgpu.decoding import waits
from rawconv.cpu.amdgpu.decoding.instruction import Unsupported
from rawconv.cpu.amdgpu.decoding.waits import InFlight
from rawconv.cpu.amdgpu.program import Block, Program
from rawconv.cpu.amdgpu.waves import Waves
from rawconv.cpu.machine.blocks import Blocks
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import Value

_TURN = 64  # blocks of instructions, after which the waves that have waited longest get one
_TIMING = "For a kernel that counts on timing instead, set RAWCONV_CPU_WAITS=0."
_FIRST_SNAPSHOT = 16  # turns


class Position(NamedTuple):
    """Waves run together while they agree in all of this."""

    team: int  # a guard splits the waves at random, so that they run in another order
    address: int
    mode: int
    in_flight: InFlight


Groups = dict[Position, Value]  # the longest waiting first


class _Snapshot:
    """All that decides what happens next. If it comes again, the kernel never ends."""

    def __init__(self, waves: Waves, rows: list[int], groups: list[Groups]) -> None:
        self.changes, self.rows, self.groups = waves.changes, rows, _listed(groups)
        self.scalar, self.scc, self.vector = waves.scalar.copy(), waves.scc.copy(), waves.vector[rows]

    def has_come_again(self, waves: Waves, groups: list[Groups]) -> bool:
        if waves.changes != self.changes or (waves.scalar != self.scalar).any() or (waves.scc != self.scc).any():
            return False
        return _listed(groups) == self.groups and np.array_equal(waves.vector[self.rows], self.vector)


def _listed(groups: list[Groups]) -> list[list[tuple[Position, bytes]]]:
    return [[(position, members.tobytes()) for position, members in each.items()] for each in groups]


def _join(groups: Groups, position: Position, members: Value) -> None:
    groups[position] = groups[position] | members if position in groups else members


class Scheduler:
    def __init__(self, program: Program, waves: Waves, blocks: Blocks) -> None:
        self._program, self._waves, self._tick = program, waves, blocks.tick
        teams = [waves.active]
        if blocks.shuffler:
            is_early = blocks.shuffler.random(waves.active.shape) < 0.5
            teams = [members for members in (waves.active & is_early, waves.active & ~is_early) if members.any()]
        start = program.descriptor.entry, program.initial_mode, waits.NOTHING
        self._ready: Groups = {Position(team, *start): members for team, members in enumerate(teams)}
        self._at_barrier: Groups = {}
        self._snapshot: _Snapshot | None = None
        self._reported: set[int] = set()

    def run(self) -> None:
        count = 0
        while self._ready:
            count += 1
            if count % _TURN:
                self._run_block(min(self._ready))
            else:  # a wave may be spinning until one that is further on has stored something
                self._tick()
                self._watch(count // _TURN)
                self._release()
                self._run_block(next(iter(self._ready)))
            if not self._ready:
                self._release()

    def _run_block(self, position: Position) -> None:
        program, waves = self._program, self._waves
        waves.activate(self._ready.pop(position))
        try:
            block = program.block(position.address, position.mode)
            in_flight = self._check_waits(block, position.in_flight)
            for waves.site, step in block.steps:
                step(waves)
            waves.site = block.last
            ways = block.ways(waves)
        except Unsupported as reason:
            raise waves.fault(f"the CPU device cannot emulate {reason}", kind="unsupported") from None
        except (TypeError, ValueError, IndexError) as error:  # an encoding that no assembler would write
            raise waves.fault("the operands do not suit the instruction", kind="unsupported") from error
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"the kernel was interrupted at {program.describe(waves.site)}")
            raise
        except Fault as fault:
            fault.site = waves.site if fault.site is None else fault.site
            raise
        waves.clock += len(block.instructions)
        program.executed[block] += waves.count if waves.all_active else int(waves.active.sum())
        for address, mode, members in ways:
            _join(
                self._at_barrier if block.ends_at_barrier else self._ready,
                Position(position.team, address, mode, in_flight),
                members,
            )

    def _check_waits(self, block: Block, in_flight: InFlight) -> InFlight:
        """Returns what is in flight after the block."""
        if not self._waves.checks_waits:
            return in_flight
        in_flight, early_uses = self._program.loads_after(block, in_flight)
        for use in early_uses:
            if use.address not in self._reported:
                self._reported.add(use.address)
                self._waves.site = use.address
                what = f"{use.register} is used while a load into it may be in flight"
                advice = f"Put {use.wait} after the load at {self._program.describe(use.load)}. {_TIMING}"
                self._waves.memory.report(self._waves.fault(what, kind="missing-waitcnt", advice=advice))
        return in_flight

    def _release(self) -> None:
        """Let go the workgroups of which every wave is at a barrier or has ended."""
        waves, waiting = self._waves, self._at_barrier
        if not waiting:
            return
        if not self._ready:
            waves.memory.barrier()
            self._ready, self._at_barrier = waiting, {}
            return
        running = np.any(list(self._ready.values()), axis=0).reshape(waves.blocks, -1).any(axis=1, keepdims=True)
        complete = np.repeat(~running, waves.per_block, axis=1)
        released = complete.reshape(-1, 1)
        if not (released & np.any(list(waiting.values()), axis=0)).any():
            return
        waves.memory.barrier(complete)
        self._at_barrier = {}
        for position, members in waiting.items():
            for groups, part in (self._ready, members & released), (self._at_barrier, members & ~released):
                if part.any():
                    _join(groups, position, part)

    def _watch(self, turn: int) -> None:
        """Brent's search for a cycle: compare with a snapshot that is renewed at each power of two."""
        waves, groups = self._waves, [self._ready, self._at_barrier]
        if self._snapshot and self._snapshot.has_come_again(waves, groups):
            advice = "If it waits for another workgroup, launch it with cooperative=True, so that all run at once."
            raise waves.fault(
                "the kernel never ends: it repeats itself, and nothing changes", kind="hang", advice=advice
            )
        if turn >= _FIRST_SNAPSHOT and turn.bit_count() == 1:
            self._snapshot = _Snapshot(waves, [row for rows in self._program.vector_rows for row in rows], groups)

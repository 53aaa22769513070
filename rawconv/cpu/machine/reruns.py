"""Run a batch again with other bytes in its fresh memory, to learn whether its reads of them matter."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rawconv.cpu.machine.blocks import Blocks
from rawconv.cpu.machine.checks.checker import Checker, Checks
from rawconv.cpu.machine.checks.doubts import Doubts
from rawconv.cpu.machine.checks.shadow import Shadow
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.heap import Region
from rawconv.cpu.machine.memory import Memory, Spaces

_PATTERN_BYTES = 509  # a prime, so that neighbouring values differ whatever their size
_TURNS_FACTOR, _SPARE_TURNS = 4, 100  # a run whose loops take more turns than that depends on the bytes


@functools.cache
def _fills() -> tuple[bytes, ...]:
    """The first run has NaNs. Next come zeros, then numbers that are finite and huge in every type, of each sign."""
    huge = (np.random.default_rng(0).integers(low, low + 8, _PATTERN_BYTES, "u1").tobytes() for low in (0x70, 0xF0))
    return b"\0", *huge


class Reruns:
    """Those of one launch."""

    def __init__(self, spaces: Spaces, run_batch: Callable[[Blocks], None]) -> None:
        self._spaces, self._run_batch = spaces, run_batch
        self._cleared: set[int | None] = set()  # sites that every fill left harmless: later batches get one each
        self._fills = (fill for _ in itertools.count() for fill in _fills())  # most launches need none
        self._pending: list[Doubts] = []

    def run(self, blocks: Blocks) -> None:
        doubts, turns = blocks.memory.checker.doubts, itertools.count()

        def tick() -> None:
            next(turns)
            blocks.tick()

        cleared = False
        try:
            self._run_batch(replace(blocks, tick=tick))
            if doubts.repeatable and (doubts.values or doubts.tiles):
                cleared = self._change_nothing(blocks, next(turns) * _TURNS_FACTOR + _SPARE_TURNS)
        finally:
            doubts.end_batch(cleared=cleared)

    def finish(self, shadows: dict[Region, Shadow]) -> None:
        for doubts in self._pending:
            doubts.end_launch(shadows)

    def _change_nothing(self, blocks: Blocks, most_turns: int) -> bool:
        doubts = blocks.memory.checker.doubts
        if not doubts.values:  # a NaN spreads through a product, so one other run shows it
            fills = _fills()[:1]
        else:
            fills = (next(self._fills),) if self._cleared.issuperset(doubts.values) else _fills()
        for fill in fills:
            again = self._twin(blocks, fill, most_turns)
            doubts.try_out(again.memory.checker.doubts, functools.partial(self._run_batch, again))
            if doubts.matter:
                self._pending.append(doubts)
                return False
        self._cleared.update(doubts.values)
        return True

    def _twin(self, blocks: Blocks, fill: bytes, most_turns: int) -> Blocks:
        grid, shape, turns = blocks.grid, blocks.memory.shape, itertools.count()

        def tick() -> None:
            if next(turns) > most_turns:
                raise Fault("the loops do not end", (0, 0))
            blocks.tick()

        checks = Checks("none", grid.warp, grid.lockstep, undoable=True)
        checker = Checker(checks, blocks.numbers, shape[1], self._spaces.cluster, lambda fault: None)
        return replace(blocks, memory=Memory(replace(self._spaces, fresh=fill), shape, checker), tick=tick)

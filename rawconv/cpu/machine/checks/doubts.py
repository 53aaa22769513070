"""Reads of shared and local memory that nothing wrote, where those may be harmless.

Tiles hold padding, and a merge fetches one key too many. So the batch runs again with other bytes in its fresh memory,
and the reads are reported only if that changes what it writes to global memory. For tiles, what the launch itself
reads back does not count: a split sum hands them over whole.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rawconv.cpu.machine.checks.shadow import Shadow
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.heap import Region
from rawconv.cpu.machine.values import U8, Value


class _Contents(NamedTuple):
    region: Region
    place: Value
    cells: Value

    @classmethod
    def of(cls, region: Region, size: int, place: Value) -> "_Contents":
        return cls(region, place, region.cells(size)[0].take(place))

    def now(self) -> "_Contents":
        return self.of(self.region, self.cells.itemsize, self.place)

    def restore(self) -> None:
        self.region.cells(self.cells.itemsize)[0][self.place] = self.cells

    def changed_bytes(self) -> Value:
        size = self.cells.itemsize
        cell, byte = np.divmod(np.flatnonzero(self.cells.view(U8) != self.now().cells.view(U8)), size)
        return self.place[cell] * size + byte


class Doubts:
    """Those of one batch."""

    def __init__(self, report: Callable[[Fault], None]) -> None:
        self._report = report
        self.values: dict[int | None, Fault] = {}  # the first of each site
        self.tiles: dict[int | None, Fault] = {}
        self.repeatable = True  # no thread has printed, allocated or read a clock
        self._overwritten: list[_Contents] = []
        self._changed: list[tuple[Region, Value]] = []
        self._strays = False  # another run faulted, or wrote to other places

    @property
    def matter(self) -> bool:
        return self._strays or bool(self._changed)

    def note_write(self, region: Region, size: int, place: Value) -> None:
        """To global memory. Call this before it changes."""
        self._overwritten.append(_Contents.of(region, size, np.ravel(place)))

    def try_out(self, again: "Doubts", run_again: Callable[[], None]) -> None:
        """`again` is told of the other run's writes. Memory is left as the first run left it."""
        results = [contents.now() for contents in self._overwritten]
        for contents in self._overwritten[::-1]:
            contents.restore()
        try:
            run_again()
            self._changed = [(each.region, at) for each in results if len(at := each.changed_bytes())]
            self._strays = again._wrote_elsewhere(results)
        except Fault:
            self._strays = True
        finally:
            for contents in again._overwritten[::-1] + results:
                contents.restore()

    def _wrote_elsewhere(self, theirs: list[_Contents]) -> bool:
        def places(writes: list[_Contents]) -> Value:
            starts = [each.region.start + each.place * each.cells.itemsize for each in writes]
            return np.sort(np.concatenate([np.zeros(0, np.int64), *starts]))

        mine, others = places(self._overwritten), places(theirs)
        return not np.array_equal(mine, others) and not np.isin(mine, others).all()

    def end_batch(self, *, cleared: bool) -> None:
        """`cleared`: other runs were made, and changed nothing."""
        self._overwritten = []
        for fault in () if cleared else self.values.values():
            self._report(fault)

    def end_launch(self, shadows: dict[Region, Shadow]) -> None:
        if self._strays or not all(shadows[region].were_read_back(at) for region, at in self._changed):
            for fault in self.tiles.values():
                self._report(fault)

"""Tiles that were read from shared memory although nothing had written all of them.

That is no mistake where those parts are padding, whose products are thrown away. So the batch runs again with other
bytes in its fresh memory, and the reads are reported only if that changes its results. What the launch itself reads
back is no result: a split sum hands whole tiles over through global memory.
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
    index: Value
    cells: Value

    @classmethod
    def of(cls, region: Region, size: int, index: Value) -> "_Contents":
        return cls(region, index, region.cells(size)[0].take(index))

    def now(self) -> "_Contents":
        return self.of(self.region, self.cells.itemsize, self.index)

    def restore(self) -> None:
        self.region.cells(self.cells.itemsize)[0][self.index] = self.cells

    def changed_bytes(self) -> Value:
        size = self.cells.itemsize
        cell, byte = np.divmod(np.flatnonzero(self.cells.view(U8) != self.now().cells.view(U8)), size)
        return self.index[cell] * size + byte


class Doubts:
    """Those of one batch."""

    def __init__(self, report: Callable[[Fault], None]) -> None:
        self._report = report
        self.reads: dict[int, Fault] = {}  # the first of each site
        self.repeatable = True  # no thread has printed, allocated or read a clock
        self._overwritten: list[_Contents] = []
        self._changed: list[tuple[Region, Value]] = []
        self._faults = False

    def note_write(self, region: Region, size: int, index: Value) -> None:
        """To global memory. Call this before it changes."""
        self._overwritten.append(_Contents.of(region, size, np.ravel(index)))

    def try_out(self, again: "Doubts", run_again: Callable[[], None]) -> None:
        """`again` is told of the second run's writes. Memory is left as the first run left it."""
        results = [contents.now() for contents in self._overwritten]
        while self._overwritten:
            self._overwritten.pop().restore()
        try:
            run_again()
            self._changed = [(contents.region, contents.changed_bytes()) for contents in results]
        except Fault:
            self._faults = True
        finally:
            for contents in again._overwritten[::-1] + results:
                contents.restore()

    def judge(self, shadows: dict[Region, Shadow]) -> None:
        """When the launch is over."""
        if self._faults or not all(shadows[region].were_read_back(at) for region, at in self._changed if len(at)):
            for fault in self.reads.values():
                self._report(fault)

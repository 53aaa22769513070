"""Tiles that were read from shared memory although nothing had written all of them.

That is no mistake where those parts are padding, whose products are thrown away. So the batch runs again with other
bytes in its fresh memory, and the reads are reported only if that changes what it writes to global memory.
"""

from collections.abc import Callable

import numpy as np

from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import U8, Value, any_set


class Doubts:
    def __init__(self) -> None:
        self.reads: dict[int | None, Fault] = {}  # the first of each site
        self.repeatable = True  # no thread has printed, allocated or read a clock
        self._writes: list[tuple[Value, Value, Value]] = []  # cells of global memory, an index, and what was there

    def note_write(self, cells: Value, index: Value) -> None:
        """Call this before memory changes."""
        self._writes.append((cells, index, cells.take(index)))

    def are_borne_out(self, again: "Doubts", run_again: Callable[[], None]) -> bool:
        """`again` is told of the second run's writes. Memory is left as the first run left it."""
        results = [(cells, index, cells.take(index)) for cells, index, _ in self._writes]
        _put(self._writes[::-1])
        try:
            run_again()
            return any(any_set(_bytes(cells.take(index)) != _bytes(first)) for cells, index, first in results)
        except Fault:
            return True
        finally:
            _put(again._writes[::-1] + results)


def _put(writes: list[tuple[Value, Value, Value]]) -> None:
    for cells, index, values in writes:
        cells[index] = values


def _bytes(cells: Value) -> Value:
    return np.ravel(cells).view(U8)

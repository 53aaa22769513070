"""An access to memory: what is known of it before the kernel runs, and where it falls."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from rawconv.cpu.machine.heap import Region
from rawconv.cpu.machine.values import Mask, Value, spread


class Access(NamedTuple):
    space: str  # "generic" if the instruction names none
    offset: int
    size: int
    verb: str  # "read", "write" or "atomic update"
    site: int  # the instruction
    synchronizing: bool = False  # volatile, atomic or with a memory order: two such accesses never race
    observed: bool = True  # an atomic update's old value is used
    needed: tuple[slice, ...] = (slice(None),)  # the parts of a read that something must have written
    padded: bool = False  # a read of a tile, parts of which may be unwritten if they change no result


class Piece(NamedTuple):
    """The threads whose access falls in one region."""

    region: Region
    cell: Value  # the offset over the access's size; in range for inactive threads too
    mask: Mask
    low: int
    end: int

    def flat_cell(self, size: int) -> Value:
        """The index into all the region's copies, laid end to end."""
        region = self.region
        if region.owners is None:
            return self.cell
        return self.cell + region.owners * (region.data.shape[1] // size)

    def read(self, size: int) -> Value:
        region, cell = self.region, self.cell
        cells = region.cells(size)
        if region.owners is None or len(cells) == 1:
            return cells[0].take(cell)
        if cell.ndim == 0 and region.space != "cluster":
            return cells[:, cell].reshape(region.owners.shape).copy()
        if region.space == "shared" and len(cell) == 1:
            return cells.take(cell[0], axis=1)
        return cells.take(self.flat_cell(size))

    def write(self, size: int, cells: Value) -> None:
        index, memory = self.flat_cell(size), self.region.cells(size).reshape(-1)
        if self.mask is None:
            memory[spread(index, np.broadcast(index, cells).shape)] = cells
        else:
            shape = np.broadcast(index, cells, self.mask).shape
            active = spread(self.mask, shape)
            memory[spread(index, shape)[active]] = spread(cells, shape)[active] if cells.ndim else cells


class Location(NamedTuple):
    region: Region
    copy: int  # whose, of shared or local memory
    offset: int


class Agent(NamedTuple):
    """What accesses memory on a thread's behalf, and may still be doing so when the thread has gone on."""

    name: str  # "a TMA copy"
    completion: Hashable  # what tells a thread that it has finished
    advice: str


class Transfer(NamedTuple):
    """Many cells of one copy of a region, which an agent accesses for one thread."""

    region: Region
    copy: int
    cell: Value
    low: int
    end: int
    where: tuple[int, int]
    agent: Agent
    repeats: bool  # it writes what is there already

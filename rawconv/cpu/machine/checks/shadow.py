"""The stamps of one region: each cell's last write, and its last reads and atomic updates by two different threads.

Three things keep this cheap. Accesses are first compared as coarse ranges; reads are only listed until a write comes
near them; and in shared memory one block's stamps stand for all blocks' until they behave differently.
"""

from typing import NamedTuple

import numpy as np

from rawconv.cpu.machine.access import Piece, Transfer
from rawconv.cpu.machine.checks.history import ACTOR_MASK, ASYNCHRONOUS, TIME_SHIFT, time_of
from rawconv.cpu.machine.checks.views import Channels
from rawconv.cpu.machine.heap import LARGEST_ACCESS
from rawconv.cpu.machine.values import S64, Shape, Value, any_set, common_shape, spread
from rawconv.objects.formats.binary import align_up

WRITES, READS, UPDATES = range(3)

_MOST_CHUNKS = 1 << 14
_MOST_LISTED_READS = 512
_MOST_LISTED_CELLS = 1 << 22


class Touch(NamedTuple):
    """One instruction's accesses."""

    place: Piece | Transfer
    size: int
    shape: Shape  # of its batch
    chunks: int  # a bit for each chunk from its lowest address to its highest
    stamp: int  # with no actor


class Cells(NamedTuple):
    """A touch, flat."""

    actor: Value
    position: Value  # in a table of stamps


class Shadow:
    def __init__(self, size: int, per_block: bool) -> None:
        self._bytes, self._per_block = align_up(size, LARGEST_ACCESS), per_block
        self._chunk = max(LARGEST_ACCESS, size // _MOST_CHUNKS)
        self._grain = LARGEST_ACCESS  # bytes a stamp: the smallest access so far
        self.copies = 1
        self._tables: dict[tuple[int, int], Value] = {}  # by kind, and 0 for the latest or 1 for an earlier one
        self.floor = 1 << TIME_SHIFT  # lower stamps lie behind a barrier of all threads
        self.ranges = [0, 0, 0]  # the chunks that have stamps of each kind above the floor
        self._lingering = [0, 0, 0]  # those that an agent touched, which no barrier completes
        self.in_flight = 0  # those that cp.async is writing
        self._listed: list[Touch] = []
        self._listed_chunks = self._listed_cells = 0
        self.channels = Channels()

    def chunks_between(self, low: int, end: int) -> int:
        return (1 << (end + self._chunk - 1) // self._chunk) - (1 << low // self._chunk)

    def forget(self, now: int) -> None:
        self.floor = now << TIME_SHIFT
        self.ranges = self._lingering.copy()
        self._keep_listed([touch for touch in self._listed if touch.stamp >= ASYNCHRONOUS])

    def locate(self, touch: Touch, blocks_agree: bool = True) -> Cells:
        place, (blocks, threads) = touch.place, touch.shape
        if self._per_block and self.copies < blocks:
            alike = isinstance(place, Piece) and place.region.space == "shared"
            if not (blocks_agree and alike and common_shape(threads, place.cell, getattr(place, "mask", None))[0] == 1):
                self._separate_blocks(touch.shape)
        if touch.size < self._grain:
            self._tables = {key: self._refined(table, self._grain // touch.size) for key, table in self._tables.items()}
            self._grain = touch.size
        if isinstance(place, Transfer):
            actors = np.full(len(place.cell), place.where[0] * threads + place.where[1])
            return Cells(actors, place.cell + place.copy * (self._bytes // touch.size))
        shape = (self.copies if self._per_block else blocks, threads)
        cell = spread(place.flat_cell(touch.size) if self.copies > 1 else place.cell, shape).ravel()
        if place.mask is None:
            return Cells(np.arange(cell.size), cell)
        actors = np.flatnonzero(spread(place.mask, shape))
        return Cells(actors, cell[actors])

    @staticmethod
    def _refined(table: Value, factor: int) -> Value:
        """Untouched pages of a large table stay untouched."""
        refined, used = np.zeros((len(table), factor), S64), np.flatnonzero(table)
        refined[used] = table[used, None]
        return refined.ravel()

    def _separate_blocks(self, shape: Shape) -> None:
        self.copies = shape[0]
        firsts = np.arange(shape[0])[:, None] * shape[1]
        self._tables = {key: np.where(table != 0, table + firsts, 0).ravel() for key, table in self._tables.items()}

    def table(self, kind: int, age: int, size: int) -> Value:
        """[cell of this size, stamp]"""
        if (kind, age) not in self._tables:
            self._tables[kind, age] = np.zeros(self.copies * self._bytes // self._grain, S64)
        return self._tables[kind, age].reshape(-1, size // self._grain)

    def stamps(self, kind: int, touch: Touch, cells: Cells) -> list[Value]:
        """What the touched cells remember of one kind."""
        ages = [age for age in (0, 1) if (kind, age) in self._tables]
        return [self.table(kind, age, touch.size).take(cells.position, axis=0) for age in ages]

    def is_near(self, kind: int, touch: Touch) -> bool:
        return bool(touch.chunks & (self.ranges[kind] | self.in_flight if kind == WRITES else self.ranges[kind]))

    def mark(self, kind: int, touch: Touch, cells: Cells) -> tuple[Value, Value]:
        """Stamp the cells. Returns the stamps, and for each the one that stayed, where threads met at a cell."""
        self.ranges[kind] |= touch.chunks
        if isinstance(touch.place, Transfer):
            self._lingering[kind] |= touch.chunks
        table, stamps = self.table(kind, 0, touch.size), cells.actor + touch.stamp
        if table.shape[1] == 1:
            table[:, 0][cells.position] = stamps
        else:
            table[cells.position] = stamps[:, None]
        return stamps, table[:, 0][cells.position]

    def mark_two(self, kind: int, touch: Touch, cells: Cells) -> None:
        """Keep the latest access to each cell, and the latest by another thread."""
        displaced = self.table(kind, 0, touch.size).take(cells.position, axis=0) if self.is_near(kind, touch) else None
        stamps, winners = self.mark(kind, touch, cells)
        if displaced is not None:
            kept = ((displaced ^ winners[:, None]) & (ACTOR_MASK | ASYNCHRONOUS) != 0) & (displaced >= self.floor)
            if any_set(kept):
                earlier = self.table(kind, 1, touch.size)
                earlier[cells.position] = np.where(kept, displaced, earlier.take(cells.position, axis=0))
        if len(
            lost := np.flatnonzero(winners != stamps)[::-1]
        ):  # reversed, to keep the thread furthest from the winner
            self.table(kind, 1, touch.size)[cells.position[lost]] = stamps[lost, None]

    def erase(self, kind: int, touch: Touch, cells: Cells) -> None:
        for age in (0, 1):
            if (kind, age) in self._tables:
                self.table(kind, age, touch.size)[cells.position] = 0

    def were_read_back(self, offsets: Value) -> bool:
        """Whether the last access to each of these bytes of global memory was a read."""
        self.stamp_reads(self._listed_chunks)
        read, written, updated = (
            time_of(self._tables[kind, 0][offsets // self._grain]) if (kind, 0) in self._tables else 0
            for kind in (READS, WRITES, UPDATES)
        )
        return bool(np.all(read > np.maximum(written, updated)))

    def list_read(self, touch: Touch) -> None:
        self._listed.append(touch)
        self._listed_chunks |= touch.chunks
        self._listed_cells += touch.place.cell.size
        if len(self._listed) > _MOST_LISTED_READS or self._listed_cells > _MOST_LISTED_CELLS:
            if self._per_block or self.ranges[WRITES] or self.ranges[UPDATES]:
                self.stamp_reads(self._listed_chunks)
            else:
                self._stamp_inputs()

    def _stamp_inputs(self) -> None:
        """Of a buffer that has only been read, and most likely stays so, one reader a cell is kept."""
        for touch in self._listed:
            cells = self.locate(touch)
            self.table(READS, 0, touch.size)[cells.position] = (cells.actor + touch.stamp)[:, None]
        self.ranges[READS] |= self._listed_chunks
        self._keep_listed([])

    def stamp_reads(self, chunks: int) -> None:
        """Move the listed reads that lie near `chunks` into the tables."""
        if chunks & self._listed_chunks:
            near = [touch for touch in self._listed if touch.chunks & chunks]
            self._keep_listed([touch for touch in self._listed if not touch.chunks & chunks])
            for touch in near:
                self.mark_two(READS, touch, self.locate(touch))

    def _keep_listed(self, touches: list[Touch]) -> None:
        self._listed, self._listed_chunks, self._listed_cells = touches, 0, 0
        for touch in touches:
            self._listed_chunks |= touch.chunks
            self._listed_cells += touch.place.cell.size

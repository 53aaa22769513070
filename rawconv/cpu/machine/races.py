"""Find races in shared memory, although the threads run in lockstep.

Each cell of shared memory remembers, as stamps, its last write, and its last reads and atomic updates by two different
threads. Two accesses race if one writes, they come from different threads, and no barrier lies between them. Three
things keep this cheap: accesses are first compared as coarse address ranges; reads are only listed until a write comes
near them; and one block's stamps stand for all blocks' until they behave differently.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import S64, Mask, Shape, Value, any_set, by_warp, common_shape, first_set, spread

# A stamp, from its low bits: the thread, the site, the time.
_THREAD_MASK = (1 << 10) - 1
_SITE_SHIFT = 10
_SITE_MASK = (1 << 22) - 1
_TIME_SHIFT = 32
_IN_FLIGHT = (1 << 31) - 1  # the time of an asynchronous copy that has not been waited for

# The tables of stamps.
_WRITER = 0
_READERS = (1, 2)
_UPDATERS = (3, 4)
_TABLES = 5

_CHUNK = 16  # bytes a bit in a coarse range
_MOST_LISTED_READS = 512
_ADVICE = "Put a barrier (__syncthreads, or __syncwarp within a warp) between the two accesses."


class Touch(NamedTuple):
    """One instruction's accesses."""

    cell: Value  # the address over the size
    size: int
    mask: Mask
    chunks: int  # a bit for each chunk from its lowest address to its highest
    site: int


class _Threads(NamedTuple):
    """The active threads of a touch, flat."""

    block: Value
    thread: Value
    position: Value  # in the table of stamps


def chunks_between(low: int, end: int) -> int:
    return (1 << (end + _CHUNK - 1) // _CHUNK) - (1 << low // _CHUNK)


class RaceDetector:
    def __init__(self, shape: Shape, shared_bytes: int, warp: int, lockstep: bool) -> None:
        self._warp, self._lockstep = warp, lockstep
        self._blocks, self._threads = shape
        self._bytes = shared_bytes
        self._grain = _CHUNK  # bytes a stamp: the smallest access so far
        self._stamps = np.zeros((_TABLES, 1, shared_bytes // self._grain), S64)
        self._time = 1
        self._floor = 1  # everything earlier lies behind a barrier of all threads
        warps = self._threads // warp
        self._seen = np.zeros((1, warps, warps), S64)  # [block, a, b]: warp a is behind b's accesses before this time
        self._listed_reads: list[tuple[Touch, int]] = []
        self._written = self._listed = self._stamped = self._updated = 0  # coarse ranges since the floor
        self.in_flight = 0  # the coarse range of asynchronous copies, which no barrier completes

    def read(self, touch: Touch) -> None:
        if touch.chunks & (self._written | self.in_flight | self._updated):
            threads = self._locate(touch)
            self._check(touch, threads, "reads", (_WRITER,), self._written | self.in_flight)
            self._check(touch, threads, "reads", _UPDATERS, self._updated)
        self._listed_reads.append((touch, self._time))
        self._listed |= touch.chunks
        if len(self._listed_reads) > _MOST_LISTED_READS:
            self._stamp_reads(self._listed)

    def write(self, touch: Touch, new: Value, old: Callable[[], Value], *, asynchronous: bool = False) -> None:
        """Call this before memory changes. Threads that all write the same value do not race."""
        threads = self._check_against_reads(touch, "writes")
        self._check(touch, threads, "writes", _UPDATERS, self._updated)
        writers = self._table(_WRITER, touch)
        if touch.chunks & (self._written | self.in_flight):
            stamps = writers.take(threads.position, axis=0)
            if any_set(self._unordered(threads, stamps)):
                self._check_changed(touch, threads, stamps, new, old())
        stamps = self._stamp(touch, threads, _IN_FLIGHT if asynchronous else self._time)
        writers[threads.position] = stamps[:, None]
        winners = writers[:, 0][threads.position]
        if any_set(winners != stamps):
            self._check_agreement(touch, threads, winners, new)
        self._written |= touch.chunks

    def update(self, touch: Touch) -> None:
        """An atomic operation, which races only with plain accesses."""
        threads = self._check_against_reads(touch, "updates")
        self._check(touch, threads, "updates", (_WRITER,), self._written | self.in_flight)
        self._remember_two(touch, threads, self._time, _UPDATERS)
        self._updated |= touch.chunks

    def land(self, touch: Touch) -> None:
        """An asynchronous copy was waited for: from now it is a plain write."""
        threads = self._locate(touch)
        self._table(_WRITER, touch)[threads.position] = self._stamp(touch, threads, self._time)[:, None]
        self._written |= touch.chunks

    def synchronize_all(self) -> None:
        self._time += 1
        self._floor = self._time
        self._listed_reads.clear()
        self._written = self._listed = self._stamped = self._updated = 0

    def synchronize(self, waited: Value, arrived: Value) -> None:
        """Put the warps that waited behind those that arrived. Both have shape (blocks or 1, warps)."""
        self._advance(waited, arrived)
        inherited = np.where(arrived[:, :, None], self._seen, 0).max(axis=1)
        learned = np.where(arrived, self._time, inherited)
        self._seen = np.where(waited[:, :, None], np.maximum(self._seen, learned[:, None, :]), self._seen)

    def synchronize_warps(self, mask: Mask) -> None:
        warps = self._warps(mask)
        self._advance(warps)
        own = np.eye(warps.shape[1], dtype=bool)
        self._seen = np.where(warps[:, :, None] & own, self._time, self._seen)

    def publish(self, mask: Mask) -> None:
        """A fence. Locks and flags are not followed, so what came before a fence is taken to be handed over."""
        warps = self._warps(mask)
        self._advance(warps)
        self._seen = np.where(warps[:, None, :], self._time, self._seen)

    def _warps(self, mask: Mask) -> Value:
        return by_warp(np.True_ if mask is None else mask, self._threads, self._warp).any(axis=2)

    def _advance(self, *warp_sets: Value) -> None:
        self._time += 1
        if any(len(warps) > 1 for warps in warp_sets):
            self._separate_blocks()

    def _separate_blocks(self) -> None:
        if len(self._seen) < self._blocks:
            self._seen = np.repeat(self._seen, self._blocks, axis=0)
            self._rebuild(self._blocks, self._grain)

    def _rebuild(self, blocks: int, grain: int) -> None:
        stamps = np.zeros((_TABLES, blocks, self._bytes // self._grain, self._grain // grain), S64)
        ranges = (self._written | self.in_flight, self._stamped, self._stamped, self._updated, self._updated)
        for table, in_use in enumerate(ranges):
            if in_use:
                stamps[table] = self._stamps[table, :, :, None]
        self._stamps, self._grain = stamps.reshape(_TABLES, blocks, -1), grain

    def _table(self, which: int, touch: Touch) -> Value:
        return self._stamps[which].reshape(-1, touch.size // self._grain)

    def _locate(self, touch: Touch) -> _Threads:
        if common_shape(self._threads, touch.cell, touch.mask)[0] > 1:
            self._separate_blocks()
        if touch.size < self._grain:
            self._rebuild(len(self._seen), touch.size)
        shape = (len(self._seen), self._threads)
        cell = spread(touch.cell, shape).ravel()
        if touch.mask is None:
            active = np.arange(cell.size)
        else:
            active = np.flatnonzero(spread(touch.mask, shape))
            cell = cell[active]
        block = active // self._threads
        return _Threads(block, active - block * self._threads, cell + block * (self._bytes // touch.size))

    def _stamp(self, touch: Touch, threads: _Threads, time: int) -> Value:
        return threads.thread + (time << _TIME_SHIFT | (touch.site & _SITE_MASK) << _SITE_SHIFT)

    def _stamp_reads(self, chunks: int) -> None:
        """Move the listed reads that lie near `chunks` into the tables."""
        near = [entry for entry in self._listed_reads if entry[0].chunks & chunks]
        self._listed_reads = [entry for entry in self._listed_reads if not entry[0].chunks & chunks]
        self._listed = 0
        for touch, _ in self._listed_reads:
            self._listed |= touch.chunks
        for touch, time in near:
            self._remember_two(touch, self._locate(touch), time, _READERS)
            self._stamped |= touch.chunks

    def _remember_two(self, touch: Touch, threads: _Threads, time: int, tables: tuple[int, int]) -> None:
        """Keep the latest access to each cell, and the latest by another thread."""
        latest, earlier = (self._table(table, touch) for table in tables)
        stamps = self._stamp(touch, threads, time)
        displaced = latest.take(threads.position, axis=0)
        latest[threads.position] = stamps[:, None]
        winners = latest[:, 0][threads.position]
        by_another = ((displaced ^ winners[:, None]) & _THREAD_MASK != 0) & (displaced >> _TIME_SHIFT >= self._floor)
        if any_set(by_another):
            earlier[threads.position] = np.where(by_another, displaced, earlier.take(threads.position, axis=0))
        lost = np.flatnonzero(winners != stamps)[::-1]  # reversed, to keep the thread furthest from the winner
        earlier[threads.position[lost]] = stamps[lost, None]

    def _check_against_reads(self, touch: Touch, does: str) -> _Threads:
        if touch.chunks & self._listed:
            self._stamp_reads(touch.chunks)
        threads = self._locate(touch)
        self._check(touch, threads, does, _READERS, self._stamped)
        return threads

    def _unordered(self, threads: _Threads, stamps: Value) -> Value:
        recent = stamps >= self._floor << _TIME_SHIFT
        if not any_set(recent):
            return recent
        time, other = stamps >> _TIME_SHIFT, stamps & _THREAD_MASK
        suspect = recent & ((other != threads.thread[:, None]) | (time == _IN_FLIGHT))
        if not any_set(suspect):
            return suspect
        mine, theirs = threads.thread[:, None] // self._warp, other // self._warp
        if self._lockstep:
            suspect &= mine != theirs
        return suspect & (self._seen[threads.block[:, None], mine, theirs] <= time)

    def _check(self, touch: Touch, threads: _Threads, does: str, tables: tuple[int, ...], chunks: int) -> None:
        for table in tables if touch.chunks & chunks else ():
            stamps = self._table(table, touch).take(threads.position, axis=0)
            if any_set(racing := self._unordered(threads, stamps)):
                row, column = first_set(racing)
                where = int(threads.block[row]), int(threads.thread[row])
                raise self._race(touch, where, int(stamps[row, column]), does, "read" if table in _READERS else "wrote")

    def _bytes_of(self, cells: Value, threads: _Threads, thread: Value) -> Value:
        """What the given threads hold, as bytes: [blocks that these stamps stand for, thread, byte]."""
        whole = spread(cells, (self._blocks, self._threads))[..., None].view(np.uint8)
        return whole[:, thread] if len(self._seen) == 1 else whole[threads.block, thread][None]

    def _check_changed(self, touch: Touch, threads: _Threads, stamps: Value, new: Value, old: Value) -> None:
        changed = self._bytes_of(new, threads, threads.thread) != self._bytes_of(old, threads, threads.thread)
        changed = changed.reshape(len(changed), *stamps.shape, self._grain).any(axis=3)
        self._refuse_writes(touch, threads, stamps, changed & self._unordered(threads, stamps))

    def _check_agreement(self, touch: Touch, threads: _Threads, winners: Value, new: Value) -> None:
        differs = self._bytes_of(new, threads, threads.thread) != self._bytes_of(new, threads, winners & _THREAD_MASK)
        rivals = winners[:, None] & ((1 << _TIME_SHIFT) - 1)
        self._refuse_writes(touch, threads, rivals, differs.any(axis=2, keepdims=True))

    def _refuse_writes(self, touch: Touch, threads: _Threads, stamps: Value, racing: Value) -> None:
        if any_set(racing):
            block, row, column = np.argwhere(racing)[0]
            where = int(block + threads.block[row]), int(threads.thread[row])
            raise self._race(touch, where, int(stamps[row, column]), "writes", "wrote")

    def _race(self, touch: Touch, where: tuple[int, int], stamp: int, does: str, did: str) -> Fault:
        address = int(spread(touch.cell, (self._blocks, self._threads))[where]) * touch.size
        what = f"race in shared memory: this thread {does} address {address}, which "
        if stamp >> _TIME_SHIFT == _IN_FLIGHT:
            advice = "Wait for the copy (cp.async.wait_group), then pass a barrier if another thread started it."
            fault = Fault(what + "an asynchronous copy may still be writing", where, advice=advice)
        else:
            fault = Fault(what + f"another thread {did} with no barrier in between", where, advice=_ADVICE)
        fault.other = stamp & _THREAD_MASK, stamp >> _SITE_SHIFT & _SITE_MASK
        return fault

"""Which checks an access gets.

A quick run looks only for races between threads' plain accesses to their block's shared memory. A thorough one looks
at global memory, at other blocks' and at agents too, and at reads of shared and local memory that nothing wrote.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from rawconv.cpu.machine.access import Access, Agent, Piece, Transfer
from rawconv.cpu.machine.checks.doubts import Doubts
from rawconv.cpu.machine.checks.gaps import Gap, overrun
from rawconv.cpu.machine.checks.history import ASYNCHRONOUS, TIME_SHIFT, History
from rawconv.cpu.machine.checks.order import Order
from rawconv.cpu.machine.checks.races import RaceDetector
from rawconv.cpu.machine.checks.shadow import WRITES, Shadow, Touch
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.heap import Region
from rawconv.cpu.machine.values import CELLS, U8, Value, any_set, both, first_set, spread, value_at
from rawconv.cpu.machine.watch import STRAY
from rawconv.text import counted

Level = Literal["none", "quick", "thorough"]

_CP_ASYNC = Agent(
    "an asynchronous copy",
    None,
    "Wait for the copy (cp.async.wait_group), then pass a barrier if another thread started it.",
)


@dataclass
class Checks:
    """What the batches of one launch share."""

    level: Level
    warp: int
    lockstep: bool
    written: dict[Region, Region] | None = None  # if wanted: a twin of each allocation, nonzero where it was written
    extents: dict[int, int] = field(default_factory=dict)
    gaps: tuple[Gap, ...] = ()
    undoable: bool = False  # a batch may have to run again
    history: History = field(default_factory=History)
    shadows: dict[Region, Shadow] = field(default_factory=dict)  # of global memory


class Checker:
    def __init__(
        self, checks: Checks, numbers: Value, threads: int, cluster: int, report: Callable[[Fault], None]
    ) -> None:
        self._checks, self.history, self._report = checks, checks.history, report
        self.thorough = checks.level == "thorough"
        self.history.begin_batch(numbers)
        self.order = Order(self.history, numbers, threads, checks.warp, checks.lockstep, self.thorough)
        self._races = RaceDetector(self.history, self.order, lambda fault: report(_placed(fault, checks.history)))
        self._spaces = {"none": (), "quick": ("shared",), "thorough": ("shared", "cluster", "global")}[checks.level]
        self._forgets = cluster == 1 or not self.thorough  # a block's barrier says nothing of its neighbours
        self.copier = _CP_ASYNC  # what makes the writes that are in flight
        self.shared: Shadow | None = None
        self._unwritten: dict[int, Value] = {}  # by the id of a region's data: bytes that are nonzero until written
        self.visits: dict[
            tuple[int, int], tuple[int, int, int]
        ] = {}  # by host and guest block: a time, thread and site
        self._twins: dict[Region, Region] = {}
        self.doubts = Doubts(report)

    def report(self, fault: Fault) -> None:
        self._report(_placed(fault, self.history))

    def pass_barrier(self) -> None:
        """Of all threads."""
        self.order.join_all()
        if self.shared and self._forgets:
            self.shared.forget(self.history.now)

    def read(self, access: Access, piece: Piece) -> None:
        if self.thorough:
            self._check_written(access, piece)
        if piece.region.space not in self._spaces:
            return
        if not access.synchronizing:
            self._races.read(*self._touch(access, piece))
        elif self.thorough:
            self._acquire(access, piece)
            self._races.poll(*self._touch(access, piece))

    def write(self, access: Access, piece: Piece, cells: Value, in_flight: bool = False) -> None:
        """An asynchronous write is `in_flight` until `land` is told of it."""
        self._mark_written(access, piece)
        if piece.region.space not in self._spaces:
            return
        if not access.synchronizing:
            shadow, touch = self._touch(access, piece, self.copier if in_flight else None)
            self._races.write(shadow, touch, cells)
            shadow.in_flight |= touch.chunks if in_flight else 0
        elif self.thorough:
            self._races.update(*self._touch(access, piece), observed=False)
            self._release(access, piece)

    def update(self, access: Access, piece: Piece) -> None:
        if self.thorough:
            self._check_written(access, piece)
        self._mark_written(access, piece)
        if piece.region.space not in self._spaces:
            return
        if self.thorough:
            self._release(access, piece)
            if access.observed:
                self._acquire(access, piece)
        self._races.update(*self._touch(access, piece), observed=self.thorough and access.observed)

    def land(self, access: Access, piece: Piece) -> None:
        """An asynchronous write was waited for: from now it is a plain one."""
        shadow, touch = self._touch(access, piece, self.copier)
        touch = touch._replace(stamp=touch.stamp & ~ASYNCHRONOUS)
        shadow.mark(WRITES, touch, shadow.locate(touch, self.order.blocks_agree))

    def transfer(self, access: Access, transfer: Transfer) -> None:
        if access.verb != "read" and (twin := self._twin(transfer.region)):
            twin.cells(access.size)[transfer.copy, transfer.cell] = _mark(twin, access.size)
        if access.verb != "read" and self._checks.undoable and transfer.region.owners is None:
            self.doubts.note_write(transfer.region, access.size, transfer.cell)
        if not self.thorough or transfer.region.space not in self._spaces:
            return
        if access.verb == "read" and transfer.region.owners is not None:
            self._doubt_transfer(access, transfer)
        shadow, touch = self._touch(access, transfer, transfer.agent)
        if access.verb == "write":
            self._races.write(shadow, touch)
        elif access.verb != "read":
            self._races.update(shadow, touch, observed=False)
        else:
            self._races.read(shadow, touch)
            if shadow is self.shared:
                self._races.check_proxy(shadow, touch)

    def _shadow(self, region: Region) -> Shadow:
        if region.owners is not None:
            self.shared = self.shared or Shadow(region.size, per_block=True)
            return self.shared
        if region not in self._checks.shadows:
            self._checks.shadows[region] = Shadow(region.size, per_block=False)
        return self._checks.shadows[region]

    def _touch(self, access: Access, place: Piece | Transfer, agent: Agent | None = None) -> tuple[Shadow, Touch]:
        shadow = self._shadow(place.region)
        stamp = self.history.record(access.site, agent) << TIME_SHIFT | (ASYNCHRONOUS if agent else 0)
        if self._checks.extents and place.region.owners is None:
            self._check_extent(access, place)
        for gap in self._checks.gaps if place.region.owners is not None else ():
            if place.low < gap.end and gap.start < place.end and (fault := overrun(gap, access, place)):
                self.report(fault)
        if place.region.space == "cluster" and isinstance(place, Piece):
            self._note_visits(access, place)
        return shadow, Touch(place, access.size, self.order.shape, shadow.chunks_between(place.low, place.end), stamp)

    def _check_extent(self, access: Access, place: Piece | Transfer) -> None:
        region = place.region
        for address, size in self._checks.extents.items():
            start = address - region.start
            if not 0 <= start < region.size or start <= place.low <= place.end <= start + size:
                continue
            offsets = place.cell * access.size
            outside = (offsets < start) | (offsets + access.size > start + size)
            if any_set(outside := outside if isinstance(place, Transfer) else both(place.mask, outside)):
                where = place.where if isinstance(place, Transfer) else first_set(outside)
                offset = offsets[outside][0] if isinstance(place, Transfer) else value_at(offsets, where)
                what = f"out-of-bounds {access.verb} of {counted(access.size, 'byte')}"
                self.report(Fault(what, where, kind=STRAY, site=access.site, address=region.start + int(offset)))

    def _note_visits(self, access: Access, piece: Piece) -> None:
        active = spread(np.True_ if piece.mask is None else piece.mask, self.order.shape)
        for guest in np.flatnonzero(active.any(axis=1)).tolist():
            if (host := int(piece.region.owners[guest, 0])) != guest:
                self.visits[host, guest] = self.history.now - 1, int(active[guest].argmax()), access.site

    def _addresses(self, access: Access, piece: Piece) -> tuple[Value, Value]:
        """The actors, and the byte that each names."""
        actors = np.flatnonzero(spread(np.True_ if piece.mask is None else piece.mask, self.order.shape))
        return actors, spread(piece.flat_cell(access.size), self.order.shape).ravel()[actors] * access.size

    def _release(self, access: Access, piece: Piece) -> None:
        if self.order.has_fences:
            self.order.release_to(self._shadow(piece.region).channels, *self._addresses(access, piece))

    def _acquire(self, access: Access, piece: Piece) -> None:
        """Any read of a flag acquires, with a fence after it or not: CUDA's own samples have none."""
        if channels := self._shadow(piece.region).channels:
            self.order.acquire_from(channels, *self._addresses(access, piece))

    def _twin(self, region: Region) -> Region | None:
        """Of shared or local memory, bytes that are nonzero until written; of global memory, the reverse."""
        if region.owners is None:
            written = self._checks.written
            if written is not None and region not in written:
                written[region] = Region(region.space, region.start, region.size, np.zeros(region.data.shape, U8))
            return None if written is None else written[region]
        if self.thorough and region not in self._twins:
            if id(region.data) not in self._unwritten:
                self._unwritten[id(region.data)] = unwritten = np.ones(region.data.shape, U8)
                for gap in self._checks.gaps if region.space != "local" else ():  # a finding of their own
                    unwritten[:, gap.start : gap.end] = 0
            self._twins[region] = Region(region.space, 0, region.size, self._unwritten[id(region.data)], region.owners)
        return self._twins.get(region)

    def _mark_written(self, access: Access, piece: Piece) -> None:
        if twin := self._twin(piece.region):
            piece._replace(region=twin).write(access.size, _mark(twin, access.size))
        if self._checks.undoable and piece.region.owners is None:
            cell = piece.cell
            if piece.mask is not None and cell.ndim:
                cell = spread(cell, self.order.shape)[spread(piece.mask, self.order.shape)]
            self.doubts.note_write(piece.region, access.size, cell)

    def _check_written(self, access: Access, piece: Piece) -> None:
        if access.padded:
            self._doubt_tile(access, piece)
            return
        for part, threads in self.unwritten(access, piece):
            self.doubt(unwritten_fault(access, piece, part, threads))
            return

    def doubt(self, fault: Fault) -> None:
        """Report the use of an unwritten value, unless other runs can show that it changes nothing."""
        if self._checks.undoable:
            self.doubts.values.setdefault(_placed(fault, self.history).site, fault)
        else:
            self.report(fault)

    def _doubt_tile(self, access: Access, piece: Piece) -> None:
        if access.site in self.doubts.tiles or piece.region.owners is None or not (twin := self._twin(piece.region)):
            return
        flags = np.atleast_2d(piece._replace(region=twin).read(access.size))[..., None].view(U8)
        if any_set(flags) and any_set(threads := both(piece.mask, flags.any(axis=-1))):
            where = first_set(threads)
            byte = flags[where[0] % flags.shape[0], where[1] % flags.shape[1]].argmax()
            self._note_doubt(access, where, int(value_at(piece.cell, where)) * access.size + byte)

    def _doubt_transfer(self, access: Access, transfer: Transfer) -> None:
        if access.site in self.doubts.tiles or not (twin := self._twin(transfer.region)):
            return
        if any_set(flags := twin.cells(access.size)[transfer.copy].take(transfer.cell).view(U8)):
            row, byte = divmod(int(flags.argmax()), access.size)
            self._note_doubt(access, transfer.where, int(transfer.cell[row]) * access.size + byte)

    def _note_doubt(self, access: Access, where: tuple[int, int], address: int) -> None:
        what = f"read of shared address {address}, which nothing has written, and the results depend on such bytes"
        fault = Fault(what, where, kind="uninitialised", site=access.site)
        self.doubts.tiles[access.site] = _placed(fault, self.history)

    def unwritten(self, access: Access, piece: Piece) -> Iterator[tuple[slice, Value]]:
        """The needed parts of an access that nothing wrote, each with the threads for which that is so."""
        if piece.region.owners is None or not access.needed or not (twin := self._twin(piece.region)):
            return
        flags = np.atleast_2d(piece._replace(region=twin).read(access.size))[..., None].view(U8)
        for part in access.needed if any_set(flags) else ():
            if any_set(threads := both(piece.mask, flags[..., part].all(axis=-1))):
                yield part, threads


def _placed(fault: Fault, history: History) -> Fault:
    fault.site = None if fault.site is None else history.with_calls(fault.site)
    fault.time = history.now
    return fault


def unwritten_fault(access: Access, piece: Piece, part: slice, threads: Value) -> Fault:
    where, space = first_set(threads), "local" if piece.region.space == "local" else "shared"
    address = int(value_at(piece.cell, where)) * access.size + (part.start or 0)
    what = f"{access.verb} of {space} address {address}, which nothing has written"
    return Fault(what, where, kind="uninitialised", site=access.site)


def _mark(twin: Region, size: int) -> Value:
    return np.full(size, twin.owners is None, U8).view(CELLS[size])[0]

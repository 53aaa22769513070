"""The state spaces as a batch of blocks sees them. Every access is checked here."""

from dataclasses import dataclass

import numpy as np

from rawconv.cpu.machine.access import Access, Agent, Location, Piece, Transfer
from rawconv.cpu.machine.checks.checker import Checker
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.heap import LARGEST_ACCESS, Allocation, Heap, Region
from rawconv.cpu.machine.values import S64, U8, U64, Mask, Shape, Value, any_set, both, first_set, value_at
from rawconv.objects.formats.binary import align_up

__all__ = ["RANK_SHIFT", "WINDOWS", "WINDOW_SHIFT", "Access", "Memory", "Spaces"]

# Where the spaces appear among generic addresses: above any that the host hands out. Global and constant addresses
# are generic ones already.
WINDOW_SHIFT = 56
WINDOWS = {"shared": 0x71 << WINDOW_SHIFT, "local": 0x72 << WINDOW_SHIFT, "param": 0x73 << WINDOW_SHIFT}
_WINDOW_SPACES = {start >> WINDOW_SHIFT: space for space, start in WINDOWS.items()}

# Above an offset in shared memory: 0 for the block's own, or one more than the rank of a block of its cluster.
RANK_SHIFT = 24

_OWNERS = {"shared": "the block has", "local": "the thread has", "param": "the read-only arguments are"}
_MOST_SPANS = 24


class _Span:
    """The extremes of an address register. Unrolled code uses one register with many offsets, so they are kept."""

    def __init__(self, address: Value) -> None:
        self.address = address  # also keeps its id from being reused
        self._cells: dict[int, Value] = {}
        if address.ndim == 0:
            self.signed = np.int64(int(address) & (1 << 63) - 1)
            self.low = self.high = self.bits = int(address)
        else:
            self.signed = address.view(S64) if address.itemsize == 8 else address.astype(S64)
            flat = address.ravel()
            self.low, self.high = int(flat[flat.argmin()]), int(flat[flat.argmax()])
            self.bits = int(np.bitwise_or.reduce(flat))

    def cells(self, size: int) -> Value:
        if size not in self._cells:
            self._cells[size] = self.signed >> size.bit_length() - 1
        return self._cells[size]


@dataclass(frozen=True)
class Spaces:
    """What the blocks of a launch have in common."""

    heap: Heap
    shared_bytes: int
    local_bytes: int
    arguments: bytes
    arguments_start: int
    cluster: int  # the blocks of one, which are neighbours in a batch, by rank
    gap_bytes: int = 0  # of `shared_bytes`, which the kernel did not ask for
    fresh: bytes = b"\xff"  # repeated in shared and local memory; a NaN in every float type


class Memory:
    def __init__(self, spaces: Spaces, shape: Shape, checker: Checker) -> None:
        self.heap, self.cluster = spaces.heap, spaces.cluster
        self.shape = shape
        self.sizes = {"shared": spaces.shared_bytes, "local": spaces.local_bytes, "param": len(spaces.arguments)}
        self.checker, self.order = checker, checker.order
        self.thorough = checker.thorough  # whether the costly checks are on
        self.report = checker.report  # for a mistake after which the kernel could go on
        self.stores = 0  # a count, to tell a kernel that waits for ever from one that works
        self._arguments, self._arguments_start = spaces.arguments, spaces.arguments_start
        self._gap_bytes, self._fresh = spaces.gap_bytes, spaces.fresh
        self._regions: dict[str, Region] = {}
        self._spans: dict[int, _Span] = {}

    def barrier(self, waited: Value = None, arrived: Value = None) -> None:
        """The warps that waited are now behind those that arrived: (blocks or 1, warps) each. By default, all."""
        if waited is None:
            self.checker.pass_barrier()
        else:
            self.order.join_warps(waited, waited if arrived is None else arrived)

    def fence(self, mask: Mask, *, beyond_block: bool = True) -> None:
        """These threads' next atomic or synchronizing write hands over all that they have done."""
        self.order.fence(mask, beyond_block)

    def load(self, access: Access, base: Value, mask: Mask) -> Value:
        """One cell for each thread."""
        result = None
        for piece in self.resolve(access, base, mask):
            self.checker.read(access, piece)
            cells = piece.read(access.size)
            result = cells if result is None else np.where(piece.mask, cells, result)  # type: ignore[arg-type]
        return result

    def store(self, access: Access, base: Value, cells: Value, mask: Mask) -> None:
        for piece in self.resolve(access, base, mask):
            self.store_piece(access, piece, cells)

    def store_piece(self, access: Access, piece: Piece, cells: Value, *, in_flight: bool = False) -> None:
        self.stores += piece.region.space != "local"
        self.checker.write(access, piece, cells, in_flight)
        piece.write(access.size, cells)

    def locate(self, access: Access, where: tuple[int, int], low: int, size: int) -> Location:
        """Where `size` bytes lie that one thread names."""
        region, start = self._region_at(access, low)
        if (low | size) & (access.size - 1):
            raise self._fault(access, np.uint64(low % (1 << 64)), where, "misaligned")
        if region is None or low < start or low + size > start + region.size:
            beyond = (
                low if region is None or low < start else max(low, (start + region.size) // access.size * access.size)
            )
            raise self._fault(access, np.uint64(beyond % (1 << 64)), where, "out-of-bounds")
        return Location(region, 0 if region.owners is None else int(value_at(region.owners, where)), low - start)

    def gather(self, access: Access, where: tuple[int, int], addresses: Value, agent: Agent) -> Value:
        """The cells at many addresses in one region, which an agent reads for one thread."""
        memory, index = self.transfer(access, where, addresses, agent)
        return memory.take(index)

    def transfer(
        self, access: Access, where: tuple[int, int], addresses: Value, agent: Agent, new: Value = None
    ) -> tuple[Value, Value]:
        """Check an agent's access, and return the region's cells with the index of those at the addresses."""
        low = int(addresses.min())
        size = int(addresses.max()) - low + access.size
        region, copy, offset = self.locate(access, where, low, size)
        cells, index = region.cells(access.size)[copy], addresses - (low - offset) >> access.size.bit_length() - 1
        self.stores += access.verb != "read"
        repeats = self.thorough and new is not None and cells.take(index).tobytes() == new.tobytes()
        transfer = Transfer(region, copy, index.ravel(), offset, offset + size, where, agent, repeats)
        self.checker.transfer(access, transfer)
        return cells, index

    def resolve(self, access: Access, base: Value, mask: Mask) -> list[Piece]:
        """Where each active thread's access falls. Raises a Fault if one falls nowhere."""
        span = self._spans.get(id(base))
        if span is None:
            if len(self._spans) > _MOST_SPANS:
                self._spans.clear()
            span = self._spans[id(base)] = _Span(base.view(f"u{base.itemsize}") if base.dtype.kind != "u" else base)
            span.address = base
        if piece := self._within_one_region(access, span, access.offset, mask):
            return [piece]
        unsigned = base.view(f"u{base.itemsize}")
        address = (unsigned + unsigned.dtype.type(access.offset % (1 << 8 * base.itemsize))).astype(U64)
        return self._resolve_apart(access, address, np.ones((1, 1), bool) if mask is None else mask)

    def _within_one_region(self, access: Access, span: _Span, offset: int, mask: Mask) -> Piece | None:
        size = access.size
        region, start = self._region_at(access, span.low + offset)
        shift = offset - start
        if region is None or (span.bits | offset) & (size - 1):
            return None
        low, end = span.low + shift, span.high + shift + size
        if low < 0 or end > region.size:
            return None
        return Piece(region, span.cells(size) + shift // size if shift else span.cells(size), mask, low, end)

    def _resolve_apart(self, access: Access, address: Value, remaining: Value) -> list[Piece]:
        """The slow way: inactive threads hold wild addresses, or threads reach different regions, or one is wrong."""
        misaligned = remaining & (address & (access.size - 1) != 0)
        if any_set(misaligned):
            raise self._fault(access, address, first_set(misaligned), "misaligned")
        pieces = []
        while any_set(remaining):
            where = first_set(remaining)
            first = value_at(address, where)
            region, start = self._region_at(access, int(first))
            if region is None or not start <= int(first) <= start + region.size - access.size:
                raise self._fault(access, address, where, "out-of-bounds")
            inside = both(remaining, address - np.uint64(start) <= region.size - access.size)
            piece = self._within_one_region(access, _Span(np.where(inside, address, first)), 0, inside)
            assert piece is not None
            pieces.append(piece)
            remaining = remaining & ~inside
        return pieces

    def _region_at(self, access: Access, address: int) -> tuple[Region | None, int]:
        """The region that the address points to, and the address of its first byte."""
        space, start = access.space, 0
        if space == "generic":
            space = _WINDOW_SPACES.get(address >> WINDOW_SHIFT, "global")
            start = WINDOWS.get(space, 0)
        if space in WINDOWS:
            if space == "param" and access.verb != "read":
                return None, 0
            if space == "param":
                start += self._arguments_start
            if space == "shared" and 0 < (rank := address - start >> RANK_SHIFT) <= self.cluster:
                return self._neighbour(rank - 1), start + (rank << RANK_SHIFT)
            return self._regions.get(space) or self._create(space), start
        allocation = self.heap.find(address)
        if allocation is None or (allocation.read_only and access.verb != "read"):
            return None, 0
        return allocation, allocation.start

    def _neighbour(self, rank: int) -> Region:
        """Shared memory as each block sees that of one block of its cluster."""
        own = self._regions.get("shared") or self._create("shared")
        if (name := f"rank {rank}") not in self._regions:
            owners = own.owners - own.owners % self.cluster + rank
            self._regions[name] = Region("cluster", 0, own.size, own.data, owners) if self.cluster > 1 else own
        return self._regions[name]

    def _create(self, space: str) -> Region:
        blocks, threads = self.shape
        size = self.sizes[space]
        padded = align_up(size, LARGEST_ACCESS)
        if space == "param":
            data, owners = np.frombuffer(self._arguments.ljust(padded, b"\0"), U8)[None], None
        else:
            copies = (blocks, 1 if space == "shared" else threads)
            owners = np.arange(copies[0] * copies[1]).reshape(copies)
            data = np.empty((owners.size, padded), U8)
            data[:] = np.frombuffer(self._fresh * (padded // len(self._fresh) + 1), U8, padded)
        region = self._regions[space] = Region(space, 0, size, data, owners)
        return region

    def _fault(self, access: Access, addresses: Value, where: tuple[int, int], problem: str) -> Fault:
        address, space = int(value_at(addresses, where)), access.space
        if space == "generic":
            # An address just below a window is an underrun of that window.
            space = _WINDOW_SPACES.get((address + (1 << WINDOW_SHIFT - 1)) >> WINDOW_SHIFT, "global")
            address -= WINDOWS.get(space, 0)
        action = f"{access.verb} of {access.size} byte{'s' if access.size > 1 else ''}"
        if space in WINDOWS:
            address = (address + (1 << 31)) % (1 << 32) - (1 << 31) - self._arguments_start * (space == "param")
            gaps = self._gap_bytes if space == "shared" else 0
            address -= gaps if address + access.size > self.sizes[space] else 0
            detail = f"; {_OWNERS[space]} {self.sizes[space] - gaps} bytes" if problem != "misaligned" else ""
            return Fault(f"{problem} {action} at {space} address {address}{detail}", where)
        return Fault(_describe(problem, action, address, self.heap.around(address)), where, address=address)


def _describe(problem: str, action: str, address: int, allocation: Allocation | None) -> str:
    if allocation and allocation.distance(address) == 0 and problem != "misaligned":
        if allocation.freed:
            return f"{action} in freed memory at {address:#x}"
        if allocation.read_only and not action.startswith("read"):
            return f"{action} in constant memory at {address:#x}"
    return f"{problem} {action} at {address:#x}"

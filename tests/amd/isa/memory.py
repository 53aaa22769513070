"""Global memory, LDS and scratch, with their checks. Data moves as rows of bytes, a row for each address."""

import bisect
import collections
import ctypes
import mmap
import sys
import threading

import numpy as np

from tests.amd.isa.errors import Fault

# Flat addresses in these two 4 GiB windows mean LDS and scratch. No host pointer lies so high.
LDS_APERTURE, SCRATCH_APERTURE = 1 << 60, 1 << 61
_GAP = 1 << 20  # of unused addresses after each allocation, so that an overrun cannot land in the next
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # so that a huge array costs only the pages touched
_POISON_BYTE = 0xFF
_POISONED_UP_TO = 1 << 22


class Bytes:
    """An array that is read and written at any alignment."""

    def __init__(self, data):
        self.data = data
        self._windows = {}

    def _window(self, size):
        if size not in self._windows:
            self._windows[size] = np.ndarray(len(self.data) - size + 1, f"V{size}", self.data, strides=(1,))
        return self._windows[size]

    def gather(self, offsets, size):
        return self._window(size)[offsets].view(np.uint8).reshape(-1, size)

    def scatter(self, offsets, rows):
        size = rows.shape[1]
        self._window(size)[offsets] = np.ascontiguousarray(rows).view(f"V{size}")[:, 0]


class Allocation(Bytes):
    def __init__(self, size):
        self.pages = mmap.mmap(-1, size + _GAP, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        super().__init__(np.frombuffer(self.pages, np.uint8))
        self.start, self.size = self.data.ctypes.data, size
        self.data[: min(size + 4, _POISONED_UP_TO)] = _POISON_BYTE


class PinnedRange(Bytes):
    """Host memory that is someone else's, and that kernels may use."""

    def __init__(self, start, size):
        super().__init__(np.frombuffer((ctypes.c_char * size).from_address(start), np.uint8))
        self.start, self.size = start, size


class GlobalMemory:
    """Device addresses are host addresses, but a kernel may touch only what was allocated or pinned here."""

    def __init__(self, capacity):
        self.capacity = capacity
        self._allocations = ()  # in order of address; replaced, never changed, since kernels run in other threads
        self.pinned = {}  # by address
        self._lock = threading.RLock()
        self._freed = collections.deque(maxlen=256)  # kept mapped, so that their addresses are not soon used again

    @property
    def free_bytes(self):
        return self.capacity - sum(allocation.size for allocation in self._allocations)

    def allocate(self, size):
        if size > self.free_bytes:
            raise MemoryError
        allocation = Allocation(size)
        self._update(added=[allocation])
        return allocation

    def free(self, address):
        allocation = self.find(address, 0, "frees")
        self._update(removed=address)
        allocation.pages.madvise(mmap.MADV_DONTNEED)
        self._freed.append(allocation)

    def _update(self, added=(), removed=None):
        with self._lock:
            while True:  # the collector may free another allocation in the middle of this
                before = self._allocations
                kept = [allocation for allocation in before if allocation.start != removed]
                after = tuple(sorted([*kept, *added], key=lambda allocation: allocation.start))
                if self._allocations is before:
                    self._allocations = after
                    return

    def find(self, address, size, verb="reads"):
        allocations = self._allocations
        index = bisect.bisect_right(allocations, address, key=lambda allocation: allocation.start) - 1
        if index >= 0 and address + size <= allocations[index].start + allocations[index].size:
            return allocations[index]
        for pinned in list(self.pinned.values()):
            if pinned.start <= address <= pinned.start + pinned.size - size:
                return pinned
        near = min(allocations, key=lambda it: abs(it.start + it.size // 2 - address) - it.size // 2)
        raise Fault(
            f"out of bounds: {verb} {size} bytes at {address:#x}, "
            f"which is offset {address - near.start} of the nearest allocation, of {near.size} bytes"
        )

    def _by_allocation(self, addresses, size, verb):
        """Each allocation that is touched, and which of the addresses lie in it."""
        low, high = int(addresses.min()), int(addresses.max())
        while True:
            allocation = self.find(low, size, verb)
            last = allocation.start + allocation.size - size
            if high <= last:
                yield allocation, addresses >= low
                return
            yield allocation, (addresses >= low) & (addresses <= last)
            low = int(addresses[addresses > last].min())

    def load(self, addresses, size, slack=0):
        """The last `slack` bytes may lie past the end."""
        rows = np.empty((len(addresses), size), np.uint8)
        for allocation, inside in self._by_allocation(addresses, size - slack, "reads"):
            if inside.all():
                return allocation.gather(addresses - allocation.start, size)
            rows[inside] = allocation.gather(addresses[inside] - allocation.start, size)
        return rows

    def store(self, addresses, rows):
        for allocation, inside in self._by_allocation(addresses, rows.shape[1], "writes"):
            allocation.scatter(addresses[inside] - allocation.start, rows[inside])


class Partitioned(Bytes):
    """Equal stretches of memory, each private to its owner."""

    def __init__(self, name, owners, size):
        super().__init__(np.full(owners * size, _POISON_BYTE, np.uint8))
        self.name, self.size = name, size

    def locate(self, owners, addresses, size):
        for address in (int(addresses.min()), int(addresses.max())):
            if address < 0 or address + size > self.size:
                raise Fault(f"out of bounds: {size} bytes at {address} of the {self.size} bytes of {self.name}")
        return owners * self.size + addresses


class Lds(Partitioned):
    """The LDS of many workgroups. Between two barriers, a byte that one wave writes is for that wave alone."""

    def __init__(self, groups, waves_per_group, size):
        super().__init__("LDS", groups, size)
        self._waves_per_group = waves_per_group
        self._reads, self._writes = [], []

    def _note(self, log, waves, addresses, size, instruction):
        groups, members = np.divmod(waves, self._waves_per_group)
        offsets = self.locate(groups, addresses, size)
        log.append((offsets, size, (members + 1).astype(np.uint8)[:, None], instruction))
        return offsets

    def load(self, waves, addresses, size, instruction):
        return self.gather(self._note(self._reads, waves, addresses, size, instruction), size)

    def store(self, waves, addresses, rows, instruction):
        self.scatter(self._note(self._writes, waves, addresses, rows.shape[1], instruction), rows)

    def locate_atomic(self, waves, addresses, size, instruction):
        """Atomics do not race with each other, so they are noted as reads."""
        return self._note(self._reads, waves, addresses, size, instruction)

    def barrier(self):
        """Check the accesses since the last barrier. Their order does not matter: any order is possible."""
        reads, writes = self._reads, self._writes
        self._reads, self._writes = [], []
        if not writes:
            return
        writers = Bytes(np.zeros(len(self.data), np.uint8))  # for each byte, 1 + the wave that wrote it
        for offsets, size, wave, _ in writes:
            writers.scatter(offsets, np.repeat(wave, size, axis=1))
        for offsets, size, wave, instruction in (*writes, *reads):
            found = writers.gather(offsets, size)
            if found.any() and (clashes := (found != 0) & (found != wave)).any():
                row, byte = np.argwhere(clashes)[0]
                raise Fault(
                    f"LDS race: `{instruction}` in wave {wave[row, 0] - 1} touches byte "
                    f"{offsets[row] % self.size + byte}, which wave {found[row, byte] - 1} writes, "
                    "with no barrier between"
                )

"""Device memory: real host memory, with wide gaps between allocations so that an overrun lands in none."""

import bisect
import collections
import contextlib
import ctypes
import mmap
import threading

import numpy as np

from rawconv import host_memory
from rawconv.cpu.machine.values import CELLS, U8, Value
from rawconv.errors import DeviceError, OutOfMemoryError
from rawconv.objects.formats.binary import align_up

LARGEST_ACCESS = max(CELLS)

_GAP = 1 << 20  # on each side; never touched, so it costs addresses and no memory
_QUARANTINE_COUNT = 512  # freed allocations keep their addresses for a while, so that a late access is recognised
_QUARANTINE_BYTES = 4 << 30
_FRESH_BYTE = 0xCD  # a GPU's fresh memory is not zero either
_LARGEST_FILLED = 64 << 20


class Region:
    """Addresses that a kernel may touch. `owners` numbers whose copy each thread sees, where there are several."""

    def __init__(self, space: str, start: int, size: int, data: Value, owners: Value = None) -> None:
        self.space = space
        self.start = start
        self.size = size
        self.end = start + size
        self.data = data  # bytes, one row a copy
        self.owners = owners
        self._cells: dict[int, Value] = {}

    def cells(self, size: int) -> Value:
        if size not in self._cells:
            self._cells[size] = self.data[:, : self.data.shape[1] // size * size].view(CELLS[size])
        return self._cells[size]


class Allocation(Region):
    """Fresh memory; or, given `host`, addresses that stand for memory which the caller owns."""

    def __init__(self, size: int, label: str | None, host: int | None) -> None:
        self.mapping = mmap.mmap(-1, align_up(size, mmap.PAGESIZE) + 2 * _GAP, access=mmap.ACCESS_COPY)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping)) + _GAP
        self.host = host or start
        if host:
            data = np.frombuffer(memoryview((ctypes.c_char * size).from_address(host)), U8)
        else:
            data = np.frombuffer(self.mapping, U8, size, _GAP)
        super().__init__("global", start, size, data[None])
        self.label = label
        self.freed = False
        self.read_only = False

    def distance(self, address: int) -> int:
        return max(self.start - address, address - self.end + 1, 0)


class Heap:
    def __init__(self) -> None:
        self.capacity = host_memory.capacity()
        self.used = 0
        self._starts: list[int] = []
        self._allocations: dict[int, Allocation] = {}
        self._quarantine: collections.deque[Allocation] = collections.deque()
        self._quarantined_bytes = 0
        self._lock = threading.RLock()  # a finaliser may free memory in the middle of a call

    def allocate(self, size: int, label: str | None = None, host: int | None = None) -> Allocation:
        allocation = None
        if size <= self.capacity - self.used:
            with contextlib.suppress(OSError):
                allocation = Allocation(size, label, host)
        if allocation is None:
            free = self.capacity - self.used
            raise OutOfMemoryError(f"the CPU device cannot allocate {size:,} bytes: at most {free:,} are free")
        if host is None and size <= _LARGEST_FILLED:
            allocation.data.fill(_FRESH_BYTE)
        with self._lock:
            self.used += size
            self._allocations[allocation.start] = allocation
            bisect.insort(self._starts, allocation.start)
        return allocation

    def free(self, address: int) -> None:
        with self._lock:
            allocation = self._allocations.get(address)
            if allocation is None or allocation.freed:
                raise DeviceError(f"cannot free {address:#x}: it is not a live allocation of the CPU device")
            allocation.freed = True
            if hasattr(mmap, "MADV_DONTNEED"):  # not on Windows
                allocation.mapping.madvise(mmap.MADV_DONTNEED)
            self.used -= allocation.size
            self._quarantine.append(allocation)
            self._quarantined_bytes += allocation.size
            while len(self._quarantine) > _QUARANTINE_COUNT or self._quarantined_bytes > _QUARANTINE_BYTES:
                oldest = self._quarantine.popleft()
                self._quarantined_bytes -= oldest.size
                del self._starts[bisect.bisect_left(self._starts, oldest.start)]
                del self._allocations[oldest.start]

    def around(self, address: int) -> Allocation | None:
        """The allocation, live or freed, that holds this address or has it in one of its gaps."""
        with self._lock:
            position = bisect.bisect_right(self._starts, address + _GAP)
            if position == 0:
                return None
            allocation = self._allocations[self._starts[position - 1]]
        return allocation if address < allocation.end + _GAP else None

    def find(self, address: int) -> Allocation | None:
        """The live allocation that holds this address."""
        allocation = self.around(address)
        if allocation is None or allocation.freed or not allocation.start <= address < allocation.end:
            return None
        return allocation

    def constants(self) -> list[Allocation]:
        with self._lock:
            return [allocation for allocation in self._allocations.values() if allocation.read_only]

"""The functions that the driver gives to device code: printf, assert, malloc and free."""

import re
import struct
import sys
from collections.abc import Callable, Iterator

import numpy as np

from rawconv.cpu.machine.access import Access
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import U32, U64, Value, spread, value_at
from rawconv.cpu.ptx.batch import Threads
from rawconv.errors import DeviceError, OutOfMemoryError
from rawconv.objects.formats.binary import align_up
from rawconv.text import from_c

_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d*)(?:\.(\*|\d*))?(hh|h|ll|l|z|j|t)?([diuoxXcspfFeEgGaA%])")
_INTEGER_BYTES = {"hh": 1, "h": 2, None: 4}
_LONGEST_STRING = 1 << 16


class _Thread:
    """One thread's view of memory."""

    def __init__(self, threads: Threads, where: tuple[int, int]) -> None:
        self.memory = threads.batch.memory
        self.where = where
        self.mask = np.zeros(self.memory.shape, bool)
        self.mask[where] = True

    def read(self, address: int, size: int, space: str = "generic") -> int:
        access = Access(space, 0, size, "read", 0, synchronizing=True, needed=())
        return int(value_at(self.memory.load(access, np.uint64(address), self.mask), self.where))

    def string(self, address: int) -> str:
        if allocation := self.memory.heap.find(address):
            start = address - allocation.start
            data = allocation.data[0, start : start + _LONGEST_STRING].tobytes().partition(b"\0")[0]
        else:
            data = bytearray()
            while len(data) < _LONGEST_STRING and (byte := self.read(address + len(data), 1)):
                data.append(byte)
        return from_c(data)

    def argument(self, address: Value, size: int = 8) -> int:
        return self.read(int(address), size, "local")


def _each(threads: Threads) -> Iterator[_Thread]:
    for block, thread in np.argwhere(spread(threads.active, threads.batch.memory.shape)):
        yield _Thread(threads, (int(block), int(thread)))


def _give(threads: Threads, results: list[Value], values: Value) -> None:
    for address in results:
        threads.batch.memory.store(Access("local", 0, values.itemsize, "write", 0), address, values, threads.mask)


class _Formatter:
    def __init__(self, thread: _Thread, arguments: int) -> None:
        self._thread = thread
        self._position = arguments
        self.count = 0

    def _next(self, size: int) -> int:
        address = align_up(self._position, size)
        self._position = address + size
        self.count += 1
        return self._thread.read(address, size)

    def _integer(self, size: int, signed: bool) -> int:
        data = self._next(max(size, 4)).to_bytes(8, "little")
        return int.from_bytes(data[:size], "little", signed=signed)

    def __call__(self, match: re.Match[str]) -> str:
        flags, width, precision, length, kind = match.groups()
        if kind == "%":
            return "%"
        width, precision = (str(self._integer(4, True)) if part == "*" else part for part in (width, precision))
        layout = f"%{flags}{width}" + ("" if precision is None or precision.startswith("-") else f".{precision}")
        if kind in "diuoxX":
            return f"{layout}{kind}" % self._integer(_INTEGER_BYTES.get(length, 8), kind in "di")
        if kind == "c":
            return f"{layout}c" % self._integer(1, False)
        bits = self._next(8)
        if kind == "s":
            return f"{layout}s" % (self._thread.string(bits) if bits else "(null)")
        if kind == "p":
            return f"{layout}s" % hex(bits)
        number: float = struct.unpack("d", struct.pack("Q", bits))[0]
        return re.sub(r"\.?0*p", "p", number.hex()) if kind in "aA" else f"{layout}{kind}" % number


def _printf(threads: Threads, arguments: list[Value], results: list[Value]) -> None:
    counts = np.zeros(threads.batch.memory.shape, U32)
    for thread in _each(threads):
        formatter = _Formatter(thread, thread.argument(arguments[1]))
        sys.stdout.write(_CONVERSION.sub(formatter, thread.string(thread.argument(arguments[0]))))
        counts[thread.where] = formatter.count
    _give(threads, results, counts)


def _assert_failed(threads: Threads, arguments: list[Value], results: list[Value]) -> None:
    thread = next(_each(threads))
    condition, file = (thread.string(thread.argument(address)) for address in arguments[:2])
    raise Fault(f"assertion {condition!r} failed at {file!r}, line {thread.argument(arguments[2], 4)}", thread.where)


def _malloc(threads: Threads, arguments: list[Value], results: list[Value]) -> None:
    addresses = np.zeros(threads.batch.memory.shape, U64)
    for thread in _each(threads):
        try:
            allocation = thread.memory.heap.allocate(thread.argument(arguments[0]), "memory from malloc")
        except OutOfMemoryError:
            continue
        addresses[thread.where] = allocation.start
    _give(threads, results, addresses)


def _free(threads: Threads, arguments: list[Value], results: list[Value]) -> None:
    for thread in _each(threads):
        if address := thread.argument(arguments[0]):
            try:
                thread.memory.heap.free(address)
            except DeviceError:
                raise Fault(f"free of {address:#x}, which is not a live allocation", thread.where) from None


# Each takes the local addresses of its arguments and of its results.
SYSTEM_CALLS: dict[str, Callable[[Threads, list[Value], list[Value]], None]] = {
    "vprintf": _printf,
    "__assertfail": _assert_failed,
    "malloc": _malloc,
    "free": _free,
}

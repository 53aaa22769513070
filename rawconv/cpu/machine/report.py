"""Say where a kernel failed, in the user's terms: source line, block, thread and argument."""

import bisect
import re

from rawconv.abi.signature import Dim3, Signature
from rawconv.cpu.machine.blocks import Grid, coordinate
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.heap import Allocation, Heap
from rawconv.cpu.machine.values import Value
from rawconv.cpu.machine.watch import Found, Watch
from rawconv.errors import KernelError
from rawconv.text import printable, shortened

_MOST_OF_A_KIND = 10
_SOURCE = re.compile(r"[^(:]*\((.*?:\d+)\): ")
_POINTER_SIZE = 8
_LOWEST_ADDRESS = 1 << 20  # anything below is a null pointer plus an offset


class Findings:
    """Those of one launch: one for each kind and pair of instructions. Only a thorough run goes on after the first."""

    def __init__(self, grid: Grid, watch: Watch) -> None:
        self._grid, self._watch = grid, watch
        self._seen: set[tuple[str, frozenset[str]]] = set()
        self._sites: set[tuple[str, int | None, int | None]] = set()
        self._found: list[Found] = []
        self._times: list[int] = []  # of each, in order

    def add(self, numbers: Value, fault: Fault) -> None:
        if (key := (fault.kind, fault.site, fault.other and fault.other[1])) in self._sites:
            return
        self._sites.add(key)
        places = [self._grid.describe(site) for site in key[1:] if site is not None]
        # An unrolled loop makes one mistake many times.
        lines = fault.kind, frozenset(match[1] if (match := _SOURCE.match(place)) else place for place in places)
        if lines in self._seen:
            return
        self._seen.add(lines)
        found = Found(
            fault.kind, _describe(fault, self._grid, numbers, self._watch.extents), (self._grid.signature.name, lines)
        )
        if self._watch.waives(fault.kind, places):
            self._watch.waived.append(found)
        elif self._watch.level != "thorough":
            raise fault
        elif sum(other.kind == fault.kind for other in self._found) < _MOST_OF_A_KIND:
            position = bisect.bisect(self._times, fault.time)
            self._times.insert(position, fault.time)
            self._found.insert(position, found)

    def fatal(self, numbers: Value, fault: Fault) -> KernelError:
        earlier = [f"Before that, {found.message}" for found in self._found]
        return KernelError("\n".join([_describe(fault, self._grid, numbers, self._watch.extents), *earlier]))

    def finish(self) -> None:
        if self._watch.launched is not None:
            self._watch.launched.append(self._grid.signature.name)
        if self._watch.found is not None:
            self._watch.found.extend(self._found)
        elif self._found:
            raise KernelError("\n".join(found.message for found in self._found))


def _describe(fault: Fault, grid: Grid, numbers: Value, extents: dict[int, int]) -> str:
    block, thread = fault.where
    config = grid.config
    lines = [f"{shortened(grid.signature.short_name)}: {fault.what}"]
    if fault.address is not None:
        lines.append(_describe_address(fault.address, grid.heap, grid.signature, grid.arguments, extents))
    lines.append(f"in block {_index(int(numbers[block]), config.grid)}, thread {_index(thread, config.block)}")
    if fault.site is not None:
        lines.append(f"at {grid.describe(fault.site)}")
    if fault.other:
        other_thread, site = fault.other
        elsewhere = "" if fault.other_block is None else f"block {_index(fault.other_block, config.grid)}, "
        lines.append(f"against {elsewhere}thread {_index(other_thread, config.block)} at {grid.describe(site)}")
    if fault.advice:
        lines.append(fault.advice)
    return "\n  ".join(printable(line) for line in lines)


def _index(linear: int, extents: Dim3) -> str:
    return str(tuple(coordinate(linear, extents, axis) for axis in range(3)))


def _argument_buffers(heap: Heap, signature: Signature, arguments: bytes) -> dict[Allocation, list[str]]:
    """The allocations that the arguments point into, pointers inside structs included."""
    buffers: dict[Allocation, list[str]] = {}
    for number, param in enumerate(signature.explicit, 1):
        name = f"argument {number}" + (f" ({param.name})" if param.name else "")
        for inner in range(0, param.size - _POINTER_SIZE + 1, _POINTER_SIZE):
            start = (param.offset or 0) + inner
            address = int.from_bytes(arguments[start : start + _POINTER_SIZE], "little")
            if allocation := heap.around(address):
                pointer = name if param.size == _POINTER_SIZE else f"the pointer at byte {inner} of {name}"
                buffers.setdefault(allocation, []).append(pointer)
    return buffers


def _describe_address(address: int, heap: Heap, signature: Signature, arguments: bytes, extents: dict[int, int]) -> str:
    if address < _LOWEST_ADDRESS:
        return "which is a null pointer, or near one"
    buffers = _argument_buffers(heap, signature, arguments)
    allocation, opening = heap.around(address), "which is"
    if allocation is None or not (allocation in buffers or allocation.label or allocation.distance(address) == 0):
        allocation = min(buffers, key=lambda buffer: buffer.distance(address), default=allocation)
        opening = "which is in no device allocation; it is"
    if allocation is None:
        return "which is in no device allocation"
    owner = " and ".join(buffers.get(allocation, ())) or allocation.label or "no argument"
    inner = ((start, size) for start, size in extents.items() if allocation.start <= start < allocation.end)
    start, size = next(inner, (allocation.start, allocation.size))
    buffer = f"the {'freed ' if allocation.freed else ''}{size}-byte buffer of {owner}"
    if address < start:
        return f"{opening} {start - address} bytes before {buffer}"
    if address >= start + size:
        return f"{opening} {address - start - size} bytes past the end of {buffer}"
    return f"{opening} at byte {address - start} of {buffer}"

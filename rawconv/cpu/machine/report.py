"""Say where a kernel failed, in the user's terms: source line, block, thread and argument."""

from rawconv.abi.signature import Dim3, Signature
from rawconv.cpu.machine.blocks import Blocks, coordinate
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.heap import Allocation, Heap
from rawconv.text import printable

_POINTER_SIZE = 8
_LOWEST_ADDRESS = 1 << 20  # anything below is a null pointer plus an offset


def describe_fault(fault: Fault, blocks: Blocks) -> str:
    block, thread = fault.where
    grid, config = blocks.grid, blocks.grid.config
    lines = [f"{grid.signature.short_name}: {fault.what}"]
    if fault.address is not None:
        lines.append(_describe_address(fault.address, grid.heap, grid.signature, grid.arguments))
    lines.append(f"in block {_index(int(blocks.numbers[block]), config.grid)}, thread {_index(thread, config.block)}")
    if fault.site is not None:
        lines.append(f"at {grid.describe(fault.site)}")
    if fault.other:
        other_thread, site = fault.other
        lines.append(f"against thread {_index(other_thread, config.block)} at {grid.describe(site)}")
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


def _describe_address(address: int, heap: Heap, signature: Signature, arguments: bytes) -> str:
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
    buffer = f"the {'freed ' if allocation.freed else ''}{allocation.size}-byte buffer of {owner}"
    if address < allocation.start:
        return f"{opening} {allocation.start - address} bytes before {buffer}"
    if address >= allocation.end:
        return f"{opening} {address - allocation.end} bytes past the end of {buffer}"
    return f"{opening} at byte {address - allocation.start} of {buffer}"

"""Say where a kernel failed, in the user's terms: source line, block, thread and argument."""

from rawconv.abi.signature import Dim3, Signature
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.heap import Allocation, Heap
from rawconv.cpu.ptx.batch import Batch
from rawconv.cpu.ptx.special import coordinate
from rawconv.cpu.ptx.syntax import Instruction, Unit
from rawconv.text import printable

_POINTER_SIZE = 8
_LOWEST_ADDRESS = 1 << 20  # anything below is a null pointer plus an offset


def describe_fault(fault: Fault, unit: Unit, signature: Signature, batch: Batch) -> str:
    block, thread = fault.where
    config = batch.config
    lines = [f"{signature.short_name}: {fault.what}"]
    if fault.address is not None:
        lines.append(_describe_address(fault.address, batch.memory.heap, signature, batch.arguments))
    lines.append(f"in block {_index(batch.first_block + block, config.grid)}, thread {_index(thread, config.block)}")
    if fault.instruction:
        lines.append(f"at {describe_instruction(fault.instruction, unit)}")
    if fault.other:
        other_thread, line = fault.other
        code = (instruction for function in unit.functions.values() for instruction in function.body or ())
        other = next((describe_instruction(step, unit) for step in code if step.line == line), f"PTX line {line}")
        lines.append(f"against thread {_index(other_thread, config.block)} at {other}")
    if fault.advice:
        lines.append(fault.advice)
    return "\n  ".join(printable(line) for line in lines)


def describe_instruction(instruction: Instruction, unit: Unit) -> str:
    source = ""
    if instruction.source and instruction.source[0] in unit.files:
        source = f" ({unit.files[instruction.source[0]]}:{instruction.source[1]})"
    return printable(f"PTX line {instruction.line}{source}: {instruction}")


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

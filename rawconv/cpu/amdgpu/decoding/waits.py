"""Which loads may still be in flight, and which instructions use their registers too early.

A wave counts its unfinished memory operations, and `s_waitcnt` waits until a count is low enough. Vector memory and the
LDS finish in order, so a count of n leaves only the n youngest. Scalar loads finish in any order, and need 0.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from rawconv.cpu.amdgpu.chips import Chip
from rawconv.cpu.amdgpu.decoding import flow
from rawconv.cpu.amdgpu.decoding.instruction import NULL, Instruction, Operand
from rawconv.cpu.amdgpu.decoding.registers import registers

VECTOR_MEMORY, LDS, SCALAR_MEMORY = range(3)

_FIRST_SCALAR = 512  # in a set of registers, which is a bit for each
_LONGEST_COUNT = 63
_VECTOR_MEMORY_ENCODINGS = ("MUBUF", "MTBUF", "MIMG", "FLAT", "GLOBAL", "SCRATCH")
_REMEMBERED = 1 << 17


class Operation(NamedTuple):
    registers: int  # that it will write
    address: int


Queue = tuple[Operation, ...]  # youngest first, up to the oldest that writes a register
InFlight = tuple[Queue, ...]
NOTHING: InFlight = ((), (), ())


class Effect(NamedTuple):
    used: int  # the registers that it reads, or writes at once
    loaded: int  # those that it writes later
    queue: int | None
    left: tuple[int | None, ...]  # how many operations of each queue it waits for there to be at most


class EarlyUse(NamedTuple):
    address: int
    register: str
    load: int  # its address
    wait: str  # the instruction that is missing


def _as_set(operands: Iterable[Operand]) -> int:
    found = 0
    for operand in operands:
        found |= (1 << operand.count) - 1 << (operand.row if operand.is_vector else _FIRST_SCALAR + operand.number)
    return found


def _counts_left(instruction: Instruction, chip: Chip) -> tuple[int | None, ...]:
    name, number = instruction.name, instruction.modifiers.get("simm16", 0)
    if name == "s_waitcnt":
        memory, others = (
            (number >> 10, number >> 4 & 63) if chip.is_rdna else (number >> 14 << 4 | number & 15, number >> 8 & 15)
        )
        return memory, others, others
    if name.startswith("s_waitcnt_") and instruction.operands and instruction.operands[0].number != NULL:
        number = 0  # a register adds to the count, so assume the best
    by_name = {
        "s_waitcnt_vmcnt": (number, None, None),
        "s_waitcnt_lgkmcnt": (None, number, number),
        "s_wait_loadcnt": (number, None, None),
        "s_wait_dscnt": (None, number, None),
        "s_wait_kmcnt": (None, None, number),
        "s_wait_loadcnt_dscnt": (number >> 8 & 63, number & 63, None),
        "s_wait_storecnt_dscnt": (None, number & 63, None),
        "s_wait_idle": (0, 0, 0),
    }
    return by_name.get(name, (None, None, None))


def _queue_and_result(instruction: Instruction, chip: Chip) -> tuple[int | None, str | None]:
    """The queue that it joins, and the field of the registers that it loads."""
    name, kind = instruction.name, instruction.encoding
    if kind == "DS":
        return LDS, "vdst"
    if name.startswith("s_sendmsg_rtn"):
        return SCALAR_MEMORY, "sdst"
    if kind != "SMEM" and kind not in _VECTOR_MEMORY_ENCODINGS:
        return None, None
    gives_data = instruction.returns if "atomic" in name else "load" in name or "time" in name
    if kind == "SMEM":
        return SCALAR_MEMORY, "sdata" if gives_data else None
    if not gives_data:  # RDNA counts its stores apart
        return None if chip.is_rdna and "inv" not in name else VECTOR_MEMORY, None
    return VECTOR_MEMORY, "vdata" if kind == "MUBUF" else "vdst"


@functools.lru_cache(maxsize=_REMEMBERED)
def effect_of(instruction: Instruction, chip: Chip, width: int) -> Effect:
    queue, result = _queue_and_result(instruction, chip)
    operands = registers(instruction, chip, width)
    loaded = _as_set(operand for operand in operands if operand.field == result)
    is_read_too = "atomic" in instruction.name and result != "vdst"
    used = _as_set(operand for operand in operands if operand.field != result or is_read_too)
    return Effect(used, loaded, queue, _counts_left(instruction, chip))


def _trimmed(queue: Queue, length: int) -> Queue:
    while length and (length > len(queue) or not queue[length - 1].registers):
        length = min(length - 1, len(queue))
    return queue[:length]


def after(in_flight: InFlight, effect: Effect, address: int, chip: Chip) -> InFlight:
    if effect.queue is None and effect.left == (None, None, None):
        return in_flight
    queues = list(in_flight)
    for index, left in enumerate(effect.left):
        if left is not None and (index != SCALAR_MEMORY or left == 0):
            queues[index] = _trimmed(queues[index], left)
    issued = Operation(effect.loaded, address if effect.loaded else 0)
    if effect.queue == SCALAR_MEMORY:
        queues[SCALAR_MEMORY] = tuple(sorted({issued, *queues[SCALAR_MEMORY]} - {Operation(0, 0)}))
    elif effect.queue is not None:
        # A wave whose counter is full waits by itself.
        longest = 15 if effect.queue == LDS and not chip.is_rdna else _LONGEST_COUNT
        queues[effect.queue] = _trimmed((issued, *queues[effect.queue]), longest)
    return tuple(queues)


def _register_name(members: int) -> str:
    number = (members & -members).bit_length() - 1
    return Operand("", "vas"[min(number // 256, 2)], number % 256).name


def _wait_for(queue: int, younger: int, chip: Chip) -> str:
    count = 0 if queue == SCALAR_MEMORY else younger
    if chip.generation >= 12:
        return f"s_wait_{('loadcnt', 'dscnt', 'kmcnt')[queue]} {count}"
    return f"s_waitcnt {'vmcnt' if queue == VECTOR_MEMORY else 'lgkmcnt'}({count})"


def early_use(in_flight: InFlight, effect: Effect, address: int, chip: Chip) -> EarlyUse | None:
    for index, queue in enumerate(in_flight):
        is_ordered = effect.queue == index != SCALAR_MEMORY
        touched = effect.used if is_ordered else effect.used | effect.loaded
        for younger, operation in enumerate(queue if touched else ()):
            if clash := operation.registers & touched:
                return EarlyUse(address, _register_name(clash), operation.address, _wait_for(index, younger, chip))
    return None


def _joined(first: InFlight, second: InFlight) -> InFlight:
    """What may be in flight after either."""
    pairs = (itertools.zip_longest(*queues, fillvalue=Operation(0, 0)) for queues in zip(first, second, strict=True))
    ordered = [
        tuple(Operation(a.registers | b.registers, a.address or b.address) for a, b in queue)
        for queue in itertools.islice(pairs, SCALAR_MEMORY)
    ]
    return (*ordered, tuple(sorted({*first[SCALAR_MEMORY], *second[SCALAR_MEMORY]})))


def early_uses(reached: flow.Reached, entry: int, chip: Chip, width: int) -> list[EarlyUse]:
    """Over every path through the code, also those that no run takes."""
    found: dict[int, EarlyUse] = {}
    at_start, unvisited = {entry: NOTHING}, {entry}

    def arrive(address: int, in_flight: InFlight) -> None:
        joined = _joined(at_start.get(address, NOTHING), in_flight)
        if joined != at_start.get(address):
            at_start[address] = joined
            unvisited.add(address)

    while unvisited:
        unvisited.remove(address := min(unvisited))
        in_flight = at_start[address]
        while instruction := reached.instructions.get(address):
            effect = effect_of(instruction, chip, width)
            if use := early_use(in_flight, effect, address, chip):
                found[address] = use
            is_call = instruction.name.startswith(("s_swappc", "s_call"))  # a function starts by waiting for all
            if (target := flow.branch_target(instruction, address)) is not None:
                arrive(target, in_flight)
            in_flight = NOTHING if is_call else after(in_flight, effect, address, chip)
            address += instruction.size
            if not flow.continues(instruction):
                break
            if address in reached.targets:
                arrive(address, in_flight)
                break
    return sorted(found.values())

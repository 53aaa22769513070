"""The scalar unit's loads, stores and atomics. Each is made by the wave's first lane, whatever EXEC says."""

import re
from collections.abc import Callable

import numpy as np

from rawconv.cpu.amdgpu.instructions.context import Context
from rawconv.cpu.amdgpu.instructions.memory import access, addressing, formats, updates
from rawconv.cpu.amdgpu.instructions.memory.access import Place
from rawconv.cpu.amdgpu.instructions.memory.formats import Format
from rawconv.cpu.amdgpu.instructions.operands import literal, reader, writer
from rawconv.cpu.amdgpu.waves import Step, Waves
from rawconv.cpu.machine.values import S64, U64, Value

_NAME = re.compile(r"s_(buffer_)?(load|store|atomic)_(\w+)")
_ADDRESS_BITS = (1 << 48) - 1
_NO_LIMIT = 1 << 40

Locate = Callable[[Waves], tuple[Value, Value]]  # each wave's address, and how many bytes from there are in range


def _locator(context: Context, is_buffer: bool, size: int) -> Locate:
    base, constant = context["sbase"], context.take("offset")
    read_base, read_offset = reader(base, "i64"), reader(context.get("soffset") or literal(0), "u32")
    alignment = min(size, 4)

    def locate(waves: Waves) -> tuple[Value, Value]:
        start, offset = read_base(waves), read_offset(waves).astype(S64) + constant
        room: Value = _NO_LIMIT
        if is_buffer:
            room = np.maximum(start >> 48 & 0x3FFF, 1) * waves.scalar[base.number + 2] - offset
        return ((start & _ADDRESS_BITS) + offset & -alignment).view(U64), waves.active * room

    return locate


def _place(waves: Waves, address: Value, chosen: Value, start: int, size: int) -> Place:
    return Place("global", address, chosen & (waves.lane_numbers == 0), start, size)


def _within_allocation(waves: Waves, address: Value, size: int) -> Value:
    """Compilers round a scalar load up to a word or a power of two, so one may run past the end of its allocation."""
    inside = np.full(address.shape, size)
    for start in set(address[waves.active].tolist()):
        allocation = waves.memory.heap.find(start)
        if allocation and allocation.end - start < size and 2 * (allocation.end - start) > size * (size > 4):
            inside[address == start] = allocation.end - start
    return inside


def _load(context: Context, locate: Locate, form: Format, synchronizing: bool) -> Step:
    first, size = context["sdata"].number, form.size

    def step(waves: Waves) -> None:
        address, room = locate(waves)
        lengths = np.minimum(np.maximum(room, 0) & -min(size, 4), _within_allocation(waves, address, size))
        data = np.zeros((waves.count, 1, size), np.uint8)
        for length in set(lengths.ravel().tolist()) - {0}:
            chosen = lengths == length
            loaded = access.load_uniform(waves, _place(waves, address, chosen, 0, length), synchronizing)
            np.copyto(data[..., :length], loaded, where=chosen[..., None])
        waves.write_scalars(first, form.words(data).transpose(2, 0, 1))

    return step


def _store(context: Context, locate: Locate, size: int, synchronizing: bool) -> Step:
    first = context["sdata"].number

    def step(waves: Waves) -> None:
        address, room = locate(waves)
        if (chosen := room >= size).any():
            words = np.broadcast_to(
                waves.scalar[first : first + size // 4].transpose(1, 2, 0), (*waves.shape, size // 4)
            )
            data = np.ascontiguousarray(words).view(np.uint8)
            access.store(waves, _place(waves, address, chosen, 0, size), data, synchronizing)

    return step


def _atomic(context: Context, locate: Locate, atomic: updates.Atomic) -> Step:
    readers = [reader(source, atomic.type_name) for source in atomic.operands(context["sdata"])]
    write = writer(context["sdata"], atomic.type_name) if context.instruction.returns else None

    def step(waves: Waves) -> None:
        address, room = locate(waves)
        old = np.zeros(waves.shape, np.uint8)
        if (chosen := room >= atomic.size).any():
            place = _place(waves, address, chosen, 0, atomic.size)
            old = access.update(waves, place, atomic.update, *(read(waves) for read in readers))
        if write:
            write(waves, old[:, :1])

    return step


def transfer(context: Context) -> Step | None:
    if not (match := _NAME.fullmatch(context.name)):
        return None
    is_buffer, synchronizing = bool(match[1]), addressing.is_coherent(context)
    if match[2] == "atomic":
        atomic = updates.parse(match[3])
        return _atomic(context, _locator(context, is_buffer, atomic.size), atomic) if atomic else None
    if (form := formats.parse(match[3], context.mode)) is None:
        return None
    locate = _locator(context, is_buffer, form.size)
    return (
        _load(context, locate, form, synchronizing)
        if match[2] == "load"
        else _store(context, locate, form.size, synchronizing)
    )


BUILDERS = (transfer,)

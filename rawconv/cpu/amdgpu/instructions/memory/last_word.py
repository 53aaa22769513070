"""Atomics on one or two bytes, which compilers make of whole words, in a buffer that ends within a word.

The bytes past the end read as zero, and it is still a fault to change them.
"""

from collections.abc import Iterator

import numpy as np

from rawconv.cpu.amdgpu.instructions.memory import access
from rawconv.cpu.amdgpu.instructions.memory.access import Place
from rawconv.cpu.amdgpu.waves import Waves
from rawconv.cpu.machine import atomics
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import U32, Value

_WORD = 4
_WIDENED = (None, np.bitwise_and, np.bitwise_or, np.bitwise_xor)


def _cut_short(waves: Waves, place: Place) -> Iterator[tuple[Value, Value]]:
    """The lanes at each word that an allocation ends in, and the allocation's bytes of it."""
    addresses = np.broadcast_to(place.address, waves.shape)
    if place.size == _WORD and place.space in ("global", "generic"):
        for address in np.unique(addresses[place.lanes]).tolist():
            allocation = waves.memory.heap.find(address)
            if allocation and address % _WORD == 0 and allocation.end - address < _WORD:
                yield place.lanes & (addresses == address), allocation.data[0, address - allocation.start :]


def _as_word(tail: Value) -> Value:
    return np.pad(tail, (0, _WORD - len(tail)))


def first_guess(waves: Waves, place: Place) -> Value:
    """`access.load`, before a loop of compare-and-swap."""
    try:
        return access.load(waves, place, synchronizing=True)
    except Fault:
        if not (words := list(_cut_short(waves, place))):
            raise
    data, rest = np.zeros((*waves.shape, _WORD), np.uint8), place.lanes
    for lanes, tail in words:
        data[lanes], rest = _as_word(tail), rest & ~lanes
    if rest.any():
        data[rest] = access.load(waves, place._replace(lanes=rest), synchronizing=True)[rest]
    return data


def update(waves: Waves, place: Place, function: atomics.Update | None, *operands: Value) -> Value:
    """`access.update`."""
    try:
        return access.update(waves, place, function, *operands)
    except Fault as fault:
        if function not in _WIDENED or not (words := list(_cut_short(waves, place))):
            raise
        old, rest = np.zeros(waves.shape, U32), place.lanes
        for lanes, tail in words:
            word, values = _as_word(tail), [np.broadcast_to(operand, waves.shape)[lanes] for operand in operands]
            old[lanes] = atomics.take_turns(function, word.view(U32), np.zeros(len(values[0]), np.intp), values)
            if word[len(tail) :].any():
                raise fault
            waves.changes += not np.array_equal(tail, word[: len(tail)])
            tail[:], rest = word[: len(tail)], rest & ~lanes
    if rest.any():
        old[rest] = access.update(waves, place._replace(lanes=rest), function, *operands)[rest]
    return old

"""Waves' accesses, in the terms of the memory that both emulators share.

AMD's memory takes any alignment, so an access is cut into the largest aligned pieces.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rawconv.cpu.amdgpu.waves import Waves
from rawconv.cpu.machine import atomics
from rawconv.cpu.machine.memory import Access
from rawconv.cpu.machine.values import CELLS, Mask, Value


class Place(NamedTuple):
    """Where some lanes touch memory. `start` and `size` say which bytes of each lane's data go there."""

    space: str
    address: Value  # unsigned, [wave, lane]
    lanes: Value
    start: int
    size: int


def by_block(waves: Waves, values: Value) -> Value:
    """As (blocks, threads), or as one row if the blocks agree, which saves the memory most of its checking."""
    rows = np.broadcast_to(values, waves.shape).reshape(waves.blocks, -1)
    agree = waves.blocks == 1 or (rows[-1, 0] == rows[0, 0] and (rows == rows[0]).all())
    return (rows[:1] if agree else rows).copy()


def _threads(waves: Waves, place: Place) -> tuple[Value, Mask, int]:
    """The addresses, the mask, and the size of a piece."""
    address, mask = np.broadcast_to(place.address, waves.shape), None
    if not (waves.all_lanes if place.lanes is waves.lanes else place.lanes.all()):
        address = np.where(place.lanes, address, address.flat[place.lanes.argmax()])
        mask = by_block(waves, place.lanes)
    address = by_block(waves, address)
    alignment = int(np.bitwise_or.reduce(address, axis=None)) | place.size | max(CELLS)
    return address, mask, alignment & -alignment


def load(waves: Waves, place: Place, synchronizing: bool = False) -> Value:
    """[wave, lane, byte]. What other lanes get is undefined."""
    address, mask, piece = _threads(waves, place)
    cells = np.empty((*waves.memory.shape, place.size // piece), CELLS[piece])
    for index in range(cells.shape[2]):
        access = Access(place.space, index * piece, piece, "read", waves.site, synchronizing)
        cells[..., index] = waves.memory.load(access, address, mask)
    return cells.view(np.uint8).reshape(*waves.shape, place.size)


def load_uniform(waves: Waves, place: Place, synchronizing: bool) -> Value:
    """[wave or 1, 1, byte], for a place with one address a wave. Where all read the same, one does for all."""
    addresses = place.address[place.lanes[:, 0], 0]
    if not waves.all_active or len(addresses) < waves.count or (addresses != addresses[0]).any():
        return load(waves, place, synchronizing)[:, :1]
    alignment = int(addresses[0]) | place.size | max(CELLS)
    piece = alignment & -alignment
    accesses = (Access(place.space, at, piece, "read", waves.site, synchronizing) for at in range(0, place.size, piece))
    cells = [np.ravel(waves.memory.load(access, addresses[0], None))[:1] for access in accesses]
    return np.concatenate(cells).view(np.uint8)[None, None]


def pieces_to_store(
    waves: Waves, place: Place, data: Value, synchronizing: bool = False
) -> Iterator[tuple[Access, Value, Value, Mask]]:
    """The arguments of each `Memory.store`."""
    address, mask, piece = _threads(waves, place)
    data = np.ascontiguousarray(data[..., place.start : place.start + place.size])
    cells = data.view(CELLS[piece]).reshape(*waves.memory.shape, -1)
    waves.changes += 1
    for index in range(cells.shape[2]):
        access = Access(place.space, index * piece, piece, "write", waves.site, synchronizing)
        yield access, address, np.ascontiguousarray(cells[..., index]), mask


def store(waves: Waves, place: Place, data: Value, synchronizing: bool = False) -> None:
    if synchronizing:
        _release(waves)
    for arguments in pieces_to_store(waves, place, data, synchronizing):
        waves.memory.store(*arguments)


def _release(waves: Waves) -> None:
    """A release is only waits and cache write-backs, so any coherent store or atomic is taken to follow one."""
    waves.memory.fence(None if waves.all_active else by_block(waves, waves.active))


def update(waves: Waves, place: Place, function: atomics.Update | None, *operands: Value) -> Value:
    """One atomic operation, which must be aligned. Returns the old values."""
    address, mask, _ = _threads(waves, place)
    if place.space != "shared":
        _release(waves)
    values = [np.broadcast_to(operand, waves.shape).reshape(waves.memory.shape) for operand in operands]
    access = Access(place.space, 0, place.size, "atomic update", waves.site, synchronizing=True)
    old = atomics.update_in_turns(waves.memory, access, address, mask, function, *values)
    changes = old == values[0] if function is None else function(old, values[0]) != old
    waves.changes += bool((changes.reshape(waves.shape) & place.lanes).any())
    return old.reshape(waves.shape)

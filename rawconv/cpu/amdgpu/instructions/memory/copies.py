"""Loads straight to the LDS. Their bytes are in flight until the wave has waited for them, like a register's."""

from typing import NamedTuple

import numpy as np

from rawconv.cpu.amdgpu.instructions.memory import access
from rawconv.cpu.amdgpu.waves import Step, Waves
from rawconv.cpu.machine.access import Access, Agent, Piece
from rawconv.cpu.machine.values import Value

AGENT = Agent("a load to LDS", None, "Wait for it (s_waitcnt vmcnt), then pass a barrier if another wave started it.")

_LONGEST_COUNT = 63  # a wave with more operations outstanding waits by itself


class Copy(NamedTuple):
    write: Access
    piece: Piece
    ticket: Value  # how many vector memory operations each wave had issued before it


def start(waves: Waves, place: access.Place, data: Value) -> None:
    memory = waves.memory
    for write, address, cells, mask in access.pieces_to_store(waves, place, data):
        for piece in memory.resolve(write, address, mask):
            memory.store_piece(write, piece, cells, in_flight=waves.checks_waits)
            if waves.checks_waits and memory.checker.shared:
                waves.copies.append(Copy(write, piece, waves.issued))


def count(waves: Waves) -> None:
    """After every vector memory operation."""
    waves.issued = waves.issued + waves.active
    if waves.copies and (waves.issued - waves.copies[0].ticket).max() > 2 * _LONGEST_COUNT:
        wait(_LONGEST_COUNT)(waves)


def wait(left: int) -> Step:
    def step(waves: Waves) -> None:
        checker = waves.memory.checker
        if not waves.copies or not (shadow := checker.shared):
            return
        copies, waves.copies, shadow.in_flight = waves.copies, [], 0
        for write, piece, ticket in copies:
            has_landed = access.by_block(waves, waves.active & (waves.issued - ticket > left))
            threads = np.True_ if piece.mask is None else piece.mask
            if (landed := threads & has_landed).any():
                checker.land(write, piece._replace(mask=landed))
            if (flying := threads & ~has_landed).any():
                waves.copies.append(Copy(write, piece._replace(mask=flying), ticket))
                shadow.in_flight |= shadow.chunks_between(piece.low, piece.end)

    return step

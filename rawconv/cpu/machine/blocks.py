"""A launch, and the blocks of it that run together."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rawconv.abi.signature import Dim3, Signature
from rawconv.cpu.machine.checks.gaps import Gap
from rawconv.cpu.machine.heap import Heap
from rawconv.cpu.machine.memory import Memory
from rawconv.cpu.machine.values import WARP, Mask, Value
from rawconv.drivers.backend import LaunchConfig


@dataclass(frozen=True)
class Grid:
    """All that the shared machinery needs to know of a launch."""

    signature: Signature
    config: LaunchConfig
    arguments: bytes
    heap: Heap
    shared_bytes: int  # of a block
    local_bytes: int  # of a thread
    describe: Callable[[int], str]  # a site, for messages: "PTX line 49 (kernel.cu:6): st.global.f32 [%rd11], %f2"
    warp: int = WARP
    lockstep: bool = False  # a warp's lanes need no barrier among themselves, as on AMD
    arguments_start: int = 0  # the first argument's address in the "param" space
    register_bytes: int = 0  # of a thread, if registers should limit the size of a batch
    gaps: tuple[Gap, ...] = ()  # within `shared_bytes`
    gap_bytes: int = 0  # what they add to it
    may_run_again: bool = False  # the emulator tells `Doubts` of any effect outside memory


@dataclass
class Blocks:
    """One batch. Every value of it broadcasts to `memory.shape`: (blocks, threads rounded up to whole warps)."""

    grid: Grid
    numbers: Value  # each block's place in the grid, with x running fastest
    memory: Memory
    alive: Mask  # the threads that exist
    shuffler: "np.random.Generator | None"  # if the warps should run in another order than the usual one
    tick: Callable[[], None]  # call it now and then, so that one long batch shows progress too

    def index(self, axis: int) -> Value:
        """The blocks' coordinates along an axis, as a value."""
        index = coordinate(self.numbers[:, None], self.grid.config.grid, axis).astype(np.uint32)
        return index.flat[0] if index.min() == index.max() else index


def coordinate(index: Value, extents: Dim3, axis: int) -> Value:
    return index // math.prod(extents[:axis]) % extents[axis]

"""The state of the blocks that run together, and of the threads among them that are at the same instruction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rawconv.cpu.machine.access import Access, Piece
from rawconv.cpu.machine.blocks import Blocks
from rawconv.cpu.machine.checks.views import View
from rawconv.cpu.machine.values import Mask, Value, each_set, spread
from rawconv.cpu.ptx.async_groups import BulkGroups, Products
from rawconv.cpu.ptx.mbarrier_state import MBarrier

Registers = list[Value]


class Unwritten(NamedTuple):
    """A loaded value that nothing wrote for some threads, which is a mistake only if they use it."""

    value: Value
    threads: Value
    access: Access
    piece: Piece
    part: slice


class Batch:
    def __init__(self, blocks: Blocks, grid_workspace: int) -> None:
        self.place = blocks  # in the grid
        self.config = blocks.grid.config
        self.arguments = blocks.grid.arguments
        self.memory = blocks.memory
        self.blocks, self.threads = blocks.memory.shape
        self.alive = blocks.alive  # the threads that exist and have not exited
        self.grid_workspace = grid_workspace  # where a cooperative launch keeps its grid barrier
        self.cluster = self.config.cluster or (1, 1, 1)
        self.cluster_arrivals: Value = np.int64(0)  # how often each thread has done barrier.cluster.arrive
        self.cluster_waits: Value = np.int64(0)
        self.mbarriers: dict[tuple[int, int], MBarrier] = {}  # by block and offset
        self.commits: Value = np.int64(0)  # the cp.async-groups that each thread has committed
        self.copies: list[tuple[Access, Piece, Value]] = []  # those in flight, and the group of each
        self.bulk_groups: dict[tuple[int, int], BulkGroups] = {}  # by block and thread
        self.unwritten: dict[int, Unwritten] = {}  # by the id of the value
        self.products = Products(self.memory.shape if self.memory.thorough else (0, 0))
        self.cluster_views: dict[tuple[int, int], View] = {}  # by cluster and phase: what its barrier hands over
        self.fragments: dict[tuple[Any, ...], Any] = {}  # matrices lately unpacked for mma

    @property
    def ranks(self) -> Value:
        """Each block's in its cluster."""
        if self.memory.cluster == 1:
            return np.uint32(0)
        return np.arange(self.blocks, dtype=np.uint32)[:, None] % self.memory.cluster


class Threads:
    """Threads at the same instruction. Only side effects heed the mask: arithmetic runs for inactive threads too."""

    __slots__ = ("batch", "mask")

    def __init__(self, batch: Batch, mask: Mask) -> None:
        self.batch = batch
        self.mask = mask

    @property
    def active(self) -> Value:
        return np.ones((1, 1), bool) if self.mask is None else self.mask

    def by_block(self) -> list[tuple[int, Value]]:
        """Each block that has some, with their numbers."""
        active = spread(self.active, self.batch.memory.shape)
        return [(block, np.flatnonzero(active[block])) for block in np.flatnonzero(active.any(axis=1)).tolist()]

    def each(self) -> list[tuple[int, int]]:
        """The block and number of each, for instructions that few threads do."""
        return each_set(self.active, self.batch.memory.shape)


Step = Callable[[Registers, Threads], None]

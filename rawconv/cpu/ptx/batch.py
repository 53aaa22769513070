"""The state of the blocks that run together, and of the threads among them that are at the same instruction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rawconv.cpu.machine.blocks import Blocks
from rawconv.cpu.machine.races import Touch
from rawconv.cpu.machine.values import Mask, Value

Registers = list[Value]


class Batch:
    def __init__(self, blocks: Blocks, grid_workspace: int) -> None:
        self.place = blocks  # in the grid
        self.config = blocks.grid.config
        self.arguments = blocks.grid.arguments
        self.memory = blocks.memory
        self.blocks, self.threads = blocks.memory.shape
        self.alive = blocks.alive  # the threads that exist and have not exited
        self.grid_workspace = grid_workspace  # where a cooperative launch keeps its grid barrier
        self.commits: Value = np.int64(0)  # the cp.async-groups that each thread has committed
        self.copies: list[tuple[Touch, Value]] = []  # those in flight, and the group of each
        self.fragments: dict[tuple[Any, ...], Any] = {}  # matrices lately unpacked for mma


class Threads:
    """Threads at the same instruction. Only side effects heed the mask: arithmetic runs for inactive threads too."""

    __slots__ = ("batch", "mask")

    def __init__(self, batch: Batch, mask: Mask) -> None:
        self.batch = batch
        self.mask = mask

    @property
    def active(self) -> Value:
        return np.ones((1, 1), bool) if self.mask is None else self.mask


Step = Callable[[Registers, Threads], None]

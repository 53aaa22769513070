"""The state of the blocks that run together, and of the threads among them that are at the same instruction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rawconv.cpu.machine.memory import Memory
from rawconv.cpu.machine.races import Touch
from rawconv.cpu.machine.values import Mask, Value
from rawconv.drivers.backend import LaunchConfig

Registers = list[Value]


@dataclass
class Batch:
    config: LaunchConfig
    arguments: bytes
    memory: Memory
    first_block: int
    blocks: int
    threads: int  # a block's, rounded up to whole warps
    alive: Mask  # the threads that exist and have not exited
    grid_workspace: int = 0  # where a cooperative launch keeps its grid barrier
    commits: Value = field(default_factory=lambda: np.int64(0))  # groups of asynchronous copies that each thread closed
    copies: list[tuple[Touch, Value]] = field(default_factory=list)  # those in flight, and the group of each
    fragments: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # matrices lately unpacked for mma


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

"""The bulk copies and wgmmas that threads have started and not yet waited for. Only a thorough run keeps them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rawconv.cpu.machine.values import Shape, Value


@dataclass
class BulkGroups:
    """One thread's."""

    commits: list[int] = field(default_factory=list)  # the time of each
    read_before: int = 0  # the copies that started before this time have read their source
    latest: tuple[int, int] | None = None  # the time and the site of the last copy


class Product(NamedTuple):
    site: int
    results: dict[int, Value]  # its accumulators, by their ids, which a mov keeps
    threads: Value
    group: Value  # of each thread


class Products:
    def __init__(self, shape: Shape) -> None:
        self.commits = np.zeros(shape, np.int64)  # how many wgmma-groups each thread has committed
        self.times: dict[tuple[int, int, int], int] = {}  # of each commit, by block, warpgroup and group
        self.pending: list[Product] = []
        self.fenced: Value = np.False_  # the threads that have passed a wgmma.fence
        self.fenced_since_wait: Value = np.False_

    def retire(self, threads: Value, left_open: int) -> None:
        done = self.commits - left_open
        left = [each._replace(threads=each.threads & ~(threads & (each.group < done))) for each in self.pending]
        self.pending = [product for product in left if product.threads.any()]

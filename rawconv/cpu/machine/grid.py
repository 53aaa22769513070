"""Run a grid, one batch of blocks after another."""

import math
import os
from collections.abc import Callable

import numpy as np

from rawconv.cpu.machine.blocks import Blocks, Grid, coordinate
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.memory import Memory
from rawconv.cpu.machine.progress import Progress
from rawconv.cpu.machine.report import describe_fault
from rawconv.cpu.machine.values import Value
from rawconv.drivers.backend import LaunchConfig
from rawconv.errors import ArgumentError, KernelError
from rawconv.objects.formats.binary import align_up

_THREADS_A_BATCH = 32768  # enough to hide Python's cost a step, and few enough for registers to stay in the cache
_BYTES_A_BATCH = 128 << 20  # of shared and local memory, with the race detector's stamps
_STAMP_BYTES_A_SHARED_BYTE = 12
_MOST_COOPERATIVE_THREADS = 1 << 18


def run_grid(grid: Grid, run_batch: Callable[[Blocks], None]) -> None:
    """`run_batch` runs some blocks to their end. A Fault from it becomes a KernelError."""
    config, name = grid.config, grid.signature.short_name
    total, real_threads = math.prod(config.grid), math.prod(config.block)
    if config.cooperative and total * real_threads > _MOST_COOPERATIVE_THREADS:
        raise ArgumentError(
            f"{name}: a cooperative launch on the CPU device has at most {_MOST_COOPERATIVE_THREADS} threads"
        )
    if config.cluster and any(blocks % size for blocks, size in zip(config.grid, config.cluster, strict=True)):
        raise ArgumentError(f"{name}: the grid {config.grid} is not a whole number of clusters of {config.cluster}")
    threads = align_up(real_threads, grid.warp)
    alive = None if threads == real_threads else np.arange(threads)[None] < real_threads
    sizes = {"shared": grid.shared_bytes, "local": grid.local_bytes}
    cluster = math.prod(config.cluster or (1,))
    step = align_up(_blocks_a_batch(grid, total, threads), cluster)
    check_races = os.environ.get("RAWCONV_CPU_RACES") != "0"
    with Progress(name, total) as progress:
        for first in range(0, total, step):
            numbers = _block_numbers(config, np.arange(first, min(first + step, total)))
            shape = (len(numbers), threads)
            memory = Memory(
                grid.heap,
                shape,
                sizes,
                grid.arguments,
                check_races,
                grid.warp,
                grid.lockstep,
                cluster,
                grid.arguments_start,
            )
            blocks = Blocks(grid, numbers, memory, alive)
            try:
                run_batch(blocks)
            except Fault as fault:
                raise KernelError(describe_fault(fault, blocks)) from None
            progress.show(first + len(numbers))


def _block_numbers(config: LaunchConfig, turns: Value) -> Value:
    """Blocks run cluster by cluster, and by rank within each."""
    if config.cluster is None:
        return turns
    (x, y, z), cluster = config.grid, config.cluster
    clusters = (x // cluster[0], y // cluster[1], z // cluster[2])
    number, rank = np.divmod(turns, math.prod(cluster))
    index = [coordinate(number, clusters, axis) * cluster[axis] + coordinate(rank, cluster, axis) for axis in range(3)]
    return (index[2] * y + index[1]) * x + index[0]


def _blocks_a_batch(grid: Grid, total: int, threads: int) -> int:
    block_bytes = grid.shared_bytes * _STAMP_BYTES_A_SHARED_BYTE + (grid.local_bytes + grid.register_bytes) * threads
    most = max(1, min(_THREADS_A_BATCH // threads, _BYTES_A_BATCH // max(block_bytes, 1)))
    batches = 1 if grid.config.cooperative else max(1, math.ceil(total / most))
    return max(1, math.ceil(total / batches))

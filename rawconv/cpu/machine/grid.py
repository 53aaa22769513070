"""Run a grid, one batch of blocks after another."""

import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np

from rawconv.cpu.machine import watch as watches
from rawconv.cpu.machine.blocks import Blocks, Grid, coordinate
from rawconv.cpu.machine.checks.checker import Checker, Checks, Level
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.memory import Memory, Spaces
from rawconv.cpu.machine.progress import Progress
from rawconv.cpu.machine.report import Findings
from rawconv.cpu.machine.reruns import Reruns
from rawconv.cpu.machine.values import Value
from rawconv.drivers.backend import LaunchConfig
from rawconv.errors import ArgumentError
from rawconv.objects.formats.binary import align_up

_THREADS_A_BATCH = 32768  # enough to hide Python's cost a step, and few enough for registers to stay in the cache
_BYTES_A_BATCH = 128 << 20  # of shared and local memory, with the race detector's stamps
_STAMP_BYTES_A_SHARED_BYTE = 12
_LARGEST_ADAPTED_TO = 31 << 20
_MOST_COOPERATIVE_THREADS = 1 << 18


def run_grid(grid: Grid, run_batch: Callable[[Blocks], None]) -> None:
    """`run_batch` runs some blocks to their end. A Fault from it becomes a KernelError."""
    watch, config, name = watches.current(), grid.config, grid.signature.short_name
    _check_shape(name, config)
    _keep_freed_memory()
    chosen = None if watch.blocks is None else _chosen_turns(name, config, watch.blocks)
    total, real_threads = math.prod(config.grid) if chosen is None else len(chosen), math.prod(config.block)
    threads, cluster = align_up(real_threads, grid.warp), math.prod(config.cluster or (1,))
    alive = None if threads == real_threads else np.arange(threads)[None] < real_threads
    sizes = grid.shared_bytes, grid.local_bytes
    spaces = Spaces(grid.heap, *sizes, grid.arguments, grid.arguments_start, cluster, grid.gap_bytes)
    level, findings = cast(Level, watch.level), Findings(grid, watch)
    undoable = level == "thorough" and grid.may_run_again and any(sizes) and watch.seed is None
    checks = Checks(level, grid.warp, grid.lockstep, watch.written, watch.extents, grid.gaps, undoable)
    shuffler = None if watch.seed is None else np.random.default_rng(watch.seed)
    step = align_up(_blocks_a_batch(grid, total, threads), cluster)
    reruns = Reruns(spaces, run_batch)
    with Progress(name, total) as progress:
        for first in range(0, total, step):
            turns = np.arange(first, min(first + step, total)) if chosen is None else chosen[first : first + step]
            if shuffler:  # only within a batch, since a block may wait for an earlier one
                turns = shuffler.permutation(turns.reshape(-1, cluster)).ravel()
            numbers = _block_numbers(config, turns)
            checker = Checker(checks, numbers, threads, cluster, functools.partial(findings.add, numbers))
            memory = Memory(spaces, (len(numbers), threads), checker)
            blocks = Blocks(grid, numbers, memory, alive, shuffler, progress.tick)
            try:
                (reruns.run if undoable else run_batch)(blocks)
            except Fault as fault:
                raise findings.fatal(numbers, fault) from None
            progress.show(first + len(numbers))
    reruns.finish(checks.shadows)
    findings.finish()


@functools.cache
def _keep_freed_memory() -> None:
    """glibc keeps twice the largest block that was freed. With less, each batch faults its registers' pages in anew."""
    np.empty(_LARGEST_ADAPTED_TO, np.uint8)


def _check_shape(name: str, config: LaunchConfig) -> None:
    if config.cooperative and math.prod(config.grid) * math.prod(config.block) > _MOST_COOPERATIVE_THREADS:
        raise ArgumentError(
            f"{name}: a cooperative launch on the CPU device has at most {_MOST_COOPERATIVE_THREADS} threads"
        )
    if config.cluster and any(blocks % size for blocks, size in zip(config.grid, config.cluster, strict=True)):
        raise ArgumentError(f"{name}: the grid {config.grid} is not a whole number of clusters of {config.cluster}")


def _chosen_turns(name: str, config: LaunchConfig, blocks: tuple[tuple[int, ...], ...]) -> Value:
    """A block is its coordinates or its number, which may count from the end. It brings its whole cluster."""
    if config.cooperative:
        raise ArgumentError(f"{name}: a cooperative launch needs all its blocks, so none can be chosen")
    cluster, clusters = config.cluster or (1, 1, 1), set()
    for block in blocks:
        extents = config.grid[: len(block)] if len(block) > 1 else (math.prod(config.grid),)
        if not all(-extent <= index < extent for index, extent in zip(block, extents, strict=True)):
            raise ArgumentError(f"{name}: the grid {config.grid} has no block {block if len(block) > 1 else block[0]}")
        number = sum(index % extents[axis] * math.prod(extents[:axis]) for axis, index in enumerate(block))
        x, y, z = (coordinate(number, config.grid, axis) // cluster[axis] for axis in range(3))
        clusters.add((z * (config.grid[1] // cluster[1]) + y) * (config.grid[0] // cluster[0]) + x)
    return (np.array(sorted(clusters))[:, None] * math.prod(cluster) + np.arange(math.prod(cluster))).ravel()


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

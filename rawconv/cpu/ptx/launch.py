"""Run a grid, one batch of blocks after another."""

import math
import os
import sys
import time

import numpy as np

from rawconv.abi.signature import Signature
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.memory import Memory
from rawconv.cpu.machine.report import describe_fault, describe_instruction
from rawconv.cpu.machine.values import WARP
from rawconv.cpu.ptx.batch import Batch
from rawconv.cpu.ptx.floats import arithmetic_state
from rawconv.cpu.ptx.linker import LinkedKernel
from rawconv.cpu.ptx.scheduling.scheduler import Scheduler
from rawconv.cpu.ptx.syntax import align_up
from rawconv.drivers.backend import LaunchConfig
from rawconv.errors import ArgumentError, KernelError

_THREADS_A_BATCH = 32768  # enough to hide Python's cost a step, and few enough for registers to stay in the cache
_BYTES_A_BATCH = 128 << 20  # of shared and local memory, with the race detector's stamps
_STAMP_BYTES_A_SHARED_BYTE = 12
_MOST_COOPERATIVE_THREADS = 1 << 18
_GRID_WORKSPACE_BYTES = 64
_SECONDS_BEFORE_PROGRESS = 3.0


def shared_bytes(kernel: LinkedKernel, config: LaunchConfig) -> int:
    return kernel.dynamic_start + config.shared if config.shared else kernel.static_shared


def run_grid(kernel: LinkedKernel, signature: Signature, config: LaunchConfig, arguments: bytes) -> None:
    if not config.cooperative:
        _run_batches(kernel, signature, config, arguments, 0)
        return
    if math.prod(config.grid) * math.prod(config.block) > _MOST_COOPERATIVE_THREADS:
        raise ArgumentError(
            f"{signature.short_name}: a cooperative launch on the CPU device has at most "
            f"{_MOST_COOPERATIVE_THREADS} threads"
        )
    heap = kernel.module.heap
    workspace = heap.allocate(_GRID_WORKSPACE_BYTES, "the grid's barrier")
    workspace.data.fill(0)
    try:
        _run_batches(kernel, signature, config, arguments, workspace.start)
    finally:
        heap.free(workspace.start)


def _run_batches(
    kernel: LinkedKernel, signature: Signature, config: LaunchConfig, arguments: bytes, workspace: int
) -> None:
    total, real_threads = math.prod(config.grid), math.prod(config.block)
    threads = align_up(real_threads, WARP)
    alive = None if threads == real_threads else np.arange(threads)[None] < real_threads
    sizes = {"shared": shared_bytes(kernel, config), "local": kernel.stack_size}
    block_bytes = sizes["shared"] * _STAMP_BYTES_A_SHARED_BYTE + sizes["local"] * threads
    most = max(1, min(_THREADS_A_BATCH // threads, _BYTES_A_BATCH // max(block_bytes, 1)))
    batches = 1 if config.cooperative else max(1, math.ceil(total / most))
    step = max(1, math.ceil(total / batches))
    check_races = os.environ.get("RAWCONV_CPU_RACES") != "0"
    with arithmetic_state(), _Progress(signature.short_name, total) as progress:
        for first in range(0, total, step):
            blocks = min(step, total - first)
            memory = Memory(kernel.module.heap, (blocks, threads), sizes, arguments, check_races)
            _run_batch(kernel, signature, Batch(config, arguments, memory, first, blocks, threads, alive, workspace))
            progress.show(first + blocks)


def _run_batch(kernel: LinkedKernel, signature: Signature, batch: Batch) -> None:
    scheduler = Scheduler(kernel, batch)
    try:
        scheduler.run()
    except Fault as fault:
        fault.instruction = fault.instruction or scheduler.stopped_at
        raise KernelError(describe_fault(fault, kernel.module.unit, signature, batch)) from None
    except (TypeError, ValueError) as error:  # operand types are not checked at load, as an assembler would
        if scheduler.stopped_at is None:
            raise
        place = describe_instruction(scheduler.stopped_at, kernel.module.unit)
        raise KernelError(f"{signature.short_name}: the operands do not suit the instruction at {place}") from error
    except KeyboardInterrupt as interrupt:
        if scheduler.stopped_at:
            place = describe_instruction(scheduler.stopped_at, kernel.module.unit)
            interrupt.add_note(f"{signature.short_name} was interrupted at {place}")
        raise


class _Progress:
    """One line on a terminal, once a launch has taken a while."""

    def __init__(self, name: str, total: int) -> None:
        self._name = name
        self._total = total
        self._due = time.monotonic() + _SECONDS_BEFORE_PROGRESS
        self._width = 0

    def __enter__(self) -> "_Progress":
        return self

    def show(self, done: int) -> None:
        if done < self._total and time.monotonic() > self._due and sys.stderr and sys.stderr.isatty():
            line = f"emulating {self._name[:40]}: {done} of {self._total} blocks"
            self._width = len(line)
            print(line, end="\r", file=sys.stderr, flush=True)

    def __exit__(self, *exception: object) -> None:
        if self._width:
            print(" " * self._width, end="\r", file=sys.stderr, flush=True)

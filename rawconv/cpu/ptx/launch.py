"""Run a PTX kernel's grid."""

import functools

from rawconv.abi.signature import Signature
from rawconv.cpu.machine import watch
from rawconv.cpu.machine.blocks import Blocks, Grid
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.grid import run_grid
from rawconv.cpu.ptx.batch import Batch
from rawconv.cpu.ptx.floats import arithmetic_state
from rawconv.cpu.ptx.linker import LinkedKernel
from rawconv.cpu.ptx.scheduling.scheduler import Scheduler
from rawconv.drivers.backend import LaunchConfig
from rawconv.errors import KernelError

_GRID_WORKSPACE_BYTES = 64


def shared_bytes(kernel: LinkedKernel, config: LaunchConfig) -> int:
    return kernel.dynamic_start + config.shared if config.shared else kernel.static_shared


def run_kernel(kernel: LinkedKernel, signature: Signature, config: LaunchConfig, arguments: bytes) -> None:
    heap, unit, asked = kernel.module.heap, kernel.module.unit, shared_bytes(kernel, config)
    if watch.current().level == "thorough":
        kernel = kernel.checked
    grid = Grid(
        signature,
        config,
        arguments,
        heap,
        shared_bytes(kernel, config),
        kernel.stack_size,
        kernel.module.source.places.describe,
        arguments_start=unit.chip.bank_start,
        gaps=kernel.gaps,
        gap_bytes=shared_bytes(kernel, config) - asked,
        may_run_again=True,
    )
    if not config.cooperative:
        run_grid(grid, functools.partial(_run_batch, kernel, 0))
        return
    workspace = heap.allocate(_GRID_WORKSPACE_BYTES, "the grid's barrier")
    workspace.data.fill(0)
    try:
        run_grid(grid, functools.partial(_run_batch, kernel, workspace.start))
    finally:
        heap.free(workspace.start)


def _run_batch(kernel: LinkedKernel, workspace: int, blocks: Blocks) -> None:
    scheduler = Scheduler(kernel, Batch(blocks, workspace))
    name, describe = blocks.grid.signature.short_name, blocks.grid.describe
    try:
        with arithmetic_state():
            scheduler.run()
    except Fault as fault:
        if fault.site is None and scheduler.stopped_at:
            fault.site = scheduler.stopped_at.site
        fault.site = None if fault.site is None else blocks.memory.checker.history.with_calls(fault.site)
        raise
    except (TypeError, ValueError) as error:  # operand types are not checked at load, as an assembler would
        if scheduler.stopped_at is None:
            raise
        place = describe(scheduler.stopped_at.site)
        raise KernelError(f"{name}: the operands do not suit the instruction at {place}") from error
    except KeyboardInterrupt as interrupt:
        if scheduler.stopped_at:
            interrupt.add_note(f"{name} was interrupted at {describe(scheduler.stopped_at.site)}")
        raise

"""Prepared launches, shared by all the launchers of a kernel that differ only in grid and stream."""

import dataclasses
import math
import threading
from typing import NoReturn

from rawconv.abi.signature import Dim3
from rawconv.drivers.backend import LaunchConfig, PreparedLaunch
from rawconv.errors import ArgumentError
from rawconv.runtime.launching.loaded import BaseKernel

_LARGEST_CLUSTER = 16


class Slot:
    """One thread's prepared launch, and the grid and stream that it has now."""

    __slots__ = ("buffer", "grid", "prepared", "ready_for", "stream")

    def __init__(self, prepared: PreparedLaunch, size: int) -> None:
        self.prepared = prepared
        self.buffer = memoryview(prepared.buffer).cast("B")[:size] if size else memoryview(bytearray())
        self.grid: Dim3 | None = None
        self.stream = 0
        self.ready_for: object = None

    def aim(self, grid: Dim3, stream: int, launcher_key: object) -> None:
        """`launcher_key` lets a launcher see with one `is` that the grid and the stream are still its own."""
        self.ready_for = None
        if self.grid is not grid:
            x, y, z = grid
            self.prepared.set_grid(x, y, z)
            self.grid = grid
        if self.stream != stream:
            self.prepared.set_stream(stream)
            self.stream = stream
        self.ready_for = launcher_key


class Site:
    """A checked block, shared-memory size and set of options. It does not refer to its kernel, which owns it."""

    def __init__(self, kernel: BaseKernel, config: LaunchConfig) -> None:
        self.config, self.name = config, kernel.signature.short_name
        self.local = threading.local()  # `slot`, once this thread has launched
        self.max_grid = kernel.device.info.max_grid
        self.cluster = config.cluster or kernel.signature.cluster
        self._check_block(kernel)
        self._check_shared(kernel)
        self._check_cluster(kernel)
        kernel.device.sites.add(self)
        kernel.module.sites.add(self)

    def slot(self, kernel: BaseKernel) -> Slot:
        try:
            slot: Slot = self.local.slot
        except AttributeError:
            kernel.module.check_loaded()
            prepared = kernel.device.backend.prepare(
                kernel.handle, kernel.signature.as_stated(), self.config, kernel.size
            )
            slot = self.local.slot = Slot(prepared, kernel.size)
        return slot

    def reset(self) -> None:
        """Forget every thread's slot, so that the next launch checks the module and the device again."""
        self.local = threading.local()

    def with_grid(self, grid: Dim3) -> LaunchConfig:
        return dataclasses.replace(self.config, grid=grid)

    def check_grid(self, grid: Dim3) -> None:
        x, y, z = grid
        most_x, most_y, most_z = self.max_grid
        if not (0 <= x <= most_x and 0 <= y <= most_y and 0 <= z <= most_z):
            self._refuse(f"the grid {grid}", f"from 0 to {self.max_grid} blocks")
        if self.cluster and any(blocks % size for blocks, size in zip(grid, self.cluster, strict=True)):
            self._refuse(f"the grid {grid}", f"a multiple of the cluster {self.cluster}")

    def _check_block(self, kernel: BaseKernel) -> None:
        block, info, signature = self.config.block, kernel.device.info, kernel.signature
        threads = math.prod(block)
        if min(block) < 1:
            self._refuse(f"the block {block}", "at least one thread in each dimension")
        if signature.required_block and block != signature.required_block:
            self._refuse(f"the block {block}", f"{signature.required_block}, which the kernel requires")
        limits = (
            (signature.max_threads or info.max_threads, "the kernel's launch bound"),
            (info.max_threads, "the device's limit"),
            (kernel.info.max_threads, f"all that fit with {kernel.info.registers} registers each"),
        )
        most, why = min(limits[signature.max_threads is None :], key=lambda limit: limit[0])
        if threads > most:
            self._refuse(f"a block of {threads} threads", f"at most {most}, {why}")
        if any(size > limit for size, limit in zip(block, info.max_block, strict=True)):
            self._refuse(f"the block {block}", f"at most {info.max_block}, the device's limit")

    def _check_shared(self, kernel: BaseKernel) -> None:
        shared, static, most = self.config.shared, kernel.info.static_shared, kernel.device.info.max_shared
        if not 0 <= shared <= most - static:
            beside = f": the device allows a block {most}, and the kernel declares {static}" if static else ""
            self._refuse(f"{shared} bytes of dynamic shared memory", f"0 to {most - static}{beside}")

    def _check_cluster(self, kernel: BaseKernel) -> None:
        cluster, required = self.config.cluster, kernel.signature.cluster
        if cluster is None:
            return
        if required and cluster != required:
            self._refuse(f"the cluster {cluster}", f"{required}, which the kernel requires")
        if min(cluster) < 1 or math.prod(cluster) > _LARGEST_CLUSTER:
            self._refuse(f"the cluster {cluster}", f"1 to {_LARGEST_CLUSTER} blocks")
        if math.prod(cluster) > 1 and kernel.device.info.is_amd:
            raise ArgumentError(f"{self.name}: clusters need an NVIDIA GPU of sm_90 or later, not {kernel.device}.")

    def _refuse(self, got: str, expected: str) -> NoReturn:
        raise ArgumentError(f"{self.name}: got {got}, expected {expected}.")

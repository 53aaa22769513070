"""Implicit GEMM driven by the tables of rawconv.kernels.tables."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import pointer
from rawconv.kernels.family import Algorithm, Candidate, Config
from rawconv.kernels.portable import tiles
from rawconv.kernels.portable.igemm import PARAMETERS, ImplicitGemm
from rawconv.kernels.portable.layouts import Slab
from rawconv.kernels.tables import MAX_TABLE_BYTES, build_tables, table_bytes
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device


class TabledGemm(ImplicitGemm):
    name = "portable_tables"
    algorithm: Algorithm = "tables"

    kernel = "tables"
    parameters = f"{PARAMETERS}, Tables tables"
    nvidia_tiles = (tiles.NARROW,)

    def relative_cost(self, problem: ConvProblem) -> float:
        return 1.15 * super().relative_cost(problem)

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        size = table_bytes(problem.as_3d(), tiles.tile_depth(problem.math))
        if size > MAX_TABLE_BYTES:
            return f"its tables would take {size >> 20} MiB, and the limit is {MAX_TABLE_BYTES >> 20} MiB"
        return super().refusal(problem, info)

    def quick(self, problem: ConvProblem, info: DeviceInfo, like: Config | None = None) -> Sequence[Candidate]:
        """It runs nothing that `ImplicitGemm` does not run faster."""
        return []

    def can_split(self, problem: ConvProblem) -> bool:
        """The tables are walked from their start."""
        return False

    def further_arguments(self, problem: ConvProblem, device: Device) -> Callable[[Slab], tuple[Any, ...]]:
        tables = build_tables(problem, tile_depth=tiles.tile_depth(problem.math))
        # The kernel wants each row's first mask, which saves it a multiplication.
        starts = [rows * np.uint32(tables.masks.shape[1]) for rows in tables.rows]
        parts = [part.reshape(-1).view(np.uint8) for part in (tables.steps, tables.masks, *starts)]
        memory = device.array(np.concatenate(parts))
        offsets = list(itertools.accumulate((part.size for part in parts[:-1]), initial=0))

        def for_slab(slab: Slab) -> tuple[Any, ...]:
            skipped = (0, 0, *(first * starts[0].itemsize for first in slab.origin[1:]))
            fields = zip(("steps", "masks", "rows_d", "rows_h", "rows_w"), offsets, skipped, strict=True)
            return ({name: pointer(memory.address + offset + skip) for name, offset, skip in fields},)

        return for_slab

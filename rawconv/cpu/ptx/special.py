"""The special registers: %tid, %ctaid, %laneid and the rest."""

import time
from collections.abc import Callable

import numpy as np

from rawconv.cpu.machine.blocks import coordinate
from rawconv.cpu.machine.values import U32, WARP, Value, lane_bits
from rawconv.cpu.ptx.batch import Batch
from rawconv.cpu.ptx.chips import MULTIPROCESSORS

_WARPS_A_MULTIPROCESSOR = 64

# Cooperative groups keeps the scratch of tiles larger than a warp in the first bytes of shared memory.
RESERVED_SHARED = 1024
_RESERVED_OFFSETS = {"begin": 0, "0": 0, "1": 64, "end": RESERVED_SHARED, "cap": RESERVED_SHARED}
RESERVED_REGISTERS = {f"%reserved_smem_offset_{name}": offset for name, offset in _RESERVED_OFFSETS.items()}

Reader = Callable[[Batch], Value]


def _thread(batch: Batch) -> Value:
    return np.arange(batch.threads, dtype=U32)[None]


def _constant(value: int) -> Reader:
    return lambda batch: np.uint32(value)


def _axis(axis: int, name: str) -> dict[str, Reader]:
    def thread_index(batch: Batch) -> Value:
        block = batch.config.block
        return np.uint32(0) if block[axis] == 1 else coordinate(_thread(batch), block, axis)

    return {
        f"%tid.{name}": thread_index,
        f"%ntid.{name}": lambda batch: np.uint32(batch.config.block[axis]),
        f"%ctaid.{name}": lambda batch: batch.place.index(axis),
        f"%nctaid.{name}": lambda batch: np.uint32(batch.config.grid[axis]),
        f"%clusterid.{name}": lambda batch: batch.place.index(axis) // batch.cluster[axis],
        f"%nclusterid.{name}": lambda batch: np.uint32(batch.config.grid[axis] // batch.cluster[axis]),
        f"%cluster_ctaid.{name}": lambda batch: batch.place.index(axis) % batch.cluster[axis],
        f"%cluster_nctaid.{name}": lambda batch: np.uint32(batch.cluster[axis]),
    }


SPECIAL_REGISTERS: dict[str, Reader] = {
    **_axis(0, "x"),
    **_axis(1, "y"),
    **_axis(2, "z"),
    **{name: _constant(offset) for name, offset in RESERVED_REGISTERS.items()},
    "%cluster_ctarank": lambda batch: batch.ranks,
    "%cluster_nctarank": lambda batch: np.uint32(batch.memory.cluster),
    "%is_explicit_cluster": lambda batch: np.bool_(batch.config.cluster is not None),
    "%laneid": lambda batch: _thread(batch) % WARP,
    "%warpid": lambda batch: _thread(batch) // WARP,
    "%nwarpid": _constant(_WARPS_A_MULTIPROCESSOR),
    "%smid": lambda batch: (batch.place.numbers[:, None] % MULTIPROCESSORS).astype(U32),
    "%nsmid": _constant(MULTIPROCESSORS),
    "%gridid": lambda batch: np.uint64(1),
    "%lanemask_eq": lambda batch: lane_bits(batch.threads),
    "%lanemask_lt": lambda batch: lane_bits(batch.threads) - 1,
    "%lanemask_le": lambda batch: (lane_bits(batch.threads) << 1) - 1,
    "%lanemask_ge": lambda batch: ~(lane_bits(batch.threads) - 1),
    "%lanemask_gt": lambda batch: ~((lane_bits(batch.threads) << 1) - 1),
    "%dynamic_smem_size": lambda batch: np.uint32(batch.config.shared),
    "%total_smem_size": lambda batch: np.uint32(batch.memory.sizes["shared"]),
    "%aggr_smem_size": lambda batch: np.uint32(batch.memory.sizes["shared"] + RESERVED_SHARED),
    # Cooperative groups finds the grid's barrier through these two.
    "%envreg1": lambda batch: np.uint32(batch.grid_workspace >> 32),
    "%envreg2": lambda batch: np.uint32(batch.grid_workspace & 0xFFFFFFFF),
}

# These change while a kernel runs. A cycle is a nanosecond.
CLOCKS: dict[str, Callable[[], Value]] = {
    "%clock": lambda: np.uint32(time.perf_counter_ns() & 0xFFFFFFFF),
    "%clock_hi": lambda: np.uint32(time.perf_counter_ns() >> 32),
    "%clock64": lambda: np.uint64(time.perf_counter_ns()),
    "%globaltimer": lambda: np.uint64(time.time_ns()),
    "%globaltimer_lo": lambda: np.uint32(time.time_ns() & 0xFFFFFFFF),
    "%globaltimer_hi": lambda: np.uint32(time.time_ns() >> 32),
}

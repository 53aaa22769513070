"""The cost model of the direct kernels: count what each of a multiprocessor's units must do, and blend the times."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div
from rawconv.problems.conv import ConvProblem

WARP = 32
QUAD = 4  # lanes that share a row of a matrix fragment
QUADS = WARP // QUAD
SECTOR = 32  # bytes, as is LINE
LINE = 128
_REGISTERS = 65536  # a multiprocessor's
_MAX_THREADS = 2048
RESERVED_SHARED = 1024  # for each block

# Measured on an H100, for one of its 132 multiprocessors.
_CYCLES_PER_US = 1755.0
_MEMORY_BYTES_PER_CYCLE = 12.7
_CACHE_BYTES_PER_CYCLE = 26.0
_INSTRUCTIONS_PER_CYCLE = 3.6
_CYCLES_PER_MATRIX_INSTRUCTION = 1.5
_PARTIAL_SECTOR_BYTES = 80  # writing part of a sector costs as much as moving this many
_IN_FLIGHT_PENALTIES = ((148 * 1024, 1.0), (192 * 1024, 1.1))
_WORST_IN_FLIGHT_PENALTY = 1.5
_SIZES_AT_RUN_TIME_US = 0.3  # reading them, and the longer code to fetch
_LAUNCH_US = 1.7
_OVERLAPPED_LAUNCH_US = 0.7
_WARPS_TO_HIDE_LATENCY = 3.0  # with this many, a unit is busy half the time
_BLEND = 3  # the norm: units overlap, but never perfectly


class Work(NamedTuple):
    """A whole launch's totals."""

    memory_bytes: float
    cache_bytes: float  # between L2 and the multiprocessors
    instructions: float  # a warp's count as one
    wavefronts: float  # passes through the L1 and shared-memory pipe
    matrix_instructions: float = 0.0
    pieces: int = 1  # equal parts that multiprocessors take whole
    warps: float = 1  # resident on a multiprocessor; more if each hides some latency itself
    serial_cycles: float = 0.0  # that nothing overlaps


def launch_bounds(threads: int, registers: int) -> dict[str, int]:
    return {"THREADS": threads, "MIN_BLOCKS": _REGISTERS // (threads * registers)}


def resident_blocks(info: DeviceInfo, threads: int, registers: int, shared: int) -> int:
    by_shared = (info.max_shared + RESERVED_SHARED) // (shared + RESERVED_SHARED)
    return min(_MAX_THREADS // threads, _REGISTERS // (threads * registers), by_shared)


def in_flight_penalty(shared: int) -> float:
    """How much slower plain loads are when blocks take `shared` bytes: they wait in what is left of L1."""
    return next((penalty for most, penalty in _IN_FLIGHT_PENALTIES if shared <= most), _WORST_IN_FLIGHT_PENALTY)


def bank_passes(offsets: Iterable[int]) -> int:
    """How many passes shared memory takes for one access by a warp at these bytes."""
    banks = [word % WARP for word in {offset // 4 for offset in offsets}]
    return max(map(banks.count, banks))


def store_traffic(problem: ConvProblem, segment: float, aligned: bool) -> float:
    """The L2 traffic that the output is worth, when each store writes `segment` consecutive bytes."""
    partial_sectors = 0 if aligned and segment >= SECTOR else min(segment / SECTOR + 1, 2)
    return math.prod(problem.y_shape) * problem.out_itemsize * (1 + partial_sectors * _PARTIAL_SECTOR_BYTES / segment)


def estimate_us(work: Work, info: DeviceInfo, overlaps: bool, specialized: bool) -> float:
    busiest_share = ceil_div(work.pieces, info.multiprocessors) / work.pieces
    stalls = 1 + _WARPS_TO_HIDE_LATENCY / work.warps
    cycles = (
        max(
            work.memory_bytes / _MEMORY_BYTES_PER_CYCLE / info.multiprocessors,
            work.cache_bytes / _CACHE_BYTES_PER_CYCLE * busiest_share,
        ),
        work.instructions / _INSTRUCTIONS_PER_CYCLE * busiest_share * stalls,
        work.wavefronts * busiest_share * stalls,
        work.matrix_instructions * _CYCLES_PER_MATRIX_INSTRUCTION * busiest_share,
    )
    blended = float(sum(unit**_BLEND for unit in cycles) ** (1 / _BLEND))
    start = (_OVERLAPPED_LAUNCH_US if overlaps else _LAUNCH_US) + (0 if specialized else _SIZES_AT_RUN_TIME_US)
    return start + (blended + work.serial_cycles) / _CYCLES_PER_US

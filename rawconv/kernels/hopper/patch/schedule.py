"""How a configuration of the patch kernel shares out a problem, the registers and the shared memory."""

import math
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div, round_up
from rawconv.kernels.family import Source
from rawconv.kernels.hopper.common import SLICE, SWIZZLE_PERIOD, Format
from rawconv.kernels.hopper.patch.shapes import PatchShape
from rawconv.kernels.hopper.team import Tiling
from rawconv.problems.conv import ConvProblem

_HEADER_BYTES = 3072
_MOST_STAGES = 16
_MOST_WEIGHT_SLOTS = 128
_LEAST_WEIGHT_SLOTS = 3
_STREAMED_WEIGHT_BYTES = 48 * 1024  # enough in flight to cover the latency of L2
_LOADING_WARPS = 7


def spare_registers(tiling: Tiling, split_products: bool) -> int:
    """Below zero, the kernel cannot be built."""
    slices = tiling.row // SLICE
    if split_products:
        needed = (tiling.blocks + 1) * tiling.tile_k // 2 + 8 * slices
    elif tiling.blocks * slices < 2:
        return -1
    else:
        needed = tiling.blocks * (tiling.tile_k // 2 + 4 * slices)
    return tiling.team.spare_registers(tiling.tile_k, needed + 3 * tiling.blocks)


def source_for(tiling: Tiling, numbers: Format) -> Source:
    limits = {"MOST_STAGES": _MOST_STAGES, "MOST_WEIGHT_SLOTS": _MOST_WEIGHT_SLOTS}
    return tiling.source("patch", numbers, FIXED_BYTES=tiling.fixed_bytes(_HEADER_BYTES), **limits)


class Schedule(NamedTuple):
    """How a tiling divides a problem and the shared memory."""

    patch: PatchShape
    channel_tiles: int
    channel_blocks: int
    steps: int
    stages: int
    stage_bytes: int
    weight_slots: int
    resident: bool
    shared_bytes: int
    run_words: int
    batches: int
    grid: int

    @property
    def tiles(self) -> int:
        return self.patch.tiles * self.channel_tiles


def run_words(deep: ConvProblem, patch: PatchShape) -> int:
    """The aligned words of one channel that a run can touch."""
    if deep.itemsize == 4:
        return patch.run_length
    if math.prod(deep.size) % 2:
        return (patch.run_length + patch.images) // 2 + 1
    starts_even = deep.size == deep.out_size and patch.flat and deep.stride == (1, 1, 1) and not any(deep.pad_left)
    return ceil_div(patch.run_length, 2) if starts_even else patch.run_length // 2 + 1


def schedule_for(deep: ConvProblem, tiling: Tiling, patch: PatchShape, info: DeviceInfo) -> Schedule | None:
    """None if two patches and a few steps' weights do not fit."""
    channel_tiles, channel_blocks = ceil_div(deep.k, tiling.tile_k), ceil_div(deep.c * deep.itemsize, tiling.row)
    steps = channel_blocks * math.prod(deep.filter)
    stage_bytes = round_up(patch.stored_pixels * tiling.row, SWIZZLE_PERIOD)
    slot_bytes = tiling.tile_k * tiling.row * (2 if deep.math == "fp32" else 1)
    fixed_bytes = tiling.fixed_bytes(_HEADER_BYTES)
    room = 1024 * tiling.shared_kib - fixed_bytes
    words = batches = 1
    least_stages = 2
    if tiling.loads:
        words = run_words(deep, patch)
        batches = tiling.team.batches(deep, tiling.row, patch.runs * words)
        least_stages = max(least_stages, ceil_div(_LOADING_WARPS, batches))
    weight_room = room - least_stages * stage_bytes
    # A block keeps its weights only if all its tiles have the same output channels.
    same_filters = info.multiprocessors % channel_tiles == 0 or patch.tiles * channel_tiles <= info.multiprocessors
    resident = same_filters and steps <= _MOST_WEIGHT_SLOTS and steps * slot_bytes <= weight_room
    if resident:
        weight_slots = steps
    else:
        taps = deep.filter[1] * deep.filter[2]
        in_step_with_patches = room * taps // (stage_bytes + taps * slot_bytes)
        wanted = max(_LEAST_WEIGHT_SLOTS, _STREAMED_WEIGHT_BYTES // slot_bytes, min(in_step_with_patches, 2 * taps + 4))
        weight_slots = min(wanted, weight_room // slot_bytes, _MOST_WEIGHT_SLOTS)
        if weight_slots < _LEAST_WEIGHT_SLOTS:
            return None
    stages = min(_MOST_STAGES, (room - weight_slots * slot_bytes) // stage_bytes)
    return Schedule(
        patch,
        channel_tiles,
        channel_blocks,
        steps,
        stages,
        stage_bytes,
        weight_slots,
        resident,
        shared_bytes=fixed_bytes + stages * stage_bytes + weight_slots * slot_bytes,
        run_words=words,
        batches=batches,
        grid=min(patch.tiles * channel_tiles, info.multiprocessors),
    )


def can_stagger(deep: ConvProblem, schedule: Schedule) -> bool:
    """A warpgroup that runs a whole tile ahead must need nothing that the one behind has yet to release."""
    has_room = schedule.resident and schedule.stages > schedule.channel_blocks * deep.filter[0]
    return has_room and schedule.tiles > 2 * schedule.grid

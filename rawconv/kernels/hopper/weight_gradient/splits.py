"""Sharing a sum over pixels out between blocks, and the kernel that adds their parts: weight_gradient/sum.cu."""

import math
from typing import Any, NamedTuple

from rawconv.kernels import sources
from rawconv.kernels.arguments import ELEMENT_TYPES, ceil_div, divisor, pointer, round_up
from rawconv.kernels.family import Source, Step
from rawconv.kernels.hopper.common import TARGET
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device
from rawconv.runtime.launcher import Launcher

_THREADS = 256
_UNIT = 8  # channels
_UNIT_QUADS = 2
_STORED_CHANNELS = 4  # at once, in 16 bits
_MOST_QUADS = 1024
_SPLITS_A_LANE = 4
_MOST_LANES = 32
_ENOUGH_BLOCKS = 1024
_MOST_STEPS_ON_PART_OF_THE_CHIP = 100
_FULL = 0.9
MOST_TRANSPOSED_TAPS = _MOST_QUADS // _UNIT_QUADS
SUM = Source("hopper_weights_sum", "hopper/weight_gradient/sum.cu", TARGET, (("MOST_QUADS", _MOST_QUADS),))


def prototype(parameters: str) -> str:
    headers = ("common/arguments.h", "hopper/arguments.h", "hopper/weight_gradient/arguments.h")
    return sources.declarations(*headers) + parameters


class Division(NamedTuple):
    """The tiles of a problem's gradient, and the steps of its sum."""

    problem: ConvProblem
    row_tiles: int
    tile_k: int
    steps: int
    splits: int
    only_floats: bool = False  # the kernel has no stores of 16 bits

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.problem.k // self.problem.groups, self.tile_k)

    @property
    def tiles(self) -> int:
        return self.row_tiles * self.column_tiles * self.problem.groups

    @property
    def items(self) -> int:
        return self.tiles * self.splits

    @property
    def _taps(self) -> int:
        return math.prod(self.problem.filter)

    @property
    def _channels(self) -> int:
        return self.problem.c // self.problem.groups

    @property
    def transposed_taps(self) -> int:
        """Those that the gradient has inside each channel."""
        return self._taps if self.problem.layout == "nchw" else 1

    @property
    def has_parts(self) -> bool:
        """Whether the blocks leave fp32 parts to a second kernel, and do not write the gradient themselves."""
        stores = self.problem.out_dtype == "fp32" or not (self.only_floats or self._channels % _STORED_CHANNELS)
        return self.splits > 1 or self.transposed_taps > 1 or not stores

    @property
    def _part_elements(self) -> int:
        return self.problem.k * self._taps * round_up(self._channels, _UNIT)

    @property
    def part_bytes(self) -> int:
        return 4 * self.splits * self._part_elements if self.has_parts else 0

    def fields(self) -> dict[str, Any]:
        """The `Division` struct."""
        return {
            "items": self.items,
            "row_tiles": divisor(self.row_tiles),
            "column_tiles": divisor(self.column_tiles),
            "groups": divisor(self.problem.groups),
            "steps": self.steps // self.splits,
            "longer_splits": self.steps % self.splits,
        }

    def target(self, gradient: int, parts: int) -> dict[str, Any]:
        """The `SumTarget` struct."""
        tap_pitch = round_up(self._channels, _UNIT) if self.has_parts else self._channels
        return {
            "values": pointer(parts if self.has_parts else gradient),
            "split_pitch": self._part_elements,
            "filter_pitch": self._taps * tap_pitch,
            "tap_pitch": tap_pitch,
            "is_fp32": int(self.has_parts or self.problem.out_dtype == "fp32"),
            "channels": self._channels,
            "filters": self.problem.k // self.problem.groups,
        }


class PartsSum:
    """The launch that follows a main kernel with parts."""

    def __init__(self, division: Division, device: Device) -> None:
        problem, taps = division.problem, division.transposed_taps
        channels, unit_quads = problem.c // problem.groups, _UNIT_QUADS * taps
        units = problem.k * math.prod(problem.filter) // taps * ceil_div(channels, _UNIT)
        lanes = min(ceil_div(division.splits, _SPLITS_A_LANE), _MOST_LANES, _MOST_QUADS // unit_quads)
        quads = _MOST_QUADS if units * unit_quads * lanes >= _MOST_QUADS * _ENOUGH_BLOCKS else _THREADS
        block_units = max(1, quads // (lanes * unit_quads))
        kernel = sources.load(device, SUM, prototype("const void* parts, void* gradient, SumShape shape"))
        self._launcher: Launcher = kernel.launcher(ceil_div(units, block_units), _THREADS, overlap=True)
        self._shape = {
            "split_quads": units * unit_quads,
            "splits": division.splits,
            "units": units,
            "channels": channels,
            "row_units": divisor(ceil_div(channels, _UNIT)),
            "taps": divisor(taps),
            "block_units": divisor(block_units),
            "block_quads": divisor(block_units * unit_quads),
            "lanes": lanes,
            "out_type": ELEMENT_TYPES[problem.out_dtype],
        }

    def step(self, gradient: int, parts: int) -> Step:
        return Step(self._launcher, (pointer(parts), pointer(gradient), self._shape))


def split_counts(tiles: int, steps: int, multiprocessors: int) -> list[int]:
    """Those that fill the chip: once, in part if the sum is short, or a few times if once leaves much idle."""
    filling = max(1, multiprocessors // tiles)
    fewer = [count for count in (1, multiprocessors // 2 // tiles) if steps <= count * _MOST_STEPS_ON_PART_OF_THE_CHIP]
    is_full = _FULL * multiprocessors <= filling * tiles <= multiprocessors
    more = [] if is_full else [max(1, rounds * multiprocessors // tiles) for rounds in (2, 3)]
    return sorted({min(steps, count) for count in (*fewer, filling, *more)})

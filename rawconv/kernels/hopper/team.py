"""What the patch and halo kernels share: their tilings, their use of registers, and the transposing loader."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.arguments import ceil_div, divisor, pointer, round_up
from rawconv.kernels.family import Source
from rawconv.kernels.hopper import common
from rawconv.kernels.hopper.common import BLOCK_PIXELS, CHUNK, SLICE, WARPGROUP, Format
from rawconv.kernels.hopper.operands import Operands
from rawconv.problems.conv import ConvProblem

WARP = 32
_WORD = 4
_REGISTERS = 65536
_OTHER_REGISTERS = 32  # for addresses, counters and the stores
_LOADER_REGISTERS = {0: 40, 32: 72, 64: 128}
# Ordinary loads wait in L1, which gets what shared memory leaves. These are the sizes at which its share changes.
_SHARED_KIB_WHEN_TRANSPOSING = (131, 163, 195, 227)


def registers_for(groups: int, loaders: int, loader_registers: int) -> tuple[int, int]:
    """A thread's registers at launch, and those of a multiplying one after setmaxnreg."""
    at_launch = _REGISTERS // ((groups + loaders) * WARPGROUP) // 8 * 8
    return at_launch, (at_launch * (groups + loaders) - loaders * loader_registers) // groups // 8 * 8


def batches_for(words: int, loads: int, channels: int) -> int:
    return ceil_div(words, WARP * max(1, loads // channels))


def words_in_run(size: tuple[int, ...], length: int, spacing: int, pad: int) -> int:
    """The aligned words that `length` 16-bit pixels can touch, in a row where runs start `spacing` apart from -pad."""
    if math.prod(size) % 2:
        return ceil_div(length, 2) + 1
    starts_even = size[-1] % 2 == spacing % 2 == pad % 2 == 0
    return ceil_div(length, 2) if starts_even else length // 2 + 1


class Team(NamedTuple):
    """`ForwardRoles` in roles.cuh."""

    groups: int  # warpgroups that multiply
    loads: int  # words that a thread has in flight, where the kernel transposes its input; else 0

    @property
    def threads(self) -> int:
        return (self.groups + (2 if self.loads else 1)) * WARPGROUP

    def spare_registers(self, tile_k: int, needed: int) -> int:
        """Of a multiplying thread. Below zero, the kernel cannot be built."""
        at_launch, available = registers_for(self.groups, 2 if self.loads else 1, _LOADER_REGISTERS[self.loads])
        # ptxas holds a single wgmma to the count at launch, whatever the warpgroup claims later.
        return min(at_launch - tile_k // 2, available - needed) - _OTHER_REGISTERS

    def rows(self, problem: ConvProblem) -> list[int]:
        """The best one or two choices for the bytes of channels in a step."""
        size = problem.c * problem.itemsize
        if self.loads:
            return [row for row in common.ROWS if size % row == 0 and row <= self.loads * problem.itemsize][:2]
        return [row for row in common.ROWS if round_up(size, row) == round_up(size, SLICE)][:2]

    def shared_kibs(self, info: DeviceInfo) -> tuple[int, ...]:
        """The sizes of shared memory to try, until one gives a ring that is deep enough."""
        return _SHARED_KIB_WHEN_TRANSPOSING if self.loads else (info.max_shared // 1024,)

    def batches(self, problem: ConvProblem, row: int, words: int) -> int:
        """A warp's turns at loading that bring this many words of each of a step's channels."""
        return batches_for(words, self.loads, row // problem.itemsize)

    def operands(self, problem: ConvProblem) -> Operands:
        return Operands.planar(problem) if self.loads else Operands.channels_last(problem)


class Tiling(NamedTuple):
    """One configuration of either kernel."""

    tile_k: int
    blocks: int
    row: int
    groups: int
    loads: int = 0
    store_bytes: int = CHUNK
    columns: int = 0  # of a tile; 0 for a patch that is flat, or a halo's squares side by side
    shared_kib: int = 0
    transposed: int = 0  # a data gradient reads the forward layer's weights as they lie

    @property
    def team(self) -> Team:
        return Team(self.groups, self.loads)

    @property
    def pixels(self) -> int:
        """Of all the warpgroups."""
        return self.groups * self.blocks * BLOCK_PIXELS

    def fixed_bytes(self, header_bytes: int) -> int:
        """The shared memory before the patches. The kernels assert that it is what they expect."""
        return header_bytes + self.groups * common.staging_bytes(self.tile_k)

    def source(self, kernel: str, numbers: Format, **layout: int) -> Source:
        marks = f"_transposing{self.loads}" if self.loads else ""
        variant = f"{self.groups}x{self.blocks * BLOCK_PIXELS}x{self.tile_k}x{self.row}{marks}"
        sizes = {"TILE_K": self.tile_k, "BLOCKS": self.blocks, "ROW": self.row}
        return numbers.source(kernel, variant, **sizes, GROUPS=self.groups, LOADS=self.loads, **layout)


def teams(problem: ConvProblem) -> Iterator[Team]:
    yield from (Team(groups, 0) for groups in (2, 3, 4))
    if problem.layout == "nchw" and problem.itemsize > 1 and math.prod(problem.size) * problem.itemsize < 2**31:
        yield from (Team(2, loads) for loads in (32, 64))


def can_run(problem: ConvProblem, team: Team, row: int, shared_kib: int, info: DeviceInfo) -> bool:
    """Whether the team can load the problem's input in rows of this many bytes, in so much shared memory."""
    if team not in teams(problem) or not 0 < 1024 * shared_kib <= info.max_shared:
        return False
    return not team.loads or (problem.c * problem.itemsize % row == 0 and row <= team.loads * problem.itemsize)


def planar_input(
    address: int, images: int, channels: int, size: tuple[int, ...], itemsize: int, run_words: int, batches: int
) -> dict[str, Any]:
    """The `PlanarInput` struct."""
    plane = math.prod(size)
    return {
        "values": pointer(address),
        "images": images,
        "channels": channels,
        "plane": divisor(plane),
        "plane_words": divisor(ceil_div(plane * itemsize, _WORD)),
        "run_words": divisor(run_words),
        "batches": batches,
    }

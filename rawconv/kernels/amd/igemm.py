"""The family of hsaco/src/large/igemm.hip: channels-last convolution in large tiles, on 32 x 32 MFMA."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.kernels import arguments, sources
from rawconv.kernels.amd import tiles
from rawconv.kernels.amd.tiles import CHUNK_BYTES, LANES, TURN_CHUNKS, Tile
from rawconv.kernels.arguments import INDEX_LIMIT, ceil_div, divisor, pointer
from rawconv.kernels.family import Algorithm, Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.portable import split_sum, targets
from rawconv.kernels.portable import tiles as portable_tiles
from rawconv.kernels.portable.layouts import Pattern
from rawconv.numerics.order import ZERO, Order
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device

_PARAMETERS = "const void* x, const void* w, void* y, LargeShape shape, Epilogue epilogue"
_QUAD = 4  # output channels that are stored together
_TAP_BITS = 31
_LARGEST_SIDE = 256  # of any tile
_MOST_BLOCKS = 2**32 // (8 * LANES) - 1  # HIP counts a grid's threads in 32 bits
_FEWEST_TURNS = 8  # of a part that is worth its own block
_CHIPLET_UNITS = {"gfx942": 38, "gfx950": 32}  # compute units that share an L2
# No card has timed this family. It takes the portable kernels' cost model, for its fewer instructions a product.
_RELATIVE_COST = 0.7


class Tiling(NamedTuple):
    """One configuration."""

    tile: Tile
    splits: int = 1  # blocks that share each sum

    @property
    def config(self) -> Config:
        return {"tile": str(self.tile), "splits": self.splits}

    def blocks(self, problem: ConvProblem) -> int:
        return ceil_div(_pixels(problem), self.tile.pixels) * self.filter_tiles(problem) * problem.groups * self.splits

    def filter_tiles(self, problem: ConvProblem) -> int:
        return ceil_div(problem.k // problem.groups, self.tile.filters)


def _pixels(problem: ConvProblem) -> int:
    return problem.n * math.prod(problem.out_size)


def _chunks(problem: ConvProblem) -> int:
    return problem.depth * problem.itemsize // CHUNK_BYTES


def _turns(problem: ConvProblem) -> int:
    return ceil_div(_chunks(problem), TURN_CHUNKS)


def _image_bytes(problem: ConvProblem) -> int:
    return math.prod(problem.size) * problem.c * problem.itemsize


def _can_split(problem: ConvProblem, splits: int) -> bool:
    """No part may be empty."""
    return splits == 1 or (
        splits == split_sum.evened(_turns(problem), splits) and problem.output.size <= split_sum.MOST_OUTPUTS
    )


def _shape(problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> dict[str, Any]:
    """A `LargeShape`."""
    deep, axes = problem.as_3d(), []
    pitch, first_bit = problem.c * problem.itemsize, 1
    for axis in (2, 1, 0):
        axes.append(
            {
                "outputs": divisor(deep.out_size[axis]),
                "taps": divisor(deep.filter[axis]),
                "size": deep.size[axis],
                "stride": deep.stride[axis],
                "dilation": divisor(deep.dilation[axis]),
                "padding": deep.pad_left[axis],
                "pitch": pitch,
                "tap_pitch": pitch * deep.dilation[axis] % 2**32,
                "first_bit": first_bit,
            }
        )
        pitch, first_bit = pitch * deep.size[axis], first_bit << deep.filter[axis]
    chiplet_units = _CHIPLET_UNITS.get(targets.target_of(info), info.multiprocessors)
    return {
        "axis": axes,
        "part_pitch": split_sum.part_pitch(problem.output.size) if tiling.splits > 1 else 0,
        "images": problem.n,
        "image_bytes": _image_bytes(problem),
        "pixels": _pixels(problem),
        "filters": problem.k // problem.groups,
        "tap_chunks": divisor(problem.c // problem.groups * problem.itemsize // CHUNK_BYTES),
        "chunks": _chunks(problem),
        "part_chunks": ceil_div(_turns(problem), tiling.splits) * TURN_CHUNKS,
        "blocks": tiling.blocks(problem),
        "chiplets": divisor(max(info.multiprocessors // chiplet_units, 1)),
        "filter_tiles": divisor(tiling.filter_tiles(problem)),
        "groups": divisor(problem.groups),
        "parts": divisor(tiling.splits),
    }


class LargeTiles(Family[ConvProblem]):
    """Its configurations have a `tile` and `splits`. tf32 runs as fp32."""

    name = "amd_igemm"
    algorithm: Algorithm = "implicit_gemm"
    problem_type = ConvProblem
    takes_residual = True

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if not info.is_amd or targets.target_of(info) not in tiles.TARGETS:
            return f"it needs one of {', '.join(tiles.TARGETS)}"
        if problem.layout != "nhwc" or problem.filter_layout or problem.has_ops:
            return "it takes only channels-last tensors, with no C expressions"
        if problem.c // problem.groups * problem.itemsize % CHUNK_BYTES or problem.k // problem.groups % _QUAD:
            return f"a group's input channels must fill whole chunks of {CHUNK_BYTES} bytes, and its outputs fours"
        if sum(problem.as_3d().filter) > _TAP_BITS:
            return f"the filter's extents must add up to at most {_TAP_BITS}"
        images = min(problem.n, ceil_div(_LARGEST_SIDE, math.prod(problem.out_size)) + 1)
        if max(images * _image_bytes(problem), _LARGEST_SIDE * problem.depth * problem.itemsize) >= INDEX_LIMIT:
            return "the images and the filters under one tile must each take less than 2 GiB"
        most_blocks = max(Tiling(tile).blocks(problem) for tile in self._tiles(problem, info))
        if _pixels(problem) + _LARGEST_SIDE >= INDEX_LIMIT or most_blocks > _MOST_BLOCKS:
            return "it has more outputs than one grid takes"
        return None

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        tilings = []
        for tile in self._tiles(problem, info):
            filling = info.multiprocessors // Tiling(tile).blocks(problem)
            wanted = min(filling, _turns(problem) // _FEWEST_TURNS, split_sum.PARTS_IN_TURN)
            splits = {1, split_sum.evened(_turns(problem), wanted)}
            tilings += [Tiling(tile, count) for count in sorted(splits) if _can_split(problem, count)]
        found = [self._candidate(problem, info, tiling) for tiling in tilings]
        return sorted(found, key=lambda candidate: candidate.estimate_us)

    def configured(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Candidate | None:
        tiling = self._tiling(problem, info, config)
        return tiling and self._candidate(problem, info, tiling)

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        tiling = self._tiling(problem, device.info, config)
        if tiling is None:
            raise ProblemError(f"{self.name} cannot run {problem.label} with {dict(config)}")
        source = tiling.tile.source(problem.dtype, targets.target_of(device.info))
        prototype = sources.declarations("common/arguments.h", "large/arguments.h") + _PARAMETERS
        launcher = sources.load(device, source, prototype).launcher(tiling.blocks(problem), tiling.tile.waves * LANES)
        shape = _shape(problem, tiling, device.info)
        solved = problem if tiling.splits == 1 else split_sum.unrounded(problem)

        def bind(buffers: Buffers) -> list[Step]:
            tensors = map(pointer, (buffers.x, buffers.w, buffers.y))
            return [Step(launcher, (*tensors, shape, arguments.epilogue(solved, buffers)))]

        program = Program(source.name, bind)
        return program if tiling.splits == 1 else split_sum.added_up(problem, device, tiling.splits, program)

    def order(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Order | None:
        """An instruction takes the same piece of two neighbouring chunks."""
        splits, turn = int(config["splits"]), TURN_CHUNKS * CHUNK_BYTES // problem.itemsize
        if splits > split_sum.PARTS_IN_TURN or problem.math == "tf32":
            return None
        piece = tiles.piece_bytes(problem.dtype, targets.target_of(info)) // problem.itemsize
        depths = np.arange(_turns(problem) * turn).reshape(-1, 2, turn // TURN_CHUNKS // piece, piece)
        terms = depths.swapaxes(1, 2).reshape(-1)
        return Order(splits=splits, step=turn, terms=np.where(terms < problem.depth, terms, ZERO))

    def prebuilt(self) -> Sequence[Source]:
        pairs = itertools.product(targets.DIRECT_TYPES, tiles.TARGETS)
        return [tile.source(dtype, target) for dtype, target in pairs for tile in tiles.shipped(dtype, target)]

    def _tiles(self, problem: ConvProblem, info: DeviceInfo) -> tuple[Tile, ...]:
        return tiles.shipped(problem.dtype, targets.target_of(info))

    def _tiling(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Tiling | None:
        tile = next((tile for tile in self._tiles(problem, info) if str(tile) == config.get("tile")), None)
        splits = config.get("splits")
        if tile is None or not isinstance(splits, int) or splits < 1 or len(config) != 2:
            return None
        tiling = Tiling(tile, splits)
        return tiling if _can_split(problem, splits) and tiling.blocks(problem) <= _MOST_BLOCKS else None

    def _candidate(self, problem: ConvProblem, info: DeviceInfo, tiling: Tiling) -> Candidate:
        tile, target, loads = tiling.tile, targets.target_of(info), {"pattern": Pattern.CHUNKS}
        outputs, blocks = portable_tiles.Tile(tile.pixels, tile.filters), Tiling(tile).blocks(problem)
        whole_us = portable_tiles.estimate_us(problem, info, outputs, blocks, tiling.splits, loads, loads)
        estimate = portable_tiles.LAUNCH_US + _RELATIVE_COST * (whole_us - portable_tiles.LAUNCH_US)
        needed: tuple[Source, ...] = (tile.source(problem.dtype, target),)
        if tiling.splits > 1:
            estimate += split_sum.estimate_us(problem.output.size, tiling.splits, info)
            needed += (split_sum.source_for(target),)
        return Candidate(tiling.config, estimate, needed, CHUNK_BYTES)

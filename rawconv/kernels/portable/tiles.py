"""What the tiled kernels (ptx/src/portable/product.h) share: their tile shapes, sources and cost model."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import sources
from rawconv.kernels.arguments import ceil_div
from rawconv.kernels.family import Source
from rawconv.kernels.portable import targets
from rawconv.kernels.portable.layouts import Fields, Pattern
from rawconv.numerics.types import TYPES
from rawconv.problems.base import Problem

ROW_BYTES = 64
STAGES = 4  # on NVIDIA
_SKEW = 4  # sums between the epilogue's lines
FLOAT_MATHS = ("fp16", "bf16", "tf32", "fp32")
MATHS = (*FLOAT_MATHS, "int8")


class Tile(NamedTuple):
    """The outputs of a block: pixels by channels."""

    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


SQUARE, NARROW = Tile(128, 128), Tile(128, 64)
TILES = (SQUARE, NARROW, Tile(64, 64), Tile(128, 32))
NAMES = ", ".join(map(str, TILES))

# The cost model, in microseconds on one multiprocessor of an H100.
LAUNCH_US = 2.0
_BYTES_A_US = 2.6e6 / 132
_MULTIPLY_US = {"fp16": 0.29, "bf16": 0.29, "int8": 0.32, "tf32": 0.39, "fp32": 1.7}  # a pair of 128-row tiles
_LOAD_US = {Pattern.CHUNKS: 0.05, Pattern.ACROSS: 0.3, Pattern.WORDS: 0.25, Pattern.ELEMENTS: 0.25}  # 128 rows of words
_TURN_US = 0.07
_TURN_LATENCY_US = 0.25
_START_US = 0.6
_WRITE_US = 2.0  # a SQUARE tile


def tile_depth(math: str) -> int:
    return ROW_BYTES // TYPES[math].size


@functools.lru_cache(256)
def tile_source(kernel: str, math: str, tile: Tile, target: str, prelude: str = "") -> Source:
    if target != targets.NVIDIA and math == "tf32":
        math = "fp32"
    defines: dict[str, int | str] = {
        "RC_TYPE": TYPES[math].c,
        "RC_TF32": int(math == "tf32"),
        "RC_ROWS": tile.rows,
        "RC_COLUMNS": tile.columns,
        "RC_STAGES": STAGES,
        "RC_BLOCKS": 1 if (math, tile) == ("fp32", SQUARE) else 2,
    }
    return targets.make_source(kernel, f"{math}_{tile}", target, defines, prelude)


def shipped_sources(kernel: str, maths: Sequence[str], nvidia_tiles: Sequence[Tile]) -> list[Source]:
    """AMD gets the narrow tile, of which two blocks fit in a compute unit's 64 KB of LDS."""
    wanted = [(targets.NVIDIA, tile) for tile in nvidia_tiles] + [(target, NARROW) for target in targets.AMD]
    return list(dict.fromkeys(tile_source(kernel, math, tile, target) for target, tile in wanted for math in maths))


def dynamic_shared(tile: Tile, info: DeviceInfo) -> int:
    """The stages, or the sums that later take their place; see ptx/src/portable/writer.h. AMD's are static."""
    sums = tile.rows * tile.columns + _SKEW * max(tile)
    return max(STAGES * (tile.rows + tile.columns) * ROW_BYTES, 4 * sums) if sources.sm_number(info) else 0


def estimate_us(
    problem: Problem, info: DeviceInfo, tile: Tile, blocks: int, splits: int, x_access: Fields, w_access: Fields
) -> float:
    def load_us(access: Fields, rows: int) -> float:
        pieces = min(4 // problem.itemsize, 3) if access["pattern"] == Pattern.ELEMENTS else 1
        return _LOAD_US[Pattern(access["pattern"])] * pieces * max(rows, 64) / SQUARE.rows

    share = tile.rows * tile.columns / (SQUARE.rows * SQUARE.columns)
    turns = ceil_div(problem.depth, tile_depth(problem.math) * splits)
    turn_us = _MULTIPLY_US[problem.math] * share + load_us(x_access, tile.rows) + load_us(w_access, tile.columns)
    block_us = _START_US + turns * (_TURN_US + turn_us) + _WRITE_US * share
    busy_us = max(ceil_div(blocks * splits, info.multiprocessors) * block_us, block_us + turns * _TURN_LATENCY_US)
    return LAUNCH_US + max(busy_us, problem.min_bytes / (_BYTES_A_US * info.multiprocessors))

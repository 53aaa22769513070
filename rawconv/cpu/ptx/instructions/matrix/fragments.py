"""From the registers of a warp to matrices and back, and the product of such matrices.

One register across a warp is a tile of 8 rows: lanes 4r to 4r+3 hold row r, left to right. A fragment is a grid of
tiles, which runs down first. Matrices have the axes [block, warp, row, column].
"""

from collections.abc import Callable

import numpy as np

from rawconv.cpu.machine.values import F32, F64, S8, S32, S64, U8, U16, U32, U64, WARP, Value, common_shape, spread
from rawconv.cpu.ptx.batch import Batch
from rawconv.cpu.ptx.chips import Chip
from rawconv.cpu.ptx.floats import BFLOAT, HALF, canonical, from_exact, to_single
from rawconv.cpu.ptx.instructions.matrix import aligned_sums
from rawconv.cpu.ptx.instructions.table import Opcode, Operation
from rawconv.cpu.ptx.syntax import Unsupported
from rawconv.errors import ProblemError
from rawconv.numerics import matrix_cores, rounding
from rawconv.numerics.types import BY_PTX

TILE_ROWS = 8
LANES_A_ROW = 4

_MOST_FRAGMENTS = 24


def _nibbles(words: Value, dtype: np.dtype[np.generic]) -> Value:
    data = words.view(dtype)
    return np.stack([data << 4 >> 4, data >> 4], axis=-1).reshape(*data.shape[:-1], -1)


# For each element type: its bits, and how to turn registers into numbers.
ELEMENTS: dict[str, tuple[int, Callable[[Value], Value]]] = {
    "f16": (16, lambda words: to_single(words.view(U16), HALF)),
    "bf16": (16, lambda words: to_single(words.view(U16), BFLOAT)),
    "tf32": (32, lambda words: words.view(F32)),
    "e4m3": (8, lambda words: rounding.decode(words.view(U8), BY_PTX["e4m3"])),
    "e5m2": (8, lambda words: rounding.decode(words.view(U8), BY_PTX["e5m2"])),
    "f32": (32, lambda words: words.view(F32)),
    "f64": (64, lambda words: words.view(F64)),
    "s32": (32, lambda words: words.view(S32)),
    "s8": (8, lambda words: words.view(S8)),
    "u8": (8, lambda words: words.view(U8)),
    "s4": (4, lambda words: _nibbles(words, S8)),
    "u4": (4, lambda words: _nibbles(words, U8)),
    "b1": (1, lambda words: np.unpackbits(words.view(U8), axis=-1, bitorder="little")),
}


def element_types(opcode: Opcode) -> list[str]:
    """In the opcode's order. Those that no register has count as modifiers, and are always the factors'."""
    narrow = [modifier for modifier in opcode.modifiers if modifier in ELEMENTS]
    return [*opcode.types[:1], *narrow, *opcode.types[1:]]


def factor(batch: Batch, values: list[Value], type_name: str, rows: int, transposes: bool) -> Value:
    """A or B. Neighbouring instructions share operands, so they are kept."""
    key = (type_name, rows, transposes, *map(id, values))
    if kept := batch.fragments.get(key):
        return kept[0]
    if len(batch.fragments) > _MOST_FRAGMENTS:
        batch.fragments.clear()
    blocks, threads = common_shape(batch.threads, *values)
    word = U64 if type_name == "f64" else U32
    down = rows // TILE_ROWS
    words = np.empty((blocks, threads // WARP, down, TILE_ROWS, len(values) // down, 4), word)
    for position, value in enumerate(values):
        tile = spread(value.view(word), (blocks, threads)).reshape(blocks, -1, TILE_ROWS, 4)
        words[:, :, position % down, :, position // down] = tile
    matrix = ELEMENTS[type_name][1](words.reshape(blocks, threads // WARP, rows, -1))
    matrix = matrix.swapaxes(2, 3) if transposes else matrix
    batch.fragments[key] = (matrix, values)  # holding the values keeps their ids from being reused
    return matrix


def accumulator(values: list[Value], type_name: str, rows: int, threads: int) -> Value:
    """C. A lane holds two neighbours of each tile: in two registers, or in one if they are f16."""
    blocks, _ = common_shape(threads, *values)
    word = U64 if type_name == "f64" else U32
    words = np.empty((len(values), blocks, threads), word)
    for position, value in enumerate(values):
        words[position] = value.view(word)
    numbers = ELEMENTS[type_name][1](words)
    down, lanes = rows // TILE_ROWS, (blocks, threads // WARP, TILE_ROWS, LANES_A_ROW)
    if type_name == "f16":
        tiles = numbers.reshape(-1, down, *lanes, 2).transpose(2, 3, 1, 4, 0, 5, 6)
    else:
        tiles = numbers.reshape(-1, down, 2, *lanes).transpose(3, 4, 1, 5, 0, 6, 2)
    return tiles.reshape(blocks, threads // WARP, rows, -1)


def registers_of(sums: Value, type_name: str) -> Value:
    """The reverse of `accumulator`: [register, block, thread]."""
    blocks, warps, rows, _ = sums.shape
    tiles = sums.reshape(blocks, warps, rows // TILE_ROWS, TILE_ROWS, -1, LANES_A_ROW, 2)
    values = np.ascontiguousarray(tiles.transpose(4, 2, 6, 0, 1, 3, 5)).reshape(-1, blocks, warps * WARP)
    if type_name == "f16":
        halves = from_exact(values, HALF)
        return halves[1::2].astype(U32) << 16 | halves[::2]
    return canonical(values) if type_name == "f32" else values


def multiplier(opcode: Opcode, chip: Chip, type_a: str, type_b: str, type_d: str) -> Operation:
    """The function (A, B, C) -> D, with the chip's own way of adding."""
    if type_d == "s32":
        return lambda a, b, c: _whole_sums(opcode, a.astype(F32), b.astype(F32), c)
    try:
        names = [BY_PTX[name].name for name in (type_a, type_b, type_d)]
        unit = matrix_cores.unit(chip.target, *names, "wgmma" if opcode.name == "wgmma" else "mma")
    except (KeyError, ProblemError):
        raise Unsupported(f"{chip.target} has no product of {type_a} and {type_b} with sums in {type_d}") from None
    return lambda a, b, c: aligned_sums.multiply_add(a, b, c, unit)


def _whole_sums(opcode: Opcode, a: Value, b: Value, c: Value) -> Value:
    """One instruction's products add up to less than 2**24, so float32 is exact."""
    products = (a @ (1 - b) + (1 - a) @ b if opcode.has("xor") else a @ b).astype(S32)
    if opcode.has("satfinite"):
        return np.clip(products.astype(S64) + c, -(1 << 31), (1 << 31) - 1).astype(S32)
    return products + c

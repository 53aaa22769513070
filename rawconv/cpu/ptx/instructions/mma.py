"""Tensor-core instructions: ldmatrix, movmatrix and mma.sync.

One register across a warp is a tile of 8 rows: lanes 4r to 4r+3 hold row r, left to right. Operands are grids of tiles.
Sums are formed in float64 and truncated once, so they are close to a GPU's and not the same in the last bits.
"""

import re
from collections.abc import Callable

import numpy as np

from rawconv.cpu.machine.values import (
    F32,
    F64,
    S8,
    S32,
    S64,
    U8,
    U16,
    U32,
    U64,
    WARP,
    Value,
    both,
    common_shape,
    spread,
)
from rawconv.cpu.ptx.batch import Batch, Registers, Step, Threads
from rawconv.cpu.ptx.floats import BFLOAT, HALF, canonical, from_exact, to_single
from rawconv.cpu.ptx.instructions.moves import bind_access, space_of
from rawconv.cpu.ptx.instructions.table import WHOLE_WARP, Opcode, Semantics, instruction
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.syntax import items
from rawconv.cpu.ptx.syntax import Unsupported

TILE_ROWS = 8

_ROW_BYTES = 16
_TF32_BITS = np.uint32(0xFFFFE000)
_SINGLE_BITS = np.uint64(~((1 << 29) - 1) % (1 << 64))  # those of a float64 that a float32 has
_MOST_FRAGMENTS = 24
_SHAPES = "m8n8k4 m8n8k16 m8n8k32 m8n8k128 m16n8k4 m16n8k8 m16n8k16 m16n8k32 m16n8k64 m16n8k128 m16n8k256"


def _nibbles(words: Value, dtype: np.dtype[np.generic]) -> Value:
    data = words.view(dtype)
    return np.stack([data << 4 >> 4, data >> 4], axis=-1).reshape(*data.shape[:-1], -1)


# For each element type: its bits, and how to turn registers into numbers.
ELEMENTS: dict[str, tuple[int, Callable[[Value], Value]]] = {
    "f16": (16, lambda words: to_single(words.view(U16), HALF)),
    "bf16": (16, lambda words: to_single(words.view(U16), BFLOAT)),
    "tf32": (32, lambda words: (words & _TF32_BITS).view(F32)),
    "f32": (32, lambda words: words.view(F32)),
    "f64": (64, lambda words: words.view(F64)),
    "s32": (32, lambda words: words.view(S32)),
    "s8": (8, lambda words: words.view(S8)),
    "u8": (8, lambda words: words.view(U8)),
    "s4": (4, lambda words: _nibbles(words, S8)),
    "u4": (4, lambda words: _nibbles(words, U8)),
    "b1": (1, lambda words: np.unpackbits(words.view(U8), axis=-1, bitorder="little")),
}


def _round_sums(sums: Value, type_name: str, saturates: bool) -> Value:
    """Contiguous float64 sums as elements of the accumulator's type."""
    if type_name == "f32":
        return canonical((sums.view(U64) & _SINGLE_BITS).view(F64).astype(F32))
    if type_name == "f16":
        return from_exact(sums, HALF)
    if type_name == "s32":
        return (np.clip(sums, -(1 << 31), (1 << 31) - 1) if saturates else sums).astype(S64).astype(S32)
    return sums


def _transposed(tiles: Value) -> Value:
    """Tiles of 16-bit elements, given as [..., 32 lanes] of registers."""
    halves = tiles.view(U16).reshape(*tiles.shape[:-1], TILE_ROWS, TILE_ROWS)
    return np.ascontiguousarray(halves.swapaxes(-1, -2)).view(U32).reshape(tiles.shape)


@instruction("ldmatrix", "b16", "sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
def _load_matrices(opcode: Opcode) -> Semantics:
    count, transposes = int(opcode.choice("x1 x2 x4")[1]), opcode.has("trans")

    def bind(site: Site) -> Step:
        site.expect(2)
        targets = site.targets(site.operands[0])
        if len(targets) != count:
            raise Unsupported(f"it needs {count} registers")
        base, access = bind_access(site, space_of(opcode), site.operands[1], _ROW_BYTES, "read", False)

        def step(registers: Registers, threads: Threads) -> None:
            batch, mask = threads.batch, threads.mask
            if count < 4:  # only the first lanes give addresses
                mask = both(mask, np.arange(batch.threads)[None] % WARP < count * TILE_ROWS)
            rows = batch.memory.load(access, registers[base], mask)
            shape = common_shape(batch.threads, rows)
            tiles = spread(rows, shape).view(U32).reshape(-1, 4, WARP)[:, :count].swapaxes(0, 1).copy()
            for target, tile in zip(targets, _transposed(tiles) if transposes else tiles, strict=True):
                registers[target] = tile.reshape(shape)

        return step

    return Semantics(bind, members=WHOLE_WARP)


@instruction("movmatrix", "b16", "sync aligned m8n8 trans")
def _transpose_matrix(opcode: Opcode) -> Semantics:
    def bind(site: Site) -> Step:
        site.expect(2)
        target, read = site.target(site.operands[0]), site.reader(site.operands[1], U32)

        def step(registers: Registers, threads: Threads) -> None:
            value = read(registers)
            shape = common_shape(threads.batch.threads, value)
            registers[target] = _transposed(spread(value, shape).reshape(-1, WARP)).reshape(shape)

        return step

    return Semantics(bind, members=WHOLE_WARP)


def factor(batch: Batch, values: list[Value], type_name: str, rows: int, transposes: bool) -> Value:
    """A or B as float64 [block, warp, row, column]. Neighbouring instructions share operands, so they are kept."""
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
    matrix = (matrix.swapaxes(2, 3) if transposes else matrix).astype(F64, order="C")
    batch.fragments[key] = (matrix, values)  # holding the values keeps their ids from being reused
    return matrix


def multiply(opcode: Opcode, a: Value, b: Value) -> Value:
    return a @ (1 - b) + (1 - a) @ b if opcode.has("xor") else a @ b


def accumulate(opcode: Opcode, products: Value, values: list[Value], type_c: str, type_d: str) -> Value:
    """The registers of D, from products [block, warp, row, 8] and the registers of C."""
    warps = products.shape[1]
    blocks = max(len(products), common_shape(0, *values)[0])
    by_lane = products.reshape(len(products), warps, -1, WARP, 2).transpose(2, 4, 0, 1, 3)
    sums = np.empty((len(by_lane), 2, blocks, warps, WARP))
    sums[...] = by_lane
    sums = sums.reshape(-1, blocks, warps * WARP)
    if type_c == "f16":
        values = [to_single((value.view(U32) >> shift).astype(U16), HALF) for value in values for shift in (0, 16)]
    else:
        values = [ELEMENTS[type_c][1](value) for value in values]
    for total, value in zip(sums, values, strict=True):
        total += value
    results = _round_sums(sums, type_d, opcode.has("satfinite"))
    return results[1::2].astype(U32) << 16 | results[::2] if type_d == "f16" else results


@instruction(
    "mma",
    "f16 bf16 tf32 f32 f64 s32 s8 u8",
    f"sync aligned row col satfinite rn s4 u4 b1 and xor popc {_SHAPES}",
    type_counts=(2, 4),
)
def _multiply_matrices(opcode: Opcode) -> Semantics:
    rows, _, depth = map(int, re.findall(r"\d+", opcode.choice(_SHAPES)))
    narrow = [modifier for modifier in opcode.modifiers if modifier in ELEMENTS]
    type_d, type_a, type_b, type_c, *_ = (opcode.types[0], *narrow, *opcode.types[1:], "", "")
    layouts = [modifier for modifier in opcode.modifiers if modifier in ("row", "col")]
    if not type_c or layouts != ["row", "col"] or (rows, depth, type_a) == (8, 4, "f16"):
        raise Unsupported("the CPU device lacks this form of mma")
    word_bits = max(ELEMENTS[type_a][0], 32) * WARP
    counts = [rows // (8 if name == "f16" else 4) for name in (type_d, type_c)]
    counts[1:1] = [extent * depth * ELEMENTS[type_a][0] // word_bits for extent in (rows, TILE_ROWS)]

    def bind(site: Site) -> Step:
        if [len(items(operand)) for operand in site.operands] != counts:
            raise Unsupported(f"its operands need {counts} registers")
        targets = site.targets(site.operands[0])
        word = F64 if type_d == "f64" else U32
        slots_a, slots_b, slots_c = (site.sources(operand, word) for operand in site.operands[1:])

        def step(registers: Registers, threads: Threads) -> None:
            batch = threads.batch
            a = factor(batch, [registers[slot] for slot in slots_a], type_a, rows, False)
            b = factor(batch, [registers[slot] for slot in slots_b], type_b, TILE_ROWS, True)
            results = accumulate(opcode, multiply(opcode, a, b), [registers[slot] for slot in slots_c], type_c, type_d)
            for target, result in zip(targets, results, strict=True):
                registers[target] = result

        return step

    return Semantics(bind, members=WHOLE_WARP)

"""ldmatrix, stmatrix and movmatrix, on tiles of 8 rows of 16 bytes."""

import numpy as np

from rawconv.cpu.machine.values import (
    CELLS,
    U16,
    U32,
    WARP,
    Mask,
    Value,
    both,
    common_shape,
    spread,
)
from rawconv.cpu.ptx.batch import Registers, Step, Threads
from rawconv.cpu.ptx.instructions.matrix.fragments import (
    TILE_ROWS,
)
from rawconv.cpu.ptx.instructions.moves import bind_access, space_of
from rawconv.cpu.ptx.instructions.table import WHOLE_WARP, Opcode, Semantics, instruction
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.syntax import Unsupported

_ROW_BYTES = 16
_MODIFIERS = "sync aligned m8n8 x1 x2 x4 trans shared shared::cta"


def _addressing(threads: Threads, count: int) -> Mask:
    """Only the first lanes give the rows' addresses."""
    if count == 4:
        return threads.mask
    return np.asarray(both(threads.mask, np.arange(threads.batch.threads)[None] % WARP < count * TILE_ROWS))


def _transposed(tiles: Value) -> Value:
    """Tiles of 16-bit elements, given as [..., 32 lanes] of registers."""
    halves = tiles.view(U16).reshape(*tiles.shape[:-1], TILE_ROWS, TILE_ROWS)
    return np.ascontiguousarray(halves.swapaxes(-1, -2)).view(U32).reshape(tiles.shape)


@instruction("ldmatrix", "b16", _MODIFIERS)
def _load_matrices(opcode: Opcode) -> Semantics:
    count, transposes = int(opcode.choice("x1 x2 x4")[1]), opcode.has("trans")

    def bind(site: Site) -> Step:
        site.expect(2)
        targets = site.targets(site.operands[0])
        if len(targets) != count:
            raise Unsupported(f"it needs {count} registers")
        base, access = bind_access(site, space_of(opcode), site.operands[1], _ROW_BYTES, "read", False)
        access = access._replace(padded=True)

        def step(registers: Registers, threads: Threads) -> None:
            batch = threads.batch
            rows = batch.memory.load(access, registers[base], _addressing(threads, count))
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


@instruction("stmatrix", "b16", _MODIFIERS)
def _store_matrices(opcode: Opcode) -> Semantics:
    count, transposes = int(opcode.choice("x1 x2 x4")[1]), opcode.has("trans")

    def bind(site: Site) -> Step:
        site.expect(2)
        readers = site.readers(site.operands[1], U32)
        if len(readers) != count:
            raise Unsupported(f"it needs {count} registers")
        base, access = bind_access(site, space_of(opcode), site.operands[0], _ROW_BYTES, "write", False)

        def step(registers: Registers, threads: Threads) -> None:
            values = [read(registers) for read in readers]
            shape = common_shape(threads.batch.threads, *values)
            tiles = np.zeros((shape[0] * shape[1] // WARP, 4, WARP), U32)
            for position, value in enumerate(values):
                tiles[:, position] = spread(value, shape).reshape(-1, WARP)
            rows = (_transposed(tiles) if transposes else tiles).view(CELLS[_ROW_BYTES]).reshape(shape)
            threads.batch.memory.store(access, registers[base], rows, _addressing(threads, count))

        return step

    return Semantics(bind, writes=False, members=WHOLE_WARP)

"""mma.sync."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from rawconv.cpu.machine.values import F64, U32, WARP, DType, Value
from rawconv.cpu.ptx.batch import Batch, Registers, Step, Threads
from rawconv.cpu.ptx.instructions.matrix.fragments import (
    ELEMENTS,
    TILE_ROWS,
    accumulator,
    element_types,
    factor,
    multiplier,
    registers_of,
)
from rawconv.cpu.ptx.instructions.table import WHOLE_WARP, Opcode, Semantics, instruction
from rawconv.cpu.ptx.site import Site
from rawconv.cpu.ptx.syntax import Operand, Unsupported, items

_SHAPES = "m8n8k4 m8n8k16 m8n8k32 m8n8k128 m16n8k4 m16n8k8 m16n8k16 m16n8k32 m16n8k64 m16n8k128 m16n8k256"

Grid = list[list[Site]]  # the instructions of a row have one A, and those of a column one B


def _grids_by_shape(sites: list[Site]) -> list[list[Grid]]:
    rows: dict[Operand, list[Site]] = {}
    for site in sites:
        rows.setdefault(site.operands[1], []).append(site)
    grids: dict[frozenset[tuple[Operand, int]], Grid] = {}
    for row in rows.values():
        grid = grids.setdefault(frozenset(Counter(site.operands[2] for site in row).items()), [])
        columns = [site.operands[2] for site in (grid[0] if grid else row)]
        grid.append(sorted(row, key=lambda site: columns.index(site.operands[2])))
    shapes: dict[tuple[int, int], list[Grid]] = {}
    for grid in grids.values():
        shapes.setdefault((len(grid), len(grid[0])), []).append(grid)
    return list(shapes.values())


def _one_above_another(sites: list[Site], place: int, word: DType, down: int) -> list[int]:
    """The registers of one fragment that is made of these, each of which is `down` tiles high."""
    each = [site.sources(site.operands[place], word) for site in sites]
    return [slot for start in range(0, len(each[0]), down) for own in each for slot in own[start : start + down]]


@instruction(
    "mma",
    "f16 bf16 tf32 f32 f64 s32 s8 u8",
    f"sync aligned row col satfinite rn s4 u4 b1 e4m3 e5m2 and xor popc {_SHAPES}",
    type_counts=(2, 4),
)
def _multiply_matrices(opcode: Opcode) -> Semantics:
    rows, _, depth = map(int, re.findall(r"\d+", opcode.choice(_SHAPES)))
    type_d, type_a, type_b, type_c, *_ = (*element_types(opcode), "", "")
    layouts = [modifier for modifier in opcode.modifiers if modifier in ("row", "col")]
    if not type_c or layouts != ["row", "col"] or (rows, depth, type_a) == (8, 4, "f16"):
        raise Unsupported("the CPU device lacks this form of mma")
    word_bits = max(ELEMENTS[type_a][0], 32) * WARP
    counts = [rows // (8 if name == "f16" else 4) for name in (type_d, type_c)]
    counts[1:1] = [extent * depth * ELEMENTS[type_a][0] // word_bits for extent in (rows, TILE_ROWS)]

    def bind_grids(grids: list[Grid]) -> tuple[list[int], Callable[[Registers, Batch], Value]]:
        """Each grid is one larger product, whose fragments have the tiles of all its instructions."""
        multiply = multiplier(opcode, grids[0][0][0].layout.unit.chip, type_a, type_b, type_d)
        word = F64 if type_d == "f64" else U32
        height, width = rows * len(grids[0]), TILE_ROWS * len(grids[0][0])
        slots_a = [_one_above_another([row[0] for row in grid], 1, word, rows // TILE_ROWS) for grid in grids]
        slots_b = [_one_above_another(grid[0], 2, word, 1) for grid in grids]
        sites = [site for grid in grids for column in zip(*grid, strict=True) for site in column]
        slots_c = [slot for site in sites for slot in site.sources(site.operands[3], word)]

        def factors(registers: Registers, batch: Batch, slots: list[list[int]], name: str, is_b: bool) -> Value:
            extent = width if is_b else height
            each = [factor(batch, [registers[slot] for slot in own], name, extent, is_b) for own in slots]
            return np.stack(np.broadcast_arrays(*each), axis=2) if len(each) > 1 else each[0][:, :, None]

        def results(registers: Registers, batch: Batch) -> Value:
            a, b = factors(registers, batch, slots_a, type_a, False), factors(registers, batch, slots_b, type_b, True)
            c = accumulator([registers[slot] for slot in slots_c], type_c, height, batch.threads)
            d = multiply(a, b, c.reshape(*c.shape[:3], -1, width).swapaxes(2, 3)).swapaxes(2, 3)
            return registers_of(d.reshape(*d.shape[:3], -1), type_d)

        return [target for site in sites for target in site.targets(site.operands[0])], results

    def bind(sites: list[Site]) -> Step:
        """A product has a high fixed cost, so neighbouring ones are formed together."""
        if any([len(items(operand)) for operand in site.operands] != counts for site in sites):
            raise Unsupported(f"its operands need {counts} registers")
        parts = [bind_grids(grids) for grids in _grids_by_shape(sites)]

        def step(registers: Registers, threads: Threads) -> None:
            for targets, values in [(targets, results(registers, threads.batch)) for targets, results in parts]:
                for target, value in zip(targets, values, strict=True):
                    registers[target] = value

        return step

    return Semantics(lambda site: bind([site]), members=WHOLE_WARP, together=bind)

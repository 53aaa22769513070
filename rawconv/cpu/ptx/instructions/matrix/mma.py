"""mma.sync."""

import re

from rawconv.cpu.machine.values import (
    F64,
    U32,
    WARP,
)
from rawconv.cpu.ptx.batch import Registers, Step, Threads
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
from rawconv.cpu.ptx.syntax import Unsupported, items

_SHAPES = "m8n8k4 m8n8k16 m8n8k32 m8n8k128 m16n8k4 m16n8k8 m16n8k16 m16n8k32 m16n8k64 m16n8k128 m16n8k256"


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

    def bind(site: Site) -> Step:
        if [len(items(operand)) for operand in site.operands] != counts:
            raise Unsupported(f"its operands need {counts} registers")
        targets = site.targets(site.operands[0])
        multiply = multiplier(opcode, site.layout.unit.chip, type_a, type_b, type_d)
        word = F64 if type_d == "f64" else U32
        slots_a, slots_b, slots_c = (site.sources(operand, word) for operand in site.operands[1:])

        def step(registers: Registers, threads: Threads) -> None:
            batch = threads.batch
            a = factor(batch, [registers[slot] for slot in slots_a], type_a, rows, False)
            b = factor(batch, [registers[slot] for slot in slots_b], type_b, TILE_ROWS, True)
            c = accumulator([registers[slot] for slot in slots_c], type_c, rows, batch.threads)
            for target, result in zip(targets, registers_of(multiply(a, b, c), type_d), strict=True):
                registers[target] = result

        return step

    return Semantics(bind, members=WHOLE_WARP)

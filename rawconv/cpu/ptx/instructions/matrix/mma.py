"""mma.sync."""

import re

import numpy as np

from rawconv.cpu.machine.values import (
    F64,
    U32,
    WARP,
    Value,
)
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

    def bind(sites: list[Site]) -> Step:
        """A product has a high fixed cost, so neighbouring ones are formed together."""
        if any([len(items(operand)) for operand in site.operands] != counts for site in sites):
            raise Unsupported(f"its operands need {counts} registers")
        multiply = multiplier(opcode, sites[0].layout.unit.chip, type_a, type_b, type_d)
        word = F64 if type_d == "f64" else U32
        targets = [target for site in sites for target in site.targets(site.operands[0])]
        slots_a, slots_b, slots_c = (
            [site.sources(site.operands[place], word) for site in sites] for place in (1, 2, 3)
        )

        def factors(registers: Registers, batch: Batch, slots: list[list[int]], name: str, is_b: bool) -> Value:
            each = [
                factor(batch, [registers[slot] for slot in own], name, TILE_ROWS if is_b else rows, is_b)
                for own in slots
            ]
            return np.stack(np.broadcast_arrays(*each), axis=2)

        def step(registers: Registers, threads: Threads) -> None:
            batch = threads.batch
            a, b = factors(registers, batch, slots_a, type_a, False), factors(registers, batch, slots_b, type_b, True)
            c = accumulator([registers[slot] for own in slots_c for slot in own], type_c, rows, batch.threads)
            d = multiply(a, b, c.reshape(*c.shape[:3], -1, TILE_ROWS).swapaxes(2, 3)).swapaxes(2, 3)
            for target, result in zip(targets, registers_of(d.reshape(*d.shape[:3], -1), type_d), strict=True):
                registers[target] = result

        return step

    return Semantics(lambda site: bind([site]), members=WHOLE_WARP, together=bind)

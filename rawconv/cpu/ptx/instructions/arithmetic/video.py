"""The SIMD video instructions, on two halves or four bytes, without selectors."""

import operator

import numpy as np

from rawconv.cpu.machine.values import S32, SIGNED, U32, UNSIGNED, Value, join, split
from rawconv.cpu.ptx.instructions.table import Opcode, Operation, Semantics, instruction, pure
from rawconv.cpu.ptx.types import TYPES

_OPERATIONS: dict[str, Operation] = {
    "vadd": operator.add,
    "vsub": operator.sub,
    "vavrg": lambda a, b: a + b + (a + b >= 0) >> 1,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vmin": np.minimum,
    "vmax": np.maximum,
}


@instruction(" ".join(f"{name}2 {name}4" for name in _OPERATIONS), "u32 s32", "sat add", type_counts=(3,))
def _on_parts(opcode: Opcode) -> Semantics:
    size, function = 4 // int(opcode.name[-1]), _OPERATIONS[opcode.name[:-1]]
    result, type_a, type_b = ((SIGNED if TYPES[name] is S32 else UNSIGNED)[size] for name in opcode.types)
    limits = np.iinfo(result)

    def operation(a: Value, b: Value, total: Value) -> Value:
        pairs = zip(split(a, type_a), split(b, type_b), strict=True)
        parts = [function(x.astype(S32), y.astype(S32)) for x, y in pairs]
        if opcode.has("add"):
            return sum(parts, total)
        return join(
            [(np.clip(part, limits.min, limits.max) if opcode.has("sat") else part).astype(result) for part in parts]
        )

    return pure(operation, U32, U32, S32)

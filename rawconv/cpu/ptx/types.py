"""PTX's types, and the dtype that holds each."""

from rawconv.cpu.machine.values import CELLS, F32, F64, PRED, SIGNED, U16, U32, U64, UNSIGNED, DType

# The narrow float types are held as their bits.
TYPES: dict[str, DType] = {
    "pred": PRED,
    **{f"{kind}{8 * size}": dtype for size, dtype in UNSIGNED.items() for kind in "bu"},
    **{f"s{8 * size}": dtype for size, dtype in SIGNED.items()},
    **{"f16": U16, "bf16": U16, "f16x2": U32, "bf16x2": U32, "tf32": U32, "f32": F32, "f64": F64},
    **{"e4m3x2": U16, "e5m2x2": U16, "s16x2": U32, "u16x2": U32, "f32x2": U64, "b128": CELLS[16]},
}

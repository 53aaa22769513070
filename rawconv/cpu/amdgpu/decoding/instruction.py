"""A decoded instruction."""

from dataclasses import dataclass
from typing import NamedTuple

# Scalar registers, as gfx9 numbers them. RDNA swaps M0 and NULL, and the decoder swaps them back.
VCC, TTMP, M0, NULL, EXEC = 106, 108, 124, 125, 126
LDS_DIRECT = 254  # as a source
FIRST_ACCUMULATOR = 256  # where the accumulators follow the vector registers

INLINE_INTEGERS = {128 + n: n for n in range(65)} | {192 + n: -n for n in range(1, 17)}
INLINE_FLOATS = dict(enumerate((0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -4.0, 0.15915494309189532), 240))
SPECIAL_SOURCES = {
    **{235: "src_shared_base", 236: "src_shared_limit", 237: "src_private_base", 238: "src_private_limit"},
    **{251: "src_vccz", 252: "src_execz", 253: "src_scc", LDS_DIRECT: "src_lds_direct"},
}
_NAMED = {
    **{(VCC, 1): "vcc_lo", (VCC + 1, 1): "vcc_hi", (VCC, 2): "vcc", (M0, 1): "m0"},
    **{(EXEC, 1): "exec_lo", (EXEC + 1, 1): "exec_hi", (EXEC, 2): "exec"},
}


class Unsupported(Exception):
    """The emulator lacks an instruction, an operand or a modifier. That is not the kernel's fault."""


class Part(NamedTuple):
    """Some bits of a register."""

    shift: int
    width: int


WHOLE, LOW_HALF, HIGH_HALF = Part(0, 32), Part(0, 16), Part(16, 16)


class Operand(NamedTuple):
    field: str  # where the encoding has it: "vdst", "src0", "vaddr"
    file: str  # "v", "a" or "s" for registers; else "inline" or "literal"
    number: int  # of the first register; an inline constant's code; a literal's bits
    count: int = 1  # type: ignore[assignment]
    part: Part = WHOLE
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False

    @property
    def is_vector(self) -> bool:
        return self.file in ("v", "a")

    @property
    def row(self) -> int:
        """The first register's place in its file."""
        return self.number + FIRST_ACCUMULATOR if self.file == "a" else self.number

    def __str__(self) -> str:
        text = f"|{self.name}|" if self.absolute else self.name
        return f"-{text}" if self.negated else text

    @property
    def name(self) -> str:
        file, first = self.file, self.number
        if file == "literal":
            return hex(first)
        if file == "inline":
            return str(INLINE_INTEGERS.get(first, INLINE_FLOATS.get(first, SPECIAL_SOURCES.get(first, f"<{first}>"))))
        if file == "s" and first == NULL:
            return "null"
        if file == "s" and (first, self.count) in _NAMED:
            return _NAMED[first, self.count]
        if file == "s" and TTMP <= first < M0:
            file, first = "ttmp", first - TTMP
        return f"{file}{first}" if self.count == 1 else f"{file}[{first}:{first + self.count - 1}]"


def asks_for_old_value(modifiers: dict[str, int]) -> bool:
    return bool(modifiers.get("glc") or modifiers.get("th", 0) & 1)


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str  # as LLVM spells it, without the encoding's suffix
    encoding: str
    size: int  # in bytes
    operands: tuple[Operand, ...]  # in the assembler's order
    modifiers: dict[str, int]  # the other fields that are not zero
    is_sdwa: bool = False
    partner: "Instruction | None" = None  # the second half of a dual instruction

    def get(self, field: str) -> Operand | None:
        return next((operand for operand in self.operands if operand.field == field), None)

    def __getitem__(self, field: str) -> Operand:
        if (operand := self.get(field)) is None:
            raise Unsupported(f"it has no {field}")
        return operand

    @property
    def immediate(self) -> int:
        """The signed 16 bits of a SOPK or SOPP instruction."""
        return (self.modifiers.get("simm16", 0) ^ 0x8000) - 0x8000

    @property
    def returns(self) -> bool:
        """Whether an atomic outside the LDS gives the old value."""
        return asks_for_old_value(self.modifiers)

    def __str__(self) -> str:
        operands = ", ".join(map(str, self.operands))
        modifiers = (f"{name}:{value}" for name, value in self.modifiers.items())
        text = " ".join(filter(None, (self.name, operands, *modifiers)))
        return f"{text} :: {self.partner}" if self.partner else text

"""How the bytes of a load or a store lie in registers."""

import re
from typing import NamedTuple

import numpy as np

from rawconv.cpu.amdgpu.decoding.instruction import HIGH_HALF, LOW_HALF, WHOLE, Operand, Part
from rawconv.cpu.amdgpu.instructions.operands import writer
from rawconv.cpu.amdgpu.mode import SRAM_ECC
from rawconv.cpu.amdgpu.waves import Waves
from rawconv.cpu.machine.values import U32, Value

_GFX9_NAMES = {"ubyte": "u8", "sbyte": "i8", "byte": "b8", "ushort": "u16", "sshort": "i16", "short": "b16"}


class Format(NamedTuple):
    size: int
    signed: bool = False
    part: Part = WHOLE  # the half of the register that a d16 instruction uses
    other_half: str = "keep"  # or "clear"

    def words(self, data: Value) -> Value:
        """[wave, lane, word], with a short value extended."""
        if self.size < 4:
            return data.view(f"{'i' if self.signed else 'u'}{self.size}").astype(U32)
        return data.view(U32)

    def to_registers(self, waves: Waves, operand: Operand, data: Value) -> None:
        words = self.words(data)
        if self.part == WHOLE:
            waves.write_vector(slice(operand.row, operand.row + words.shape[2]), words.transpose(2, 0, 1))
        else:
            writer(operand._replace(part=self.part), "b32", self.other_half)(waves, words[..., 0])

    def from_registers(self, waves: Waves, operand: Operand) -> Value:
        words = waves.vector[operand.row : operand.row + -(-self.size // 4)]
        start = self.part.shift // 8
        return np.ascontiguousarray(words.transpose(1, 2, 0)).view(np.uint8)[..., start : start + self.size]


def parse(suffix: str, mode: int) -> Format | None:
    """Of "dwordx2", "short_d16_hi", "d16_hi_b16" and the like. With ECC, registers are only written whole."""
    words = suffix.split("_")
    part = WHOLE if "d16" not in words else HIGH_HALF if "hi" in words else LOW_HALF
    name = "_".join(word for word in words if word not in ("d16", "hi"))
    if match := re.fullmatch(r"dword(?:x(\d+))?", name):
        return Format(4 * int(match[1] or 1))
    if match := re.fullmatch(r"([bui])(\d+)", _GFX9_NAMES.get(name, name)):
        return Format(int(match[2]) // 8, match[1] == "i", part, "clear" if mode & SRAM_ECC else "keep")
    return None

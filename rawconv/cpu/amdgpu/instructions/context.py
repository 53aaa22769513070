"""An instruction while its step is built."""

from collections.abc import Callable

from rawconv.cpu.amdgpu.chips import Chip
from rawconv.cpu.amdgpu.decoding.instruction import Instruction, Operand
from rawconv.cpu.amdgpu.decoding.registers import operands_at_width
from rawconv.cpu.amdgpu.waves import Step


class Context:
    """A builder takes the modifiers that it understands. Any that are left make the instruction unsupported."""

    def __init__(self, instruction: Instruction, chip: Chip, mode: int, width: int) -> None:
        self.instruction, self.chip, self.mode, self.width = instruction, chip, mode, width
        self.name = instruction.name
        self.operands = operands_at_width(instruction, chip, width)
        self.modifiers = dict(instruction.modifiers)

    def take(self, modifier: str) -> int:
        return self.modifiers.pop(modifier, 0)

    def get(self, field: str) -> Operand | None:
        return next((operand for operand in self.operands if operand.field == field), None)

    def __getitem__(self, field: str) -> Operand:
        return self.get(field) or self.instruction[field]


Builder = Callable[[Context], Step | None]  # None for an instruction of another family

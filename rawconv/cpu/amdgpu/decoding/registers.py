"""Which registers an instruction names."""

from rawconv.cpu.amdgpu.chips import Chip
from rawconv.cpu.amdgpu.decoding.instruction import NULL, Instruction, Operand


def operands_at_width(instruction: Instruction, chip: Chip, width: int) -> list[Operand]:
    """RDNA's tables are for 32 lanes. With 64, a matrix that is spread over the lanes takes half the registers."""
    if width == chip.wave_size or not instruction.name.startswith(("v_wmma", "v_swmmac")):
        return list(instruction.operands)
    spread = ("vdst", "src2") if chip.generation == 11 else ("vdst", "src0", "src1", "src2")
    return [each._replace(count=-(-each.count // 2)) if each.field in spread else each for each in instruction.operands]


def registers(instruction: Instruction, chip: Chip, width: int) -> list[Operand]:
    operands = operands_at_width(instruction, chip, width)
    operands += instruction.partner.operands if instruction.partner else ()
    return [each for each in operands if each.is_vector or (each.file == "s" and each.number != NULL)]

"""From a line of disassembly to a step: a function that does to Waves what the instruction does."""

import functools

from tests.amd.isa import lanes, matrix, scalar, transfers, vector
from tests.amd.isa.errors import UnknownInstruction
from tests.amd.isa.listing import Instruction

_DECODERS = (*vector.DECODERS, *scalar.DECODERS, *transfers.DECODERS, *matrix.DECODERS, *lanes.DECODERS)


@functools.cache
def decode(text, rdna):
    """None for an instruction that has no effect here."""
    if scalar.NO_EFFECT.match(text):
        return None
    try:
        if " :: " in text:
            return vector.dual_step(*(Instruction.parse(half, rdna) for half in text.split(" :: ")))
        instruction = Instruction.parse(text, rdna)
        step = next(filter(None, (decoder(instruction) for decoder in _DECODERS)), None)
        if step is None:
            raise UnknownInstruction("no decoder has it")
        if instruction.modifiers:
            raise UnknownInstruction(f"modifier {', '.join(instruction.modifiers)}")
    except UnknownInstruction as error:
        raise UnknownInstruction(f"unknown instruction `{text}`: {error}") from None
    return step

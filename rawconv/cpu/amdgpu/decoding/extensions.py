"""A vector instruction's extra word: SDWA, which picks parts of registers, or DPP, which picks lanes."""

from rawconv.cpu.amdgpu.decoding.encodings import Field, bit
from rawconv.cpu.amdgpu.decoding.instruction import HIGH_HALF, LOW_HALF, WHOLE, Operand, Part

# What stands in src0 to announce one.
SDWA, DPP, DPP8, DPP8_FETCHING_INACTIVE = 249, 250, 233, 234

SRC0 = Field(7, 0)
SDWA_IS_SCALAR = {"src0": bit(23), "src1": bit(31)}
SDWA_MASK_REGISTER, SDWA_HAS_MASK_REGISTER = Field(14, 8), bit(15)  # of a comparison

_PARTS = (*(Part(shift, 8) for shift in (0, 8, 16, 24)), LOW_HALF, HIGH_HALF, WHOLE, WHOLE)
_SDWA_RESULT = {"dst_unused": Field(12, 11), "clamp": bit(13), "omod": Field(15, 14)}
_SDWA_PART = {"vdst": Field(10, 8), "src0": Field(18, 16), "src1": Field(26, 24)}
_SDWA_SIGNS = {"src0": Field(21, 19), "src1": Field(29, 27)}
_DPP = {
    **{"dpp_ctrl": Field(16, 8), "fi": bit(18), "bound_ctrl": bit(19)},
    **{"bank_mask": Field(27, 24), "row_mask": Field(31, 28)},
}
_DPP_SIGNS = {"src0": Field(21, 20), "src1": Field(23, 22)}
_DPP8_LANES = Field(31, 8)


def modifiers(kind: int, word: int, is_comparison: bool) -> dict[str, int]:
    if kind == SDWA:
        return {} if is_comparison else {name: place.of(word) for name, place in _SDWA_RESULT.items()}
    if kind == DPP:
        return {"dpp": 1} | {name: place.of(word) for name, place in _DPP.items()}
    return {"dpp8": 1, "lanes": _DPP8_LANES.of(word), "fi": kind == DPP8_FETCHING_INACTIVE}


def modified(operand: Operand, kind: int, word: int) -> Operand:
    if kind == SDWA and operand.field in _SDWA_PART:
        operand = operand._replace(part=_PARTS[_SDWA_PART[operand.field].of(word)])
    if kind == SDWA and operand.field in _SDWA_SIGNS:
        signs = _SDWA_SIGNS[operand.field].of(word)
        return operand._replace(sign_extended=bool(signs & 1), negated=bool(signs & 2), absolute=bool(signs & 4))
    if kind == DPP and operand.field in _DPP_SIGNS and (signs := _DPP_SIGNS[operand.field].of(word)):
        return operand._replace(negated=bool(signs & 1), absolute=bool(signs & 2))
    return operand

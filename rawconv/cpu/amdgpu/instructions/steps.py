"""From an instruction to its step, with what can be laid over any vector instruction: DPP and register indexing."""

import dataclasses
import functools
import re

import numpy as np

from rawconv.cpu.amdgpu import mode as modes
from rawconv.cpu.amdgpu.chips import Chip
from rawconv.cpu.amdgpu.decoding.instruction import FIRST_ACCUMULATOR, LDS_DIRECT, M0, WHOLE, Instruction, Unsupported
from rawconv.cpu.amdgpu.instructions import lanes, scalar, small_floats, state, vector
from rawconv.cpu.amdgpu.instructions.context import Builder, Context
from rawconv.cpu.amdgpu.instructions.matrix import mfma, wmma
from rawconv.cpu.amdgpu.instructions.memory import lds, scalar_memory, updates, vector_memory
from rawconv.cpu.amdgpu.waves import SPARE, Step, Waves
from rawconv.cpu.machine.values import Value

_VECTOR = (*vector.BUILDERS, *lanes.BUILDERS, mfma.build, wmma.build, *small_floats.BUILDERS)
_BUILDERS: dict[str, tuple[Builder, ...]] = {  # by the first word of the name
    "s": (*scalar.BUILDERS, *scalar_memory.BUILDERS, *state.BUILDERS),
    "v": _VECTOR,
    "ds": (*lds.BUILDERS, *updates.BUILDERS, *lanes.BUILDERS),
    **dict.fromkeys(("flat", "global", "scratch", "buffer"), (*vector_memory.BUILDERS, *updates.BUILDERS)),
}
_FILES: dict[tuple[str, ...], dict[str, bool]] = {  # whether a field must be a vector register, or must not
    ("v_swap", "v_permlane16_swap", "v_permlane32_swap"): {"src0": True},
    ("v_mfma", "v_wmma"): {"src0": True, "src1": True},
    ("v_smfmac", "v_swmmac"): {"src0": True, "src1": True, "src2": True},
    ("v_readlane",): {"src1": False},
    ("v_s_",): {"src0": False},
}
_INDEXED_BITS = {"src0": 1 << 12, "src1": 1 << 13, "src2": 1 << 14, "vdst": 1 << 15}  # of M0
_REMEMBERED = 1 << 17


def _check_files(context: Context) -> None:
    """An encoding can name registers that its instruction cannot take."""
    files = next((files for start, files in _FILES.items() if context.name.startswith(start)), {})
    for operand in context.operands:
        if files.get(operand.field, operand.is_vector) != operand.is_vector:
            raise Unsupported(f"operand {operand}")
        if operand.field in ("vdst", "sdst", "vcc") and operand.file in ("inline", "literal"):
            raise Unsupported(f"{operand} as a destination")
        if operand.file == "s" and operand.field == "vdst" and operand.part != WHOLE:
            raise Unsupported(f"a part of {operand}")


def _plain(context: Context) -> Step:
    _check_files(context)
    builders = _BUILDERS.get(context.name.partition("_")[0], ())
    step = next(filter(None, (build(context) for build in builders)), None)
    if step is None:
        raise Unsupported("")
    if context.modifiers:
        raise Unsupported(f"its {', '.join(context.modifiers)}")
    return step


def _dpp_pattern(context: Context) -> tuple[Value, Value, Value, bool]:
    """The lane that each reads, whether there is one, which lanes may be written, and whether a missing one gives 0."""
    lane = np.arange(context.width)
    if context.take("dpp8"):
        everywhere = np.ones(context.width, bool)
        return lane & ~7 | context.take("lanes") >> 3 * (lane & 7) & 7, everywhere, everywhere, True
    context.take("dpp")
    sources, exists = lanes.dpp_sources(context.take("dpp_ctrl"), context.width)
    written = context.take("row_mask") >> lane // 16 & context.take("bank_mask") >> lane // 4 % 4 & 1
    return sources, exists, written.astype(bool), bool(context.take("bound_ctrl"))


def _with_dpp(context: Context) -> Step:
    """The first source comes from other lanes, by way of a spare register."""
    sources, exists, written, gives_zero = _dpp_pattern(context)
    fetches_inactive, source = context.take("fi"), context["src0"]
    context.operands[context.operands.index(source)] = source._replace(file="v", number=SPARE)
    inner = _plain(context)
    rows, spare = slice(source.row, source.row + source.count), slice(SPARE, SPARE + source.count)

    def step(waves: Waves) -> None:
        valid = exists if fetches_inactive or waves.all_lanes else exists & waves.lanes[:, sources]
        waves.vector[spare] = waves.vector[rows].take(sources, axis=2) * valid
        waves.enable(waves.lanes & (written if gives_zero else written & valid))
        inner(waves)
        waves.follow_exec()

    return step


def _with_lds_source(context: Context) -> Step:
    """The first source comes from the LDS, by way of a spare register."""
    source = context["src0"]
    if context.chip.cdna != 1 or source.count > 1:
        raise Unsupported(f"operand {source}")
    context.operands[context.operands.index(source)] = source._replace(file="v", number=SPARE)
    inner = _plain(context)

    def step(waves: Waves) -> None:
        waves.vector[SPARE] = lds.direct(waves)
        inner(waves)

    return step


def _indexed(context: Context, moved: str | None) -> Step:
    """M0 is added to the numbers of some vector registers: `moved` names them for v_movrel, and else M0 does."""
    instruction, mode = context.instruction, context.mode & ~modes.INDEXING
    if moved:
        instruction = dataclasses.replace(instruction, name="v_mov_b32")

    @functools.lru_cache(maxsize=FIRST_ACCUMULATOR)
    def shifted(m0: int) -> Step | None:
        if moved:
            fields, offset = [{"s": "src0", "d": "vdst"}[letter] for letter in moved], m0
        else:
            fields, offset = [field for field, bit in _INDEXED_BITS.items() if m0 & bit], m0 & 0xFF
        operands = [
            each._replace(number=each.number + offset) if each.is_vector and each.field in fields else each
            for each in instruction.operands
        ]
        if any(each.is_vector and each.number >= FIRST_ACCUMULATOR for each in operands):
            return None
        return build(dataclasses.replace(instruction, operands=tuple(operands)), context.chip, mode, context.width)

    def step(waves: Waves) -> None:
        for m0 in waves.grouped_by(waves.scalar[M0]):
            if (inner := shifted(m0)) is None:
                raise waves.fault(f"M0 is {m0:#x}, which leads past the last vector register")
            inner(waves)

    shifted(0)  # so that what is unsupported shows before the launch
    return step


@functools.lru_cache(maxsize=_REMEMBERED)
def build(instruction: Instruction, chip: Chip, mode: int, width: int) -> Step | None:
    """None for an instruction that has no effect here. Raises Unsupported."""
    context = Context(instruction, chip, mode, width)
    if state.has_no_effect(context) or (mode & modes.SKIP_VECTOR and not instruction.name.startswith("s_")):
        return None
    if relative := re.fullmatch(r"v_movrel(s|d|sd)_b32", instruction.name):
        return _indexed(context, relative[1])
    if mode & modes.INDEXING and instruction.name.startswith("v_"):
        return _indexed(context, None)
    source = context.get("src0")
    if source and (source.file, source.number) == ("inline", LDS_DIRECT) and instruction.name.startswith("v_"):
        return _with_lds_source(context)
    return _with_dpp(context) if context.modifiers.keys() & {"dpp", "dpp8"} else _plain(context)

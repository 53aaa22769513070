"""Which rule each chip's matrix cores follow.

NVIDIA's are as Khattak and Mikaitis describe them in "Accurate Models of NVIDIA Tensor Cores". AMD's come from the same
authors' models and from Microsoft's MMA-Sim, and have never been checked against a card.
"""

import functools
import re
from dataclasses import dataclass
from typing import Literal

from rawconv.errors import ProblemError
from rawconv.numerics.types import FLOATS, NumberType

Rule = Literal["aligned", "through_fp16", "late_accumulator", "pairwise", "exact", "fma", "assumed"]
Evidence = Literal["recorded", "published", "assumed"]


@dataclass(frozen=True)
class Unit:
    """One kind of instruction on one chip."""

    rule: Rule
    a: NumberType
    b: NumberType
    sums: NumberType
    block: int  # products added at once
    bits: int = 0  # fractional bits that a term keeps when it is aligned to the largest
    lowest: int = -133  # terms are never aligned to an exponent below this
    kept: int = 23  # fractional bits of an fp32 result
    evidence: Evidence = "published"  # "recorded" if the rule has given a real card's outputs


_NVIDIA_FP8 = ("e4m3", "e5m2")
_NVIDIA_NARROW = (*_NVIDIA_FP8, "e2m3", "e3m2", "e2m1")
_AMD_FP8 = ("e4m3fnuz", "e5m2fnuz")
# From which SM number on: 16-bit products added at once, and the fractional bits that they keep.
_GENERATIONS = ((90, 16, 25), (75, 8, 24), (70, 4, 23))
_RECORDED = (70, 80, 86, 89, 90, 100)
# The depth of an instruction in 16-bit elements, on the chips whose sums nobody has published.
_ASSUMED_DEPTHS = {"gfx950": 32, "gfx11": 16, "gfx12": 16}


@functools.lru_cache(maxsize=256)
def unit(
    hardware: str, a_type: str, b_type: str | None = None, sums: str = "fp32", instruction: str | None = None
) -> Unit:
    """The unit of a chip such as "sm_90" or "gfx942" for those types. fp32 and fp64 are a chain of multiply-adds.

    `instruction` matters only for fp8 on sm_90 and sm_100, where "mma" goes through the fp16 unit. The default is
    what fast kernels use there: wgmma or tcgen05.
    """
    names = (a_type, b_type or a_type, sums)
    if unknown := [name for name in names if name not in FLOATS]:
        raise ProblemError(f"matrix cores are modelled for float types, and {unknown[0]} is not one")
    a, b, total = (FLOATS[name] for name in names)
    nvidia = re.fullmatch(r"sm_(\d{2,3})[af]?", hardware)
    amd = re.fullmatch(r"(gfx[0-9a-f]{3,4}|gfx1[12](?:-\d)?-generic)(:.*)?", hardware)
    if not nvidia and not amd:
        raise ProblemError(f"hardware must name a chip, such as sm_90 or gfx942; got {hardware!r}")
    found = None
    if a is b is total and a.name in ("fp32", "fp64"):
        found = scalar_unit(a.name, sums)
    elif a is b or max(a.bits, b.bits) <= 8:
        found = _nvidia(int(nvidia[1]), a, b, total, instruction) if nvidia else _amd(hardware, a, b, total)
    if found is None:
        operands = a.name if a is b else f"{a.name} times {b.name}"
        raise ProblemError(f"{hardware} has no matrix instruction for {operands} with sums in {sums}")
    return found


def scalar_unit(operands: str, sums: str = "fp32") -> Unit:
    """One fused multiply-add after another, as on any chip's ordinary cores."""
    return Unit("fma", FLOATS[operands], FLOATS[operands], FLOATS[sums], 1, evidence="recorded")


def _nvidia(number: int, a: NumberType, b: NumberType, sums: NumberType, instruction: str | None) -> Unit | None:
    if number < 70 or sums.name not in (("fp32",) if a.name in ("bf16", "tf32") else ("fp32", "fp16")):
        return None
    evidence: Evidence = "recorded" if number in _RECORDED else "published"
    _, block, bits = next(row for row in _GENERATIONS if number >= row[0])
    if a.name == "fp16" or (a.name in ("bf16", "tf32") and number >= 80):
        if a.name == "tf32":
            block, evidence = block // 2, evidence if number < 100 else "published"
        return Unit("aligned", a, b, sums, block, bits, _lowest(bits, sums), evidence=evidence)
    is_fp8 = a.name in _NVIDIA_FP8 and b.name in _NVIDIA_FP8
    if is_fp8 and instruction == "mma" and 90 <= number < 110:
        return Unit("through_fp16", a, b, sums, 32, bits, _lowest(bits, sums), evidence=evidence)
    if number >= 100 and a.name in _NVIDIA_NARROW and b.name in _NVIDIA_NARROW:
        return Unit("aligned", a, b, sums, 32, bits, _lowest(bits, sums))
    if number < 89 or not is_fp8:
        return None
    return Unit("aligned", a, b, sums, 2 * block, 13, _lowest(bits, sums), kept=13, evidence=evidence)


def _lowest(bits: int, sums: NumberType) -> int:
    return (-108 if sums.name == "fp32" else 4) - bits


def _amd(chip: str, a: NumberType, b: NumberType, sums: NumberType) -> Unit | None:
    for prefix, depth in _ASSUMED_DEPTHS.items():
        if chip.startswith(prefix):
            narrow = {"gfx950": _NVIDIA_NARROW, "gfx12": _NVIDIA_FP8}.get(prefix, ())
            halves = a.bits == 16 and (sums.name == "fp32" or (sums is a and prefix != "gfx950"))
            if halves or (a.name in narrow and b.name in narrow and sums.name == "fp32"):
                return Unit("assumed", a, b, sums, depth, evidence="assumed")
    if sums.name != "fp32":
        return None
    if chip.startswith("gfx908") and a.bits == 16:
        return Unit("exact", a, b, sums, 4 if a.name == "fp16" else 2)
    if chip.startswith("gfx90a") and a.bits == 16:
        return Unit("pairwise", a, b, sums, 4)
    if chip.startswith("gfx94") and (a.bits == 16 or a.name == "tf32" or {a.name, b.name} <= set(_AMD_FP8)):
        return Unit("late_accumulator", a, b, sums, 128 // a.bits, 24, lowest=-300)
    return None

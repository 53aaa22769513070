"""The rules, against what an H100 gave and against sums worked out in exact fractions."""

import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import rawconv as rc
from rawconv.numerics.matrix_cores import multiply_add, scalar_unit, unit
from rawconv.numerics.rounding import decode, round_number, rounded
from rawconv.numerics.types import FLOATS

RECORDED = Path(__file__).parent / "recorded"
INSTRUCTIONS = {"f16": ("fp16", "fp32"), "h16": ("fp16", "fp16")}
INSTRUCTIONS |= {name: (name, "fp32") for name in ("bf16", "tf32", "e4m3", "e5m2")}


def same_bits(got, wanted):
    return (got.view("u4") == wanted.view("u4")) | (np.isnan(got) & np.isnan(wanted))


def values(words, name):
    return decode(words.view(f"u{FLOATS[name].size}"), FLOATS[name])


def random(shape, name, seed, spread=4):
    rng = np.random.default_rng(seed)
    return rounded(rng.standard_normal(shape) * 2.0 ** rng.integers(-spread, spread, shape), FLOATS[name])


@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
@pytest.mark.parametrize("tag", INSTRUCTIONS)
def test_instructions_recorded_on_an_h100(instruction, tag):
    """Two products each of ordinary, cancelling, widely spread, tiny and huge numbers, zeros, and arbitrary bits."""
    (operands, sums), file = INSTRUCTIONS[tag], np.load(RECORDED / "h100_instructions.npz")
    a, b = values(file[f"{tag}_a"], operands), values(file[f"{tag}_b"], operands).swapaxes(1, 2)
    c, wanted = values(file[f"{tag}_c"], sums), values(file[f"{instruction}_{tag}"], sums)
    chosen = unit("sm_90", operands, sums=sums, instruction=instruction)
    assert same_bits(multiply_add(a, b, c, chosen), wanted).all()
    for one in range(len(a)):  # alone, the ordinary ones take the path through float32
        assert same_bits(multiply_add(a[one], b[one], c[one], chosen), wanted[one]).all()
    if operands in ("fp16", "bf16", "tf32"):
        assert not same_bits(multiply_add(a, b, c, unit("sm_80", operands, sums=sums)), wanted).all()


@pytest.mark.parametrize(("chip", "ones", "lost"), [("sm_70", 3, 24), ("sm_80", 7, 25), ("sm_90", 15, 26)])
def test_each_generation_loses_terms_below_its_last_bit(chip, ones, lost):
    def total(exponent):
        a = np.array([[1.0, -1.0] + [2.0**-12] * (ones - 1)])
        b = np.array([[1.0, 1.0] + [2.0 ** (12 - exponent)] * (ones - 1)]).T
        return multiply_add(a, b, None, unit(chip, "fp16")).item()

    assert (total(lost), total(lost - 1)) == (0, (ones - 1) * 2.0 ** (1 - lost))


def single(number):
    return Fraction(round_number(number, FLOATS["fp32"]))


def cdna3(a, b, c):
    def exponent(value):
        return max(math.frexp(value)[1] - 1, -14) if value else -999

    top = max(exponent(x) + exponent(y) for x, y in zip(a, b, strict=True))
    step = Fraction(2) ** (top - 24)
    total = sum(math.trunc(x * y / step) for x, y in zip(a, b, strict=True)) * step
    step = Fraction(2) ** (max(top, math.frexp(c)[1] - 1) - 24)
    return single(total // (step / 128) * step / 128 + c // step * step)


BY_FRACTIONS = {
    "gfx908": lambda a, b, c: single(c + a @ b),
    "gfx90a": lambda a, b, c: single(c + single(single(a[:2] @ b[:2]) + single(a[2:] @ b[2:]))),
    "gfx942": cdna3,
}


@pytest.mark.parametrize("chip", BY_FRACTIONS)
def test_amd_rules_in_exact_fractions(chip):
    chosen, exact = unit(chip, "fp16"), np.frompyfunc(Fraction, 1, 1)
    a, b, c = random((12, chosen.block), "fp16", 0), random((chosen.block, 9), "fp16", 1), random((12, 9), "fp32", 2)
    wanted = [[BY_FRACTIONS[chip](exact(a[i]), exact(b[:, j]), Fraction(c[i, j])) for j in range(9)] for i in range(12)]
    assert multiply_add(a, b, c, chosen).tolist() == wanted
    assert chosen.evidence == "published"


def test_cdna2_flushes_subnormal_operands():
    tiny = np.full((1, 1), 2.0**-20)
    assert [multiply_add(tiny, tiny, None, unit(chip, "fp16")).item() for chip in ("gfx90a", "gfx942")] == [0, 2.0**-40]


@pytest.mark.parametrize(("operands", "sums"), [("fp16", "fp16"), ("bf16", "fp32"), ("fp32", "fp32"), ("fp64", "fp64")])
def test_a_chain_of_multiply_adds(operands, sums):
    a, b = random((40, 6), operands, 3, spread=2), random((6, 1), operands, 4, spread=2)
    for row, got in zip(a, multiply_add(a, b, None, scalar_unit(operands, sums)), strict=True):
        total = 0.0
        for x, y in zip(row, b[:, 0], strict=True):
            total = round_number(Fraction(x) * Fraction(y) + Fraction(total), FLOATS[sums])
        assert got.item() == total


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_shapes_do_not_change_the_bits(chip):
    a, b, c = random((3, 1, 70, 37), "bf16", 5), random((2, 37, 130), "bf16", 6), random((130,), "fp32", 7)
    whole = multiply_add(a, b, c, unit(chip, "bf16"))
    assert np.abs(whole - (a @ b + c)).max() < 1e-3
    assert np.array_equal(whole[2, 1, :, 5:6], multiply_add(a[2, 0], b[1, :, 5:6], c[5], unit(chip, "bf16")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("hopper", "fp16"), "must name a chip"),
        (("sm_80", "e4m3"), "sm_80 has no matrix instruction for e4m3"),
        (("sm_70", "bf16"), "no matrix instruction"),
        (("sm_90", "fp16", "bf16"), "fp16 times bf16"),
        (("sm_90", "bf16", None, "fp16"), "sums in fp16"),
        (("gfx942", "e4m3"), "no matrix instruction"),
        (("gfx1030", "fp16"), "no matrix instruction"),
    ],
)
def test_what_a_chip_lacks_is_refused(arguments, message):
    with pytest.raises(rc.ProblemError, match=message):
        unit(*arguments)

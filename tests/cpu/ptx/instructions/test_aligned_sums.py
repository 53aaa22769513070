"""The quick form of the tensor cores' sums, against the rule that is held to recordings."""

import numpy as np
import pytest

from rawconv.cpu.ptx.instructions.matrix import aligned_sums
from rawconv.numerics import matrix_cores, rounding

UNITS = [("sm_80", "fp16"), ("sm_80", "bf16"), ("sm_80", "tf32"), ("sm_89", "e4m3")]
UNITS += [("sm_90", name) for name in ("fp16", "bf16", "tf32", "e4m3", "e5m2")]
each_unit = pytest.mark.parametrize("unit", [matrix_cores.unit(*row) for row in UNITS], ids=map("-".join, UNITS))


def drawn(generator, shape, form, low, high):
    values = generator.uniform(1, 2, shape) * generator.choice([-1, 0, 1], shape, p=[0.4, 0.2, 0.4])
    values *= 2.0 ** generator.integers(low, high + 1, shape)
    return rounding.rounded(values, form, saturate=True).astype("f")


def assert_same_bits(a, b, c, unit, expected):
    with np.errstate(all="ignore"):
        found = aligned_sums.multiply_add(a, b, c, unit)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    np.testing.assert_array_equal(*(np.where(np.isnan(each), 0, each).view("u4") for each in (found, expected)))


@each_unit
def test_ordinary_numbers_take_the_quick_way(unit, monkeypatch):
    generator, depth, rule = np.random.default_rng(1), 2 * unit.block, matrix_cores.multiply_add
    monkeypatch.setattr(matrix_cores, "multiply_add", None)
    for count, (low, high), reach in [(1, (0, 0), 3), (9, (-3, 3), 20), (2, (-31, 30), 85), (2, (-31, -12), 85)]:
        a, b = (drawn(generator, shape, unit.a, low, high) for shape in ((count, 1, 32, depth), (1, 5, depth, 24)))
        a[0, 0, :2] = 0
        c = drawn(generator, (1, 5, 32, 24), unit.sums, -reach, reach)
        assert_same_bits(a, b, c, unit, rule(a, b, c, unit))
    for sign in (1, -1):  # the largest sum that a block can have
        a = np.full((8, depth), 2 - 2.0 ** (1 - unit.a.precision), "f")
        c = np.full((8, 8), sign * 1.9999, "f")
        assert_same_bits(a, sign * a.T, c, unit, rule(a, sign * a.T, c, unit))


@each_unit
@pytest.mark.parametrize("odd", [np.nan, -np.inf, 2.0**-130, 2.0**-100, 2.0**-40, 2.0**40, 2.0**127])
def test_one_extreme_number_changes_nothing(unit, odd):
    for place, form in enumerate((unit.a, unit.b, unit.sums)):
        operands = [np.ones((8, unit.block), "f"), np.zeros((unit.block, 8), "f"), np.zeros((8, 8), "f")]
        operands[1][0, 1:] = 1
        operands[place][0, 0] = rounding.rounded(np.array(odd), form)
        assert_same_bits(*operands, unit, matrix_cores.multiply_add(*operands, unit))

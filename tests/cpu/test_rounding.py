"""Fused multiply-adds where rounding twice goes wrong, against rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

from tests.cpu.ptx.instructions.cases import forms
from tests.cpu.ptx.instructions.runner import launch, module_text


def nearest(exact, dtype):
    guess = dtype(float(exact))
    candidates = [guess, np.nextafter(guess, dtype(np.inf)), np.nextafter(guess, dtype(-np.inf))]
    return min(candidates, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(f"u{x.itemsize}") & 1))


@pytest.mark.parametrize("subnormal", [False, True], ids=["normal", "subnormal"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_product_just_short_of_a_tie(device, dtype, subnormal):
    limits, generator = np.finfo(dtype), np.random.default_rng(0)
    exponent = limits.minexp if subnormal else 0
    small = generator.integers(1, 9, 64) * float(limits.eps)
    half_ulp = exponent - limits.nmant - 1
    a, b = np.ldexp(1 + small, half_ulp // 2), np.ldexp(1 - small, half_ulp - half_ulp // 2)
    c = np.ldexp(generator.uniform(0, 1, 64) + (not subnormal), exponent) * generator.choice([-1, 1], 64)
    a, b, c = (values.astype(dtype) for values in (a, b, c))
    cases = list(forms(f"fma.rn.f{limits.bits}", "T: T T T"))
    bits = f"u{limits.bits // 8}"
    got = launch(device, device.load(module_text([cases]).encode()), 0, cases, [x.view(bits) for x in (a, b, c)])
    rows = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
    expected = [nearest(Fraction(x) * Fraction(y) + Fraction(z), dtype) for x, y, z in rows]
    np.testing.assert_array_equal(got[cases[0].name][0].astype(bits).view(dtype), expected)

"""The table of types against ml_dtypes, and rounding against what an H100's `cvt` gave."""

from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import rawconv as rc
from rawconv.numerics.dtypes import resolve
from rawconv.numerics.rounding import decode, encode, round_number, round_to, rounded
from rawconv.numerics.types import FLOATS, TYPES, type_name

# In the order of the recording's rows: the type, the mode, and `.satfinite`.
CONVERSIONS = [
    *(("e4m3", "rn", True), ("e5m2", "rn", True), ("fp16", "rn", False), ("fp16", "rz", False), ("fp16", "rn", True)),
    *(("bf16", "rn", False), ("bf16", "rz", False), ("bf16", "rn", True), ("fp16", "rm", False), ("bf16", "rp", False)),
]
STORED = [name for name in FLOATS if name != "tf32"]


def test_conversions_recorded_on_an_h100():
    """From every high half of an fp32, under low halves at and around the ties."""
    high = np.arange(1 << 16, dtype="u4") << 16
    x = np.concatenate([high | low for low in (0, 1, 0x8000, 0xFFFF, 0x1000)]).view("f4")
    recorded = np.load(Path(__file__).parent / "recorded" / "h100_conversions.npz")["steps"].cumsum(1, "u2")
    for wanted, (name, mode, saturate) in zip(recorded, CONVERSIONS, strict=True):
        got = rc.reference.convert(x, name, mode, saturate=saturate)
        assert np.array_equal(got.view(f"u{got.itemsize}"), wanted), (name, mode, saturate)


@pytest.mark.parametrize("name", STORED)
def test_each_row_agrees_with_ml_dtypes(name):
    row, info = FLOATS[name], ml_dtypes.finfo(resolve(name))
    assert (row.bits, row.precision - 1, row.largest) == (info.bits, info.nmant, float(info.max))
    assert row.smallest_normal == float(info.smallest_normal) and type_name(resolve(name)) == name


@pytest.mark.parametrize("name", [name for name in STORED if FLOATS[name].bits <= 16 and name != "e8m0"])
def test_every_number_stays_and_every_tie_goes_to_even(name):
    form = FLOATS[name]
    codes = np.arange(1 << form.bits - 1, dtype=f"u{form.size}")
    codes = codes[np.isfinite(decode(codes, form))]
    numbers = decode(codes, form).astype(float)
    ties = (numbers[:-1] + numbers[1:]) / 2
    assert np.array_equal(encode(numbers, form), codes)
    assert np.array_equal(encode(ties, form), codes[1:] & ~codes.dtype.type(1))
    assert np.array_equal(rounded(np.nextafter(ties, np.inf), form), numbers[1:])
    assert np.array_equal(rounded(-ties, form, "rna"), -numbers[1:])
    assert [round_number(Fraction(tie), form) for tie in ties[::37]] == rounded(ties[::37], form).tolist()


def test_overflow_with_and_without_saturation():
    big = [1e6, -np.inf]
    assert round_to(big, "e2m1").tolist() == [6, -6] and round_to(big, "e4m3fnuz").tolist() == [240, -240]
    assert round_to(big, "e5m2", saturate=False).tolist() == [np.inf, -np.inf]
    assert np.isnan(round_to(big, "e4m3", saturate=False)).all()


def test_every_spelling_has_one_name():
    assert [type_name(each) for each in ("Half", np.float16, float, "float8_e4m3fn", "i8")] == [
        *("fp16", "fp16", "fp64", "e4m3", "int8")
    ]
    assert all(resolve(name).itemsize == row.size for name, row in TYPES.items())

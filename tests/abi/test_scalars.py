import math
import struct
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rawconv.abi.packing import scalars
from rawconv.abi.types import Scalar
from rawconv.numerics import dtypes

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]


def encode(value, name):
    return scalars.encoder(Scalar(name, dtypes.resolve(name).itemsize))(value)


@pytest.mark.parametrize("name", NARROW)
def test_ties_go_to_even_and_near_ties_to_the_nearer(name):
    dtype = dtypes.resolve(name)
    with np.errstate(invalid="ignore"):
        ladder = np.arange(2 ** (8 * dtype.itemsize - 1), dtype=f"u{dtype.itemsize}").view(dtype).astype("float64")
    ladder = ladder[np.isfinite(ladder)].tolist()  # ascending, so that a value's index is its bits
    for bits in [*range(0, len(ladder) - 1, 1 if dtype.itemsize == 1 else 37), len(ladder) - 2]:
        tie = (ladder[bits] + ladder[bits + 1]) / 2
        values = (ladder[bits], math.nextafter(tie, 0), tie, math.nextafter(tie, math.inf))
        for kind in (float, Fraction):
            found = [int.from_bytes(encode(kind(value), name), "little") for value in values]
            assert found == [bits, bits, bits + bits % 2, bits + 1]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("float16", 65519.99, 65504),
        ("float16", -65520, -math.inf),
        ("bfloat16", 3.4e38, math.inf),
        ("float32", 10**400, math.inf),
        ("float64", 2**1024 - 1, math.inf),
        ("float64", 2**53 + 1, 2**53),
        ("float8_e4m3fn", 465.0, 448),
        ("float8_e4m3fn", -math.inf, -448),
        ("float8_e5m2", 61440.0, 57344),
        ("float8_e5m2", math.inf, math.inf),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_ends_of_the_range(name, value, expected):
    assert float(np.frombuffer(encode(value, name), dtypes.resolve(name))[0]) == expected


@pytest.mark.parametrize("name", [*NARROW, "float32", "float64"])
def test_nan_stays_nan(name):
    assert math.isnan(np.frombuffer(encode(math.nan, name), dtypes.resolve(name))[0])


@given(st.floats(allow_nan=False) | st.floats(-7e4, 7e4) | st.floats(-1e-37, 1e-37))
def test_agrees_with_numpy_where_that_rounds_once(value):
    with np.errstate(over="ignore"):
        for name in ("float16", "float32", "float64"):
            assert encode(value, name) == np.float64(value).astype(name).tobytes()


def test_a_tiny_negative_keeps_its_sign():
    assert encode(-1e-300, "float32") == struct.pack("f", -0.0)

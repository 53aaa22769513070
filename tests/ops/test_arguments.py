"""The host side of the kernels' common headers."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import rawconv as rc
from rawconv.kernels.arguments import divisor

LARGEST = 2**31 - 1


@given(st.integers(1, 2**31) | st.integers(1, 300), st.integers(0, LARGEST))
@example(1, LARGEST)
@example(2**31, LARGEST)
@example(2**30 + 1, LARGEST)
def test_a_divisor_divides_in_32_bits(by, number):
    magic = divisor(by)
    assert magic["multiplier"] < 2**32
    last_multiple = LARGEST // by * by
    for n in (number, LARGEST, last_multiple, max(last_multiple - 1, 0)):
        assert ((n * magic["multiplier"] >> 32) + n) % 2**32 >> magic["shift"] == n // by


@pytest.mark.parametrize("by", [0, -1, 2**31 + 1])
def test_a_divisor_out_of_range_is_refused(by):
    with pytest.raises(rc.ProblemError, match="1 to 2\\^31"):
        divisor(by)

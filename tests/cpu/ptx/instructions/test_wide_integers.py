"""The compiler's 128-bit routines, which chain the carry flag in every way, against Python's integers."""

import random

import numpy as np
import pytest

import rawconv as rc

SOURCE = """extern "C" __global__ void wide(const TYPE* a, const TYPE* b, TYPE* y) {
  int i = threadIdx.x;
  y[5 * i] = a[i] / b[i], y[5 * i + 1] = a[i] % b[i];
  y[5 * i + 2] = a[i] + b[i], y[5 * i + 3] = a[i] - b[i], y[5 * i + 4] = a[i] * b[i];
}"""
COUNT = 512


def words(values):
    return np.frombuffer(b"".join((value % 2**128).to_bytes(16, "little") for value in values), "u8")


@pytest.mark.parametrize(("name", "signs"), [("unsigned __int128", [1]), ("__int128", [1, -1])])
def test_arithmetic_is_exact(device, name, signs):
    choose = random.Random(0)
    a, b = (
        [choose.choice(signs) * (choose.getrandbits(choose.randint(1, 125)) + 1) for _ in range(COUNT)] for _ in "ab"
    )
    expected = []
    for left, right in zip(a, b, strict=True):
        quotient = abs(left) // abs(right) * (1 if left * right > 0 else -1)
        expected += [quotient, left - quotient * right, left + right, left - right, left * right]
    code = rc.compile(f"typedef {name} TYPE;\n{SOURCE}", target="sm_80", options=["--device-int128"])
    y = device.zeros(10 * COUNT, "u8")
    device.load(code).kernel()[1, COUNT](device.array(words(a)), device.array(words(b)), y)
    rc.assert_close(y, words(expected))

"""The first two of these must fail, though they assert nothing. test_real_hip.py sees that they do."""

import pytest

import rawconv as rc

SOURCE = """
extern "C" __global__ void overrun(float* x) { x[threadIdx.x] = 1; }
extern "C" __global__ void unknown(float* x) { x[0] = __builtin_amdgcn_cubeid(x[0], x[1], x[2]); }
"""


@pytest.mark.parametrize(("name", "threads"), [("overrun", 5), ("unknown", 1), ("overrun", 4)])
def test_launch(device, name, threads):
    device.load(rc.compile(SOURCE, target=device)).kernel(name)[1, threads](device.zeros(4, "f"))

"""int8 sums so long that they may leave int32."""

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels.portable.direct import Direct
from rawconv.ops import planner
from tests.kernels.checking import H100, Case

LONG = 131072


def test_only_kernels_with_wide_sums_are_offered():
    def families(depth):
        return {choice.family.name for choice in planner.choices(rc.GemmProblem(64, 64, depth, dtype="int8"), H100)}

    assert families(LONG) == {"portable_direct"} < families(LONG - 1)
    with pytest.raises(rc.ProblemError, match="131,072 int8 products may overflow"):
        planner.choices(rc.ConvProblem(1, LONG // 4, 8, (2, 2), (2, 2), dtype="int8"), H100, "implicit_gemm")


@pytest.mark.parametrize("options", [{}, {"out_dtype": "fp32"}])
def test_the_wide_kernel_on_short_sums(device, monkeypatch, options):
    monkeypatch.setattr(rc.ConvProblem, "may_leave_int32", True)
    Case(rc.ConvProblem(2, 5, 6, (4, 5), (3, 3), dtype="int8", bias=True, **options), "reals").check(device, Direct())


@pytest.mark.gpu
def test_sums_past_int32(device):
    x = np.full((1, 2 * LONG, 1), -128, "int8")
    w = np.stack([x[0], x[0], np.full_like(x[0], 127), np.ones_like(x[0])])
    w[1, LONG + 1 :] = 0
    bias = np.array([0, -20000, 0, 3], "f4")
    wanted = [2**31 - 1, 2**31 + 128 * 128 - 20000, -(2**31), 3 - 2 * LONG * 128]
    assert rc.conv(x, w, bias=bias, device=device).ravel().tolist() == wanted
    assert rc.reference.conv(x, w, bias=bias).values.ravel().tolist() == wanted
    assert rc.conv(x, w, out_dtype="fp32", device=device).ravel()[0] == 2.0**32

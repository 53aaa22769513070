"""The estimate behind the refusal of large problems, against times from `tools/bench_cpu.py --estimates`."""

import pytest

import rawconv as rc
from rawconv.cpu.speed import emulation_seconds


@pytest.mark.parametrize(
    ("problem", "measured"),
    [
        (rc.ConvProblem(1, 4096, 1, (3, 3), (3, 3)), 4.9),
        (rc.ConvProblem(1, 1, 1, (256, 256), (15, 15)), 1.7),
        (rc.ConvProblem(1, 512, 512, (7, 7), (7, 7), groups=512), 1.15),
        (rc.ConvProblem(2, 128, 128, (30, 30), (3, 3)), 0.4),
        (rc.GemmProblem(m=1, n=1, k=8192, dtype="fp32"), 1.45),
    ],
)
def test_few_outputs_and_long_sums_are_not_underrated(problem, measured):
    assert measured / 4 < emulation_seconds(problem) < measured * 4

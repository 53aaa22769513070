"""A plan goes wherever a launcher does, with its several launches and its workspace."""

import numpy as np
import pytest

import rawconv as rc
from rawconv.abi.signature import Param
from rawconv.abi.types import Pointer
from rawconv.reference import data
from rawconv.verify import capture_file
from tests.verify.kernels import N, integers


class ThroughWorkspace:
    """Copies x to y in two raw launches, through memory that its caller never sees."""

    name = "two copies"
    params = (Param(0, 8, Pointer(const=True), name="x"), Param(8, 8, Pointer(), name="y"))

    def __init__(self, copy, workspace_length=N):
        self.device, self.copy = copy.device, copy
        self.workspace = copy.device.zeros(workspace_length, "f")

    def on(self, stream):
        return ThroughWorkspace(self.copy.on(stream))

    def __call__(self, x, y):
        for source, target in ((x, self.workspace), (self.workspace, y)):
            self.copy.raw(self.copy.kernel.pack(rc.ptr(source.address), rc.ptr(target.address), N, 1, 1))


def test_a_workspace_is_guarded_too(copy):
    assert rc.guard(ThroughWorkspace(copy), integers(), np.zeros(N, "f"), outputs=["y"], expected=integers())
    with pytest.raises(rc.VerificationError, match="overrun: workspace 1 was written past its end"):
        rc.guard(ThroughWorkspace(copy, N - 1), integers(), np.zeros(N, "f"), outputs=["y"])


def test_several_launches_and_a_workspace_are_captured(device, copy, tmp_path):
    path = rc.capture(tmp_path / "plan.rcap", ThroughWorkspace(copy), integers(), np.zeros(N, "f"))
    case = capture_file.read(path)
    assert (len(case.steps), len(case.codes), len(case.regions), case.notes) == (2, 1, 3, ())
    report = rc.replay(path, device, isolate=True)
    assert list(report.comparisons) == ["y"]
    assert np.array_equal(report.output("y"), integers())


@pytest.mark.parametrize(
    "fields",
    [
        {"c": 64, "k": 64, "layout": "nhwc", "bias": True},
        {"c": 32, "k": 16, "layout": "nchw"},
        {"c": 8, "k": 8, "groups": 8, "layout": "nhwc"},
    ],
    ids=str,
)
def test_shipped_plans_are_guarded_captured_and_timed(device, fields, tmp_path):
    problem = rc.ConvProblem(n=1, size=(6, 6) if device.info.emulated else (40, 40), filter=(3, 3), **fields)
    plan, host = rc.plan(problem, device), data.operands(problem)
    expected = rc.reference.expect(problem, **host)
    args = host.pop("x"), host.pop("w"), np.zeros(problem.y_shape, "f2")
    isolate = not device.info.emulated
    assert rc.guard(plan, *args, kwargs=host, outputs=["y"], expected=expected, isolate=isolate).notes == ()
    args[2].fill(0)
    rc.assert_close(
        rc.replay(rc.capture(tmp_path / "conv.rcap", plan, *args, kwargs=host), device).output("y"), expected
    )
    timing = rc.bench(plan, *args, kwargs=host, repeats=1, seconds=0)
    assert (timing.flop, timing.nbytes) == (problem.flop, problem.min_bytes)

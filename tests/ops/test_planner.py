"""Choosing kernels, and calling plans."""

import dataclasses
import pickle

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels import families, sources
from rawconv.kernels.family import Candidate, Family, Source
from rawconv.ops import choices, planner
from rawconv.reference import data

PROBLEM = rc.ConvProblem(1, 8, 8, (5, 5), (3, 3), layout="nhwc")


def run(plan, **options):
    host = data.operands(plan.problem)
    arrays = {name: plan.device.array(array) for name, array in host.items()}
    y = plan.device.empty(plan.problem.y_shape, plan.problem.out_dtype)
    plan(y=y, **arrays, **options)
    rc.assert_close(y, rc.reference.expect(plan.problem, **host))


class Rival(Family):
    """Offers the usual kernel as its own, on other terms."""

    name, algorithm, problem_type = "rival", "direct", rc.ConvProblem

    def __init__(self, usual, *, speed=0.5, compiled=False, alignment=1, workspace=0, error=None):
        own_sources = (Source("unbuilt", "none.cu", "sm_80"),) if compiled else ()
        self.candidate = Candidate({"tile": 1}, usual.estimate_us * speed, own_sources, alignment)
        self.usual, self.workspace, self.error, self.bound = usual, workspace, error, []

    def refusal(self, problem, info):
        return None

    def candidates(self, problem, info):
        return [self.candidate]

    def build(self, problem, device, config):
        if self.error:
            raise self.error
        program = self.usual.build(device)

        def bind(buffers):
            self.bound.append(buffers)
            return program.bind(buffers)

        return dataclasses.replace(program, kernel="rival", bind=bind, workspace_size=self.workspace)

    def prebuilt(self):
        return []


@pytest.fixture
def rival(device, monkeypatch):
    def add(**terms):
        usual = next(c for c in choices.offered(PROBLEM, device.info, family="portable_igemm") if c.prebuilt)
        family = Rival(usual, **terms)
        monkeypatch.setattr(usual.family, "candidates", lambda problem, info: [usual.candidate])
        monkeypatch.setattr(families, "FAMILIES", (usual.family, family))
        return family

    return add


def test_every_listed_algorithm_can_be_forced(device):
    assert sorted(rc.algorithms(PROBLEM, device)) == ["direct", "implicit_gemm", "tables"]
    for algorithm in rc.algorithms(PROBLEM, device):
        plan = rc.plan(PROBLEM, device, algorithm=algorithm)
        assert plan.algorithm == algorithm
        run(plan)


def test_a_config_and_a_pickle_give_the_same_plan(device):
    plan = rc.plan(PROBLEM, device, algorithm="tables")
    for twin in (rc.plan(PROBLEM, device, config=plan.config), pickle.loads(pickle.dumps(plan))):
        assert (twin.config, twin.kernel) == (plan.config, plan.kernel)
    with pytest.raises(rc.ProblemError, match="is not among"):
        rc.plan(PROBLEM, device, config=plan.config | {"colour": 1})


@pytest.mark.parametrize(
    ("speed", "compiled", "compiler", "wins"),
    [(0.99, False, False, True), (0.95, True, True, False), (0.85, True, True, True), (0.1, True, False, False)],
)
def test_compiling_must_be_possible_and_worth_a_tenth(device, rival, monkeypatch, speed, compiled, compiler, wins):
    rival(speed=speed, compiled=compiled)
    monkeypatch.setattr(sources, "can_compile", lambda info: compiler)
    monkeypatch.setattr(sources, "is_cached", lambda source, info: False)
    ranked = choices.preferred(choices.offered(PROBLEM, device.info), dataclasses.replace(device.info, kind="cuda"))
    assert (ranked[0].family.name == "rival") == wins


@pytest.mark.parametrize("error", [rc.CompileError("broken"), rc.LoadError("broken")])
def test_a_kernel_that_fails_to_load_gives_way_unless_it_was_forced(device, rival, error):
    rival(error=error)
    with pytest.warns(RuntimeWarning, match="broken"):
        run(rc.plan(PROBLEM, device))
    with pytest.raises(type(error)):
        rc.plan(PROBLEM, device, config={"family": "rival"})


def test_expressions_need_a_compiler(device, monkeypatch):
    monkeypatch.setenv("RAWCONV_NO_COMPILE", "1")
    with pytest.raises(rc.Error, match=r"NVRTC|hiprtc|compiler"):
        rc.plan(dataclasses.replace(PROBLEM, input_op="v * v"), device)


def test_binding_happens_once_and_misaligned_buffers_go_elsewhere(device, rival):
    family = rival(alignment=16, workspace=512)
    plan, host = rc.plan(PROBLEM, device), data.operands(PROBLEM)
    x, w, y = device.array(host["x"]), device.array(host["w"]), device.empty(PROBLEM.y_shape, "fp16")
    plan(x, w, y)
    plan.on(device.stream())(x, w, y)
    device.synchronize()
    assert [buffers.workspace for buffers in family.bound] == [plan.workspace.address]
    assert not plan.workspace.numpy().any()
    shifted = device.zeros(y.size + 1, "fp16")[1:].reshape(y.shape)
    plan(x, w, shifted)
    assert len(family.bound) == 1
    np.testing.assert_array_equal(shifted.numpy(), y.numpy())


def test_calls_on_two_streams_get_two_workspaces(device, rival):
    family = rival(workspace=512)
    host = data.operands(PROBLEM)
    x, w = device.array(host["x"]), device.array(host["w"])
    streams = [device.stream(), device.stream()]
    results = [rc.conv(x, w, layout="nhwc", algorithm="direct", stream=stream) for stream in streams]
    assert len({buffers.workspace for buffers in family.bound}) == 2
    np.testing.assert_array_equal(*(result.numpy() for result in results))


def test_a_plan_is_captured_guarded_and_tuned(device):
    problem = dataclasses.replace(PROBLEM, bias=True, scaled=True)
    plan, host = rc.plan(problem, device, tune=True), data.operands(problem)
    assert plan.config in [choice.config for choice in planner.choices(problem, device)]
    assert rc.plan(problem, device, tune=True).config == plan.config
    x, w, bias, scale = map(device.array, host.values())
    y, stream = device.zeros(problem.y_shape, "fp16"), device.stream()
    with stream.capture() as graph:
        plan(x, w, y, stream, bias=bias, scale=scale)
    assert not y.numpy().any()
    graph.launch()
    expected = rc.reference.expect(problem, **host)
    rc.assert_close(y, expected)
    rc.guard(plan, x, w, y, bias, scale, outputs=["y"], expected=expected)


def test_a_plan_refuses_wrong_arguments(device):
    plan = rc.plan(PROBLEM, device)
    good = {name: device.zeros(getattr(PROBLEM, f"{name}_shape"), "fp16") for name in "xwy"}
    plan(**good)
    for change, message in [
        ({"x": device.zeros(PROBLEM.x_shape, "fp32")}, "argument x: .*got float32"),
        ({"w": device.zeros((8, 3, 3, 4), "fp16")}, r"got shape \(8, 3, 3, 4\)"),
        ({"x": good["x"].transpose(0, 2, 1, 3)}, "strides"),
        ({"y": np.zeros(PROBLEM.y_shape, "e")}, "argument y: .*on a device"),
        ({"bias": device.zeros(8, "fp32")}, "bias=True"),
        ({"y": rc.ptr(good["x"])}, "overlaps x"),
    ]:
        with pytest.raises(rc.ArgumentError, match=message):
            plan(**good | change)

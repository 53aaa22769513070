"""Every Hopper family is built, bound and packed over the stand-in driver, which refuses what an H100 would."""

import json
import random
import subprocess

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels import hopper, sources
from rawconv.kernels.family import Buffers
from tests.drivers import stand_in
from tests.kernels.checking import prebuilt_candidates
from tests.kernels.generating import random_shift
from tests.kernels.hopper.drawing import for_family
from tests.kernels.test_assembly import ptxas

A_FAMILY = 12
WITH_MAPS = [family for family in hopper.FAMILIES if family.name != "hopper_spread"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return stand_in.load(stand_in.build(tmp_path_factory.mktemp("driver")))


@pytest.fixture(scope="module")
def gpu(library):
    return stand_in.device(library)


def draw(family, rng):
    if family.problem_type is rc.ShiftProblem:
        return random_shift(np.random.default_rng(rng.getrandbits(32)), n=8, k=8 * rng.randint(1, 40))
    return for_family(family, rng, rng.choice(family.directions))


def prebuilt_runs(family, info):
    rng, runs = random.Random(family.name), []
    for _ in range(40 * A_FAMILY):
        problem = draw(family, rng)
        if offered := prebuilt_candidates(problem, info, [family]):
            runs.append((problem, rng.choice(offered)[1]))
        if len(runs) == A_FAMILY:
            return runs
    pytest.fail(f"{family.name} takes only {len(runs)} of the problems drawn")


@pytest.mark.parametrize("family", hopper.FAMILIES, ids=lambda family: family.name)
def test_every_buffer_reaches_the_driver(gpu, library, family):
    for problem, candidate in prebuilt_runs(family, gpu.info):
        program = family.build(problem, gpu, candidate.config)
        names = [operand.name for operand in problem.operands]
        names += ["workspace"] * bool(program.workspace_size) + ["counters"] * bool(program.counters_size)
        # Nothing runs, so the addresses need no memory behind them.
        addresses = {name: 0x7A5A00000000 + (index << 36) for index, name in enumerate(names)}
        packed, before = b"", library.launch_count()
        for step in program.bind(Buffers(**addresses)):
            step.launcher(*step.args)
            data = bytes.fromhex(json.loads(library.last_launch())["data"])
            packed += data + bytes(-len(data) % 8)
        assert library.launch_count() - before >= len(candidate.sources), (problem, candidate)
        reached = {int(word) >> 32 for word in np.frombuffer(packed, np.uint64)}
        missing = [name for name, address in addresses.items() if address >> 32 not in reached]
        assert missing == [], (problem, candidate)


@pytest.mark.parametrize("family", WITH_MAPS, ids=lambda family: family.name)
def test_the_stand_in_lays_parameters_out_as_ptxas_does(gpu, family, tmp_path):
    if not ptxas("13.0"):
        pytest.skip("needs nvidia-cuda-nvcc 13.0")
    path = min(map(sources.object_path, family.prebuilt()[-4:]), key=lambda path: path.stat().st_size)
    subprocess.run([ptxas("13.0"), "-arch=sm_90a", "-O0", "-o", tmp_path / "real.cubin", path], check=True)
    (real,) = rc.read(tmp_path / "real.cubin").images[0].kernels.values()
    placed = gpu.load(path).kernel().signature
    assert [(each.offset, each.size) for each in placed.params] == [(each.offset, each.size) for each in real.params]
    assert real.params[0].offset == 48, "a tensor map is aligned in the constant bank"


def test_the_planner_gives_an_ordinary_layer_to_a_hopper_kernel(gpu, library):
    problem = rc.ConvProblem(8, 128, 128, (28, 28), (3, 3), pad_left=1, layout="nhwc")
    plan, before = rc.plan(problem, gpu), library.launch_count()
    plan(*(gpu.empty(shape, "float16") for shape in (problem.x_shape, problem.w_shape, problem.y_shape)))
    assert plan.config["family"].startswith("hopper")
    assert library.launch_count() == before + 1

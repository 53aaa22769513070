"""compute-sanitizer over every family, on buffers of exactly their size. Run as a program, this is what it watches."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import rawconv as rc
from rawconv.kernels import sources
from rawconv.kernels.families import FAMILIES
from rawconv.kernels.family import Buffers
from rawconv.reference import data
from tests.kernels.checking import family_named
from tests.kernels.generating import pick, random_gradient, random_problem

RUNS, MOST_COMPILED = 12, 3
pytestmark = pytest.mark.gpu


def runs_of(family, info):
    compiled = 0
    for seed in range(3000):
        direction = family.directions[seed % len(family.directions)]
        if direction == "forward":
            problem = random_problem(seed, 1e8)
        else:
            problem = random_gradient(np.random.default_rng(seed), direction, 1e8)
        if not family.takes(problem) or family.refusal(problem, info):
            continue
        offered = family.candidates(problem, info)
        if prebuilt := [each for each in offered if all(map(sources.is_prebuilt, each.sources))]:
            yield problem, pick(np.random.default_rng(seed), *prebuilt).config
        elif offered and compiled < MOST_COMPILED:
            compiled += 1
            yield problem, offered[0].config


def launch(device, family, problem, config, missing_bytes):
    program = family.build(problem, device, config)
    arrays = {name: device.array(array) for name, array in data.operands(problem).items()}
    for operand in problem.operands:
        if operand.role == "output":
            arrays[operand.name] = device.empty(operand.nbytes - missing_bytes, "uint8")
    if program.workspace_size:
        arrays["workspace"] = device.zeros(program.workspace_size, "uint8")
    if program.counters_size:
        arrays["counters"] = device.zeros(program.counters_size, "uint8")
    for step in program.bind(Buffers(**{name: array.address for name, array in arrays.items()})):
        step.launcher(*step.args)
    device.synchronize()


def main(name, missing_bytes):
    device, family = rc.Device(), family_named(name)
    for _, (problem, config) in zip(range(RUNS), runs_of(family, device.info), strict=False):
        launch(device, family, problem, config, int(missing_bytes))
        print("launched", problem.label, flush=True)


def watched(device, name, missing_bytes=0):
    if device.info.kind != "cuda" or not shutil.which("compute-sanitizer"):
        pytest.skip("needs an NVIDIA GPU and compute-sanitizer")
    sanitizer = ["compute-sanitizer", "--tool", "memcheck", "--padding", "256", "--report-api-errors", "no"]
    command = [
        *sanitizer,
        "--error-exitcode",
        "9",
        sys.executable,
        "-m",
        "tests.kernels.test_memcheck",
        name,
        str(missing_bytes),
    ]
    root = os.fspath(sources.ROOT)
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", [family.name for family in FAMILIES])
def test_memcheck_is_clean(device, name):
    if name.startswith("amd") or (name.startswith("hopper") and device.info.target != "sm_90"):
        pytest.skip("it does not run on this GPU")
    result = watched(device, name)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "launched" in result.stdout
    assert "ERROR SUMMARY: 0 errors" in result.stdout


def test_memcheck_notices_an_output_one_byte_short(device):
    assert "Invalid __global__ write" in watched(device, "portable_igemm", missing_bytes=1).stdout


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Programs that know nothing of rawconv, through the real CUPTI."""

import collections
import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest

import rawconv as rc
from tests.tracing.conftest import HERE

pytestmark = pytest.mark.gpu
PROGRAMS = HERE / "programs"
RAWCONV = (sys.executable, "-m", "rawconv")


@pytest.fixture(autouse=True)
def on_hopper(device):
    if device.info.kind != "cuda" or device.info.target != "sm_90":
        pytest.skip("these programs are for an NVIDIA GPU of sm_90")


def run(*command, cwd=None, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE.parents[1]), *sys.path])} | variables
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, cwd=cwd)


def traced(folder, *command, **variables):
    options = ("--check", "--capture", folder, "--json", folder / "run.jsonl")
    done = run(*RAWCONV, "trace", *options, "--", *command, **variables)
    records = map(json.loads, (folder / "run.jsonl").read_text().splitlines())
    print(done.stderr[-3000:])
    return done, [record for record in records if record["event"] == "launch"]


def assert_each_kernel_replays(folder, launches, but=None):
    paths = {int(path.name.split("-")[1]): path for path in folder.glob("*.rcap")}
    saved = {launch["name"] for launch in launches if launch["number"] in paths}
    assert saved == {launch["name"] for launch in launches if not launch["graph"]}
    for path in paths.values():
        if not (but and but in path.name):
            assert not [note for note in rc.replay(path).notes if "incomplete" in note], path
    print(f"{len(launches)} launches, {len(paths)} captures")


def assert_its_reproducer_passes(folder, kernel):
    (path,) = folder.glob(f"*{kernel}*.rcap")
    run(*RAWCONV, "replay", path, "--export", folder / kernel)
    assert run("sh", "-c", "nvcc repro.c -lcuda -o repro && ./repro", cwd=folder / kernel).stdout == "passed\n"


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_pytorch(tmp_path, allocator):
    pytest.importorskip("triton")
    program = (sys.executable, PROGRAMS / "with_torch.py")
    done, launches = traced(tmp_path, *program, PYTORCH_ALLOC_CONF=allocator)
    assert done.returncode == 0
    assert_each_kernel_replays(tmp_path, launches)
    if allocator:
        return
    assert run(*program, tmp_path / "profile.json").stdout == done.stdout
    demangled = run("c++filt", *(launch["name"] for launch in launches)).stdout.splitlines()
    assert collections.Counter(demangled) == collections.Counter(json.loads((tmp_path / "profile.json").read_text()))
    (added,) = (launch["arguments"] for launch in launches if launch["kernel"] == "add")
    assert [argument["name"] for argument in added[:4]] == ["x", "y", "out", "n"]


def test_past_the_limit_a_capture_takes_the_tensors_and_not_their_pool(tmp_path):
    pytest.importorskip("torch")
    code = (
        "import torch; pool = torch.empty(1 << 26, device='cuda'); del pool; torch.ones(1 << 20, device='cuda').exp()"
    )
    done = run(*RAWCONV, "trace", "--capture", tmp_path, "--capture-limit", "16", sys.executable, "-c", code)
    assert "2 captures saved" in done.stderr and "incomplete" not in done.stderr, done.stderr
    assert all(rc.replay(path).comparisons for path in tmp_path.glob("*.rcap"))


def test_jax(tmp_path):
    if not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    # Its tuner would choose kernels by their times, and so by chance.
    program, variables = (sys.executable, PROGRAMS / "with_jax.py"), {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    done, launches = traced(tmp_path, *program, **variables)
    assert (done.returncode, done.stdout) == (0, run(*program, **variables, XLA_PYTHON_CLIENT_PREALLOCATE="0").stdout)
    assert_each_kernel_replays(tmp_path, launches)


def test_a_static_program(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    run("nvcc", "-arch=sm_90", PROGRAMS / "static.cu", "-o", tmp_path / "static")
    done, launches = traced(tmp_path, tmp_path / "static")
    assert (done.returncode, done.stdout, len(launches)) == (7, run(tmp_path / "static").stdout, 8)
    assert "argument 1 may be a texture object" in done.stderr
    assert_each_kernel_replays(tmp_path, launches, but="by_texture")
    assert_its_reproducer_passes(tmp_path, "by_table")


def test_a_replay_says_when_results_vary(device, tmp_path):
    clock = device.load(rc.compile("__global__ void now(long long* y) { *y = clock64(); }")).kernel()
    path = rc.capture(tmp_path / "now.rcap", clock[1, 1], device.zeros(1, "int64"))
    assert "two replays differ from each other too" in str(rc.replay(path, check=False))


def test_mistakes_in_cupy_are_named(tmp_path):
    pytest.importorskip("cupy")
    done, _ = traced(tmp_path, sys.executable, PROGRAMS / "with_cupy.py")
    assert done.returncode == 1
    assert "argument n is 1106247680, which has the bits of the float 30.0" in done.stderr
    assert "the first half of the double 2.5" in done.stderr
    assert "#5 scale: argument x is 0x7f1234567800, which is in no allocation" in done.stderr
    assert "#5 scale: it faulted: an illegal memory access" in done.stderr


def test_a_reproducer_encodes_the_tensor_maps_of_a_plan(device, tmp_path):
    problem = rc.ConvProblem(2, 64, 64, (16, 16), (3, 3), dtype="fp16", layout="nhwc")
    arrays = [device.empty(shape, "float16").fill(1) for shape in (problem.x_shape, problem.w_shape, problem.y_shape)]
    rc.capture(tmp_path / "plan.rcap", rc.plan(problem, device, config={"family": "hopper_im2col"}), *arrays)
    assert_its_reproducer_passes(tmp_path, "plan")
    assert "cuTensorMapEncodeIm2col" in (tmp_path / "plan" / "repro.c").read_text()

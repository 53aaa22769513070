import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawconv as rc
from rawconv.runtime.launching import observers
from rawconv.tracing import environment
from rawconv.verify import capture_file
from tests.verify import kernels
from tests.verify.kernels import N, integers, launcher

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests" / "fixtures" / "formats" / "capture-v1.rcap"
SCRIPT = """
import rawconv as rc
from tests.verify import kernels
dev = rc.Device()
saxpy = kernels.launcher(dev.load(kernels.code()), "saxpy", kernels.SAXPY)
x, y = dev.array(kernels.integers()), dev.zeros(kernels.N, "f")
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "case.rcap"


def run_script(text, **environment):
    command = [sys.executable, "-c", SCRIPT + text]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=False)


def test_a_capture_runs_the_launch_once_and_replays_anywhere(device, saxpy, path):
    y = device.array(integers(seed=1))
    rc.capture(path, saxpy, 2.0, integers(), y, N)
    wanted = 2 * integers() + integers(seed=1)
    assert np.array_equal(y.numpy(), wanted)
    for place in {device.spec, "cpu"}:
        report = rc.replay(path, place)
        assert list(report.comparisons) == ["y"]
        assert np.array_equal(report.output("y"), wanted)


def test_a_new_build_is_compared_with_the_saved_results(device, saxpy, path):
    rc.capture(path, saxpy, 2.0, integers(), np.zeros(N, "f"), N)
    assert rc.replay(path, module=device.load(kernels.code()))
    with pytest.raises(rc.VerificationError, match=r"1 of 300 elements are wrong(.|\n)*\[7\]"):
        rc.replay(path, device, kernels.code(mistake=1))
    assert rc.replay(path, device, kernels.code(mistake=1), atol=1)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            "saxpy(double a, const float* x, float* y, int n) {}",
            r"ABI of saxpy changed.*\[4, 8, 8, 4\].*\[8, 8, 8, 4\]",
        ),
        ("other() {}", "launches saxpy, but .* has only other"),
    ],
)
def test_a_new_build_that_does_not_fit_is_refused(device, source, words):
    with pytest.raises(rc.LoadError, match=words):
        rc.replay(FIXTURE, device, rc.compile(f'extern "C" __global__ void {source}', target="sm_80"))


def test_aliasing_struct_fields_and_odd_types_survive(device, module, path):
    whole = device.array(integers(3 * N))
    targets = [whole[N : 2 * N], rc.ptr(whole[2 * N :].view(ml_dtypes.bfloat16))]
    rc.capture(path, launcher(module, "fan_out", kernels.JOB), {"source": whole, "n": N, "targets": targets})
    assert len(capture_file.read(path).regions) == 1
    report = rc.replay(path, device)
    assert report.output("job.targets[1]").dtype == ml_dtypes.bfloat16
    assert np.array_equal(report.output("job.targets[1]").view("f"), -integers(3 * N)[:N])


def test_variables_are_saved(device, path):
    module = device.load(kernels.code())
    module.variable("factors", "float32").copy_from([3, 5])
    rc.capture(path, launcher(module, "affine"), integers(), np.zeros(N, "f"), np.int32(N))
    assert np.array_equal(rc.replay(path, device).output(1), 3 * integers() + 5)


def test_tensor_maps_are_rebuilt_at_each_chips_offsets(device, module, path):
    if not device.info.emulated and int(device.info.target[3:].rstrip("af")) < 90:
        pytest.skip("needs tensor maps")
    x = device.array(integers(256).reshape(16, 16))
    tile = {"map": rc.tensor_map(x, (4, 16)), "n": 256}
    rc.capture(path, launcher(module, "through_map", kernels.MAPPED), tile, np.zeros(256, "f"))
    x.fill_bytes(0)
    assert [len(step.maps) for step in capture_file.read(path).steps] == [1]
    for place in {device.spec, "cpu"}:
        assert np.array_equal(rc.replay(path, place).output("y"), integers(256))


def test_a_hidden_buffer_is_announced_and_not_replayed(device, saxpy, path):
    address = device.backend.allocate(4 * N)
    device.backend.free(address)
    with pytest.warns(UserWarning, match="hides its buffer"):
        rc.capture(path, saxpy, 2.0, None, rc.ptr(address), 0)
    with pytest.raises(rc.ArgumentError, match=r"y \(argument 3\) is a raw address"):
        rc.replay(path, device)


def test_a_faulting_launch_is_saved_for_replay(path):
    saxpy = launcher(rc.Device("cpu").load(kernels.code()), "saxpy", kernels.SAXPY)
    with pytest.raises(rc.KernelError):
        rc.capture(path, saxpy, 2.0, integers(), np.zeros(N - 1, "f"), N)
    report = rc.replay(path, "cpu", check=False)
    assert report.kinds == ("overrun",)
    assert "no results" in str(report)


def test_version_1_stays_readable(device):
    assert rc.replay(FIXTURE, device).output("y").tolist() == [1, 3, 5, 7]


def test_every_damaged_byte_and_every_cut_is_refused(path):
    whole = FIXTURE.read_bytes()
    for position in range(0, len(whole), 3):
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(rc.FormatError):
                capture_file.read(path)


def test_what_is_no_capture_of_ours_is_named(path):
    for target, words in ((path, "cannot read"), (path.parent, "not a capture"), (Path(__file__), "not a capture")):
        with pytest.raises(rc.FormatError, match=words):
            rc.replay(target)
    body = bytearray(FIXTURE.read_bytes()[:-32])
    body[8] = 3
    path.write_bytes(body + hashlib.sha256(body).digest())
    with pytest.raises(rc.FormatError, match="format 3, and this rawconv reads up to 2"):
        rc.replay(path)


def leaves(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from leaves(node[key])


@given(st.data(), st.sampled_from([None, -1, 0, 3, 2**70, "", "O", "zz", [], {}, [1], 1.5]))
def test_a_wrong_description_under_a_right_checksum_gives_only_our_errors(tmp_path_factory, data, value):
    case, describe, path = capture_file.read(FIXTURE), capture_file._describe, tmp_path_factory.getbasetemp() / "odd"

    def miswrite(case, blobs):
        description = json.loads(json.dumps(describe(case, blobs)))
        node, key = data.draw(st.sampled_from(list(leaves(description))))
        node[key] = value
        return description

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capture_file, "_describe", miswrite)
        capture_file.write(path, case)
    try:
        report = rc.replay(path, "cpu", check=False)
    except rc.Error:
        return
    assert report.runs == 1


def test_a_killed_writer_leaves_the_old_file_whole(path):
    path.write_bytes(FIXTURE.read_bytes())
    dying = (
        f"import os\nos.fsync = lambda fd: os.kill(os.getpid(), 9)\nrc.capture({str(path)!r}, saxpy, 1.0, x, y, 300)"
    )
    assert run_script(dying).returncode == -signal.SIGKILL
    assert path.read_bytes() == FIXTURE.read_bytes()


def test_the_environment_traces_and_captures_every_launch(device, tmp_path):
    launches = "saxpy(2.5, x, y, 300)\nfor _ in range(3): saxpy.raw(saxpy.kernel.pack(-1, x, y, 299))"
    done = run_script(launches, RAWCONV_TRACE="1", RAWCONV_CAPTURE=str(tmp_path / "new"), RAWCONV_CAPTURE_LIMIT="2")
    assert (done.returncode, done.stdout) == (0, "")
    assert "saxpy[grid=(3, 1, 1), block=(128, 1, 1)](a=2.5, x=float32[300] at 0x" in done.stderr
    assert done.stderr.count("a=-1.0, x=0x") == done.stderr.count("n=299") == 3
    assert done.stderr.count("stopped capturing") == 1
    called, raw = (rc.replay(path, device) for path in sorted((tmp_path / "new").iterdir()))
    assert np.array_equal(called.output("y"), 2.5 * integers())
    assert list(raw.comparisons) == ["y"]


def test_a_trace_decodes_structs(device, module):
    lines, x = [], device.array(integers())
    with observers.observing(lambda launch: lines.append(environment.describe(launch))):
        launcher(module, "fan_out", kernels.JOB)({"source": x, "n": -1, "targets": [None, x]})
    assert lines[0].endswith(f"(job={{source=float32[300] at {x.address:#x}, n=-1, targets=[null, {x.address:#x}]}})")


def test_a_new_build_that_retypes_an_argument_is_named_as_the_cause(device, tmp_path):
    source = 'extern "C" __global__ void put(TYPE a, float* y) { *y = a; }'
    old, new = (rc.compile(source, target="sm_80", defines={"TYPE": name}) for name in ("float", "int"))
    path = rc.capture(tmp_path / "put.rcap", device.load(old).kernel()[1, 1], 2.0, np.zeros(1, "f"))
    assert not rc.replay(path, device, old.images[0]).notes
    with pytest.raises(rc.VerificationError, match=r"in the new build, argument 1 .* retyped"):
        rc.replay(path, device, new)


def test_a_missing_path_is_refused_before_the_launch(saxpy):
    for call in (lambda: rc.capture(saxpy, 1.0), lambda: rc.replay(FIXTURE.read_bytes())):
        with pytest.raises(rc.ArgumentError, match="the capture's path"):
            call()


def test_a_replay_on_the_cpu_emulates_the_chip_of_the_capture(tmp_path):
    """The same PTX sums differently on Ampere's matrix cores and on Hopper's."""
    hopper, rng = rc.Device("cpu:sm_90"), np.random.default_rng(0)
    problem = rc.GemmProblem(16, 16, 128, out_dtype="fp32")
    a, b = (hopper.array(rng.normal(size=shape), "float16") for shape in (problem.x_shape, problem.w_shape))
    plan = rc.plan(problem, hopper, config={"family": "portable_gemm"})
    rc.capture(tmp_path / "case.rcap", plan, a, b, hopper.zeros((16, 16), "float32"))
    assert rc.replay(tmp_path / "case.rcap", "cpu").device == hopper.info.name
    assert not rc.replay(tmp_path / "case.rcap", rc.Device("cpu"), check=False)

"""Findings, waivers and chosen blocks on the CPU device, as a user meets them."""

import io
import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

import rawconv as rc
from rawconv.cli import run

SOURCE = """#include <cuda_pipeline.h>
__device__ __forceinline__ void add(float* sum, float value) { *sum += value; }
extern "C" __global__ void two_mistakes(const float* x, float* y) {
  __shared__ float s[64];
  if (threadIdx.x < 32) s[threadIdx.x] = 0;
  __syncthreads();
  float kept = fmaxf(s[threadIdx.x], 1);
  add(y, kept);
}
extern "C" __global__ void copy_past_the_end(const float* x, float* y) {
  __shared__ float s[64];
  __pipeline_memcpy_async(s + threadIdx.x, x + threadIdx.x + 1, 4);
  __pipeline_commit(), __pipeline_wait_prior(0);
  y[threadIdx.x] = s[threadIdx.x];
}
extern "C" __global__ void twice(const float* x, float* y) {
  int i = (blockIdx.y * gridDim.x + blockIdx.x) * 64 + threadIdx.x;
  y[i] = i == 200 ? -1 : 2 * x[i];
}
extern "C" __global__ void tickets(const float* x, float* y) { y[1 + blockIdx.x * 64 + threadIdx.x] = atomicAdd(y, 1); }
extern "C" __global__ void unsynchronised(const float* x, float* y) {
  __shared__ float s[64];
  s[threadIdx.x] = x[threadIdx.x];
  y[threadIdx.x] = s[63 - threadIdx.x];
}
extern "C" __global__ void loaded_early(const float* x, float* y) {
  __shared__ volatile float s[64];
  if (threadIdx.x < 32) s[threadIdx.x] = 1;
  const float value = s[threadIdx.x];
  if (threadIdx.x < x[0]) y[threadIdx.x] = value;
}
"""
X = np.arange(384, dtype="f")


@pytest.fixture(scope="module")
def cpu():
    return rc.Device("cpu")


@pytest.fixture(scope="module")
def kernel(cpu):
    module = cpu.load(rc.compile(SOURCE, target="sm_80", options=["-lineinfo"]))
    return lambda name: module.kernel(name, "const float* x, float* y")


def kinds(cpu, kernel, **options):
    with rc.sanitize(check=False, **options) as findings:
        for _ in range(2):
            kernel("two_mistakes")[2, 64](cpu.zeros(1, "f"), cpu.zeros(1, "f"))
    return [finding.kind for finding in findings]


def test_a_plain_launch_runs_as_before_and_a_checked_one_collects(cpu, kernel, monkeypatch):
    launch, arguments = kernel("two_mistakes")[2, 64], (cpu.zeros(1, "f"), cpu.zeros(1, "f"))
    launch(*arguments)
    assert kinds(cpu, kernel) == ["uninitialised", "global-race"]
    with pytest.raises(rc.KernelError, match=r"(?s)uninitialised.*global-race"), rc.sanitize():
        launch(*arguments)
    monkeypatch.setenv("RAWCONV_CPU_CHECKS", "1")
    with pytest.raises(rc.KernelError, match=r"(?s)nothing has written.*race in global memory"):
        launch(*arguments)


@pytest.mark.parametrize(
    ("waive", "left"),
    [
        ("global-race", ["uninitialised"]),
        (["kernel.cu:7"], ["global-race"]),
        (["kernel.cu:8", "uninitialised"], []),  # the call of the inlined function
        (["kernel.cu:2"], ["uninitialised"]),
        (["kernel.cu:70", "nel.cu:7"], ["uninitialised", "global-race"]),
    ],
)
def test_a_finding_is_waived_by_kind_or_line(cpu, kernel, waive, left):
    assert kinds(cpu, kernel, waive=waive) == left


@pytest.mark.parametrize("waive", ["race", "kernel.cu", 7, [None]])
def test_a_waiver_that_can_match_nothing_is_refused(cpu, kernel, waive):
    with pytest.raises(rc.ArgumentError, match=r"cannot waive .* global-race"):
        kinds(cpu, kernel, waive=waive)


@pytest.mark.parametrize(("users", "found"), [(32, []), (33, ["uninitialised"])])
def test_an_unwritten_value_matters_only_to_threads_that_use_it(cpu, kernel, users, found):
    with rc.sanitize(check=False) as findings:
        kernel("loaded_early")[1, 64](cpu.array(np.float32([users])), cpu.zeros(64, "f"))
    assert [finding.kind for finding in findings] == found


def test_a_check_that_saw_no_launch_says_so():
    with pytest.raises(rc.ArgumentError, match="nothing was checked"), rc.sanitize():
        pass


def test_the_users_line_is_named_and_not_the_toolkits(cpu, kernel):
    with pytest.raises(rc.KernelError, match=r"\([^,]*kernel\.cu:12\): cp\.async"):
        kernel("copy_past_the_end")[1, 64](cpu.zeros(64, "f"), cpu.zeros(64, "f"))
    report = rc.guard(kernel("copy_past_the_end")[1, 64], X[:64], np.zeros(64, "f"), check=False)
    assert report.kinds == ("stray-read",)
    assert re.search(r"0 bytes past the end of the 256-byte buffer .*kernel\.cu:12", report.notes[0])


def test_a_guard_reports_findings_and_counts_waivers(kernel):
    report = rc.guard(
        kernel("two_mistakes")[2, 64], X, np.zeros(1, "f"), inout="y", runs=1, waive="uninitialised", check=False
    )
    assert report.kinds == ("global-race",)
    assert re.search(r"kernel\.cu:2, inlined at .*kernel\.cu:8", str(report))
    assert "1 finding waived: uninitialised" in report.notes


@pytest.mark.parametrize("error", [rc.KernelError, rc.VerificationError])
def test_a_race_under_guard_is_both_kinds_of_error(kernel, error):
    with pytest.raises(error, match="race in shared memory"):
        rc.guard(kernel("unsynchronised")[1, 64], X, np.zeros(64, "f"))


@pytest.mark.parametrize(("blocks", "threads"), [(6, 32), (1, 256)])
def test_a_guards_repeats_vary_the_order_of_blocks_and_warps(kernel, blocks, threads):
    launch = kernel("tickets")[blocks, threads]
    assert rc.guard(launch, X, np.zeros(385, "f"), inout="y", check=False).kinds == ("nondeterministic",)
    assert rc.guard(launch, X, np.zeros(385, "f"), inout="y", deterministic=False)


@pytest.mark.parametrize("blocks", [[0, 5], [-1, (0, 0)], [(2, 1), 0, 0]])
def test_a_guard_judges_only_what_the_chosen_blocks_wrote(kernel, blocks):
    y = np.full(384, 7, "f")
    report = rc.guard(kernel("twice")[(3, 2), 64], X, y, outputs="y", expected=2 * X, blocks=blocks)
    assert report.comparisons["y"].total == 128
    np.testing.assert_array_equal(y, np.where((X < 64) | (X >= 320), 2 * X, 7))


def test_a_chosen_blocks_wrong_result_is_placed_in_the_whole_array(kernel):
    report = rc.guard(kernel("twice")[6, 64], X, np.zeros(384, "f"), expected=2 * X, blocks=3, check=False)
    assert report.comparisons["y"].count == 1
    assert "[200]" in str(report)


def test_a_plain_launch_can_run_chosen_blocks(cpu, kernel):
    y = cpu.zeros((6, 64), "f")
    with rc.only_blocks(range(1, 3)) as chosen:
        kernel("twice")[6, 64](cpu.array(X), y)
    assert chosen.written(y).all(axis=1).tolist() == [False, True, True, False, False, False]
    assert chosen.written(y[2:, 3]).tolist() == [True, False, False, False]
    assert rc.compare(y, 2 * X.reshape(6, 64), where=chosen.written(y))
    assert not rc.compare(y, 2 * X.reshape(6, 64))


@pytest.mark.parametrize(
    ("blocks", "message"),
    [([6], "no block 6"), ([(0, 1)], r"no block \(0, 1\)"), ([], "must list"), ("0", "must list")],
)
def test_blocks_that_the_grid_lacks_are_refused(kernel, blocks, message):
    with pytest.raises(rc.ArgumentError, match=message):
        rc.guard(kernel("twice")[6, 64], X, np.zeros(384, "f"), blocks=blocks)


def test_a_mask_cuts_down_a_reference_with_its_bounds():
    a = np.random.default_rng(0).standard_normal((8, 40)).astype("f2")
    expected, rows = rc.reference.gemm(a, a.T), np.broadcast_to(np.arange(8)[:, None] < 2, (8, 8))
    result = np.where(rows, (a.astype("f") @ a.T.astype("f")), 0).astype(expected.dtype)
    assert rc.compare(result, expected, where=rows).total == 16
    assert rc.compare(result, expected, where=rows)
    assert not rc.compare(result, expected, where=~rows)
    with pytest.raises(rc.ArgumentError, match="selects none"):
        rc.compare(result, expected, where=rows & False)


def test_the_command_line_has_both(tmp_path):
    (source := tmp_path / "kernel.cu").write_text(SOURCE)

    def report(*words):
        common = ["ones:float32:384", "out:float32:384", "-g", "6", "-b", "64", "--device", "cpu", "--json"]
        return json.loads(CliRunner().invoke(run.command, [str(source), *words[:1], *common, *words[1:]]).stdout)

    assert report("twice", "--only-block", "-1", "--only-block", "0,0")["passed"]
    found = [finding["kind"] for finding in report("two_mistakes", "--waive", "kernel.cu:7")["findings"]]
    assert "global-race" in found
    assert "uninitialised" not in found


def test_a_long_launch_shows_progress_on_a_terminal(cpu, kernel, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr("rawconv.cpu.machine.progress._SECONDS_BEFORE_PROGRESS", 0)
    monkeypatch.setattr("rawconv.cpu.machine.grid._THREADS_A_BATCH", 128)
    kernel("twice")[6, 64](cpu.array(X), cpu.zeros(384, "f"))
    assert re.fullmatch(r"(emulating twice: [24] of 6 blocks in .*?\r)+ +\r", terminal.getvalue())

"""`rawconv conv`."""

import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import rawconv as rc
from rawconv.cli.main import main
from rawconv.kernels import sources
from rawconv.ops import limits, plan, trial
from rawconv.problems import suites

SMALL = "-n 1 -c 4 -k 4 --size 6x6 --filter 3"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def conv(arguments, status=0, stdin=None):
    result = CliRunner().invoke(main, ["conv", *shlex.split(arguments)], input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def records(arguments, **options):
    return json.loads(conv(f"{arguments} --json", **options).stdout)


def test_no_arguments_runs_a_small_verified_example(device):
    output = conv("").stdout
    assert "passed (all 12,544 checked)" in output
    assert ("emulated" in output) == device.info.emulated


def test_every_direction_runs_and_its_record_reads_back(tmp_path):
    found = records(f"{SMALL} --stride 2 --bias --direction all --save out")
    assert [(each["problem"].get("direction"), each["passed"]) for each in found] == [
        (None, True),
        ("data", True),
        ("weights", True),
    ]
    again = records("- --dry-run", stdin=json.dumps(found))
    assert [each["problem"] for each in again] == [each["problem"] for each in found]
    folder = sorted((tmp_path / "out").iterdir())[-1]
    assert np.allclose(np.load(folder / "bias.npy"), np.load(folder / "y.npy").sum((0, 2, 3), "f"), atol=1e-5)
    assert records(f"{SMALL} --stride 2 --direction data --y {folder / 'y.npy'}")[0]["passed"]
    assert "--y are not used" in conv(f"{SMALL} --dry-run --y {folder / 'y.npy'}").stderr


@pytest.mark.parametrize(
    "arguments",
    [
        f"{SMALL} --dtype int8 --out-dtype int8 --scaled --bias --activation relu --vector 4 --repeats 2",
        f"{SMALL} --dtype bf16 --layout nhwc --algorithm tables --x checkerboard --w ones",
        f"{SMALL} --dtype tf32 --padding same --stride 2,1 --data integers --seed 5",
        "--op shift -n 2 -c 8 -k 8 --size 5x5 --border unshifted",
        "--op gemm -m 9 -n 8 -k 7 --trans-a",
        "awkward10 --only one_output --only 'int8_*'",
        "1 1 0 1 1 4 4 3 9 1 1 0 0",
    ],
)
def test_runs_and_passes(arguments):
    found = records(arguments)
    assert found
    assert all(record["passed"] is True and record["time_us"] > 0 for record in found)


@pytest.mark.parametrize(
    "arguments",
    [
        "--dtype bf16 A=1 ./bin/MIOpenDriver conv -n 8 -k 4 --bias 1 --verify 0 -F 1",
        "convfp16 -n 8 -k 4 -b 1 --dtype=bf16",
        "'MIOpenDriver convbfp16 -n 8' -k 4 --bias",
        "--op conv -n 8 -c 3 -k 4 --size 32 --filter 3x3 --dtype bf16 --bias",
    ],
)
def test_pasted_lines_mix_with_our_flags(arguments):
    (record,) = records(f"{arguments} --dry-run")
    assert rc.ConvProblem(**record["problem"]) == rc.ConvProblem(8, 3, 4, (32, 32), (3, 3), dtype="bf16", bias=True)


def test_a_dry_run_needs_no_device_and_reads_back():
    listed = conv("networks24 --dry-run --json --dtype tf32 --device hip:99").stdout
    assert records("- --dry-run", stdin=listed) == json.loads(listed)


def test_the_users_files_give_the_problem_and_the_tensors_are_saved():
    x, w = np.arange(24.0).reshape(1, 2, 12), np.array([[[1, 0], [0, -1]]])
    np.save("x.npy", x)
    np.save("w.npy", w)
    (record,) = records("--x x.npy --w w.npy --save out --no-verify")
    assert record["passed"] is None
    assert np.load("out/y.npy").tolist() == [[[-13.0] * 11]]
    assert "has shape (1, 2, 12)" in conv(f"{SMALL} --x x.npy", 2).stderr
    np.save("x.npy", x * 10)
    assert "does not fit in int8" in conv("--x x.npy --w w.npy --dtype int8", 2).stderr


def test_a_wrong_result_fails(monkeypatch):
    monkeypatch.setattr(plan.Plan, "__call__", lambda self, x, w, y: y.fill_bytes(0))
    monkeypatch.setattr(
        "rawconv.ops.trial.bench", lambda *args, **options: type("T", (), {"median_us": 1, "warnings": ()})
    )
    assert "FAILED" in conv(SMALL, 1).stdout


def test_a_problem_too_large_for_memory_is_refused_before_allocating(monkeypatch):
    monkeypatch.setattr("rawconv.reference.data.operands", None)
    assert "GiB of memory" in conv("-n 1000000 -c 1024 --size 1024x1024", 2).stderr


def test_the_cpu_device_suggests_a_smaller_problem():
    message = conv("-n 64 -c 256 -k 256 --size 56x56 --padding 1 --device cpu", 2).stderr
    assert "too large for the CPU device" in message
    (record,) = records(message.partition("rawconv conv ")[2] + " --dry-run")
    assert limits.emulation_seconds(rc.ConvProblem(**record["problem"])) <= 5


def test_every_suggestion_is_small_enough_and_spelled_right():
    for problem in (problem for name in suites.NAMES for problem in suites.load(name).values()):
        small = limits.smaller(problem)
        assert limits.emulation_seconds(small) <= 5
        assert rc.ConvProblem(**records(f"{limits.as_flags(small)} --dry-run")[0]["problem"]) == small


def test_a_listed_kernel_can_be_forced():
    (listed,) = records(f"{SMALL} --list-kernels")
    config = [kernel["config"] for kernel in listed["kernels"] if kernel["prebuilt"]][-1]
    assert records(f"{SMALL} --config '{json.dumps(config)}'")[0]["config"] == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("core43", "Did you mean core42"),
        ("--direction weights --activation relu", "has no epilogue"),
        ("--size 4x4 --filter 5", "output is empty"),
        ("--op gemm --stride 2", "a gemm problem has no 'stride'"),
        (f"{SMALL} --x nothing", "neither a kind of data"),
        (f"{SMALL} --config [1]", "config must be a dict"),
        ("core42 --only nothing", "matches none"),
    ],
)
def test_bad_input_exits_with_2_and_prints_no_result(arguments, message):
    result = conv(arguments, 2)
    assert message in result.stderr
    assert result.stdout == ""


def test_names_cannot_drive_the_terminal_or_leave_the_folder(tmp_path):
    rows = [{"name": name, "n": 1, "c": 1, "k": 1, "size": 1, "filter": 1} for name in ("\x1b[2J[red]", "../up")]
    assert "\\x1b[2J[red]" in conv("- --save out", stdin=json.dumps(rows)).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert len(list(tmp_path.glob("out/*/y.npy"))) == 2


@pytest.mark.parametrize("front", ["sudo", "$ env A=1", "time rocprofv3"])
@pytest.mark.parametrize(
    "line", ["./MIOpenDriver conv -n 7 -F 1", "./example_convnd_fwd_xdl 1 2 1 1 7 4 4 3 9 1 1 0 0"]
)
def test_words_before_a_pasted_program_are_dropped(front, line):
    assert [record["problem"]["n"] for record in records(f"--dry-run {front} {line}")] == [7]


@pytest.mark.parametrize("end", [" # the first layer", " 2>&1 | tee log", " > log", ";"])
@pytest.mark.parametrize("program", ["", "make && ./example_convnd_fwd_xdl "])
def test_composable_kernels_line_ends_where_the_command_does(program, end):
    (record,) = records("--dry-run -", stdin=f"{program}1 2 1 1 7 4 4 3 9 1 1 0 2{end}")
    assert record["problem"]["pad_right"] == [2]


def test_ckprofilers_arguments_are_not_taken_for_the_examples():
    assert "ckProfiler's arguments" in conv("./ckProfiler grouped_conv_fwd 1 1 0 1 7 4 4 3 9 1 1 0 0", 2).stderr


@pytest.mark.parametrize("failing", ["rawconv.ops.trial.run", "rawconv.runtime.device.Device"])
def test_an_errors_notes_are_printed(monkeypatch, failing):
    def fault(*args):
        error = rc.KernelError("it faulted")
        error.add_note("Some advice.")
        raise error

    monkeypatch.setattr(failing, fault)
    assert "it faulted\n  Some advice." in conv(SMALL, 3).stderr


def test_a_list_is_loaded_in_parallel_and_in_order(device):
    problems = [rc.ConvProblem(n, 4, 4, (6, 6), 3, dtype=dtype) for n in (1, 2) for dtype in ("fp16", "int8")]
    too_large = rc.ConvProblem(1 << 20, 1024, 4, (1024, 1024), 3)
    assert list(trial.load_ahead([too_large, *problems], device, trial.Settings())) == [too_large, *problems]
    loads = sources.load.cache_info().misses
    for problem in problems:
        rc.plan(problem, device)
    assert sources.load.cache_info().misses == loads

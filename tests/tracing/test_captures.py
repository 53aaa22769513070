"""Captures of a program on the stand-in, whose kernels are C there, replayed as PTX on the CPU device."""

import re
import stat

import numpy as np
import pytest
from click.testing import CliRunner

import rawconv as rc
from rawconv.cli.main import main
from tests.tracing.conftest import HERE

PROGRAM = """
gain, size = c_uint64(), c_size_t()
cuda.cuModuleGetGlobal_v2(byref(gain), byref(size), module, b"gain")
upload(gain.value, "f", 10)
x, y, sums = array("4f", 1, 2, 3, 4), array("2f", 5, 6), array("2f", 0, 0)
scale_by(2, x + 4, 3), scale_by(3, x, 1)
launch(gather, table(iQQ=[2, array("2Q", x + 12, y), sums]))
launch(sample, table(Q=[made("cuTexObjectCreate", None, None, None).value]))
print(values(sums, "2f"))
"""


@pytest.fixture(scope="module")
def cases(rig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured")
    done = rig.python(folder, PROGRAM, "--capture", "cases")
    assert (done.returncode, done.stdout) == (0, "(80.0, 5.0)\n"), done.stderr
    assert "incomplete: argument 1 may be a texture object" in done.stderr
    return {path.stem.split("-")[2]: path for path in (folder / "cases").iterdir()}


def rawconv(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def test_the_first_launch_of_each_kernel_is_saved_for_its_owner_alone(cases):
    assert sorted(path.name.partition("-")[2] for path in cases["scale"].parent.iterdir()) == [
        "0001-scale.rcap",
        "0003-gather.rcap",
        "0004-sample.rcap",
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in cases.values()} == {0o600}


def test_variables_and_interior_pointers_replay(cases):
    assert rc.replay(cases["scale"], "cpu").output("argument 2").tolist() == [40, 60, 80]


def test_a_table_behind_a_struct_moves_and_so_do_the_pointers_that_the_kernel_writes(cases):
    report = rc.replay(cases["gather"], "cpu")
    assert set(report.comparisons) == {"argument 1 (byte 8)", "argument 1 (byte 16)"}
    assert report.output("argument 1 (byte 16)").view(np.float32).tolist() == [80, 5]


def test_what_is_missing_is_said_at_replay(cases):
    assert "the capture is incomplete: argument 1 may be a texture" in str(rc.replay(cases["sample"], "cpu"))


def test_memory_past_the_limit_is_said_at_capture(rig, tmp_path):
    done = rig.python(tmp_path, "scale_by(2, array('2000000x'), 0)", "--capture", ".", "--capture-limit", "1")
    assert "incomplete: argument 2 reaches an allocation of 1.907 MiB, past the limit of 1 MiB" in done.stderr


def test_a_new_build_is_held_to_the_capture_and_guarded(cases):
    source = (HERE / "kernels.cu").read_text()
    wrong = rc.compile(source.replace("a * gain", "a"), target="sm_80")
    overrunning = rc.compile(source.replace("threadIdx.x < n", "threadIdx.x <= n"), target="sm_80")
    assert not rc.replay(cases["scale"], "cpu", wrong, check=False)
    assert rc.replay(cases["scale"], "cpu", overrunning, check=False).kinds == ("overrun",)


def test_guard_bench_and_inspect_take_a_capture(cases):
    assert rc.guard(cases["gather"]).runs == 3
    assert rc.bench(cases["scale"], seconds=0.01).median_us > 0
    assert "3 guarded runs" in rawconv("replay", cases["scale"], "--guard", "--time").output
    shown = rawconv("inspect", cases["scale"]).output
    assert re.search(r"scale\[grid=\(1, 1, 1\), block=\(32, 1, 1\)\]\(2.0, 0x\w+4, 3\)", shown), shown
    assert re.search(r"argument 2 +0x\w+ +float32\[3\] +yes", shown) and "gather" not in shown


@pytest.mark.parametrize("kernel", ["scale", "gather"])
def test_an_exported_reproducer_builds_passes_and_can_fail(rig, cases, tmp_path, kernel):
    folder = tmp_path / "report"
    assert rawconv("replay", cases[kernel], "--export", folder).exit_code == 0
    program = rig.compile(folder / "repro.c", tmp_path / "repro", rig.library, "-Wall", "-Werror")
    assert rig.run(program, cwd=folder).stdout == "passed\n"
    for path in folder.glob("*.after.bin"):
        path.write_bytes(b"\1" * path.stat().st_size)
    failed = rig.run(program, cwd=folder)
    assert failed.returncode == 1 and "bytes differ" in failed.stdout
    assert "is there already" in rawconv("replay", cases[kernel], "--export", folder).output

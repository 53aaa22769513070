"""Tests run through the real libamdhip64, each group in a process of its own: 6.3 on gfx942, and 5.2 on gfx90a."""

import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

from tests.amd.rig import installation

ROOT = Path(__file__).parents[2]


def on_the_rig(folder, *arguments, environment=None, gpus=1):
    """pytest's output, and the numbers of tests that passed and failed."""
    report = folder / "report.xml"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *arguments]
    environment = (environment or installation.emulating_environment()) | {"RAWCONV_RIG_GPUS": str(gpus)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=280)
    output = done.stdout + done.stderr
    assert done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), output
    counts = ElementTree.parse(report).find("testsuite").attrib
    failed = int(counts["failures"]) + int(counts["errors"])
    return output, int(counts["tests"]) - failed - int(counts["skipped"]), failed


def test_the_runtimes_tests(tmp_path):
    output, passed, failed = on_the_rig(tmp_path, "tests/runtime")
    assert not failed and passed > 100, output


def test_the_back_ends_tests_with_two_gpus(tmp_path):
    output, passed, failed = on_the_rig(tmp_path, "tests/amd/on_hip", "tests/amd/on_stand_in", gpus=2)
    assert passed and not failed and "skipped" not in output, output


def test_hiprtc_builds_the_shipped_sources(tmp_path):
    chosen = ("tests/kernels/portable/test_kernels.py", "-k", "expressions or sizes_compiled")
    output, passed, failed = on_the_rig(tmp_path, *chosen)
    assert passed and not failed and "skipped" not in output, output


def test_hip_5(tmp_path):
    paths = ("tests/amd/on_hip", "tests/amd/on_stand_in/hip_5.py", "tests/runtime/test_array.py")
    too_new = "(cooperative and hidden) or another_librarys or another_target or from_the_shipped_source"
    output, passed, failed = on_the_rig(
        tmp_path, *paths, "-k", f"not ({too_new})", environment=installation.hip_5_environment()
    )
    assert not failed and passed > 50, output


def test_a_fault_in_the_interpreter_fails_a_test_that_checks_nothing(tmp_path):
    output, passed, failed = on_the_rig(tmp_path, "tests/amd/on_stand_in/faulty.py")
    assert (passed, failed) == (1, 2), output
    assert "overrun: out-of-bounds write of 4 bytes" in output and "`v_cubeid_f32" in output

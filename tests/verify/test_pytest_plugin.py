import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = """
import sys

def test_nothing_heavy_is_imported():
    assert "numpy" not in sys.modules

def test_device(device):
    assert device.info.kind == "cpu"
"""


def run_pytest(folder, *options):
    (folder / "test_mine.py").write_text(TESTS)
    environment = {name: value for name, value in os.environ.items() if name != "RAWCONV_DEVICE"}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "rawconv.pytest_plugin", *options]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False).stdout


def test_the_fixture_gives_the_cpu_device_and_costs_nothing_until_used(tmp_path):
    assert "2 passed" in run_pytest(tmp_path)


def test_a_device_that_is_missing_is_an_error_and_no_skip(tmp_path):
    assert "1 passed, 1 error" in run_pytest(tmp_path, "--rawconv-device", "cuda:99")

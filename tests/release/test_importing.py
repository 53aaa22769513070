"""What importing rawconv costs, and what it asks of the operating system."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
OBJECTS = [str(ROOT / "ptx" / "sm_80" / "portable_copy.ptx"), str(ROOT / "hsaco" / "gfx942" / "portable_copy.hsaco")]

# The standard library and NumPy choose their own ways first. This imitates Windows only in what it lacks.
WITHOUT_POSIX = """
import mmap, os, pathlib, shutil, subprocess, sys, tempfile, numpy
for name in ("fcntl", "grp", "pwd", "resource", "termios", "tty", "posix"):
    sys.modules[name] = None
for name in ("sysconf", "fork", "register_at_fork", "pread", "uname", "getuid", "sched_getaffinity", "O_NONBLOCK"):
    vars(os).pop(name, None)
for name in [name for name in vars(mmap) if name.startswith(("MAP_", "PROT_", "MADV_"))]:
    delattr(mmap, name)
from rawconv.cli.main import main
def rawconv(*args):
    assert not main(args, standalone_mode=False)
"""


def python(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *args], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_loads_nothing_else():
    code = "import importlib, sys, numpy; before = set(sys.modules); import rawconv; print(*set(sys.modules) - before)"
    assert python(code).split() == ["rawconv"]


def test_reading_objects_needs_no_driver_and_nothing_of_posix():
    code = """
for path in sys.argv[1:]:
    rawconv("inspect", path)
    rawconv("diff", path, path)
assert not [name for name in sys.modules if name.startswith(("rawconv.drivers", "rawconv.runtime"))]
"""
    listing = python(WITHOUT_POSIX + code, *OBJECTS)
    assert "ptx sm_80" in listing and "hsaco gfx942" in listing


def test_the_cpu_device_needs_nothing_of_posix():
    code = 'rawconv("replay", "tests/fixtures/formats/capture-v1.rcap", "--device", "cpu", "--json")'
    assert '"passed": true' in python(WITHOUT_POSIX + code)

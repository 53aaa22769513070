"""Time `rawconv inspect` from the shell, on a small object and beside `cuobjdump -res-usage` on a large library.

    pip download --no-deps nvidia-curand && unzip nvidia_curand-*.whl
    python tools/bench_inspect.py nvidia/cu13/lib/libcurand.so.10

The commands take turns, so that a busy machine slows them alike. Exits with 1 if a goal is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from rawconv.cli.common import table

SMALL_GOAL_SECONDS = 0.3
MEMORY_GOAL = 2  # times the library's size
SMALL_SOURCE = "__global__ void saxpy(float a, const float* x, float* y, int n) { y[n] += a * x[n]; }"
# In a process of its own: a child's peak memory starts at its parent's.
BUILD_SMALL = (
    "import sys, rawconv; image = rawconv.compile(sys.argv[1], target='sm_90', output='cubin').images[0]; "
    "open(sys.argv[2], 'wb').write(image.data)"
)


class Run(NamedTuple):
    wall: float
    cpu: float
    peak_bytes: int


def run(command: list[str], environment: dict[str, str]) -> Run:
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}")
    return Run(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def measure(commands: dict[str, list[str]], repeats: int) -> dict[str, Run]:
    """The median times and the largest peak of each command, after one round that warms the caches."""
    with tempfile.TemporaryDirectory() as folder:
        # Python's bytecode is cached, as it is after `pip install`.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        rounds = [{name: run(args, environment) for name, args in commands.items()} for _ in range(repeats + 1)][1:]
    return {
        name: Run(
            statistics.median(runs[name].wall for runs in rounds),
            statistics.median(runs[name].cpu for runs in rounds),
            max(runs[name].peak_bytes for runs in rounds),
        )
        for name in commands
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", type=Path)
    parser.add_argument("--repeats", type=int, default=21)
    options = parser.parse_args()
    in_wheel = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin", "cuobjdump")
    inspect, library = [sys.executable, "-m", "rawconv", "inspect"], str(options.library)
    with tempfile.TemporaryDirectory() as folder:
        small = str(Path(folder, "saxpy.cubin"))
        subprocess.run([sys.executable, "-c", BUILD_SMALL, SMALL_SOURCE, small], check=True)
        commands = {
            "inspect SMALL": [*inspect, small],
            "inspect LIBRARY": [*inspect, library],
            "inspect LIBRARY --json": [*inspect, library, "--json"],
            "cuobjdump -res-usage LIBRARY": [
                str(in_wheel) if in_wheel.exists() else "cuobjdump",
                "-res-usage",
                library,
            ],
        }
        results = measure(commands, options.repeats)

    size = options.library.stat().st_size
    print(f"{options.library.name}: {size / 1e6:.0f} MB; medians of {options.repeats} runs")
    rows = [(name, f"{r.wall:.3f}", f"{r.cpu:.3f}", f"{r.peak_bytes / 1e6:.0f}") for name, r in results.items()]
    print(table(("command", "wall s", "CPU s", "peak MB"), rows, right=("wall s", "CPU s", "peak MB")))
    one, listing, _, theirs = results.values()
    goals = {
        f"a small object in under {SMALL_GOAL_SECONDS} s": one.wall < SMALL_GOAL_SECONDS,
        "the library no slower than cuobjdump": listing.wall <= theirs.wall,
        f"in under {MEMORY_GOAL} times its size": listing.peak_bytes < MEMORY_GOAL * size,
    }
    for goal, met in goals.items():
        print(f"{'met' if met else 'MISSED'}: {goal}")
    return 0 if all(goals.values()) else 1


if __name__ == "__main__":
    sys.exit(main())

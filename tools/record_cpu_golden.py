"""Record a GPU's outputs for the tests that hold the CPU device to them.

Run it on an H100 after adding or changing a case under tests/cpu/:

    python tools/record_cpu_golden.py [NAME...]
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import rawconv as rc
from rawconv.storage import write_atomically
from tests.cpu.ptx import hopper_runs, recordings, triton_runs
from tests.cpu.ptx.instructions import cases, hopper_cases
from tests.cpu.ptx.instructions.runner import run_cases
from tests.cpu.ptx.kernel_cases import run_kernels

FAMILIES = cases.FAMILIES | hopper_cases.FAMILIES


def run_each(runs: dict[str, Any], device: rc.Device) -> dict[str, Any]:
    return {name: run(device) for name, run in runs.items()}


WHOLE = {
    "kernels": run_kernels,
    "hopper_runs": functools.partial(run_each, hopper_runs.RUNS),
    "triton_runs": functools.partial(run_each, triton_runs.RUNS),
}


def main() -> None:
    names = [*FAMILIES, *WHOLE]
    parser = argparse.ArgumentParser(description="Record a GPU's outputs for the CPU device's tests.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--folder", type=Path, default=recordings.FOLDER, help="where to write")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is nothing named {', '.join(sorted(unknown))}")
    device = rc.Device("cuda")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names or names:
        arrays = WHOLE[name](device) if name in WHOLE else run_cases(device, list(FAMILIES[name]()))
        data = recordings.encode(device, arrays)
        write_atomically(options.folder / f"{name}.xz", data)
        print(f"{name}: {len(arrays)} results from {device.info.name}, {len(data)} bytes")


if __name__ == "__main__":
    try:
        main()
    except rc.Error as error:
        sys.exit(f"record_cpu_golden: {error}")

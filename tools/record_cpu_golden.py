"""Record a GPU's outputs for the tests that hold the CPU device to them.

Run it on an NVIDIA GPU of sm_80 or later after adding or changing a case under tests/cpu/:

    python tools/record_cpu_golden.py [NAME...]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import rawconv as rc
from rawconv.storage import write_atomically
from tests.cpu.ptx import recordings
from tests.cpu.ptx.instructions.cases import FAMILIES
from tests.cpu.ptx.instructions.runner import run_cases
from tests.cpu.ptx.kernel_cases import run_kernels


def main() -> None:
    names = [*FAMILIES, "kernels"]
    parser = argparse.ArgumentParser(description="Record a GPU's outputs for the CPU device's tests.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--folder", type=Path, default=recordings.FOLDER, help="where to write")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is nothing named {', '.join(sorted(unknown))}")
    device = rc.Device("cuda")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names or names:
        arrays = run_kernels(device) if name == "kernels" else run_cases(device, list(FAMILIES[name]()))
        data = recordings.encode(device, arrays)
        write_atomically(options.folder / f"{name}.xz", data)
        print(f"{name}: {len(arrays)} results from {device.info.name}, {len(data)} bytes")


if __name__ == "__main__":
    try:
        main()
    except rc.Error as error:
        sys.exit(f"record_cpu_golden: {error}")

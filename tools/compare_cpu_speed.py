"""Time the CPU device against that of another checkout, on the same launches. Exits 1 if a limit is passed.

The other checkout captures its own convolutions and a saxpy, so both run the same PTX on the same bytes. Each then
replays them in turn, in a process of its own. Only the launches are timed, by the least CPU time of several.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rawconv as rc

ELEMENTS = 1_000_000
SAXPY = """
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i] + y[i];
}
"""
LAYERS: dict[str, dict[str, Any]] = {
    "fp32 convolution": {"dtype": "fp32"},
    "depthwise convolution": {"dtype": "fp32", "groups": 64, "size": (56, 56)},
    "int8 convolution": {"dtype": "int8", "layout": "nhwc"},
    "fp16 convolution": {"dtype": "fp16", "layout": "nhwc"},
    "fp16 convolution, NCHW": {"dtype": "fp16"},
    "tf32 convolution": {"dtype": "fp32", "precision": "tf32", "layout": "nhwc"},
}
MOST_PLAIN, MOST_WITH_EXACT_SUMS, MOST_CHECKED = 1.2, 3.0, 5.0


def capture(folder: Path) -> None:
    device, generator = rc.Device("cpu"), np.random.default_rng(0)
    saxpy = device.load(rc.compile(SAXPY, target="sm_80")).kernel("saxpy", "float a, const float* x, float* y, int n")
    x, y = (device.array(generator.random(ELEMENTS, "f")) for _ in "xy")
    rc.capture(folder / "saxpy", saxpy[-(-ELEMENTS // 256), 256], 2.0, x, y, ELEMENTS)
    for name, fields in LAYERS.items():
        usual: dict[str, Any] = {"n": 2, "c": 64, "k": 64, "size": (27, 27), "filter": (3, 3), "pad_left": (1, 1)}
        problem = rc.ConvProblem(**usual | fields)
        x, w, y = (device.empty(shape, problem.dtype) for shape in (problem.x_shape, problem.w_shape, problem.y_shape))
        x, w = (device.array(generator.uniform(-4, 4, array.shape).astype(array.dtype)) for array in (x, w))
        rc.capture(folder / name, rc.plan(problem, device), x, w, device.empty(y.shape, problem.out_dtype))


def serve() -> None:
    """For each capture that is named on standard input, print the seconds of its one launch."""
    device, seconds = rc.Device("cpu"), []
    backend: Any = getattr(device, "backend", None) or vars(device)["_backend"]
    submit = backend.submit

    def timed(stream: int, work: Callable[[], object]) -> None:
        start = time.process_time()
        submit(stream, work)
        if hasattr(work, "func"):  # a launch, and not a copy
            seconds.append(time.process_time() - start)

    backend.submit = timed
    for line in sys.stdin:
        seconds.clear()
        rc.replay(line.strip(), device, check=False)
        print(seconds[0], flush=True)  # a replay whose bits differ runs again


def start(tree: Path, arguments: list[str], **variables: str) -> "subprocess.Popen[str]":
    command = [sys.executable, __file__, str(tree), *arguments]
    environment = os.environ | {"PYTHONPATH": str(tree), **variables}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@contextlib.contextmanager
def timer(tree: Path, **variables: str) -> Iterator[Callable[[Path], float]]:
    with start(tree, ["--serve"], **variables) as process:

        def seconds(path: Path) -> float:
            assert process.stdin and process.stdout
            print(path, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield seconds


def compare(other: Path, folder: Path, rounds: int) -> bool:
    here, met = Path(__file__).parents[1], True
    print(f"{'CPU seconds':24}{'other':>8}{'plain':>8}{'ratio':>7}{'limit':>7}{'checked':>9}{'ratio':>7}{'limit':>7}")
    with timer(other) as theirs, timer(here) as ours, timer(here, RAWCONV_CPU_CHECKS="1") as checking:
        for name in ("saxpy", *LAYERS):
            times = [[side(folder / name) for side in (theirs, ours, checking)] for _ in range(rounds)]
            before, plain, checked = np.min(times, axis=0)
            limit = MOST_WITH_EXACT_SUMS if name.startswith(("fp16", "tf32")) else MOST_PLAIN
            met &= plain <= limit * before and checked <= MOST_CHECKED * plain
            print(f"{name:24}{before:8.3f}{plain:8.3f}{plain / before:7.2f}{limit:7.1f}", end="")
            print(f"{checked:9.3f}{checked / plain:7.2f}{MOST_CHECKED:7.1f}", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--capture", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.capture or options.serve:
        capture(options.capture) if options.capture else serve()
        return 0
    with tempfile.TemporaryDirectory() as folder:
        with start(options.other, ["--capture", folder]) as capturing:
            failed = capturing.wait()
        return failed or int(not compare(options.other, Path(folder), options.rounds))


if __name__ == "__main__":
    sys.exit(main())

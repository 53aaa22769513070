"""Time the CPU device: a saxpy of a million elements, and a convolution of 100 MFLOP with each kind of kernel.

Each runs once, in a fresh process, from prebuilt PTX where there is one, so the times include loading it. Exits 1 if a
target is missed.
"""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import rawconv as rc

ELEMENTS = 1_000_000
BLOCK = 256
SAXPY = """
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i] + y[i];
}
"""
SAXPY_SECONDS = 0.5
CONVOLUTION_SECONDS = 10.0
MOST_MEGABYTES = 1000


class Convolution(NamedTuple):
    dtype: str
    layout: str
    n: int = 2
    channels: int = 64
    size: int = 27
    groups: int = 1


CONVOLUTIONS = {
    "fp32 nchw": Convolution("float32", "nchw"),
    "fp32 nhwc": Convolution("float32", "nhwc"),
    "fp16 nchw": Convolution("float16", "nchw"),
    "fp16 nhwc": Convolution("float16", "nhwc"),
    "int8 nhwc": Convolution("int8", "nhwc"),
    "fp32 nchw, depthwise": Convolution("float32", "nchw", n=8, size=105, groups=64),
}


class Measurement(NamedTuple):
    flop: float
    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(work: Callable[[], object], flop: float) -> Measurement:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return Measurement(flop, time.perf_counter() - wall, time.process_time() - cpu, peak)


def saxpy() -> Measurement:
    device, code = rc.Device("cpu"), rc.compile(SAXPY, target="sm_80")
    x, y = device.array(np.arange(ELEMENTS, dtype="f")), device.array(np.ones(ELEMENTS, "f"))

    def work() -> None:
        kernel = device.load(code).kernel("saxpy", "float a, const float* x, float* y, int n")
        kernel[-(-ELEMENTS // BLOCK), BLOCK](2.0, x, y, ELEMENTS)

    measurement = measure(work, 2 * ELEMENTS)
    rc.assert_close(y, 2 * np.arange(ELEMENTS, dtype="f") + 1)
    return measurement


def convolve(shape: Convolution) -> Measurement:
    os.environ["RAWCONV_NO_COMPILE"] = "1"
    generator = np.random.default_rng(0)
    per_group = shape.channels // shape.groups
    x, w = (
        generator.uniform(-4, 4, extents).astype(shape.dtype)
        for extents in ((shape.n, shape.channels, shape.size, shape.size), (shape.channels, per_group, 3, 3))
    )
    if shape.layout == "nhwc":
        x, w = (np.ascontiguousarray(array.transpose(0, 2, 3, 1)) for array in (x, w))
    options: dict[str, Any] = {"padding": 1, "groups": shape.groups, "layout": shape.layout}
    results = []
    flop = 2 * x.size * per_group * 9
    measurement = measure(lambda: results.append(rc.conv(x, w, device="cpu", **options)), flop)
    rc.assert_close(results[0], rc.reference.conv(x, w, **options))
    return measurement


def main() -> int:
    missed = False
    print(f"{'':22}{'MFLOP':>8}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}{'target s':>10}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = [("saxpy", SAXPY_SECONDS, pool.submit(saxpy))]
        jobs += [(name, CONVOLUTION_SECONDS, pool.submit(convolve, shape)) for name, shape in CONVOLUTIONS.items()]
        for name, target, job in jobs:
            flop, seconds, cpu_seconds, megabytes = job.result()
            met = seconds < target and megabytes < MOST_MEGABYTES
            missed |= not met
            verdict = "met" if met else "MISSED"
            print(
                f"{name:22}{flop / 1e6:8.0f}{seconds:8.2f}{cpu_seconds:8.2f}{megabytes:9.0f}{target:10.1f}  {verdict}"
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

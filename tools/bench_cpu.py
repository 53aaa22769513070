"""Time the CPU device: a saxpy of a million elements, and a convolution of 100 MFLOP with each kind of kernel.

Each runs once, in a fresh process, from prebuilt PTX where there is one, so the times include loading it. Exits 1 if a
target is missed. `--estimates` instead compares rawconv.cpu.speed's estimates with the times of awkward problems.
"""

import argparse
import functools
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
from rawconv.cpu.speed import emulation_seconds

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
AWKWARD = (
    rc.ConvProblem(1, 4096, 1, (3, 3), (3, 3)),
    rc.ConvProblem(1, 1, 1, (256, 256), (15, 15)),
    rc.ConvProblem(1, 512, 512, (7, 7), (7, 7), groups=512),
    rc.ConvProblem(1, 512, 2048, (1, 1), (1, 1)),
    rc.ConvProblem(4, 2, 2, (512, 512), (3, 3)),
    rc.ConvProblem(8, 64, 64, (58, 58), (3, 3), groups=64, layout="nhwc"),
    rc.ConvProblem(2, 128, 128, (30, 30), (3, 3)),
    rc.ConvProblem(2, 128, 128, (30, 30), (3, 3), dtype="fp32"),
    rc.GemmProblem(m=1, n=1, k=8192, dtype="fp32"),
    rc.ConvProblem(2, 64, 128, (29, 29), (3, 3), stride=(2, 2), direction="data"),
    rc.ConvProblem(4, 32, 64, (30, 30), (3, 3), direction="weights"),
)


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


def compare_estimates() -> None:
    print(f"{'CPU seconds':44}{'estimate':>10}{'cpu':>10}{'cpu:sm_90':>10}")
    for problem in AWKWARD:
        seconds = [emulation_seconds(problem)]
        for device in map(rc.Device, ("cpu", "cpu:sm_90")):
            operands = [device.zeros(operand.shape, operand.dtype) for operand in problem.operands]
            seconds.append(measure(functools.partial(rc.plan(problem, device), *operands), problem.flop).cpu_seconds)
        print(f"{problem.label:38}{problem.math:6}" + "".join(f"{each:10.3f}" for each in seconds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--estimates", action="store_true")
    if parser.parse_args().estimates:
        compare_estimates()
        return 0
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

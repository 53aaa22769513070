"""The host's cost of one launch with three arrays, an int and a float: rawconv and its peers, in one process.

Needs an NVIDIA GPU and a C compiler. A peer that is not installed is left out. Exits 1 if a target is missed.
"""

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import rawconv as rc

Loop = Callable[[int], None]
Loops = dict[str, Loop]

SIZE = BLOCK = 128
PROTOTYPE = "const float* x, const float* y, float* z, int n, float a"
SOURCE = f"""extern "C" __global__ void axpy({PROTOTYPE}) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) z[i] = a * x[i] + y[i];
}}"""
C_LOOP = """
typedef int Launch(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
int loop(Launch* launch, void* function, void* x, void* y, void* z, int n, int count) {
  float a = 2;
  void* params[] = {&x, &y, &z, &n, &a};
  int status = 0;
  for (int i = 0; i < count; i++) status |= launch(function, 1, 1, 1, n, 1, 1, 0, 0, params, 0);
  return status;
}"""

BASELINE, CHECKED, NEW_GRID = "C loop", "rawconv launcher", "rawconv kernel[grid, block], new grid"
NO_CONTEXT = "rawconv launcher, no context current"
TENSORS = "rawconv launcher, PyTorch tensors"
MOST_OVER_BASELINE = {CHECKED: 1.5, TENSORS: 1.6}
MUST_BEAT = {
    CHECKED: ("CuPy", "Triton, compiled", "Triton, jit", "cuda.bindings", "cuda.core, scalars wrapped on each call"),
    NEW_GRID: ("CuPy",),
}


class Case:
    """The kernel and its arrays, which every contender launches."""

    def __init__(self) -> None:
        self.device = rc.Device("cuda")
        self.code = rc.compile(SOURCE, target=self.device, output="cubin")
        self.kernel = self.device.load(self.code).kernel("axpy", PROTOTYPE)
        self.arrays = [self.device.array(np.full(SIZE, value, "f")) for value in (1, 3, 0)]
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.context = ctypes.c_void_p()
        self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(self.context), 0)
        self.driver.cuCtxSetCurrent(self.context)


def c_loop(case: Case) -> Loops:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "loop.so")
        command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", str(library)]
        subprocess.run(command, input=C_LOOP, text=True, check=True)
        function = ctypes.CDLL(str(library)).loop
    pointers = [ctypes.c_void_p(value) for value in (case.kernel.handle, *(array.address for array in case.arrays))]

    def loop(count: int) -> None:
        if status := function(case.driver.cuLaunchKernel, *pointers, SIZE, count):
            raise RuntimeError(f"cuLaunchKernel failed with {status}")

    return {BASELINE: loop}


def calling(launch: Any, x: Any, y: Any, z: Any) -> Loop:
    def loop(count: int) -> None:
        for _ in range(count):
            launch(x, y, z, SIZE, 2.0)

    return loop


def rawconv_loops(case: Case) -> Loops:
    kernel, (x, y, z) = case.kernel, case.arrays
    launch, data = kernel.launcher(1, BLOCK), kernel.pack(x, y, z, SIZE, 2.0)
    apart = calling(case.device.load(case.code).kernel("axpy", PROTOTYPE).launcher(1, BLOCK), x, y, z)

    def new_grid(count: int) -> None:
        for index in range(count):
            kernel[1 + index % 100, BLOCK](x, y, z, SIZE, 2.0)

    def new_tuple_grid(count: int) -> None:
        for index in range(count):
            kernel[(1 + index % 100, 1), (BLOCK, 1)](x, y, z, SIZE, 2.0)

    def keywords(count: int) -> None:
        for _ in range(count):
            launch(x, y, z, n=SIZE, a=2.0)

    def raw(count: int) -> None:
        for _ in range(count):
            launch.raw(data)

    def no_context(count: int) -> None:
        case.driver.cuCtxSetCurrent(None)
        apart(count)
        case.driver.cuCtxSetCurrent(case.context)

    return {
        CHECKED: calling(launch, x, y, z),
        NEW_GRID: new_grid,
        f"{NEW_GRID} as a tuple": new_tuple_grid,
        "rawconv launcher, two keywords": keywords,
        "rawconv launcher.raw": raw,
        NO_CONTEXT: no_context,
    }


def struct_loops(case: Case) -> Loops:
    """The same work, with its arguments in one struct, and beside a tensor map that it does not use."""
    fields = PROTOTYPE.replace(",", ";")
    body = "{ int i = threadIdx.x; if (i < j.n) j.z[i] = j.a * j.x[i] + j.y[i]; }"
    declared = f"struct Job {{ {fields}; }};"
    code = rc.compile(f'{declared} extern "C" __global__ void axpy(Job j) {body}', target=case.device)
    launch = case.device.load(code).kernel("axpy", f"{declared} Job j").launcher(1, BLOCK)
    x, y, z = case.arrays

    def in_struct(count: int) -> None:
        for _ in range(count):
            launch({"x": x, "y": y, "z": z, "n": SIZE, "a": 2.0})

    loops: Loops = {"rawconv launcher, a struct of arrays": in_struct}
    if int(case.device.info.target.removeprefix("sm_")) >= 90:
        source = "#include <cuda.h>\n" + SOURCE.replace(
            PROTOTYPE, f"const __grid_constant__ CUtensorMap m, {PROTOTYPE}"
        )
        module, box = case.device.load(rc.compile(source, target=case.device)), rc.tensor_map(x, 32)
        mapped = module.kernel("axpy", f"CUtensorMap m, {PROTOTYPE}").launcher(1, BLOCK)

        def with_map(count: int) -> None:
            for _ in range(count):
                mapped(box, x, y, z, SIZE, 2.0)

        loops["rawconv launcher, and a tensor map"] = with_map
    return loops


def cupy_loops(case: Case) -> Loops:
    import cupy

    kernel = cupy.RawKernel(SOURCE, "axpy")
    x, y, z = map(cupy.asarray, case.arrays)

    def loop(count: int) -> None:
        for _ in range(count):
            kernel((1,), (BLOCK,), (x, y, z, np.int32(SIZE), np.float32(2.0)))

    def ready(count: int) -> None:
        args = (x, y, z, np.int32(SIZE), np.float32(2.0))
        for _ in range(count):
            kernel((1,), (BLOCK,), args)

    ours = calling(case.kernel.launcher(1, BLOCK), x, y, z)
    return {"CuPy": loop, "CuPy, scalars ready": ready, "rawconv launcher, CuPy arrays": ours}


def triton_loops(case: Case) -> Loops:
    import torch
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # where Triton looks names up

    # Triton would read annotations as its own types.
    @triton.jit
    def axpy(x, y, z, n, a):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        i = tl.program_id(0) * 128 + tl.arange(0, 128)
        tl.store(z + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

    tensors = [torch.from_dlpack(array) for array in case.arrays]
    compiled = axpy[(1,)](*tensors, SIZE, 2.0)
    return {
        "Triton, compiled": calling(compiled[(1, 1, 1)], *tensors),
        "Triton, jit": calling(axpy[(1,)], *tensors),
        TENSORS: calling(case.kernel.launcher(1, BLOCK), *tensors),
    }


def bindings_loops(case: Case) -> Loops:
    from cuda.bindings import driver

    function, stream = driver.CUfunction(case.kernel.handle), driver.CUstream(0)
    x, y, z = (array.address for array in case.arrays)
    types = (ctypes.c_void_p,) * 3 + (ctypes.c_int, ctypes.c_float)

    def loop(count: int) -> None:
        for _ in range(count):
            driver.cuLaunchKernel(function, 1, 1, 1, BLOCK, 1, 1, 0, stream, ((x, y, z, SIZE, 2.0), types), 0)

    return {"cuda.bindings": loop}


def core_loops(case: Case) -> Loops:
    from cuda.core import Device, LaunchConfig, ObjectCode, launch

    device = Device(0)
    device.set_current()
    kernel = ObjectCode.from_cubin(case.code.images[0].data).get_kernel("axpy")
    stream, config = device.default_stream, LaunchConfig(grid=1, block=BLOCK)
    x, y, z = (array.address for array in case.arrays)

    def wrapped(count: int) -> None:
        for _ in range(count):
            launch(stream, config, kernel, x, y, z, np.int32(SIZE), np.float32(2.0))

    def ready(count: int) -> None:
        n, a = np.int32(SIZE), np.float32(2.0)
        for _ in range(count):
            launch(stream, config, kernel, x, y, z, n, a)

    return {"cuda.core, scalars wrapped on each call": wrapped, "cuda.core, scalars ready": ready}


def gather(case: Case) -> Loops:
    """Every contender that is installed, each checked to compute the right answer."""
    loops: Loops = {}
    for make in (c_loop, rawconv_loops, struct_loops, cupy_loops, triton_loops, bindings_loops, core_loops):
        try:
            loops |= make(case)
        except ImportError as error:
            print(f"left out: {error}", file=sys.stderr)
    for name, loop in loops.items():
        case.arrays[2].fill(0)
        loop(200)
        if not (case.arrays[2].numpy() == 5).all():
            raise RuntimeError(f"{name} computed the wrong answer")
    return loops


def measure(case: Case, loops: Loops, runs: int, launches: int) -> dict[str, float]:
    """Median microseconds a launch. The contenders take turns, each on an idle GPU."""
    times: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(runs):
        for name, loop in loops.items():
            case.device.synchronize()
            start = time.perf_counter()
            loop(launches)
            times[name].append((time.perf_counter() - start) / launches * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def misses(costs: dict[str, float]) -> list[str]:
    found = [
        f"{ours} is not faster than {peer}"
        for ours, peers in MUST_BEAT.items()
        for peer in peers
        if peer in costs and costs[ours] >= costs[peer]
    ]
    for ours, most in MOST_OVER_BASELINE.items():
        if costs.get(ours, 0) > most * costs[BASELINE]:
            found.append(f"{ours} costs more than {most} times the {BASELINE}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=41)
    parser.add_argument("--launches", type=int, default=500, help="in each run; few enough not to fill the GPU's queue")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    case = Case()
    costs = measure(case, gather(case), options.runs, options.launches)
    info, missed = case.device.info, misses(costs)
    if options.json:
        print(
            json.dumps({"device": info.name, "driver": info.driver, "microseconds": costs, "missed": missed}, indent=2)
        )
    else:
        print(f"{info.name}, CUDA {info.driver}: µs a launch, median of {options.runs} runs of {options.launches}")
        for name, cost in sorted(costs.items(), key=lambda item: item[1]):
            print(f"{cost:7.2f}  {cost / costs[BASELINE]:5.2f}x  {name}")
        print("\n".join(f"MISSED: {miss}" for miss in missed) or "Every target is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

"""Triton's kernels for sm_90. A run takes a device and gives the result."""

import functools
import json
import math
from pathlib import Path

import numpy as np

import rawconv as rc
from tests.cpu.ptx.hopper_runs import numbers

FOLDER = Path(__file__).parent / "kernels" / "triton_sm90"


def launch(name, grid, inputs, output, sizes, device):
    needs = json.loads((FOLDER / "launches.json").read_text())[name]
    arrays = [device.array(numbers(f"{name} {place}", *given)) for place, given in enumerate(inputs)]
    result, scratch = device.zeros(*output), device.zeros(math.prod(grid) * needs["scratch"] + 1, "u1")
    kernel = device.load((FOLDER / f"{name}.ptx").read_bytes()).kernel()
    kernel.launcher(grid, shared=needs["shared"])(
        *map(rc.ptr, [*arrays, result]), *map(np.int32, sizes), rc.ptr(scratch), rc.ptr(0)
    )
    return result.numpy()


LAUNCHES = {
    "matmul_pointers": ((1, 2), [((64, 336), "float16"), ((336, 128), "float16")], ((64, 128), "float32"), (128, 336)),
    "matmul_tma": ((2, 1), [((80, 336), "float16"), ((48, 336), "float16")], ((80, 48), "float32"), (80, 48, 336)),
    "matmul_tma_fp8": ((2, 2), [((80, 400), "float8_e4m3fn")] * 2, ((80, 80), "float16"), (80, 80, 400)),
    "attention": ((2,), [((128, 64), "float16"), *[((320, 64), "float16")] * 2], ((128, 64), "float16"), (320,)),
}
RUNS = {name: functools.partial(launch, name, *arguments) for name, arguments in LAUNCHES.items()}

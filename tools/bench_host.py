"""The host's time for a repeated rawconv.conv on torch tensors beside F.conv2d's, and for a process's first call.

python tools/bench_host.py [--skip-first-call]
"""

import argparse
import copy
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

import rawconv as rc

ROUNDS, CALLS = 21, 200  # few enough calls that the driver's queue never fills
CHAIN = 10  # layers in a row, which share the cost of starting a backward pass

FIRST_CALL = """
import time, torch
x = torch.randn(32, 64, 56, 56, device="cuda", dtype=torch.half).to(memory_format=torch.channels_last)
w = torch.randn(64, 64, 3, 3, device="cuda", dtype=torch.half).to(memory_format=torch.channels_last)
torch.cuda.synchronize()
start = time.perf_counter()
from rawconv import conv
imported = time.perf_counter()
conv(x, w, padding=1)
torch.cuda.synchronize()
print(f"import {imported - start:.3f} s, call {time.perf_counter() - imported:.3f} s")
"""


def microseconds(call: Callable[[], Any], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls * 1e6


def repeated(memory_format: Any, with_bias: bool) -> list[float]:
    """Our median and PyTorch's, from alternating rounds."""
    shapes = (1, 64, 16, 16), (64, 64, 3, 3)
    x, w = (torch.randn(shape, device="cuda", dtype=torch.half).to(memory_format=memory_format) for shape in shapes)
    bias = torch.randn(64, device="cuda", dtype=torch.half) if with_bias else None
    sides = (lambda: rc.conv(x, w, padding=1, bias=bias), lambda: functional.conv2d(x, w, bias, padding=1))
    return medians(sides)


def layers(memory_format: Any, with_bias: bool) -> list[float]:
    """A switched layer and a plain one, with no gradient, then forward and backward."""
    plain = torch.nn.Conv2d(64, 64, 3, padding=1, bias=with_bias).to("cuda", torch.half, memory_format=memory_format)
    pair = rc.torch.switch(copy.deepcopy(plain)), plain
    x = torch.randn(1, 64, 16, 16, device="cuda", dtype=torch.half).to(memory_format=memory_format).requires_grad_()
    with torch.no_grad():
        forward, gradient = medians([functools.partial(layer, x) for layer in pair]), plain(x)

    def both_ways(layer: Any) -> None:
        torch.autograd.grad(
            functools.reduce(lambda y, _: layer(y), range(CHAIN), x), [x, *layer.parameters()], gradient
        )

    chained = medians([functools.partial(both_ways, layer) for layer in pair], CALLS // CHAIN // 4)
    return [*forward, *(time / CHAIN for time in chained)]


def medians(sides: Sequence[Callable[[], Any]], calls: int = CALLS) -> list[float]:
    rounds = [[microseconds(side, calls) for side in sides] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def first_calls() -> list[str]:
    """The times to import and to get a first result: with our cache and the driver's empty, then in a later process."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"RAWCONV_CACHE": f"{folder}/ours", "CUDA_CACHE_PATH": f"{folder}/driver"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        command = [sys.executable, "-c", FIRST_CALL]
        return [subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--skip-first-call", action="store_true")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}; host microseconds a call, median of {ROUNDS} rounds of {CALLS}")
    for name, memory_format in (("nchw", torch.contiguous_format), ("nhwc", torch.channels_last)):
        for with_bias in (False, True):
            ours, theirs = repeated(memory_format, with_bias)
            case = f"{name}{' with a bias' * with_bias}"
            print(f"{case:18} rawconv.conv {ours:5.1f}   F.conv2d {theirs:5.1f}", flush=True)
            times = layers(memory_format, with_bias)
            print("{:18} switched {:9.1f}   plain {:8.1f}   with backward {:5.1f}, {:5.1f}".format("", *times))
    if not options.skip_first_call:
        cold, later = first_calls()
        print(f"first call with empty caches: {cold}\nfirst call in a later process: {later}")


if __name__ == "__main__":
    main()

"""Planted faults, each beside its right twin, and what rawconv says of them. It needs NVRTC, but no GPU.

Run it with no arguments for them all, or with some of their names.
"""

import functools
import re
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import rawconv as rc

BLOCK = 128
N = 1000
SOURCE = Path(__file__).with_suffix(".cu")
ONE_FAULT = ("scale", "reverse", "rectify", "reverse_blocks", "softmax", "gemm_fp16")
TWO_FAULTS = ("row_means", "gemm_fp32", "depthwise")

Exhibit = Callable[[bool], object]
GALLERY: dict[str, tuple[Exhibit, str]] = {}


def fault(diagnosis: str) -> Callable[[Exhibit], Exhibit]:
    """Register a function that makes its mistake when `planted`, and the pattern that the error must match."""

    def register(exhibit: Exhibit) -> Exhibit:
        GALLERY[exhibit.__name__] = exhibit, diagnosis
        return exhibit

    return register


@functools.cache
def module() -> Any:
    names = [f"{name}<{flag}>" for name in ONE_FAULT for flag in ("false", "true")]
    names += [f"{name}<{flags}>" for name in TWO_FAULTS for flags in ("false, false", "true, false", "false, true")]
    return rc.Device().load(rc.compile(SOURCE, names=names))


def launcher(name: str, *flags: bool, threads: int, prototype: str | None = None) -> Any:
    instance = f"{name}<{', '.join(str(flag).lower() for flag in flags)}>"
    return module().kernel(instance, prototype).launcher(-(-threads // BLOCK), BLOCK)


def scale(*, off_by_one: bool = False, threads: int = N) -> Any:
    return launcher("scale", off_by_one, threads=threads, prototype="float a, const float* x, float* y, int n")


def random(*shape: int, dtype: str = "float32", seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def run(launch: Any, inputs: list[Any], expected: Any, *scalars: Any, **options: Any) -> object:
    """Guard a kernel that takes inputs, one output and scalars, and compare its output."""
    output = np.zeros(expected.shape, expected.dtype)
    return rc.guard(launch, *inputs, output, *scalars, outputs=[output], expected=expected, **options)


@fault(r"ArgumentError: .*\b24\b.*bytes|ArgumentError: .*bytes.*\b24\b")
def short_argument_buffer(planted: bool) -> None:
    x, y = rc.Device().array(random(N)), rc.Device().zeros(N, "float32")
    packed = scale().kernel.pack(2.0, x, y, N)
    scale().raw(packed[:-4] if planted else packed)
    rc.assert_close(y, 2 * random(N))


@fault(r"overrun: y \(argument 3\) .* 100 elements.* too short")
def short_output_buffer(planted: bool) -> None:
    rc.guard(scale(), 2.0, random(N), np.zeros(N - 100 * planted, "float32"), N, outputs=["y"])


@fault(r"stray-read: .* outside x \(argument 2\): it is too short")
def short_input_buffer(planted: bool) -> None:
    rc.guard(scale(), 2.0, random(N - 100 * planted), np.zeros(N, "float32"), N, outputs=["y"])


@fault(r"swapped-arguments: argument 3 was written instead of argument 2")
def swapped_arguments(planted: bool) -> None:
    x, y = random(N), np.zeros(N, "float32")
    untyped = launcher("scale", False, threads=N, prototype="float, float*, float*, int")
    rc.guard(untyped, 2.0, *((y, x) if planted else (x, y)), N, outputs=[y])


@fault(r"ArgumentError: .*double a.*")
def wrong_scalar_width(planted: bool) -> None:
    prototype = f"{'double' if planted else 'float'} a, const float* x, float* y, int n"
    launch = launcher("scale", False, threads=N, prototype=prototype)
    rc.guard(launch, 2.0, random(N), np.zeros(N, "float32"), N, outputs=["y"], expected=2 * random(N))


@fault(r"ArgumentError: .*float64 array, expected float32")
def wrong_element_type(planted: bool) -> None:
    x = random(N, dtype="float64" if planted else "float32")
    rc.guard(scale(), 2.0, x, np.zeros(N, "float32"), N, outputs=["y"])


@fault(r"overrun: y \(argument 3\) .* 1 element, up to 4 bytes .* off by one")
def overrun_of_one_element(planted: bool) -> None:
    rc.guard(scale(off_by_one=planted), 2.0, random(N), np.zeros(N, "float32"), N, outputs=["y"])


@fault(r"underrun: argument 2 .* 1 element, up to 4 bytes")
def write_before_the_start(planted: bool) -> None:
    run(launcher("reverse", planted, threads=N), [random(N)], random(N)[::-1], N)


@fault(r"last-tile: y .* the last 104 elements")
def missed_tail_tile(planted: bool) -> None:
    launch = scale(threads=N // BLOCK * BLOCK if planted else N)
    rc.guard(launch, 2.0, random(N), np.zeros(N, "float32"), N, outputs=["y"])


@fault(r"input-changed: argument 1 is const")
def const_input_overwritten(planted: bool) -> None:
    run(launcher("rectify", planted, threads=N), [random(N)], np.maximum(random(N), 0), N)


@fault(r"race.*barrier")
def missing_barrier(planted: bool) -> None:
    """The CPU device sees the race itself. On a GPU it shows as results that differ between runs."""
    x = random(4 if rc.Device().info.emulated else 4096, BLOCK)
    run(launcher("reverse_blocks", planted, threads=x.size), [x], x[:, ::-1], runs=5)


def row_means(*flags: bool) -> None:
    x = random(200, 16)
    run(launcher("row_means", *flags, threads=len(x)), [x], x.mean(axis=1), *x.shape, atol=1e-6)


@fault(r"output-read: .* what an output held before")
def output_never_cleared(planted: bool) -> None:
    row_means(planted, False)


@fault(r"constant-factor: .* of 16\b")
def forgotten_division(planted: bool) -> None:
    row_means(False, planted)


@fault(r"nan: unexpected NaN in 1 element")
def nan_from_overflow(planted: bool) -> None:
    x = random(50, 8)
    x[7, 3] = 100
    powers = np.exp(x.astype("float64"))
    expected = (powers / powers.sum(axis=1, keepdims=True)).astype("float32")
    run(launcher("softmax", planted, threads=len(x)), [x], expected, *x.shape, atol=1e-6)


def gemm(name: str, dtype: str, *flags: bool) -> None:
    m, n, k = 32, 32, 256
    a, b = random(m, k, dtype=dtype), random(k, n, dtype=dtype, seed=1)
    run(launcher(name, *flags, threads=m * n), [a, b], rc.reference.gemm(a, b), m, n, k)


@fault(r"fp16-sums: ")
def sums_kept_in_fp16(planted: bool) -> None:
    gemm("gemm_fp16", "float16", planted)


@fault(r"tf32: ")
def tf32_passed_off_as_fp32(planted: bool) -> None:
    gemm("gemm_fp32", "float32", planted, False)


@fault(r"transposed: .*\(1, 0\)")
def transposed_output(planted: bool) -> None:
    gemm("gemm_fp32", "float32", False, planted)


def depthwise(*flags: bool) -> None:
    channels, size = 6, 12
    x, w = random(1, channels, size, size), random(channels, 1, 3, 3, seed=1)
    expected = rc.reference.conv(x, w, padding=1, groups=channels)
    run(launcher("depthwise", *flags, threads=x.size), [x, w], expected, channels, size)


@fault(r"border: .* 1 deep along axis 2 \(h\) and axis 3 \(w\)")
def wrong_padding(planted: bool) -> None:
    depthwise(planted, False)


@fault(r"one-channel: .* 5 of 6")
def one_wrong_channel(planted: bool) -> None:
    depthwise(False, planted)


@fault(r"KernelError: .*scale.*(illegal|null)")
def illegal_address(planted: bool) -> None:
    rc.guard(scale(), 2.0, None if planted else random(N), np.zeros(N, "float32"), N, outputs=["y"], isolate=True)


@fault(r"KernelError: .*wait_for_flag.* hung")
def hang(planted: bool) -> None:
    flag, patience_ns = np.array([not planted], "int32"), 4 * 10**9
    launch = module().kernel("wait_for_flag").launcher(1, 1)
    run(launch, [flag], np.ones(1, "int32"), patience_ns, timeout=0.5 if planted else 10)


def diagnose(name: str) -> str:
    """What rawconv says of the planted fault, once its twin has passed; empty if it noticed nothing."""
    exhibit, _ = GALLERY[name]
    exhibit(False)
    try:
        exhibit(True)
    except rc.Error as error:
        return f"{type(error).__name__}: {error}"
    return ""


def is_named(name: str, diagnosis: str) -> bool:
    return re.search(GALLERY[name][1], diagnosis, re.DOTALL) is not None


def main(names: list[str]) -> int:
    if unknown := set(names) - set(GALLERY):
        sys.exit(f"no such fault: {', '.join(sorted(unknown))}. There are: {', '.join(GALLERY)}")
    named = 0
    for name in names:
        diagnosis = diagnose(name)
        named += is_named(name, diagnosis)
        print(f"{name}: {'named' if is_named(name, diagnosis) else 'MISSED'}\n{textwrap.indent(diagnosis, '    ')}\n")
    print(f"{named} of {len(names)} faults were named on {rc.Device().info.name}, and every twin passed")
    return 0 if named == len(names) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(GALLERY)))

"""Measure the time and the extra memory that rc.compare takes on a large fp16 array."""

import time
import tracemalloc
from collections.abc import Iterator
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import rawconv as rc
from rawconv.reference.expected import Expected

IMAGE_SHAPE = (100, 100, 100)
IMAGE_SIZE = 10**6
MAX_SECONDS = 5.0
MAX_MEGABYTES = 500.0
Case = tuple[str, NDArray[Any], Any, dict[str, Any], bool]


def cases(images: int) -> Iterator[Case]:
    """Each case's name, result, reference, options, and whether it should pass."""
    exact = np.random.default_rng(0).standard_normal(IMAGE_SHAPE)
    values = np.tile(exact.astype(np.float16), (images, 1, 1, 1))
    actual = values.copy()
    yield "equal, exact", actual, values, {}, True
    actual[-1, 50, 50, 50] += 1
    yield "one wrong, exact", actual, values, {}, False
    np.bitwise_xor(values.view(np.uint16), 1, out=actual.view(np.uint16))
    yield "all 1 ulp off, ulps", actual, values, {"ulps": 1}, True
    yield "all 1 ulp off, rtol and atol", actual, values, {"rtol": 1e-3, "atol": 1e-5}, True
    yield "all wrong, exact", actual, values, {}, False

    spacing = np.spacing(np.abs(exact.astype(np.float16))).astype(np.float64)
    exact, bound, rms = (np.tile(part, (images, 1, 1, 1)) for part in (exact, 2 * spacing, spacing))
    yield "all 1 ulp off, bound and RMS", actual, Expected(values, exact, bound, rms, values.shape), {}, True
    actual[:, 0] = actual[:, -1] = actual[:, :, 0] = 0
    yield "border wrong, rtol and atol", actual, values, {"rtol": 1e-3, "atol": 1e-5}, False


@click.command(help=__doc__)
@click.option("--millions", type=click.IntRange(1), default=150, show_default=True, help="Elements, in millions.")
def main(millions: int) -> None:
    print(f"{millions * IMAGE_SIZE:,} fp16 elements")
    print(f"{'case':32}{'wall s':>8}{'CPU s':>8}{'extra MB':>10}")
    within_limits = True
    for name, actual, expected, options, should_pass in cases(millions):
        tracemalloc.start()
        wall, cpu = time.perf_counter(), time.process_time()
        passed = bool(rc.compare(actual, expected, **options))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        if passed != should_pass:
            raise click.ClickException(f"{name}: the verdict is wrong")
        print(f"{name:32}{wall:8.2f}{cpu:8.2f}{megabytes:10.0f}", flush=True)
        within_limits &= wall < MAX_SECONDS and megabytes < MAX_MEGABYTES
    if not within_limits:
        raise click.ClickException(f"a case took over {MAX_SECONDS:g} s or {MAX_MEGABYTES:g} MB")


if __name__ == "__main__":
    main()

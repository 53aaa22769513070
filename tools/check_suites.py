"""Check the shipped suites in every type and layout on a GPU, against float64 computed there by PyTorch.

Reals must lie within the reference's bound and RMS model, and integers must match bit for bit. Every output is
compared, after being poisoned, and the bytes on both sides of it must stay as they were.

    python tools/check_suites.py [SUITE...] [--dtype fp16] [--layout nhwc] [--shard 0/2]

With an empty cache, most of the time goes to compiling. RAWCONV_NO_COMPILE=1 checks the prebuilt kernels alone.
"""

import argparse
import contextlib
import dataclasses
import itertools
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch
from torch.nn import functional

import rawconv as rc
from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels import sources
from rawconv.kernels.family import Source
from rawconv.numerics.types import FLOATS, TYPES
from rawconv.ops import defaults
from rawconv.ops.choices import Choice
from rawconv.ops.executable import Executable
from rawconv.ops.plan import Plan
from rawconv.problems import suites
from rawconv.problems.conv import LAYOUTS, ConvProblem
from rawconv.problems.fields import INPUT_TYPES
from rawconv.runtime.device import Device

Tensor = Any

CHUNK = 1 << 26  # elements
MARGIN = 4096  # bytes on each side of the output
POISON = 0xFF
RMS_LIMIT = 2.0

# Each set of data, and the types that hold it unchanged and so share one oracle.
DATA_SETS = (
    ("reals", ("fp32", "tf32")),
    ("reals", ("fp16",)),
    ("reals", ("bf16",)),
    ("all of int8", ("int8",)),
    ("integers", ("fp16", "bf16", "tf32", "int8")),
    ("wide integers", ("fp32",)),
)


def torch_type(name: str) -> Any:
    return getattr(torch, TYPES[name].numpy)


def channels_first(tensor: Tensor, layout: str) -> Tensor:
    return tensor if layout == "nchw" else tensor.movedim(-1, 1)


def blocks(shape: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Runs of images, or of one image's channels, of about CHUNK elements."""
    images = max(1, CHUNK // math.prod(shape[1:]))
    channels = max(1, CHUNK // math.prod(shape[2:]))
    for image in range(0, shape[0], images):
        for channel in range(0, shape[1], channels):
            yield slice(image, image + images), slice(channel, channel + channels)


def operand(shape: Sequence[int], problem: ConvProblem, kind: str, seed: int) -> Tensor:
    """The same values whatever the layout."""
    tensor = torch.empty(shape, dtype=torch_type(problem.dtype), device="cuda")
    view = channels_first(tensor, problem.layout)
    generator = torch.Generator("cuda").manual_seed(seed)
    for block in blocks(view.shape):
        uniform = torch.rand(view[block].shape, generator=generator, device="cuda")
        if kind == "reals":
            view[block] = uniform * 2 - 1
        elif kind == "all of int8":
            view[block] = (uniform * 256).floor() - 128
        else:
            values = (uniform * 9).floor() - 4
            if kind == "wide integers":  # a few that tf32 cannot hold
                values = torch.where(uniform * 9 % 1 < 1 / 512, values.sign() * 2049, values)
            view[block] = values
    return tensor


def oracle(problem: ConvProblem, x: Tensor, w: Tensor, *, magnitudes: bool = False) -> Tensor:
    """The sums in float64, or the sums of magnitudes in float32, as N,K,*size."""
    dtype = torch.float32 if magnitudes else torch.float64
    x, w = channels_first(x, problem.layout), channels_first(w, problem.layout).to(dtype).contiguous()
    total = torch.zeros((problem.n, problem.k, *problem.out_size), dtype=dtype, device="cuda")
    sides = [pad for pair in zip(problem.pad_left[::-1], problem.pad_right[::-1], strict=True) for pad in pair]
    convolve = getattr(functional, f"conv{problem.dims}d")
    most_images = max(1, CHUNK // total[0].numel())
    for images, channels in blocks(x.shape):
        if problem.groups > 1 and channels.stop < problem.c:
            raise ValueError("the oracle cannot split a grouped problem's channels")
        for part, sums in zip(x[images, channels].split(most_images), total[images].split(most_images), strict=True):
            operands = functional.pad(part.to(dtype).contiguous(), sides), w[:, channels]
            if magnitudes:
                operands = operands[0].abs(), operands[1].abs()
            sums += convolve(*operands, None, problem.stride, 0, problem.dilation, problem.groups)
    return total


def judge_reals(problem: ConvProblem, y: Tensor, exact: Tensor, magnitude: Tensor) -> str | None:
    """The bound and the model are those of rawconv.reference, for data of both signs."""
    tf32, depth, form = problem.math == "tf32", problem.depth, FLOATS[problem.out_dtype]
    relative = 1.01 * ((depth + 4) * 2.0**-22 + tf32 * 2.0**-9)  # 1% for the magnitudes' own rounding
    totals = torch.zeros(4, dtype=torch.float64, device="cuda")
    for block in blocks(y.shape):
        wanted, bound = exact[block], magnitude[block] * relative
        error = (y[block] - wanted).abs_().float()
        step = (wanted.abs().float() + bound).clamp_(min=2.0**form.min_exponent).log2_().floor_().exp2_()
        step *= 2.0 ** (1 - form.precision)
        wrong = error.numel() - (error <= bound + step / 2).sum()
        totals += torch.stack([wrong, *(torch.linalg.vector_norm(each).square() for each in (error, step, wanted))])
    wrong, error_squares, step_squares, value_squares = totals.tolist()
    if wrong:
        return f"{wrong:.0f} of {y.numel()} outputs are outside the bound"
    summing = 2.0**-24 * (math.sqrt(depth) + 8 + depth / 6) + tf32 * 2.0**-10
    # With few outputs, all may be near zero, so the magnitudes give a second estimate.
    norm_squares = max(value_squares, magnitude.mean().item() ** 2 / depth * y.numel())
    ratio = math.sqrt(error_squares / (step_squares / 12 + norm_squares * summing**2))
    return f"the RMS error is {ratio:.1f} times the model" if ratio > RMS_LIMIT else None


def judge_integers(y: Tensor, exact: Tensor, scale: float | None) -> str | None:
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for block in blocks(y.shape):
        wanted = exact[block] if scale is None else (exact[block] * scale).round().clamp(-128, 127)
        wrong += (y[block] != wanted.to(y.dtype)).sum()
    return f"{wrong.item()} of {y.numel()} outputs differ" if wrong.item() else None


def variant(problem: ConvProblem, dtype: str, layout: str, kind: str) -> ConvProblem:
    """int8 is checked into int32 on its whole range, and into int8, through a scale, on small integers."""
    requantised: dict[str, Any] = {"out_dtype": "int8", "scaled": True} if (dtype, kind) == ("int8", "integers") else {}
    return dataclasses.replace(problem, dtype=dtype, layout=layout, **requantised)


def check(problem: ConvProblem, plan: Plan, kind: str, known: dict[str, Tensor]) -> str | None:
    """What is wrong, if anything. `known` holds the oracles that earlier checks of this data made."""
    x = operand(problem.x_shape, problem, kind, 1)
    w = operand(problem.w_shape, problem, kind.removeprefix("wide "), 2)
    if "exact" not in known:
        known["exact"] = oracle(problem, x, w)
    if kind == "reals" and "magnitude" not in known:
        known["magnitude"] = oracle(problem, x, w, magnitudes=True)

    size = math.prod(problem.y_shape) * problem.out_itemsize
    memory = torch.full((size + 2 * MARGIN,), POISON, dtype=torch.uint8, device="cuda")
    y = memory[MARGIN:-MARGIN].view(torch_type(problem.out_dtype)).view(problem.y_shape)
    scale = 2.0 ** -math.ceil(math.log2(problem.depth) / 2 - 2) if problem.scaled else None
    plan(x, w, y, scale=None if scale is None else torch.full((problem.k,), scale, device="cuda"))

    if (memory[:MARGIN] != POISON).any() or (memory[-MARGIN:] != POISON).any():
        return "it wrote outside the output"
    y = channels_first(y, problem.layout)
    if kind == "reals":
        return judge_reals(problem, y, known["exact"], known["magnitude"])
    return judge_integers(y, known["exact"], scale)


def cases(problem: ConvProblem, options: argparse.Namespace) -> Iterator[tuple[str, list[ConvProblem]]]:
    for kind, dtypes in DATA_SETS:
        wanted = [dtype for dtype in dtypes if dtype in (options.dtype or INPUT_TYPES)]
        yield kind, [variant(problem, dtype, layout, kind) for dtype in wanted for layout in options.layout or LAYOUTS]


def choose(problem: ConvProblem, info: DeviceInfo) -> Choice:
    """What `rc.plan` would take."""
    return defaults.ranked(problem, info)[0]


def compile_to_disk(source: Source, info: DeviceInfo) -> None:
    with contextlib.suppress(rc.Error):  # the check itself reports it
        sources.prepare(source, info)


def choose_and_compile(problems: Sequence[ConvProblem], device: Device) -> dict[ConvProblem, Choice]:
    """Use every core for what the plans would otherwise do one by one."""
    start, infos = time.monotonic(), itertools.repeat(device.info)
    sources.can_compile(device.info)  # once, before the workers are forked
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        chosen = dict(zip(problems, pool.map(choose, problems, infos, chunksize=4), strict=True))
        needed = {source for choice in chosen.values() for source in choice.candidate.sources}
        shipped = set(filter(sources.is_prebuilt, needed))
        print(f"{len(shipped)} prebuilt kernels to load, and {len(needed - shipped)} to compile", file=sys.stderr)
        compiling = pool.map(compile_to_disk, needed - shipped, infos)
        with ThreadPoolExecutor() as threads:  # fills the driver's own cache
            list(threads.map(lambda source: device.load(sources.prepare(source, device.info)), shipped))
        list(compiling)
    print(f"the kernels are ready after {time.monotonic() - start:.0f} s", file=sys.stderr)
    return chosen


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=suites.NAMES)
    parser.add_argument("--dtype", action="append", choices=INPUT_TYPES)
    parser.add_argument("--layout", action="append", choices=LAYOUTS)
    parser.add_argument("--only", default="", help="problems whose name holds this")
    parser.add_argument("--shard", default="0/1", help="I/N: every Nth problem, from the Ith")
    return parser.parse_args()


def main() -> int:
    options, start = parse_options(), time.monotonic()
    first, step = map(int, options.shard.split("/"))
    named = [item for suite in options.suites for item in suites.load(suite).items() if options.only in item[0]]
    named = named[first::step]
    device = Device("hip" if torch.version.hip else "cuda")
    problems = {each for _, problem in named for _, group in cases(problem, options) for each in group}
    chosen = choose_and_compile(list(problems), device)

    checks = failures = 0
    for name, base in named:
        began, known = time.monotonic(), dict[str, Tensor]()
        for kind, group in cases(base, options):
            known.pop("exact", None)
            for problem in group:
                try:
                    fault = check(problem, Plan(Executable(problem, device, [chosen[problem]], None)), kind, known)
                except (rc.ProblemError, rc.CompileError, rc.LoadError, rc.ArgumentError) as error:
                    fault = str(error)
                checks, failures = checks + 1, failures + (fault is not None)
                if fault:
                    print(
                        f"FAILED {name} {problem.math} {problem.layout}, {kind}: {fault}\n  {chosen[problem].config}",
                        flush=True,
                    )
        print(f"{name}: {time.monotonic() - began:.1f} s", file=sys.stderr, flush=True)
        known.clear()
    seconds = time.monotonic() - start
    print(
        f"{checks - failures} of {checks} passed, over {len(named)} problems, in {seconds:.0f} s on {device.info.name}"
    )
    return int(failures > 0 or not checks)


if __name__ == "__main__":
    sys.exit(main())

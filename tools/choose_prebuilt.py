"""Say which direct kernels would be worth adding to their families' tables, by the cost models. Needs no GPU.

    python -m tools.choose_prebuilt [COUNT]

Each layer of real networks counts in both layouts, and again one pixel narrower, so that no choice rests on a size.
"""

import dataclasses
import math
import sys
from collections.abc import Iterator
from typing import Any

from rawconv.kernels import direct
from rawconv.kernels.direct.base import fits
from rawconv.kernels.direct.cost import estimate_us
from rawconv.kernels.direct.shape import shape_of
from rawconv.kernels.direct.tabled import TabledFamily
from rawconv.ops import choices
from rawconv.problems.conv import ConvProblem
from tests.kernels.checking import H100
from tools.benchmarking import layers

FAMILIES = [family for family in direct.FAMILIES if isinstance(family, TabledFamily)]


def problems() -> Iterator[ConvProblem]:
    for layout in ("nhwc", "nchw"):
        for problem in layers.load("fitted", dtype="fp16", layout=layout).values():
            if any(family.shape_refusal(problem, shape_of(problem)) is None for family in FAMILIES):
                yield problem
                if min(problem.size) > 1:
                    yield dataclasses.replace(problem, size=tuple(size - 1 for size in problem.size))


def estimates(problem: ConvProblem, pool: dict[TabledFamily[Any], set[Any]]) -> Iterator[tuple[Any, float]]:
    shape = shape_of(problem)
    for family, kernels in pool.items():
        for kernel in kernels if family.shape_refusal(problem, shape) is None else ():
            layouts = (
                family.kernel_layouts(problem, shape, H100, kernel, 0) if family.serves(kernel, problem, shape) else ()
            )
            if times := [estimate_us(each.work, H100, False, False) for each in layouts if fits(each, H100)]:
                yield (family.name, kernel), min(times)


def main(count: int) -> None:
    cases = list(problems())
    pool: dict[TabledFamily[Any], set[Any]] = {family: set() for family in FAMILIES}
    for problem, family in ((problem, family) for problem in cases for family in FAMILIES):
        if family.shape_refusal(problem, shape_of(problem)) is None:
            pool[family] |= {
                kernel for kernel in family.kernels(problem, shape_of(problem)) if not kernel.window.whole_row
            }
    best, offers = [], {}
    for number, problem in enumerate(cases):
        print(f"\r{number + 1} of {len(cases)} layers", end="", file=sys.stderr)
        best.append(next(choice for choice in choices.offered(problem, H100) if choice.prebuilt).estimate_us)
        for key, time in estimates(problem, pool):
            offers.setdefault(key, {})[number] = time
    print(file=sys.stderr)
    for _ in range(count):
        gains = {
            key: sum(max(math.log(best[i] / time), 0) for i, time in times.items()) for key, times in offers.items()
        }
        key = max(gains, key=gains.__getitem__)
        for number, time in offers.pop(key).items():
            best[number] = min(best[number], time)
        print(f"{math.expm1(gains[key] / len(cases)):6.2%}  {key[0]}  {key[1]}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20)

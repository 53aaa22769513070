"""What the weight-gradient families do alike."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import ProblemError
from rawconv.kernels import sources
from rawconv.kernels.arguments import INDEX_LIMIT, ceil_div, round_up
from rawconv.kernels.family import Buffers, Candidate, Config, Family, Program, Source, Step
from rawconv.kernels.hopper import common
from rawconv.kernels.hopper.common import CHUNK
from rawconv.kernels.hopper.weight_gradient import cost, splits
from rawconv.kernels.hopper.weight_gradient.operands import CHUNK_ELEMENTS, Factors
from rawconv.kernels.portable.bias_gradient import with_bias_gradient
from rawconv.problems.conv import ConvProblem
from rawconv.runtime.device import Device


class Configuration(Protocol):
    @property
    def tile_k(self) -> int: ...

    @property
    def splits(self) -> int: ...

    @property
    def threads(self) -> int: ...

    def source(self, dtype: str) -> Source: ...

    def _asdict(self) -> dict[str, Any]: ...

    def _replace(self, *, splits: int) -> Self: ...


Tiling = TypeVar("Tiling", bound=Configuration)


def tile_widths(filters: int) -> list[int]:
    """The widths that cover this many filters with little waste."""
    covered = {
        width: round_up(filters, width) for width in common.TILE_WIDTHS if width >= max(16, min(filters, 64) - 15)
    }
    least = min(covered.values())
    return [width for width, total in covered.items() if total <= 1.2 * least]


def with_splits(whole: Tiling, factors: Factors, work: cost.Work) -> Iterator[tuple[Tiling, Factors, cost.Work]]:
    """The ways to split its sum that are worth an estimate."""
    for count in splits.split_counts(work.division.tiles, work.division.steps, work.multiprocessors):
        yield whole._replace(splits=count), factors, work._replace(division=work.division._replace(splits=count))


class GradientFamily(Family[ConvProblem], Generic[Tiling]):
    algorithm = "implicit_gemm"
    problem_type = ConvProblem
    directions = ("weights",)
    tiling_type: type[Tiling]
    shipped_tilings: Sequence[Tiling]
    shape_struct: ClassVar[str]
    maths: ClassVar[tuple[str, ...]] = ("fp16", "bf16")

    @abstractmethod
    def tilings(
        self, problem: ConvProblem, info: DeviceInfo, only: Sequence[Tiling] | None = None
    ) -> Iterator[tuple[Tiling, Factors, cost.Work]]:
        """Those worth estimating; with `only`, those that run one of its kernels."""

    @abstractmethod
    def scheduled(self, problem: ConvProblem, tiling: Tiling, info: DeviceInfo) -> tuple[Factors, cost.Work] | None:
        """None if the tiling cannot run the problem."""

    @abstractmethod
    def shared_bytes(self, factors: Factors, tiling: Tiling) -> int: ...

    @abstractmethod
    def arguments(
        self, factors: Factors, tiling: Tiling, work: cost.Work, device: Device, buffers: Buffers
    ) -> tuple[Any, Any, dict[str, Any]]:
        """The maps of x and y, and the kernel's `shape_struct`."""

    def refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if (reason := self._limit(problem, info)) or next(self.tilings(problem, info), None):
            return reason
        return "no tile of it fits the filter, the stride and the padding"

    def _limit(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if reason := common.refusal(problem, info):
            return reason
        if problem.math not in self.maths or problem.filter_layout:
            return f"it takes {' and '.join(self.maths)}, with the filters in the layout of the images"
        if problem.groups > 1 and math.gcd(problem.c, problem.k) // problem.groups % CHUNK_ELEMENTS:
            return f"a group's channels must be a multiple of {CHUNK_ELEMENTS}"
        if problem.layout == "nchw" and math.prod(problem.filter) > splits.MOST_TRANSPOSED_TAPS:
            return f"it puts at most {splits.MOST_TRANSPOSED_TAPS} taps innermost"
        y_chunks = common.output_pixels(problem) * ceil_div(problem.k * problem.itemsize, CHUNK)
        if y_chunks >= INDEX_LIMIT or CHUNK_ELEMENTS * math.prod(problem.w_shape) >= INDEX_LIMIT:
            return "y or the weights are too large for it to count"
        return None

    def _candidate(self, tiling: Tiling, factors: Factors, work: cost.Work) -> Candidate:
        needed = (*factors.sources, tiling.source(factors.problem.math), *[splits.SUM] * work.division.has_parts)
        return cost.Estimated(tiling._asdict(), cost.estimate_us(factors, work), needed, CHUNK, basis=(factors, work))

    def candidates(self, problem: ConvProblem, info: DeviceInfo) -> Sequence[Candidate]:
        found = [self._candidate(*each) for each in self.tilings(problem, info)]
        return sorted(found, key=lambda candidate: candidate.estimate_us)

    def quick(self, problem: ConvProblem, info: DeviceInfo, like: Config | None = None) -> Sequence[Candidate]:
        if self._limit(problem, info):
            return []
        kernels = [common.tiling_from(self.tiling_type, like)] if like else self._likeliest(problem.k // problem.groups)
        found = [(cost.estimate_us(*each[1:]), each) for each in self.tilings(problem, info, kernels)]
        return [self._candidate(*min(found, key=lambda pair: pair[0])[1])] if found else []

    @lru_cache(maxsize=256)  # noqa: B019
    def _likeliest(self, filters: int) -> list[Tiling]:
        """The shipped tilings that are not far wider than the filters, nor far narrower."""

        def waste(tiling: Tiling) -> float:
            return round_up(filters, tiling.tile_k) * (1 + 48 / tiling.tile_k)

        least = min(map(waste, self.shipped_tilings))
        return [tiling for tiling in self.shipped_tilings if waste(tiling) <= 1.5 * least]

    def _tiling(self, config: Config) -> Tiling | None:
        fields = set(self.tiling_type.__annotations__)
        whole = set(config) == fields and all(isinstance(value, int) and value >= 0 for value in config.values())
        if not whole or config["tile_k"] not in common.TILE_WIDTHS[1:] or not config["splits"]:
            return None
        return self.tiling_type(**config)

    def configured(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Candidate | None:
        tiling = self._tiling(config)
        found = self.scheduled(problem, tiling, info) if tiling else None
        if tiling is None or found is None or tiling.splits > found[1].division.steps:
            return None
        return self._candidate(tiling, *found) if found[1].division.items < INDEX_LIMIT else None

    def build(self, problem: ConvProblem, device: Device, config: Config) -> Program:
        tiling = self._tiling(config)
        found = self.scheduled(problem, tiling, device.info) if tiling else None
        if tiling is None or found is None:
            raise ProblemError(f"{self.name} cannot run {problem.label} with {dict(config)}")
        factors, work = found
        division, source = work.division, tiling.source(problem.math)
        parameters = f"CUtensorMap x, CUtensorMap y, {self.shape_struct} shape, SumTarget target"
        kernel = sources.load(device, source, splits.prototype(parameters))
        grid = min(division.items, device.info.multiprocessors)
        launcher = kernel.launcher(grid, tiling.threads, self.shared_bytes(factors, tiling), overlap=True)
        repacker = factors.launcher(device)
        summing = [splits.PartsSum(division, device)] if division.has_parts else []

        def bind(buffers: Buffers) -> Sequence[Step]:
            parts = buffers.workspace + factors.workspace_size
            arguments = self.arguments(factors, tiling, work, device, buffers)
            main = Step(launcher, (*arguments, division.target(buffers.w, parts)))
            return [*factors.steps(repacker, buffers), main, *(each.step(buffers.w, parts) for each in summing)]

        program = Program(source.name, bind, factors.workspace_size + division.part_bytes)
        return with_bias_gradient(problem, device, program)

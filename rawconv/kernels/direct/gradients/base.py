"""What the direct gradient families share: sizes are always given at run time, and any cut that fits is valid."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.direct.base import SHIPPED_TYPES, DirectFamily, Layout, Variant, fits
from rawconv.kernels.direct.shape import Shape, shape_of
from rawconv.kernels.family import Candidate, Config, Source
from rawconv.problems.conv import ConvProblem

_LONGEST_SIDE = 4096
_SLOWER_THAN_COUNTED = 1.26  # the median over 78 thin layers on an H100


class GradientFamily(DirectFamily):
    headers = (*DirectFamily.headers, "direct/gradients/arguments.h")
    cut_type: ClassVar[Any]  # a NamedTuple of positive ints, whose fields are a configuration's keys

    @abstractmethod
    def cuts(self, problem: ConvProblem, shape: Shape, info: DeviceInfo) -> Iterator[Any]:
        """Those worth an estimate."""

    @abstractmethod
    def layout(self, problem: ConvProblem, shape: Shape, info: DeviceInfo, cut: Any) -> Layout | None:
        """None if the cut cannot run the problem."""

    @abstractmethod
    def variants(self) -> Sequence[Variant]:
        """Those that ship."""

    def design_refusal(self, problem: ConvProblem, info: DeviceInfo) -> str | None:
        if problem.dtype not in SHIPPED_TYPES:
            return "it takes fp16 and bf16"
        return super().design_refusal(problem, info)

    def layouts(self, problem: ConvProblem, shape: Shape, info: DeviceInfo) -> Iterator[Layout]:
        cuts = dict.fromkeys(self.cuts(problem, shape, info))
        return filter(None, (self.layout(problem, shape, info, cut) for cut in cuts))

    def layout_of(self, problem: ConvProblem, info: DeviceInfo, config: Config) -> Layout | None:
        in_range = all(isinstance(value, int) and 0 < value <= _LONGEST_SIDE for value in config.values())
        if not in_range or set(config) != set(self.cut_type._fields):
            return None
        layout = self.layout(problem, shape_of(problem), info, self.cut_type(**config))
        return layout if layout and fits(layout, info) else None

    def candidate(self, problem: ConvProblem, layout: Layout, info: DeviceInfo, estimate: float) -> Candidate:
        return super().candidate(problem, layout, info, estimate * _SLOWER_THAN_COUNTED)

    def prebuilt(self) -> Sequence[Source]:
        return [variant.source(dtype, dtype) for variant in self.variants() for dtype in SHIPPED_TYPES]

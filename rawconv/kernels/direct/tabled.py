"""Direct families whose kernels have a window compiled in, so that a table says which have sizes at run time.

Those ship in fp16 and bf16, and are compiled once for any other type.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.direct.base import SHIPPED_TYPES, DirectFamily, Layout, Variant
from rawconv.kernels.direct.shape import Shape
from rawconv.kernels.direct.stencil import Window
from rawconv.kernels.family import Config, Source
from rawconv.problems.conv import ConvProblem


class _Windowed(Protocol):
    @property
    def window(self) -> Window: ...


Kernel = TypeVar("Kernel", bound=_Windowed)


class TabledFamily(DirectFamily, Generic[Kernel]):
    table: Sequence[Kernel]  # where two would have one configuration, the first that serves a problem has it

    @abstractmethod
    def kernels(self, problem: ConvProblem, shape: Shape) -> Iterator[Kernel]:
        """Those worth compiling for the problem's own sizes."""

    @abstractmethod
    def serves(self, kernel: Kernel, problem: ConvProblem, shape: Shape) -> bool:
        """Whether it runs the problem with sizes at run time."""

    @abstractmethod
    def variant(self, kernel: Kernel, math: str) -> Variant | None:
        """None if it is too large to build."""

    @abstractmethod
    def kernel_layouts(
        self, problem: ConvProblem, shape: Shape, info: DeviceInfo, kernel: Kernel, specialize: int
    ) -> Iterator[Layout]: ...

    def general_kernels(self, shape: Shape) -> Iterable[Kernel]:
        """Those with sizes at run time."""
        return self.table

    def layouts(self, problem: ConvProblem, shape: Shape, info: DeviceInfo) -> Iterator[Layout]:
        yield from self._general_layouts(problem, shape, info, self.general_kernels(shape))
        for kernel in self.kernels(problem, shape):
            yield from self.kernel_layouts(problem, shape, info, kernel, 1)

    def layouts_like(
        self, problem: ConvProblem, shape: Shape, info: DeviceInfo, like: Config | None
    ) -> Iterator[Layout]:
        def is_like(kernel: Kernel) -> bool:
            return all((like or {}).get(key, value) == value for key, value in kernel.window.config().items())

        if not (like and like.get("specialize")):
            yield from self._general_layouts(problem, shape, info, filter(is_like, self.general_kernels(shape)))
            return
        for kernel in filter(is_like, self.kernels(problem, shape)):
            yield from self.kernel_layouts(problem, shape, info, kernel, 1)

    def _general_layouts(
        self, problem: ConvProblem, shape: Shape, info: DeviceInfo, kernels: Iterable[Kernel]
    ) -> Iterator[Layout]:
        seen = set()
        for kernel in kernels:
            if self.serves(kernel, problem, shape):
                for layout in self.kernel_layouts(problem, shape, info, kernel, 0):
                    if (key := tuple(layout.config.values())) not in seen:
                        seen.add(key)
                        yield layout

    def prebuilt(self) -> Sequence[Source]:
        variants = [(self.variant(kernel, dtype), dtype) for kernel in self.table for dtype in SHIPPED_TYPES]
        return [variant.source(dtype, dtype) for variant, dtype in variants if variant]

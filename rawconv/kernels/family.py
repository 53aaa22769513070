"""What a kernel family tells the planner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from rawconv.drivers.backend import DeviceInfo
from rawconv.numerics.order import Order
from rawconv.problems.base import Problem
from rawconv.runtime.device import Device
from rawconv.runtime.launcher import Launcher

Algorithm = Literal["implicit_gemm", "direct", "tables"]
Config = Mapping[str, int | str]
ProblemType = TypeVar("ProblemType")


@dataclass(frozen=True)
class Source:
    """One kernel, built as one module. It is prebuilt if a family lists it, and compiled on demand if not."""

    name: str  # the object's file name without its suffix; it differs wherever `defines` or `prelude` do
    file: str  # under ptx/src for an sm target, under hsaco/src for a gfx one
    target: str  # "sm_80", "sm_90a", "gfx942"
    defines: tuple[tuple[str, int | str], ...] = ()
    prelude: str = ""  # generated code that goes before the file


@dataclass(frozen=True)
class Candidate:
    """One way to run a problem."""

    config: Config  # JSON-ready, and all that `build` needs
    estimate_us: float  # from the family's cost model; the planner compares it across families
    sources: tuple[Source, ...]
    alignment: int = 1  # in bytes, what x, w and y need beyond their elements' own
    flipped_sources: tuple[Source, ...] = ()  # those of `build_flipped`, if that gives a program


class Buffers(NamedTuple):
    """The device addresses of one call's operands, by their names; 0 for an absent one."""

    x: int
    w: int
    y: int
    bias: int = 0
    scale: int = 0
    workspace: int = 0  # aligned to 256 bytes; it may hold anything
    residual: int = 0
    counters: int = 0  # zero when a kernel starts, and it must leave them so: other problems share them

    @classmethod
    def of(cls, problem: Problem, addresses: Sequence[int]) -> "Buffers":
        """From addresses in the order of the problem's operands."""
        return cls(**{operand.name: address for operand, address in zip(problem.operands, addresses, strict=True)})


class Step(NamedTuple):
    launcher: Launcher
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Program:
    """A problem's launches, in order. `bind` neither allocates nor waits, and the plan remembers what it returns.

    It decides only on an address's remainder by 256, so that its launches can be moved to other addresses.
    """

    kernel: str  # as reports show it
    bind: Callable[[Buffers], Sequence[Step]] = field(repr=False)
    workspace_size: int = 0
    counters_size: int = 0  # in bytes


class Family(ABC, Generic[ProblemType]):
    """Kernels built from one design."""

    name: str
    algorithm: Algorithm
    problem_type: type[ProblemType]
    directions: ClassVar[tuple[str, ...]] = ("forward",)
    takes_residual: ClassVar[bool] = False
    # The keys that its configurations have gained since a release, each with the value that does what that one did.
    later_keys: ClassVar[Config] = {}
    has_wide_sums: ClassVar[bool] = False  # it can keep sums of int8 products in 64 bits

    def takes(self, problem: Problem) -> bool:
        """Whether it is of the family's kind. The other methods see no problem that is not."""
        if (
            not isinstance(problem, self.problem_type)
            or getattr(problem, "direction", "forward") not in self.directions
        ):
            return False
        return self.takes_residual or not getattr(problem, "residual", False)

    @abstractmethod
    def refusal(self, problem: ProblemType, info: DeviceInfo) -> str | None:
        """Why it cannot run the problem on the device, or None if it can."""

    @abstractmethod
    def candidates(self, problem: ProblemType, info: DeviceInfo) -> Sequence[Candidate]:
        """Its configurations for a problem that it does not refuse, best guess first."""

    def quick(self, problem: ProblemType, info: DeviceInfo, like: Config | None = None) -> Sequence[Candidate]:
        """Its best prebuilt candidates or, with a configuration for another size, those that run the same kernel.

        Each new size of a problem asks this and nothing else, `refusal` included, so it should take some tens of
        microseconds. It may return further candidates.
        """
        return [] if self.refusal(problem, info) else self.candidates(problem, info)

    def configured(self, problem: ProblemType, info: DeviceInfo, config: Config) -> Candidate | None:
        """The candidate for a whole configuration that can run the problem, offered or not; None for any other.

        Users store configurations, so a family whose `candidates` leaves out some that work must override this.
        """
        return next((candidate for candidate in self.candidates(problem, info) if candidate.config == config), None)

    @abstractmethod
    def build(self, problem: ProblemType, device: Device, config: Config) -> Program:
        """Load the kernels, and work out their grids and arguments."""

    def build_flipped(self, problem: ProblemType, device: Device, config: Config) -> Program | None:
        """For a forward convolution that stands for a data gradient, where w is the layer's own, as it lies.

        None if the kernel cannot read filters transposed and reversed.
        """
        return None

    def order(self, problem: ProblemType, info: DeviceInfo, config: Config) -> Order | None:
        """How a configuration adds up an output's products, for a reference that gives its bits; None if unstated."""
        return None

    @abstractmethod
    def prebuilt(self) -> Sequence[Source]:
        """The objects that ship."""

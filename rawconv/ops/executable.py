"""A problem's loaded kernels, apart from any workspace, so that several plans can share them."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence

from rawconv.errors import ArgumentError, CompileError, LoadError
from rawconv.kernels.family import Buffers, Config
from rawconv.ops import choices, defaults
from rawconv.ops.choices import Choice
from rawconv.problems.base import Problem
from rawconv.runtime.device import Device


class Executable:
    """The first of `ranked` that compiles and loads."""

    def __init__(self, problem: Problem, device: Device, ranked: Iterable[Choice], algorithm: str | None) -> None:
        self.problem, self.device, self._algorithm = problem, device, algorithm
        self._substitutes: dict[int, Executable] = {}
        failures: list[CompileError | LoadError] = []
        for choice in ranked:
            try:
                self.choice, self.program = choice, choice.build(device)
            except (CompileError, LoadError) as error:
                failures.append(error)
                continue
            if failures:
                message = f"using {self.program.kernel}, since a faster kernel is unavailable: {failures[0]}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            return
        raise failures[0]

    def for_buffers(self, buffers: Buffers) -> "Executable":
        """Itself, or the best one that takes these addresses if they are too poorly aligned."""
        bits = buffers.x | buffers.w | buffers.y | buffers.residual
        if bits % self.choice.candidate.alignment == 0:
            return self
        alignment = bits & -bits
        if alignment not in self._substitutes:
            info = self.device.info
            found = choices.offered(self.problem, info, self._algorithm)
            tolerant = [choice for choice in found if choice.candidate.alignment <= alignment]
            if not tolerant:
                raise ArgumentError(
                    f"{self.program.kernel} needs its tensors aligned to {self.choice.candidate.alignment} bytes, and "
                    f"one is aligned to {alignment}. Copy it, or let the plan choose the algorithm."
                )
            ranked = [choice for choice in tolerant if choice.prebuilt] or choices.preferred(tolerant, info)
            self._substitutes[alignment] = Executable(self.problem, self.device, ranked, self._algorithm)
        return self._substitutes[alignment]


def matching_executable(problem: Problem, device: Device, algorithm: str | None, config: Config | None) -> Executable:
    """The cost model's choice among those that `algorithm` and `config` leave."""
    if algorithm is None and config is None:
        return Executable(problem, device, defaults.in_turn(problem, device.info), None)
    found = choices.narrowed(problem, device.info, algorithm, config)
    return Executable(problem, device, choices.preferred(found, device.info), algorithm)


def address_check(problem: Problem) -> Callable[[Sequence[int]], None]:
    """Each operand must be aligned for its type, and no output may overlap another operand, but be its own residual.

    The check runs for each new set of addresses, and passes over any that follow the operands'.
    """
    operands = problem.operands
    item_sizes, sizes = [each.itemsize for each in operands], [each.nbytes for each in operands]
    pairs = [pair for pair in itertools.permutations(range(len(operands)), 2) if operands[pair[0]].role == "output"]

    def check(addresses: Sequence[int]) -> None:
        for number, item_size in enumerate(item_sizes):
            if not (start := addresses[number]) or start % item_size:
                name, dtype = operands[number].name, operands[number].dtype
                raise ArgumentError(f"{name} is at address {start:#x}, where no {dtype} element can lie")
        for output, other in pairs:
            distance = addresses[other] - addresses[output]
            if -sizes[other] < distance < sizes[output] and (distance or operands[other].name != "residual"):
                raise ArgumentError(f"the output overlaps {operands[other].name}; the operation cannot run in place")

    return check

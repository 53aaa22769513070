"""A problem's loaded kernels, apart from any workspace, so that several plans can share them."""

import warnings
from collections.abc import Sequence

from rawconv.errors import ArgumentError, CompileError, LoadError
from rawconv.ops import choices
from rawconv.ops.choices import Choice
from rawconv.problems.base import Problem
from rawconv.runtime.device import Device


class Executable:
    """The first of `ranked` that compiles and loads."""

    def __init__(self, problem: Problem, device: Device, ranked: Sequence[Choice], algorithm: str | None) -> None:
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

    def for_buffers(self, x: int, w: int, y: int) -> "Executable":
        """Itself, or the best one that takes these addresses if they are too poorly aligned."""
        bits = x | w | y
        if bits % self.choice.candidate.alignment == 0:
            return self
        alignment = bits & -bits
        if alignment not in self._substitutes:
            info = self.device.info
            found = choices.offered(self.problem, info, self._algorithm)
            tolerant = [choice for choice in found if choice.candidate.alignment <= alignment]
            if not tolerant:
                raise ArgumentError(
                    f"{self.program.kernel} needs x, w and y aligned to {self.choice.candidate.alignment} bytes, and "
                    f"one is aligned to {alignment}. Copy it, or let the plan choose the algorithm."
                )
            ranked = [choice for choice in tolerant if choice.prebuilt] or choices.preferred(tolerant, info)
            self._substitutes[alignment] = Executable(self.problem, self.device, ranked, self._algorithm)
        return self._substitutes[alignment]

"""The report of a guarded launch or a replay."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from rawconv.cpu.machine.watch import KINDS
from rawconv.errors import ArgumentError
from rawconv.text import counted, printable, shortened
from rawconv.verify.compare.comparison import Comparison
from rawconv.verify.findings import Finding, kinds_of


@dataclass(frozen=True, repr=False, eq=False)
class LaunchReport:
    """True if nothing was found and every comparison passed."""

    name: str
    device: str
    runs: int
    findings: tuple[Finding, ...] = ()
    comparisons: Mapping[str, Comparison] = field(default_factory=dict)  # by buffer
    notes: tuple[str, ...] = ()  # what could not be checked
    outputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # host copies of the results, by buffer
    positions: Mapping[int, str] = field(default_factory=dict)  # the name of the result at each argument position

    def output(self, buffer: str | int) -> NDArray[Any]:
        """A result, by its name or its argument's position."""
        name = self.positions.get(buffer, "") if isinstance(buffer, int) else buffer
        if name not in self.outputs:
            raise ArgumentError(f"{self.name} has no result {buffer!r}. It has: {', '.join(self.outputs) or 'none'}")
        return self.outputs[name]

    @property
    def passed(self) -> bool:
        return not self.findings and all(self.comparisons.values())

    def __bool__(self) -> bool:
        return self.passed

    @property
    def kinds(self) -> tuple[str, ...]:
        """Those of its own findings, then of its comparisons'."""
        compared = (finding for comparison in self.comparisons.values() for finding in comparison.findings)
        return kinds_of((*self.findings, *compared))

    def __str__(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        lines = [printable(f"{shortened(self.name)}: {verdict} ({counted(self.runs, 'guarded run')} on {self.device})")]
        for finding in self.findings:  # a CPU device's have several lines, each safe already
            parts = str(finding).split("\n") if finding.kind in KINDS else [str(finding)]
            lines += [printable(f"  {part}") for part in parts]
        lines += [textwrap.indent(f"{printable(name)}: {result}", "  ") for name, result in self.comparisons.items()]
        lines += [printable(f"  note: {note}") for note in self.notes]
        return "\n".join(lines)

    __repr__ = __str__

    def to_json(self) -> dict[str, Any]:
        return {
            "kernel": self.name,
            "device": self.device,
            "passed": self.passed,
            "runs": self.runs,
            "findings": [finding.to_json() for finding in self.findings],
            "comparisons": {name: comparison.to_json() for name, comparison in self.comparisons.items()},
            "notes": list(self.notes),
        }

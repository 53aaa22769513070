"""The report of a comparison."""

import math
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.errors import ArgumentError
from rawconv.verify.compare import picture
from rawconv.verify.findings import Finding, kinds_of


@dataclass(frozen=True)
class Element:
    """One wrong element."""

    index: tuple[int, ...]
    actual: Any
    expected: Any
    error: float

    def __str__(self) -> str:
        actual, expected = str(self.actual), str(self.expected)
        if actual == expected:  # each type prints only the digits that it needs
            actual, expected = str(_plain(self.actual)), str(_plain(self.expected))
        return f"{list(self.index)}: got {actual}, expected {expected}, error {self.error:.3g}"


@dataclass(frozen=True, repr=False)
class Comparison:
    """True if the result passed. `findings` name the pattern of a failure, and any doubt about the check itself."""

    passed: bool
    count: int  # wrong elements
    total: int  # compared elements
    shape: tuple[int, ...]
    criterion: str
    findings: tuple[Finding, ...] = ()
    worst: tuple[Element, ...] = ()
    max_error: float = 0.0  # among finite elements
    bound_ratio: float | None = None  # the largest error, as a multiple of its bound
    rms_ratio: float | None = None  # the noisiest tile's RMS error, as a multiple of the model
    inconclusive: bool = False  # a useless result would have passed too
    mask: NDArray[np.bool_] | None = field(default=None, compare=False)  # true where wrong; None if nothing is

    def __bool__(self) -> bool:
        return self.passed

    @property
    def kinds(self) -> tuple[str, ...]:
        return kinds_of(self.findings)

    @property
    def summary(self) -> str:
        if "shape" in self.kinds:
            return "FAILED: the shapes differ"
        size = math.prod(self.shape)
        compared = f"{self.total:,} elements" + ("" if self.total == size else f" sampled from {size:,}")
        if not self.passed:
            return f"FAILED: {self.count:,} of {compared} are wrong ({self.count / self.total:.2%}) by {self.criterion}"
        return f"{'passed, but inconclusive' if self.inconclusive else 'passed'}: {compared} agree by {self.criterion}"

    def __str__(self) -> str:
        lines = [self.summary, *(f"  {finding}" for finding in self.findings)]
        if self.max_error:
            ratios = {"of the bound": self.bound_ratio, "of the RMS model in the worst tile": self.rms_ratio}
            shown = "".join(f", {ratio:.3g} {what}" for what, ratio in ratios.items() if ratio)
            lines.append(f"  largest error {self.max_error:.3g}{shown}")
        if self.worst:
            lines += ["  worst elements:", *(f"    {element}" for element in self.worst)]
        return "\n".join(lines)

    __repr__ = __str__  # what pytest shows for `assert rc.compare(...)`

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "inconclusive": self.inconclusive,
            "count": self.count,
            "total": self.total,
            "shape": list(self.shape),
            "criterion": self.criterion,
            "max_error": _plain(self.max_error),
            "bound_ratio": _plain(self.bound_ratio),
            "rms_ratio": _plain(self.rms_ratio),
            "findings": [finding.to_json() for finding in self.findings],
            "worst": [
                {"index": list(element.index), "actual": _plain(element.actual), "expected": _plain(element.expected)}
                for element in self.worst
            ],
        }

    def save_picture(self, path: str | os.PathLike[str]) -> None:
        """Write a PNG: grey where right, orange to red as more of a cell's elements are wrong."""
        if "shape" in self.kinds:
            raise ArgumentError("there is no picture of arrays whose shapes differ")
        picture.save(path, np.zeros(self.shape, bool) if self.mask is None else self.mask)


def _plain(value: Any) -> Any:
    """What JSON can hold; it has no NaN, infinity or complex number."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)

"""The convolutions of torchvision's networks, as problem files.

`fitted` has each distinct layer of 23 networks, and is what the prebuilt kernels are chosen on. `unseen` has four
layers drawn at random from each of 11 others, at a random batch size, and is only ever reported on. `timed` has
170 of `fitted` at random batch sizes, and 48 from other networks: the Hopper cost models are fitted to their times.
"""

from pathlib import Path
from typing import Any

from rawconv.problems.conv import ConvProblem
from rawconv.problems.notations import reading

NAMES = ("fitted", "unseen", "timed")


def load(name: str, **overrides: Any) -> dict[str, ConvProblem]:
    entries = reading.read([str(Path(__file__).with_name(f"{name}.csv"))], overrides).entries
    return {entry.name: entry.problem for entry in entries if isinstance(entry.problem, ConvProblem)}

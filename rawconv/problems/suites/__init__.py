"""The named lists of problems that ship with rawconv."""

import json
from pathlib import Path
from typing import Any

from rawconv.problems import fields
from rawconv.problems.conv import ConvProblem

NAMES = ("core42", "networks24", "awkward10")


def path(name: str) -> Path:
    return Path(__file__).with_name(f"{fields.choice('a suite', name, NAMES)}.json")


def load(name: str, **overrides: Any) -> dict[str, ConvProblem]:
    """A suite's problems by name. `overrides`, such as dtype and layout, replace their fields."""
    rows = json.loads(path(name).read_bytes())
    return {row.pop("name"): ConvProblem(**(row | overrides)) for row in rows}

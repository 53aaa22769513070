"""One difference between two builds of a kernel."""

from typing import NamedTuple


class Finding(NamedTuple):
    kind: str
    message: str
    breaking: bool

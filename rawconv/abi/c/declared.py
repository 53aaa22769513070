"""What a prototype says."""

from dataclasses import dataclass
from typing import NamedTuple

from rawconv.abi.types import Type


class Declared(NamedTuple):
    name: str | None
    type: Type
    align: int


@dataclass(frozen=True)
class Prototype:
    params: tuple[Declared, ...]
    name: str | None = None  # the function's, if a whole declaration was given

"""The words of a launch's arguments that are addresses, or may be."""

from collections.abc import Iterator
from typing import NamedTuple

from rawconv.abi.addresses import WORD, places
from rawconv.abi.types import Type
from rawconv.tracing.record import TracedLaunch


class Word(NamedTuple):
    param: int  # among those that the driver knows
    position: int | None  # among those that a caller gives
    at: int
    value: int
    type: Type
    name: str  # "y", "params.out", "argument 3 (byte 16)"
    is_argument: bool  # and no part of one

    @property
    def title(self) -> str:
        return self.name if self.name.startswith("argument ") else f"argument {self.name}"


def of(launch: TracedLaunch) -> Iterator[Word]:
    """Those that are not zero."""
    given = 0
    for number, (param, data) in enumerate(zip(launch.signature.explicit, launch.values, strict=True)):
        position = None if param.is_automatic else given
        given += not param.is_automatic
        name = param.name or f"argument {given}"
        for at, kind, path in places(param.type):
            if value := int.from_bytes(data[at : at + WORD], "little"):
                yield Word(number, position, at, value, kind, name + path, not path)

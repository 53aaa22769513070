"""Running a program again and again without packing its arguments again."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rawconv.kernels.family import Step

Addresses = tuple[int, ...]

_REMEMBERED = 256  # sets of addresses


class Packed(NamedTuple):
    fire: Callable[[bytes, int], None]
    data: bytes
    step: Step  # keeps alive what the bytes point to


class Bindings:
    """The packed launches for each set of addresses seen lately."""

    def __init__(self, bind: Callable[[Addresses], Sequence[Step]]) -> None:
        self._bind = bind
        self._packed: dict[Addresses, list[Packed]] = {}

    def run(self, addresses: Addresses, stream: int) -> None:
        for fire, data, _ in self._packed.get(addresses) or self._pack(addresses):
            fire(data, stream)

    def _pack(self, addresses: Addresses) -> list[Packed]:
        packed = [
            Packed(step.launcher.raw, step.launcher.kernel.pack(*step.args), step) for step in self._bind(addresses)
        ]
        if len(self._packed) >= _REMEMBERED:
            with contextlib.suppress(RuntimeError, KeyError):  # another thread may be here too
                del self._packed[next(iter(self._packed))]
        self._packed[addresses] = packed
        return packed

"""The words of one of our launches that may be addresses, and its tensor maps."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rawconv.abi.addresses import places
from rawconv.runtime import tensor_maps
from rawconv.runtime.launching.observers import Launch
from rawconv.verify.case import POINTER_SIZE, TENSOR_MAP_SIZE


@dataclass(frozen=True)
class Slot:
    """A word in a parameter that may be an address, or a tensor map."""

    param: int
    at: int
    address: int
    certain: bool  # that it is a pointer, by its type
    label: str
    position: int | None  # among the kernel's arguments
    recipe: dict[str, Any] | None = None


def values_of(launch: Launch) -> list[bytes]:
    """By the object's own parameters, so that a replay needs no prototype."""
    return [launch.data[param.offset :][: param.size] for param in launch.kernel.signature.as_stated().explicit]


def slots_of(launch: Launch) -> Iterator[Slot]:
    numbers = itertools.count()
    for number, param in enumerate(launch.kernel.signature.explicit):
        value, taken = launch.data[param.offset :][: param.size], 0
        parts = [(next(numbers), (part.offset or 0) - (param.offset or 0), part) for part in param.parts or (param,)]
        position = launch.kernel.params.index(param) if param in launch.kernel.params else None
        for place in places(param.type):
            at, certain, path = place.offset, place.is_certain, place.path
            label = (param.name or f"argument {(number if position is None else position) + 1}") + path
            stated, start, part = next(each for each in reversed(parts) if each[1] <= at)
            if at < taken or at + POINTER_SIZE > start + part.size:
                continue
            if found := tensor_maps.find(value[at : at + TENSOR_MAP_SIZE]):
                taken = at + TENSOR_MAP_SIZE
                yield Slot(stated, at - start, found.address, True, label, position, found.recipe)
            elif address := int.from_bytes(value[at : at + POINTER_SIZE], "little"):
                yield Slot(stated, at - start, address, certain, label, position)

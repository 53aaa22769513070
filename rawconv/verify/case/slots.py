"""The words of one of our launches that may be addresses, and its tensor maps."""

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
    return [launch.data[param.offset :][: param.size] for param in launch.kernel.signature.explicit]


def slots_of(launch: Launch) -> Iterator[Slot]:
    for number, (param, value) in enumerate(zip(launch.kernel.signature.explicit, values_of(launch), strict=True)):
        taken = 0
        position = launch.kernel.params.index(param) if param in launch.kernel.params else None
        for place in places(param.type):
            at, certain, path = place.offset, place.is_certain, place.path
            label = (param.name or f"argument {(number if position is None else position) + 1}") + path
            if at < taken:
                continue
            if found := tensor_maps.find(value[at : at + TENSOR_MAP_SIZE]):
                taken = at + TENSOR_MAP_SIZE
                yield Slot(number, at, found.address, True, label, position, found.recipe)
            elif address := int.from_bytes(value[at : at + POINTER_SIZE], "little"):
                yield Slot(number, at, address, certain, label, position)

"""A call, free of its process: code, launches and memory, with every address relative to a region."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.drivers.backend import LaunchConfig
from rawconv.objects import reader
from rawconv.objects.image import CodeObject

Bytes = NDArray[np.uint8]

ALIGNMENT = 256  # a moved region keeps its address modulo this, which is all that allocators promise
POINTER_SIZE = 8
TENSOR_MAP_SIZE = 128


@dataclass(frozen=True, eq=False)
class Region:
    """A span of device memory. Buffers that overlap share one, which is how aliasing survives a move."""

    data: Bytes
    misalignment: int = 0
    variable: tuple[int, str] | None = None  # for a module's variable: which code, and its name
    origin: int = 0  # where it lay, if the words in it that point into such regions are to be moved


@dataclass(frozen=True)
class View:
    """An array within a region. `offset` is that of its first element; strides are in bytes."""

    region: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def extent(self) -> tuple[int, int]:
        """The offsets of its lowest byte, and of the byte after its highest."""
        if 0 in self.shape:
            return self.offset, self.offset
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        low = self.offset + sum(reach for reach in reaches if reach < 0)
        return low, self.offset + sum(reach for reach in reaches if reach > 0) + self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill its extent, in whatever order."""
        step = self.dtype.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length != 1 and stride != step:
                return False
            step *= length
        return True

    def over(self, data: Bytes) -> NDArray[Any]:
        """The view of a host copy of its region."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, data, self.offset, self.strides)


@dataclass(frozen=True)
class Buffer:
    """An array as the caller knows it."""

    name: str  # "y", "params.out", or "argument 3" where the parameter has none
    view: View
    position: int | None = None  # of the argument that holds it, from 0
    const: bool = False
    private: bool = False  # reached by address alone, as a plan's workspace is

    @property
    def title(self) -> str:
        return self.title_of(self.name, self.position)

    @staticmethod
    def title_of(name: str, position: int | None) -> str:
        return name if position is None or name.startswith("argument ") else f"{name} (argument {position + 1})"


@dataclass(frozen=True)
class Address:
    """A pointer at byte `at` of a parameter."""

    param: int
    at: int
    region: int
    offset: int


@dataclass(frozen=True)
class MapSlot:
    """A tensor map at byte `at` of a parameter. It is opaque, so it is made anew from its recipe."""

    param: int
    at: int
    region: int
    offset: int
    recipe: dict[str, Any]


@dataclass(frozen=True)
class Step:
    """One launch. Parameters are kept apart, because their offsets differ between chips."""

    code: int
    kernel: str
    config: LaunchConfig
    values: tuple[bytes, ...]
    addresses: tuple[Address, ...] = ()
    maps: tuple[MapSlot, ...] = ()


@dataclass(frozen=True)
class Code:
    """The images of one module that hold a launched kernel, for every target."""

    origin: str
    images: tuple[bytes, ...]

    def read(self) -> CodeObject:
        return CodeObject(tuple(image for data in self.images for image in reader.read(data).images), self.origin)


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    device: str  # where it was recorded, for people
    codes: tuple[Code, ...]
    steps: tuple[Step, ...]
    regions: tuple[Region, ...]
    buffers: tuple[Buffer, ...]
    hidden: tuple[str, ...] = ()  # pointers to memory of unknown extent, which mean nothing in another process
    notes: tuple[str, ...] = ()
    results: tuple[Bytes, ...] | None = None  # each region after the call
    missing: tuple[str, ...] = ()  # what the kernel may use, and could not be saved
    target: str = ""  # of the device, if it is known

    @property
    def lacks(self) -> list[str]:
        return [f"the capture is incomplete: {reason}" for reason in self.missing]

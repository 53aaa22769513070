"""A kernel's parameters and resources, as its code object states them."""

from dataclasses import dataclass
from typing import Literal

from rawconv.abi.types import Type

Dim3 = tuple[int, int, int]
TypeSource = Literal["prototype", "mangled name", "object", "size only"]


@dataclass(frozen=True)
class Param:
    """One slot of the argument buffer."""

    offset: int | None  # None where it depends on the target: PTX, from the first slot aligned above 16 bytes
    size: int
    type: Type
    type_source: TypeSource = "size only"
    name: str | None = None  # a name that a person gave; PTX's generated `kernel_param_0` is none
    align: int | None = None
    hidden: bool = False  # the runtime fills it


@dataclass(frozen=True)
class Resources:
    """What a kernel uses. None where the format does not say."""

    registers: int | None = None  # NVIDIA registers, or AMD VGPRs
    scalar_registers: int | None = None
    accumulator_registers: int | None = None
    shared: int | None = None  # static shared memory or LDS, in bytes
    stack: int | None = None  # bytes of local or scratch memory a thread
    spills: int | None = None
    warp_size: int | None = None


@dataclass(frozen=True)
class Signature:
    """A kernel's ABI."""

    name: str
    params: tuple[Param, ...]
    segment_size: int | None = None  # the whole argument segment, hidden arguments included
    max_threads: int | None = None
    required_block: Dim3 | None = None
    cluster: Dim3 | None = None
    resources: Resources = Resources()

    @property
    def explicit(self) -> tuple[Param, ...]:
        """The parameters that the caller packs."""
        return tuple(param for param in self.params if not param.hidden)

    @property
    def size(self) -> int | None:
        """The end of the last explicit parameter: the length to pass. None if it depends on the target."""
        ends = [None if param.offset is None else param.offset + param.size for param in self.explicit]
        return None if None in ends else max((end for end in ends if end is not None), default=0)

"""A kernel's parameters and resources, as its code object states them."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from rawconv.abi.mangled import demangled_name, demangled_text
from rawconv.abi.types import Type

Dim3 = tuple[int, int, int]
TypeSource = Literal["prototype", "header", "debug information", "Triton", "mangled name", "object", "size only"]

TRITON_SCRATCH = "triton_scratch"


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
    kind: str | None = None  # HSACO's value kind ("global_buffer", "hidden_block_count_x"), or TRITON_SCRATCH
    declared: str | None = None  # the type as the source spelled it, where the object or the mangled name says
    parts: tuple["Param", ...] = ()  # the object's own parameters, if this is a struct that stands for a run of them
    multiple_of: int = 1  # what the kernel was compiled to assume of this address or integer
    largest_array: int | None = None  # in bytes, if it was compiled for offsets of 32 bits

    @property
    def is_pad(self) -> bool:
        """In source code, a parameter of that name is as likely a convolution's padding."""
        return self.name == "pad" and self.type_source not in ("header", "debug information", "Triton")

    @property
    def is_scratch(self) -> bool:
        """Whether this is one of the pointers that Triton appends."""
        return self.kind == TRITON_SCRATCH

    @property
    def is_automatic(self) -> bool:
        """Whether the slot is in the buffer but left out of calls and prototypes."""
        return self.is_pad or self.is_scratch


@dataclass(frozen=True)
class Resources:
    """What a kernel uses. None where the format does not say."""

    registers: int | None = None  # NVIDIA registers, or AMD VGPRs
    scalar_registers: int | None = None
    accumulator_registers: int | None = None
    shared: int | None = None  # static shared memory or LDS, in bytes
    stack: int | None = None  # bytes of local or scratch memory a thread
    spills: int | None = None  # NVIDIA: spill and refill instructions. AMD: spilled registers
    warp_size: int | None = None


@dataclass(frozen=True)
class TritonLaunch:
    """How to launch a Triton kernel, from the JSON that Triton saves beside it."""

    block: Dim3
    shared: int = 0  # dynamic shared memory, in bytes
    scratch: tuple[int, ...] = ()  # for each trailing pointer, the bytes that one block needs; 0 takes a null pointer
    num_ctas: int = 1  # the blocks of one Triton program: they form a cluster, and multiply the grid's x
    cooperative: bool = False
    overlap: bool = False


class HeaderUsed(NamedTuple):
    """The headers that gave a signature its types."""

    name: str
    digest: str  # of their paths, texts and defines
    is_confirmed: bool  # nothing rests on their word alone: debug information agrees, or there are no fields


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
    triton: TritonLaunch | None = None
    notes: tuple[str, ...] = ()  # why debug information or a .ttir is not used, and what a header left open
    header: HeaderUsed | None = field(default=None, compare=False, repr=False)
    # The bytes of a `long`, where another kernel or the file's format shows them: 4 on Windows.
    long_size: int | None = field(default=None, compare=False, repr=False)

    @property
    def demangled(self) -> str:
        """`void ns::scale<float>(float*, int)`, or the name itself if it is not mangled."""
        return demangled_text(self.name)

    @property
    def short_name(self) -> str:
        """`ns::scale<float>`: the demangled name with no return type and no parameters."""
        return demangled_name(self.name).qualified

    @property
    def remarks(self) -> tuple[str, ...]:
        """The notes, and what was taken on trust, to show beside the fields."""
        if self.header is None or self.header.is_confirmed:
            return self.notes
        limit = "the object confirms only each argument's offset and size"
        return (*self.notes, f"the fields are as {self.header.name} declares them: {limit}")

    @property
    def explicit(self) -> tuple[Param, ...]:
        """The parameters that the caller packs."""
        return tuple(param for param in self.params if not param.hidden)

    @property
    def is_for_hip(self) -> bool:
        """Only an HSACO gives its arguments a kind, or counts scalar registers."""
        has_kinds = any(param.kind and not param.is_scratch for param in self.params)
        return has_kinds or self.resources.scalar_registers is not None

    def as_stated(self) -> "Signature":
        """With the parameters that the driver knows, where a struct stands for several."""
        if not any(param.parts for param in self.params):
            return self
        return replace(self, params=tuple(part for param in self.params for part in param.parts or (param,)))

    @property
    def size(self) -> int | None:
        """The end of the last explicit parameter: the length to pass. None if it depends on the target."""
        ends = [None if param.offset is None else param.offset + param.size for param in self.explicit]
        return None if None in ends else max((end for end in ends if end is not None), default=0)

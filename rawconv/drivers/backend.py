"""The one interface that every back end implements. Handles and addresses are ints; stream 0 is the default."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from rawconv.abi.signature import Dim3, Signature
from rawconv.errors import ArgumentError
from rawconv.objects.image import Image


@dataclass(frozen=True)
class DeviceInfo:
    """What a device is and what it allows."""

    kind: str  # its back end: "cuda", "hip" or "cpu"
    index: int
    name: str
    target: str  # "sm_90", "gfx942:sramecc+:xnack-"; the CPU device says "sm_80"
    driver: str  # its version, "13.0"
    memory: int
    multiprocessors: int
    warp_size: int
    max_threads: int
    max_block: Dim3
    max_grid: Dim3
    max_shared: int  # bytes a block, static and dynamic together, after opting in
    l2_size: int
    pci_bus_id: str = ""

    @property
    def emulated(self) -> bool:
        return self.kind == "cpu"

    @property
    def is_amd(self) -> bool:
        """Whether it runs AMD's code objects, as a real or an emulated chip."""
        return self.target.startswith("gfx")


@dataclass(frozen=True)
class FunctionInfo:
    """What the driver knows of a loaded kernel."""

    max_threads: int
    static_shared: int
    registers: int
    layout: tuple[tuple[int, int], ...] | None = None  # each parameter's offset and size, where the driver tells


@dataclass(frozen=True)
class LaunchConfig:
    grid: Dim3
    block: Dim3
    shared: int = 0
    cluster: Dim3 | None = None
    cooperative: bool = False
    overlap: bool = False  # programmatic dependent launch: the kernel itself waits for earlier work (griddepcontrol)


@dataclass(frozen=True)
class TensorMapSpec:
    """A checked tensor map in the hardware's terms: dimensions run from the innermost outwards."""

    address: int
    span: int  # the bytes from the first element to the end of the last
    element: str  # "uint8", "float16", "tfloat32": CUtensorMapDataType's names
    shape: tuple[int, ...]
    pitches: tuple[int, ...]  # in bytes, of all dimensions but the innermost
    box: tuple[int, ...]  # for im2col, the channels and the pixels
    element_strides: tuple[int, ...]
    swizzle: int
    l2_promotion: int
    fill_nan: bool
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # im2col's lower and upper


class PreparedLaunch(ABC):
    """A launch built once and patched for each call. It belongs to one thread.

    The caller packs `buffer`, then runs `status = fire()`, and `recover(status)` if that is not zero.
    It looks `fire` up for each launch, so a back end may replace it.
    """

    buffer: ctypes.Array[ctypes.c_char]
    fire: Callable[[], int]

    @abstractmethod
    def set_grid(self, x: int, y: int, z: int) -> None: ...

    @abstractmethod
    def set_stream(self, stream: int) -> None: ...

    @abstractmethod
    def recover(self, status: int) -> None:
        """Launch again if the only fault was that another context was current; else raise, naming the kernel."""


class Compiled(NamedTuple):
    """What NVRTC or hiprtc made."""

    data: bytes
    aliases: dict[str, str]  # each name expression's symbol
    log: str


class Texels(NamedTuple):
    shape: tuple[int, ...]  # the slowest axis first, without the channels
    dtype: str
    channels: int
    size: int  # bytes, with all its channels


class Sampling(NamedTuple):
    filter: str
    address: str
    unit_coordinates: bool
    unit_values: bool


class Textures(ABC):
    """A device's opaque arrays, and the texture and surface objects that kernels reach them by."""

    @abstractmethod
    def create_array(self, texels: Texels) -> int: ...

    @abstractmethod
    def copy_array(self, array: int, texels: Texels, host: int, *, to_array: bool) -> None: ...

    @abstractmethod
    def create_texture(self, texels: Texels, sampling: Sampling, array: int = 0, address: int = 0) -> int:
        """Over an array, or over plain memory."""

    @abstractmethod
    def create_surface(self, array: int) -> int: ...

    @abstractmethod
    def destroy_array(self, array: int) -> None: ...

    @abstractmethod
    def destroy_texture(self, texture: int) -> None: ...

    @abstractmethod
    def destroy_surface(self, surface: int) -> None: ...


class Backend(ABC):
    """One device. Its methods work from any thread and leave the caller's current context or device alone.

    Its module is a `Provider` in the registry.
    """

    info: DeviceInfo

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def allocate_pinned(self, size: int) -> int: ...

    @abstractmethod
    def free_pinned(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, to: int, host: int, size: int, stream: int) -> None:
        """In stream order, as are `download`, `copy` and `fill`."""

    @abstractmethod
    def download(self, host: int, source: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def copy(self, to: int, source: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def fill(self, to: int, byte: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def create_stream(self) -> int: ...

    @abstractmethod
    def destroy_stream(self, stream: int) -> None: ...

    @abstractmethod
    def synchronize_stream(self, stream: int) -> None: ...

    @abstractmethod
    def wait_event(self, stream: int, event: int) -> None: ...

    @abstractmethod
    def create_event(self) -> int: ...

    @abstractmethod
    def destroy_event(self, event: int) -> None: ...

    @abstractmethod
    def record_event(self, event: int, stream: int) -> None: ...

    @abstractmethod
    def synchronize_event(self, event: int) -> None: ...

    @abstractmethod
    def event_done(self, event: int) -> bool: ...

    @abstractmethod
    def elapsed_ms(self, start: int, stop: int) -> float: ...

    @abstractmethod
    def begin_capture(self, stream: int) -> None: ...

    @abstractmethod
    def end_capture(self, stream: int) -> int:
        """An executable graph of what was put on the stream."""

    @abstractmethod
    def launch_graph(self, graph: int, stream: int) -> None: ...

    @abstractmethod
    def destroy_graph(self, graph: int) -> None: ...

    @abstractmethod
    def load(self, image: Image) -> int: ...

    @abstractmethod
    def unload(self, module: int) -> None: ...

    @abstractmethod
    def variable(self, module: int, name: str) -> tuple[int, int]:
        """The address and size of a `__device__` or `__constant__` variable. LoadError if there is none."""

    @abstractmethod
    def function(self, module: int, name: str) -> tuple[int, FunctionInfo]: ...

    @abstractmethod
    def prepare(self, function: int, signature: Signature, config: LaunchConfig, size: int) -> PreparedLaunch:
        """A launch with a buffer of `size` bytes, on the default stream. Opts in to large shared memory.

        `signature` has every offset, and the best names known, for messages.
        """

    def allocation_at(self, address: int) -> tuple[int, int] | None:
        """The start and size of the live allocation that holds the address, whichever library made it."""
        return None

    def beside_captures(self) -> AbstractContextManager[None]:
        """Inside it, this thread may wait and allocate without spoiling a graph that another is capturing."""
        return nullcontext()

    def stream_done(self, stream: int) -> bool:
        """Whether the stream is idle, without waiting where the back end can tell."""
        self.synchronize_stream(stream)
        return True

    def allocate_fenced(self, size: int) -> int:
        """Memory that ends where an unmapped page begins, so that an access past it faults. `free` releases it."""
        raise ArgumentError(f"fenced memory needs an NVIDIA GPU, and this is a {self.info.kind} device")

    def capture_id(self, stream: int) -> int:
        """A number for the capture that the stream is in, whichever library began it; 0 for none."""
        return 0

    def watch_capture(self, stream: int) -> Callable[[], bool]:
        """A function that says whether the graph that is being captured is gone, with every executable made of it."""
        return lambda: False

    def encode_tensor_map(self, spec: TensorMapSpec) -> bytes:
        raise ArgumentError(f"tensor maps need an NVIDIA GPU of sm_90 or later, and this is {self.info.target}")

    def textures(self) -> Textures:
        raise ArgumentError(f"textures and surfaces need an NVIDIA GPU, and this is a {self.info.kind} device")

    def map_host(self, address: int, size: int) -> int:
        """A device address for host memory that kernels use in place, until `unmap_host` is given it."""
        raise ArgumentError(f"a {self.info.kind} device cannot use host memory in place")

    def unmap_host(self, address: int) -> None:
        raise ArgumentError(f"a {self.info.kind} device cannot use host memory in place")

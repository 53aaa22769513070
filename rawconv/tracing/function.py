"""What a source of launches hands over."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from rawconv.abi.mangled import demangled_name
from rawconv.abi.signature import Dim3, Signature
from rawconv.drivers.backend import Backend
from rawconv.objects.image import CodeObject

Values = Sequence[bytes]  # one for each parameter that the driver knows

Lister = Callable[[Sequence[int], int, Values, FrameType | None], None]  # the shape, the stream, the values, the caller


class Description(NamedTuple):
    signature: Signature
    code: CodeObject | None  # the images that hold the kernel
    lack: str = ""  # why there is no code


class Function:
    """A kernel, as one device has loaded it. Its code is read only if a tracer wants its launches."""

    def __init__(
        self,
        name: str,
        device: str,
        backend: Backend,
        describe: Callable[[], Description],
        variable: Callable[[str], tuple[int, int]] | None,
    ) -> None:
        self.name, self.device, self.backend = name, device, backend
        self.variable = variable  # the address and size of one of its module's, where they can be asked for
        self.handles: Mapping[int, str] = {}  # the live textures and surfaces, which look like small numbers
        self.watchers: list[Any] | None = None  # the hub's; None until it has asked the tracers
        self.lister: Lister | None = None  # the hub's too: a quicker way for a plain launch, if it is only listed
        self._describe = describe

    @functools.cached_property
    def short_name(self) -> str:
        return demangled_name(self.name).qualified

    @functools.cached_property
    def description(self) -> Description:
        return self._describe()


class Extras(NamedTuple):
    """What most launches lack."""

    cluster: Dim3 | None = None
    cooperative: bool = False
    overlap: bool = False
    graph: int | None = None  # the number of the graph that it is a node of
    owns_memory: bool = False  # that graph allocates memory as it runs
    buffer_size: int | None = None  # if the caller packed the arguments itself
    following: Mapping[int, bytes] = {}  # by parameter: the 4 bytes after a value of 4, in the caller's memory
    labels: Mapping[int, str] = {}  # by its bits: the words for an array or a tensor map given to our launcher


PLAIN = Extras()


class Request(NamedTuple):
    """One launch, before anything is made of it."""

    function: Function
    shape: Sequence[int]  # the grid, the block and the dynamic shared bytes: seven numbers
    values: Values
    extras: Extras = PLAIN

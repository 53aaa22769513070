"""Find the arrays in a call, wherever they are: in structs, behind rc.ptr, or under tensor maps."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rawconv.abi.packing.shorthand import spelled_out
from rawconv.abi.signature import Param
from rawconv.abi.types import Array, Integer, Opaque, Pointer, Struct, Type
from rawconv.errors import ArgumentError, DeviceError
from rawconv.runtime.array import DeviceArray, as_device_array
from rawconv.runtime.core.base import BaseDevice
from rawconv.runtime.device import Device
from rawconv.runtime.interop import foreign
from rawconv.runtime.launcher import Launcher
from rawconv.runtime.pointers import ptr
from rawconv.runtime.tensor_maps import TensorMap
from rawconv.verify.case import POINTER_SIZE

Uploads = dict[int, tuple[NDArray[Any], DeviceArray]]  # by the id of a NumPy array


class Launchable(Protocol):
    """A launcher or a plan."""

    @property
    def device(self) -> BaseDevice: ...

    @property
    def name(self) -> str: ...

    @property
    def params(self) -> Sequence[Param]: ...

    def on(self, stream: Any) -> "Launchable": ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


@dataclass(frozen=True)
class Found:
    name: str
    position: int | None
    const: bool
    source: Any  # as the caller gave it
    array: DeviceArray


@dataclass
class Call:
    """Arguments that are ready to launch with: NumPy arrays have been copied to the device."""

    device: Device
    uploads: Uploads
    single: bool  # a launcher's: its parameters are the kernel's own, so it has no workspace
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    arrays: list[Found] = field(default_factory=list)
    addresses: list[tuple[str, int | None, int]] = field(default_factory=list)  # raw ones: name, position, value

    def download(self, sources: Iterable[Any]) -> None:
        """Copy results back to those of the sources that are NumPy arrays."""
        for source in sources:
            if id(source) in self.uploads and source.flags.writeable:
                source[...] = self.uploads[id(source)][1].numpy()

    def visit(self, value: Any, kind: Type | None, name: str, position: int | None) -> Any:
        """Note the arrays in one value, and return what to launch with."""
        value, const = spelled_out(value, kind), isinstance(kind, Pointer) and kind.const
        if isinstance(value, ptr) and isinstance(value.target, int):
            self.addresses.append((name, position, value.target))
        elif isinstance(value, ctypes.c_void_p):
            self.addresses.append((name, position, value.value or 0))
        elif isinstance(value, ptr | TensorMap):
            source = value.target if isinstance(value, ptr) else value.array
            self.arrays.append(Found(name, position, const, source, as_device_array(source, self.device)))
        elif isinstance(value, Mapping):
            kinds = {member.name: member.type for member in kind.fields} if isinstance(kind, Struct) else {}
            return {key: self.visit(item, kinds.get(key), f"{name}.{key}", position) for key, item in value.items()}
        elif isinstance(value, list | tuple) and isinstance(kind, Array):
            return [self.visit(item, kind.element, f"{name}[{index}]", position) for index, item in enumerate(value)]
        elif isinstance(value, np.ndarray) and value.ndim and _may_be_pointer(kind, value):
            self.arrays.append(Found(name, position, const, value, self._upload(value, name)))
            return self.arrays[-1].array
        elif (found := foreign.describe(value)) and found.is_on(self.device):
            self.arrays.append(
                Found(name, position, const or found.read_only, value, as_device_array(value, self.device))
            )
        return value

    def _upload(self, host: NDArray[Any], name: str) -> DeviceArray:
        if id(host) not in self.uploads:
            if any(np.shares_memory(host, other) for other, _ in self.uploads.values()):
                raise ArgumentError(f"{name} overlaps another NumPy argument: pass views of one device array instead")
            self.uploads[id(host)] = host, self.device.array(host)
        return self.uploads[id(host)][1]


def prepare(
    launch: Launchable, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, uploads: Uploads | None = None
) -> Call:
    if not (callable(launch) and all(hasattr(launch, needed) for needed in ("device", "name", "params", "on"))):
        raise ArgumentError(f"got {type(launch).__name__}, expected a launcher (kernel[grid, block]) or a plan")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise ArgumentError(f"kwargs must be a dict of the launch's named arguments; got {type(kwargs).__name__}")
    call, params = (
        Call(Device(launch.device), {} if uploads is None else uploads, isinstance(launch, Launcher)),
        launch.params,
    )

    def visit(value: Any, position: int | None) -> Any:
        if position is None or position >= len(params):
            return value  # a stream, or a mistake that the launch will word
        return call.visit(value, params[position].type, params[position].name or f"argument {position + 1}", position)

    positions = {param.name: position for position, param in enumerate(params)}
    call.args = tuple(visit(value, position) for position, value in enumerate(args))
    call.kwargs = {name: visit(value, positions.get(name)) for name, value in (kwargs or {}).items()}
    return call


def device_of(values: Iterable[Any]) -> Device | None:
    """The device of the first device array among the values."""
    return next((Device(found.device) for value in values if (found := foreign.describe(value))), None)


def name_of(launch: Launchable) -> str:
    return launch.kernel.signature.short_name if isinstance(launch, Launcher) else launch.name


def naming(name: str, error: DeviceError) -> DeviceError:
    """A fault surfaces at a later wait, whose error cannot say which kernel it was."""
    if not str(error).startswith(f"{name}:"):
        error.args = (f"{name}: {error}",)
    return error


def _may_be_pointer(kind: Type | None, value: NDArray[Any]) -> bool:
    if isinstance(kind, Opaque):
        return kind.size == POINTER_SIZE and value.dtype.names is None
    return isinstance(kind, Pointer) or (isinstance(kind, Integer) and kind.maybe_pointer)

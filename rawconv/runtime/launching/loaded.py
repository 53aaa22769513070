"""What a launch needs to know of its kernel and its module, which are built on top of launches."""

import weakref
from typing import Any

from rawconv.abi.packing.packer import Packer
from rawconv.abi.signature import Param, Signature
from rawconv.drivers.backend import FunctionInfo, LaunchConfig
from rawconv.objects.image import CodeObject
from rawconv.runtime.core.base import BaseDevice, Resettable
from rawconv.runtime.core.resources import Resource


class BaseModule:
    device: BaseDevice
    code: CodeObject
    sites: weakref.WeakSet[Resettable]

    @property
    def resources(self) -> list[Resource]:
        raise NotImplementedError

    def check_loaded(self) -> None:
        raise NotImplementedError


class BaseKernel:
    device: BaseDevice
    module: BaseModule
    handle: int
    info: FunctionInfo
    name: str
    signature: Signature
    packer: Packer
    params: tuple[Param, ...]
    size: int
    scratch_sizes: dict[int, int]  # by offset: the bytes that Triton wants for each block
    needs_scratch: bool

    def pack(self, /, *args: Any, **named: Any) -> bytes:
        raise NotImplementedError

    def configured(self, config: LaunchConfig, stream: Any = None) -> Any:
        raise NotImplementedError

    def warn_of_spare_bytes(self, what: str) -> None:
        raise NotImplementedError

    def dependencies(self, args: tuple[Any, ...] | None) -> list[object]:
        raise NotImplementedError

"""`rc.ptr`: an address, passed with no questions asked."""

import ctypes
from typing import Any

from rawconv.abi.packing.refusal import mention
from rawconv.abi.packing.scalars import as_integer
from rawconv.errors import ArgumentError
from rawconv.runtime.interop import foreign

_ADDRESS_SPACE = 2**64


class ptr:
    """A raw address, or a device array's first element with the checks on strides and dtype waived."""

    __slots__ = ("target",)

    def __init__(self, target: Any) -> None:
        if isinstance(target, ptr):
            target = target.target
        elif target is None or isinstance(target, ctypes.c_void_p):
            target = getattr(target, "value", None) or 0
        if (address := as_integer(target)) is not None:
            if not 0 <= address < _ADDRESS_SPACE:
                raise ArgumentError(f"rc.ptr: got {mention(address)}, expected an address from 0 to 2**64 - 1")
            target = address
        elif not foreign.is_device_array(target):
            raise ArgumentError(f"rc.ptr: got {mention(target)}, expected a device array or an address")
        self.target: Any = target

    def __repr__(self) -> str:
        return f"ptr({self.target:#x})" if isinstance(self.target, int) else f"ptr({type(self.target).__name__})"

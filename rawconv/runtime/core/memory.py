"""Allocations of device memory."""

import functools
import gc

from rawconv.errors import OutOfMemoryError
from rawconv.runtime.core.base import BaseDevice
from rawconv.runtime.core.resources import Resource

LARGEST_SIZE = 2**48  # more than any address space; ctypes would wrap a larger number silently


def allocate(device: BaseDevice, size: int, *, fenced: bool = False) -> Resource | None:
    """None for a size of 0."""
    if not size:
        return None
    backend = device.backend
    take = backend.allocate_fenced if fenced else backend.allocate
    try:
        if size > LARGEST_SIZE:
            raise OutOfMemoryError
        try:
            address = take(size)
        except OutOfMemoryError:
            gc.collect()  # arrays caught in reference cycles
            address = take(size)
    except OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"out of memory on {device.spec} ({device.info.name}): asked for {readable(size)}, "
            f"with {readable(backend.free_memory())} free of {readable(device.info.memory)}"
            + (f".\n  {error}" if device.info.emulated and str(error) else "")
        ) from None
    device.allocations[address] = size
    return Resource(device, address, functools.partial(_free, device))


def _free(device: BaseDevice, address: int) -> None:
    del device.allocations[address]
    device.backend.free(address)


def readable(size: int) -> str:
    for unit, name in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return f"{size} bytes"

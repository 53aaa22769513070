"""How much memory the host has, so that what cannot fit is refused before it is allocated."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_ASSUMED = 1 << 40  # where the system does not say


def capacity() -> int:
    """Bytes of physical memory, or the container's limit if that is less."""
    try:
        return min(_physical(), int(_CGROUP_LIMIT.read_text()))
    except (OSError, ValueError):
        return _physical()


def _physical() -> int:
    if sys.platform == "win32":
        kibibytes = ctypes.c_uint64()
        if ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes)):
            return kibibytes.value << 10
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _ASSUMED

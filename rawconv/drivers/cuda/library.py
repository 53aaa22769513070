"""Finding the CUDA driver library on Linux, WSL and Windows."""

import ctypes
import os
import sys

from rawconv.drivers.loading import is_absent
from rawconv.errors import DeviceError, NoDeviceError

OVERRIDE = "RAWCONV_CUDA_LIBRARY"

# Not plain libcuda.so: that is usually the toolkit's stub, which links but runs nothing.
_LINUX = ("libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1", "/run/opengl-driver/lib/libcuda.so.1")
_WINDOWS = ("nvcuda.dll",)


def cuda_candidates(platform: str = sys.platform) -> tuple[str, ...]:
    if chosen := os.environ.get(OVERRIDE):
        return (chosen,)
    return _WINDOWS if platform == "win32" else _LINUX


def load_cuda() -> ctypes.CDLL:
    """NoDeviceError if no driver is installed; DeviceError if one is, and does not load."""
    candidates = cuda_candidates()
    for name in candidates:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            if not is_absent(name, error):
                raise DeviceError(f"the NVIDIA driver {name} is installed but does not load: {error}") from None
    raise NoDeviceError(f"no NVIDIA driver was found (looked for {', '.join(candidates)})")

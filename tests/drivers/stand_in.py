"""Builds the stand-in for libcuda, and opens devices on it."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import rawconv as rc
from rawconv.drivers.cuda import api, backend, nvrtc


def build(folder):
    compiler = [shutil.which("cc")] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]
    path, source = folder / "libcuda.so.1", Path(__file__).with_name("stand_in_cuda.c")
    subprocess.run([*compiler, "-shared", "-fPIC", f"-I{nvrtc.toolkit_includes()[0]}", source, "-o", path], check=True)
    return str(path)


def load(path):
    library = ctypes.CDLL(path)
    library.last_launch.restype = library.last_tensor_map.restype = ctypes.c_char_p
    library.cuCtxSetCurrent(None)
    return library


def device(library):
    return rc.Device.from_backend(backend.CudaBackend(api.Driver(library), 0))

"""The environment that lets the tracer into programs that are not Python."""

import ctypes.util
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from rawconv.errors import CompileError, DeviceError

_SHIM = "rawconv_shim.so"
_SOURCE = Path(__file__).with_name("shim.c")


def environment(folder: Path, *, for_hip: bool) -> dict[str, str]:
    """An Error says why there can be none."""
    if (other := os.environ.get("CUDA_INJECTION64_PATH")) and Path(other).name != _SHIM:
        raise DeviceError(f"another tool has CUDA_INJECTION64_PATH, for {other}")
    shim = _build(folder / _SHIM)
    variables = {"CUDA_INJECTION64_PATH": shim, "RAWCONV_TRACE_PYTHON": sys.executable}
    if library := _libpython():
        variables["RAWCONV_TRACE_LIBPYTHON"] = library
    if for_hip:
        variables["LD_PRELOAD"] = ":".join(filter(None, (os.environ.get("LD_PRELOAD"), shim)))
    return variables


def _build(shim: Path) -> str:
    compiler = [found for name in ("cc", "gcc", "clang") if (found := shutil.which(name))][:1]
    if not compiler and importlib.util.find_spec("ziglang"):
        compiler = [sys.executable, "-m", "ziglang", "cc"]
    if not compiler:
        raise CompileError("that needs a C compiler, and there is no cc, gcc or clang")
    done = subprocess.run([*compiler, "-shared", "-fPIC", _SOURCE, "-o", shim, "-ldl"], capture_output=True, text=True)
    if done.returncode:
        raise CompileError(f"{compiler[0]} did not build {_SOURCE}: {done.stderr.strip()}")
    try:
        ctypes.CDLL(str(shim))  # the driver would pass over it in silence
    except OSError as error:
        raise DeviceError(f"{error}; set TMPDIR to a folder where code may run") from None
    return str(shim)


def _libpython() -> str | None:
    name = f"python{sysconfig.get_config_var('LDVERSION')}"
    for folder in (sysconfig.get_config_var("LIBDIR") or "", Path(sys.base_prefix, "lib")):
        if found := sorted(Path(folder).glob(f"lib{name}.so*")):
            return str(found[-1])
    return ctypes.util.find_library(name)

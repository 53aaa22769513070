"""The environment that lets the tracer into programs that are not Python."""

import ctypes.util
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from rawconv.errors import CompileError

_SOURCE = Path(__file__).with_name("shim.c")


def environment(folder: Path, *, for_hip: bool) -> dict[str, str]:
    """CompileError if the shim cannot be built."""
    shim = _build(folder / "shim.so")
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
    return str(shim)


def _libpython() -> str | None:
    name = f"python{sysconfig.get_config_var('LDVERSION')}"
    for folder in (sysconfig.get_config_var("LIBDIR") or "", Path(sys.base_prefix, "lib")):
        if found := sorted(Path(folder).glob(f"lib{name}.so*")):
            return str(found[-1])
    return ctypes.util.find_library(name)

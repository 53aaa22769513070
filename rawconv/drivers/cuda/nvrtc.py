"""NVRTC, through cuda-python. It needs no driver and no GPU."""

import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from rawconv.drivers.backend import Compiled
from rawconv.errors import CompileError
from rawconv.text import from_c

INSTALL = "pip install '.[cuda]' in rawconv's source folder"
_HOST_HEADER = re.compile(r'cannot open source file "c?(stdio|stdlib|math|assert|string|iostream|vector)(\.h)?"')
_HOST_HEADER_ADVICE = (
    "NVRTC compiles device code only, and has no host headers. Remove the #include: printf, assert, memcpy and the "
    "math functions are built in."
)

# Nearly every kernel includes one of these, and the real ones are host headers that NVRTC cannot compile.
_INTEGERS = """#pragma once
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned int uint32_t;
typedef unsigned long long uint64_t; typedef long long intptr_t; typedef unsigned long long uintptr_t;
"""
_INTEGERS_IN_STD = """#pragma once
#include <stdint.h>
namespace std {
using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t; using ::intptr_t;
using ::uint8_t; using ::uint16_t; using ::uint32_t; using ::uint64_t; using ::uintptr_t;
}
"""
_TENSOR_MAP = """#pragma once
#include <stdint.h>
struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; };
typedef CUtensorMap_st CUtensorMap;
"""
HEADERS = {"stdint.h": _INTEGERS, "cstdint": _INTEGERS_IN_STD, "cuda.h": _TENSOR_MAP}


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        message = f"compiling CUDA C++ needs NVRTC, which did not load ({reason}).\n  To get it, run {INSTALL}."
        raise CompileError(message) from None
    return nvrtc


def available() -> bool:
    try:
        _bindings()
    except CompileError:
        return False
    return True


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


@functools.cache
def toolkit_includes() -> tuple[Path, ...]:
    """Where cuda_fp16.h, cooperative_groups.h and libcu++ are."""
    for folder in _possible_includes():
        if (folder / "cuda_fp16.h").is_file() and (folder / "crt").is_dir():
            return tuple(path for path in (folder, folder / "cccl") if path.is_dir())
    return tuple(folder for folder in _possible_includes() if (folder / "cuda_fp16.h").is_file())[:1]


def _possible_includes() -> Iterator[Path]:
    for packages in filter(None, sys.path):
        yield Path(packages, "nvidia", f"cu{version()[0]}", "include")
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield Path(home, "include")
    yield from Path(sys.prefix).glob("targets/*/include")  # conda
    yield Path("/usr/local/cuda/include")
    for packages in filter(None, sys.path):
        yield Path(packages, "nvidia", "cuda_runtime", "include")  # the wheels of CUDA 12


def compile_source(
    source: str,
    *,
    target: str,
    output: Literal["ptx", "cubin"] = "ptx",
    options: Sequence[str] = (),
    names: Sequence[str] = (),
    filename: str = "kernel.cu",
) -> Compiled:
    """Compile for a target such as "sm_90a". `names` are instances of templates, whose symbols come back as aliases."""
    architecture = target if output == "cubin" else target.replace("sm_", "compute_")
    flags = [f"-arch={architecture}", *options, *(f"-I{folder}" for folder in toolkit_includes())]
    contents, header_names = [text.encode() for text in HEADERS.values()], [name.encode() for name in HEADERS]
    (program,) = _call("nvrtcCreateProgram", source.encode(), filename.encode(), len(HEADERS), contents, header_names)
    try:
        for name in names:
            _call("nvrtcAddNameExpression", program, name.encode())
        (status,) = _bindings().nvrtcCompileProgram(program, len(flags), [os.fsencode(flag) for flag in flags])
        log = from_c(_fetch("ProgramLog", program)).strip()
        if status:
            advice = f"\n  {_HOST_HEADER_ADVICE}" if _HOST_HEADER.search(log) else ""
            raise CompileError(f"{filename} did not compile for {target}:\n{log or status.name}{advice}")
        aliases = {name: from_c(_call("nvrtcGetLoweredName", program, name.encode())[0]) for name in names}
        data = _fetch("CUBIN", program) if output == "cubin" else _fetch("PTX", program).rstrip(b"\0")
    finally:
        _call("nvrtcDestroyProgram", program)
    if not data:
        raise CompileError(f"NVRTC made no {output} of {filename} with the options {' '.join(options)}")
    return Compiled(data, aliases, log)


def _call(name: str, *args: Any) -> list[Any]:
    status, *results = getattr(_bindings(), name)(*args)
    if status:
        raise CompileError(f"{name} failed: {status.name}")
    return list(results)


def _fetch(what: str, program: Any) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    buffer = bytearray(size)  # NVRTC writes into it, and a short `bytes` may be shared by the whole interpreter
    if size:
        _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)

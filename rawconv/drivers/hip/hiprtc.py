"""hiprtc over ctypes: HIP C++ in, an HSACO out. It needs no GPU."""

import contextlib
import ctypes
import functools
import re
import threading
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from rawconv.drivers.backend import Compiled
from rawconv.drivers.hip import library as hip_library
from rawconv.drivers.integers import HOST_INT64, integer_headers
from rawconv.errors import CompileError
from rawconv.text import from_c

# Each function's result, then its parameters.
PROTOTYPES: Mapping[str, tuple[Any, ...]] = {
    "hiprtcGetErrorString": (c_char_p, c_int),
    "hiprtcVersion": (c_int, POINTER(c_int), POINTER(c_int)),
    "hiprtcCreateProgram": (c_int, POINTER(c_void_p), c_char_p, c_char_p, c_int, POINTER(c_char_p), POINTER(c_char_p)),
    "hiprtcDestroyProgram": (c_int, POINTER(c_void_p)),
    "hiprtcAddNameExpression": (c_int, c_void_p, c_char_p),
    "hiprtcCompileProgram": (c_int, c_void_p, c_int, POINTER(c_char_p)),
    "hiprtcGetLoweredName": (c_int, c_void_p, c_char_p, POINTER(c_char_p)),
    "hiprtcGetProgramLogSize": (c_int, c_void_p, POINTER(c_size_t)),
    "hiprtcGetProgramLog": (c_int, c_void_p, c_char_p),
    "hiprtcGetCodeSize": (c_int, c_void_p, POINTER(c_size_t)),
    "hiprtcGetCode": (c_int, c_void_p, c_char_p),
}

_TARGET = re.compile(r"gfx[0-9a-z-]+(:[a-z]+[+-])*")
_BUILT_IN = ("hip/hip_runtime.h", "hip/hip_fp16.h")  # sources include them, and hiprtc has their contents already
_NEEDS_STAND_INS = re.compile(r"stdint|'hip/hip_(runtime|fp16)\.h' file not found")
_one_at_a_time = threading.Lock()  # the compiler behind hiprtc keeps its options in globals


def _find() -> ctypes.CDLL:
    try:
        return hip_library.load("hiprtc")
    except OSError as error:
        with contextlib.suppress(OSError):
            runtime = hip_library.load("amdhip64")
            if hasattr(runtime, "hiprtcCreateProgram"):  # HIP 5 has it there
                return runtime
        raise CompileError(f"there is no compiler for AMD GPUs: {error}") from None


@functools.cache
def _library() -> ctypes.CDLL:
    library = _find()
    for name, (result, *parameters) in PROTOTYPES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        raise CompileError(f"{name}: {from_c(_library().hiprtcGetErrorString(status))}")


def _fetch(what: str, program: c_void_p) -> bytes:
    size = c_size_t()
    _call(f"hiprtcGet{what}Size", program, byref(size))
    buffer = ctypes.create_string_buffer(size.value + 1)
    if size.value:
        _call(f"hiprtcGet{what}", program, buffer)
    return buffer.raw[: size.value]


@functools.cache
def available() -> bool:
    try:
        _library()
    except CompileError:
        return False
    return True


@functools.cache
def version() -> str:
    """What tells this compiler from another in a cache key: hiprtcVersion alone says 9.0 in every release."""
    major, minor = c_int(), c_int()
    _call("hiprtcVersion", byref(major), byref(minor))
    files = hip_library.already_loaded("hiprtc") or hip_library.already_loaded("amdhip64")
    identity = f"{files[0].name}, {files[0].stat().st_size} bytes" if files else _library()._name
    return f"{major.value}.{minor.value} ({identity})"


def compile_source(
    source: str, *, target: str, options: Sequence[str] = (), names: Sequence[str] = (), filename: str = "kernel.hip"
) -> Compiled:
    """`options` are clang's. `names` are expressions, such as `scale<float>`, to instantiate and look up."""
    if not _TARGET.fullmatch(target):
        raise CompileError(f"{target!r} is not an AMD target, such as 'gfx942' or 'gfx90a:xnack-'")
    try:
        return _compile(source, target, options, names, filename, {})
    except CompileError as error:
        if not _NEEDS_STAND_INS.search(str(error)):
            raise
    return _compile(source, target, options, names, filename, _stand_ins())


def _stand_ins() -> dict[str, str]:
    headers = integer_headers(HOST_INT64)
    # hiprtc makes these two long long, where hipcc and so a mangled name have the host's. A typedef cannot undo that.
    renamed = "#define int64_t rawconv_int64_t\n#define uint64_t rawconv_uint64_t\n"
    return {**headers, "stdint.h": renamed + headers["stdint.h"], **dict.fromkeys(_BUILT_IN, "\n")}


def _compile(
    source: str, target: str, options: Sequence[str], names: Sequence[str], filename: str, headers: Mapping[str, str]
) -> Compiled:
    # C++17 is NVRTC's default, and hiprtc's is C++11. A generic target in an older format makes LLVM end the process.
    defaults = ["-std=c++17", *["-mcode-object-version=6"] * ("generic" in target)]
    flags = [flag.encode() for flag in (f"--offload-arch={target}", *defaults, *options)]
    texts, paths = (
        (c_char_p * len(each))(*map(str.encode, each)) if each else None for each in (headers.values(), headers)
    )
    program = c_void_p()
    with _one_at_a_time:
        _call("hiprtcCreateProgram", byref(program), source.encode(), filename.encode(), len(headers), texts, paths)
        try:
            _check_target(target)
            for name in names:
                _call("hiprtcAddNameExpression", program, name.encode())
            status = _library().hiprtcCompileProgram(program, len(flags), (c_char_p * len(flags))(*flags))
            log = from_c(_fetch("ProgramLog", program)).strip()
            log = re.sub(r"\S*comgr-[^/\\\s]+[/\\]input[/\\]", "", log)  # the compiler's temporary folder
            if status:
                cause = log or from_c(_library().hiprtcGetErrorString(status))
                raise CompileError(f"{filename} did not compile for {target}:\n{cause}")
            return Compiled(_fetch("Code", program), {name: _symbol(program, name) for name in names}, log)
        finally:
            _call("hiprtcDestroyProgram", byref(program))


def _check_target(target: str) -> None:
    """hiprtc crashes on a chip that it does not know, so ask the compiler library that it has just loaded."""
    for path in hip_library.already_loaded("amd_comgr")[:1]:
        comgr, metadata = ctypes.CDLL(str(path)), c_uint64()
        if comgr.amd_comgr_get_isa_metadata(f"amdgcn-amd-amdhsa--{target}".encode(), byref(metadata)):
            raise CompileError(f"this hiprtc does not know the target {target}; a newer ROCm may")
        comgr.amd_comgr_destroy_metadata(metadata)


def _symbol(program: c_void_p, name: str) -> str:
    symbol = c_char_p()
    _call("hiprtcGetLoweredName", program, name.encode(), byref(symbol))
    return from_c(symbol.value)

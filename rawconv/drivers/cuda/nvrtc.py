"""NVRTC, through cuda-python. It needs no driver and no GPU."""

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from rawconv.drivers.backend import Compiled
from rawconv.drivers.cuda import headers
from rawconv.drivers.integers import HOST_INT64
from rawconv.errors import CompileError
from rawconv.text import from_c

INSTALL = "pip install '.[cuda]' in rawconv's source folder"
_HOST_HEADER = re.compile(r'cannot open source file "c?(stdio|stdlib|math|assert|string|iostream|vector)(\.h)?"')
_LONG_LONG_NOTE = "It compiles only with int64_t as long long. Under nvcc that is long, so mangled names will differ."
_HOST_HEADER_ADVICE = (
    "NVRTC compiles device code only, and has no host headers. Remove the #include: printf, assert, memcpy and the "
    "math functions are built in."
)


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
def known_sms() -> tuple[int, ...]:
    """The SM numbers that this NVRTC compiles for."""
    return tuple(sorted(_call("nvrtcGetSupportedArchs")[0]))


def nearest_target(target: str, output: str) -> str:
    """The target itself if NVRTC knows it; else, for plain PTX, the newest before it, whose PTX runs there too."""
    number, known = int(target.removeprefix("sm_").rstrip("af")), known_sms()
    if number in known:
        return target
    older = [sm for sm in known if sm < number]
    if older and output == "ptx" and target[-1].isdigit():
        return f"sm_{older[-1]}"
    advice = "A newer one may; plain PTX needs none" if older else "Chips before sm_75 need the NVRTC of CUDA 12"
    release, listed = ".".join(map(str, version())), ", ".join(map(str, known))
    raise CompileError(f"NVRTC {release} does not know {target}: its targets are sm_{listed}.\n  {advice}.")


def toolkit_includes() -> tuple[Path, ...]:
    return headers.toolkit_includes(version()[0])


def stand_in_headers(int64: str = HOST_INT64) -> dict[str, str]:
    return headers.stand_ins(version()[0], int64)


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
    build = functools.partial(_compile, source, target, output, options, names, filename)
    try:
        return build(stand_in_headers())
    except CompileError as error:
        # Source that was written for NVRTC alone may count on int64_t being long long, as libcu++ makes it there.
        if HOST_INT64 != "long long" and re.search(r"int(64|ptr)_t", str(error)):
            with contextlib.suppress(CompileError):
                compiled = build(stand_in_headers("long long"))
                return compiled._replace(log=f"{compiled.log}\n{_LONG_LONG_NOTE}".strip())
        raise


def _compile(
    source: str,
    target: str,
    output: str,
    options: Sequence[str],
    names: Sequence[str],
    filename: str,
    stand_ins: dict[str, str],
) -> Compiled:
    architecture = target if output == "cubin" else target.replace("sm_", "compute_")
    flags = [f"-arch={architecture}", *options, *(f"-I{folder}" for folder in toolkit_includes())]
    contents, header_names = [text.encode() for text in stand_ins.values()], [name.encode() for name in stand_ins]
    (program,) = _call("nvrtcCreateProgram", source.encode(), filename.encode(), len(stand_ins), contents, header_names)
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

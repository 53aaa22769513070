"""NVIDIA's linker, through cuda-python. It needs no driver and no GPU."""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from rawconv.drivers.cuda.nvrtc import INSTALL
from rawconv.errors import CompileError
from rawconv.text import from_c


class LinkInput(NamedTuple):
    name: str
    data: bytes


def _bindings() -> Any:
    try:
        from cuda.bindings import nvjitlink

        nvjitlink.version()
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise CompileError(
            f"linking needs nvJitLink, which did not load ({reason}).\n  To get it, run {INSTALL}."
        ) from None
    return nvjitlink


def link(inputs: Sequence[LinkInput], options: Sequence[str], output: Literal["cubin", "ptx"]) -> bytes:
    linker = _bindings()
    handle = None
    try:
        handle = linker.create(len(options), list(options))
        for name, data in inputs:
            linker.add_data(handle, linker.InputType.ANY, data, len(data), name)
        linker.complete(handle)
        return _fetch(f"linked_{output}", handle)
    except linker.nvJitLinkError as error:
        log = ""
        with contextlib.suppress(linker.nvJitLinkError):
            log = from_c(_fetch("error_log", handle)).strip() if handle else ""
        raise CompileError(f"cannot link with {' '.join(options)}:\n{log or error}") from None
    finally:
        if handle:
            linker.destroy(handle)


def _fetch(what: str, handle: int) -> bytes:
    linker = _bindings()
    buffer = bytearray(getattr(linker, f"get_{what}_size")(handle))
    if buffer:
        getattr(linker, f"get_{what}")(handle, buffer)
    return bytes(buffer)

"""`rc.compile`: CUDA or HIP C++ to a code object, cached on disk."""

import dataclasses
import functools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from rawconv import storage
from rawconv.drivers import registry
from rawconv.drivers.backend import Compiled
from rawconv.drivers.cuda import nvrtc
from rawconv.errors import ArgumentError, CompileError, FormatError
from rawconv.objects.image import CodeObject
from rawconv.objects.reader import read
from rawconv.runtime.core import base
from rawconv.runtime.core.flags import define_flags, several
from rawconv.runtime.device import Device
from rawconv.text import decode

_CACHE_SECTION = "compiled-v1"  # an entry is a line of JSON, the aliases, and then the object
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*(?:["<]([^">\n]+)[">]|(\w))', re.MULTILINE)
_INCLUDE_OPTION = re.compile(r"(?:-I|--include-path=)\s*(.+)")
_PRE_INCLUDE_OPTION = re.compile(r"(?:-include[= ]|--pre-include=)\s*(.+)")
OLDEST_PTX = "8.4"  # what CUDA 12.4, the oldest driver supported, can load
_PTX_VERSIONS = {"12.8": "8.7", "12.9": "8.8"}  # the drivers that know Blackwell


def compile(
    source: str | os.PathLike[str],
    *,
    target: str | Device | None = None,
    output: Literal["ptx", "cubin", "hsaco"] | None = None,
    defines: Mapping[str, Any] | None = None,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    options: Iterable[str] = (),
    names: Iterable[str] = (),
    filename: str | None = None,
    warn: bool = True,
) -> CodeObject:
    """Compile source text, or the file at a `Path`, with NVRTC or hiprtc.

    `target` is a device, or a name such as "sm_90a" or "gfx942", which needs no GPU. `names` are instances of
    templates, such as "scale<float>", which `module.kernel` then finds as they were written. Unless `warn` is false,
    what the compiler prints becomes a warning; a result from the cache has none.
    """
    on_device = target is None or isinstance(target, Device) or registry.match(str(target))
    device = Device(target) if on_device else None
    architecture = device.info.target if device else str(target).replace("compute_", "sm_")
    output = _check_output(architecture, output)
    if output != "hsaco":
        architecture = nvrtc.nearest_target(architecture, output)
    folders = [Path(folder).absolute() for folder in several(include_dirs)]
    if isinstance(source, os.PathLike):
        folders.insert(0, Path(source).absolute().parent)
        filename, source = filename or Path(source).name, _read_source(Path(source))
    if not isinstance(source, str) or "\0" in source:
        raise ArgumentError(f"got {type(source).__name__} to compile, expected source text with no NUL, or a Path")
    if re.fullmatch(r"[^\n;{#]+\.(cu|hip|cpp)", source, re.IGNORECASE):
        raise ArgumentError(f"a string is taken as source text; to compile a file, pass pathlib.Path({source!r})")
    filename = filename or ("kernel.hip" if output == "hsaco" else "kernel.cu")
    flags = [*define_flags(defines or {}), *(f"-I{folder}" for folder in folders), *map(str, several(options))]
    instances = [str(name) for name in several(names)]
    data, aliases, log = _cached(source, filename, architecture, output, flags, instances)
    if log and warn:
        warnings.warn(f"compiling {filename} for {architecture}:\n{log}", stacklevel=2)
    loader = device or base.opened.get("cuda:0")  # a target that was only named is likely meant for the GPU in use
    if loader and loader.info.kind == "cuda" and output == "ptx":
        data = _for_driver(data, loader.info.driver)
    try:
        return dataclasses.replace(read(data), origin=filename, aliases=aliases)
    except FormatError as error:
        raise CompileError(f"{filename} compiled to something that cannot be loaded: {error}") from None


def _check_output(target: str, output: str | None) -> Any:
    allowed: tuple[str, ...]
    if re.fullmatch(r"sm_\d+[af]?", target):
        allowed = ("ptx", "cubin")
    elif re.fullmatch(r"gfx[\w:+-]+", target):
        allowed = ("hsaco",)
    else:
        raise ArgumentError(f'got {target!r} as the target, expected a Device or a name such as "sm_90a" or "gfx942"')
    if output is not None and output not in allowed:
        raise ArgumentError(f"got output={output!r} for {target}, expected {' or '.join(map(repr, allowed))}")
    return output or allowed[0]


def _read_source(path: Path) -> str:
    try:
        return decode(path.read_bytes()).replace("\r\n", "\n")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None


def _cached(
    source: str, filename: str, target: str, output: Any, flags: Sequence[str], names: Sequence[str]
) -> Compiled:
    build: Callable[..., Compiled]
    if output == "hsaco":
        from rawconv.drivers.hip import hiprtc

        build, identity = hiprtc.compile_source, f"hiprtc {hiprtc.version()}"
    else:
        identity = f"nvrtc {nvrtc.version()} {nvrtc.toolkit_includes()} {nvrtc.stand_in_headers()}"
        build = functools.partial(nvrtc.compile_source, output=output)
    headers = _user_headers(source, flags)
    key = storage.cache_key(identity, source, json.dumps([filename, target, output, flags, names]), *headers or ())
    if headers is not None and (entry := storage.cache_read(_CACHE_SECTION, key)):
        aliases, _, data = entry.partition(b"\n")
        return Compiled(data, json.loads(aliases), log="")
    compiled = build(source, target=target, options=flags, names=names, filename=filename)
    if headers is not None:
        storage.cache_write(_CACHE_SECTION, key, json.dumps(compiled.aliases).encode() + b"\n" + compiled.data)
    return compiled


def _user_headers(source: str, flags: Sequence[str]) -> list[bytes] | None:
    """The text of every file of the user's that the source may include. None if a macro hides which they are."""
    folders = [Path(found[1]) for flag in flags if (found := _INCLUDE_OPTION.fullmatch(flag))]
    if any(flag in ("-I", "-include") or flag.startswith("-isystem") for flag in flags):
        return None
    forced = "".join(f'#include "{found[1]}"\n' for flag in flags if (found := _PRE_INCLUDE_OPTION.fullmatch(flag)))
    texts: dict[str, bytes] = {}
    pending = [(Path(), (forced + source).encode())]
    while pending:
        home, text = pending.pop()
        for name, macro in _INCLUDE.findall(text):
            if macro:
                return None
            for folder in (home, *folders):
                path = os.path.realpath(folder / os.fsdecode(name))
                if path not in texts and os.path.isfile(path) and os.access(path, os.R_OK):
                    texts[path] = Path(path).read_bytes()
                    pending.append((Path(path).parent, texts[path]))
    return [part for path, text in texts.items() for part in (os.fsencode(path), text)]


def _for_driver(ptx: bytes, driver: str) -> bytes:
    """NVRTC stamps its own PTX version whatever instructions it used, and an older driver would refuse that."""
    if tuple(map(int, driver.split("."))) >= nvrtc.version():
        return ptx
    major, minor = driver.split(".")
    version = _PTX_VERSIONS.get(driver, OLDEST_PTX) if major == "12" else f"9.{minor}"
    return restamped(ptx, version)


def restamped(ptx: bytes, version: str) -> bytes:
    return re.sub(rb"(?m)^\.version .*$", f".version {version}".encode(), ptx, count=1)

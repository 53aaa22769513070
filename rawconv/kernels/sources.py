"""From a kernel's `Source` to a loaded kernel: the prebuilt object if one ships, else a compiled one."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from rawconv import storage
from rawconv.drivers.backend import DeviceInfo
from rawconv.drivers.cuda import nvrtc
from rawconv.errors import CompileError, Error, LoadError
from rawconv.kernels import overlap
from rawconv.kernels.family import Source
from rawconv.objects.formats.ptx import read_text
from rawconv.objects.image import CodeObject
from rawconv.objects.reader import read
from rawconv.runtime import compiler
from rawconv.runtime.device import Device
from rawconv.runtime.kernel import Kernel

_PACKAGE = Path(__file__).resolve().parent.parent
ROOT = _PACKAGE if (_PACKAGE / "ptx").is_dir() else _PACKAGE.parent  # a wheel, or a checkout

PTX_VERSION = compiler.OLDEST_PTX
_CACHE_SECTION = "kernels-v1"
_SCALAR_VARIABLE = re.compile(rb"(?m)^\.global \.align \d+ \.\w+ (\w+)(?: = \S+)?;\n")
_STRING = r'"(?:\\.|[^"\\\n])*"'
_COMMENT = re.compile(rf"({_STRING})|//.*|/\*[\s\S]*?\*/")
# A macro's name keeps the bracket that touches it, and a doubled sign stays apart from two single ones.
_TOKEN = re.compile(rf"{_STRING}|(?<=#define )\w+\(|\w+|\+\+|--|&&|\S")


def is_amd(source: Source) -> bool:
    return source.target.startswith("gfx")


def object_path(source: Source) -> Path:
    if is_amd(source):
        return ROOT / "hsaco" / source.target / f"{source.name}.hsaco"
    target, name = overlap.shipped_as(source)
    return ROOT / "ptx" / target / f"{name}.ptx"


def include_dirs(source: Source) -> tuple[Path, ...]:
    """AMD kernels share their indexing with NVIDIA's, so they see both folders."""
    shared = ROOT / "ptx" / "src"
    return (ROOT / "hsaco" / "src", shared) if is_amd(source) else (shared,)


def text(source: Source) -> str:
    """The translation unit: the defines, the prelude, then the file."""
    defines = "".join(f"#define {name} {value}\n" for name, value in source.defines)
    return f"{defines}{source.prelude}\n{(include_dirs(source)[0] / source.file).read_text(encoding='utf-8')}"


@functools.cache
def declarations(*headers: str) -> str:
    """The structs of plain C headers under ptx/src or hsaco/src, ready to go before a prototype."""
    paths = (ROOT / folder / "src" / header for header in headers for folder in ("ptx", "hsaco"))
    code = "".join(path.read_text(encoding="utf-8") for path in paths if path.is_file())
    return " ".join(re.sub(r"//.*|#.*", "", code).split()) + " "


def sm_number(info: DeviceInfo) -> int:
    """80 for sm_80; 0 for an AMD device."""
    return _sm_number(info.target)


@functools.cache
def _sm_number(target: str) -> int:
    found = re.match(r"sm_(\d+)", target)
    return int(found[1]) if found else 0


def is_prebuilt(source: Source) -> bool:
    return not source.prelude and overlap.shipped_as(source) in _shipped(ROOT)


@functools.cache
def _shipped(root: Path) -> frozenset[tuple[str, str]]:
    """The target and name of each object. Planning asks so often that the disk would take most of its time."""
    paths = (*root.glob("ptx/*/*.ptx"), *root.glob("hsaco/*/*.hsaco"))
    return frozenset((path.parent.name, path.stem) for path in paths)


def can_compile(info: DeviceInfo) -> bool:
    """Whether kernels that do not ship can be built for the device. RAWCONV_NO_COMPILE=1 says no."""
    return may_compile() and _compiler_works(info.target.partition(":")[0])


def compiling_needs(info: DeviceInfo) -> str:
    """What the user lacks when `can_compile` is false."""
    if not may_compile():
        return "a compiler, which RAWCONV_NO_COMPILE forbids"
    return "hiprtc, from ROCm" if info.is_amd else f"NVRTC (run {nvrtc.INSTALL})"


def may_compile() -> bool:
    return os.environ.get("RAWCONV_NO_COMPILE", "") in ("", "0")


@functools.cache
def _compiler_works(target: str) -> bool:
    try:
        probe = 'extern "C" __attribute__((global)) void probe() {}'
        compiler.compile(probe, target=target if target.startswith("gfx") else "sm_80", warn=False)
    except Error:
        return False
    return True


def digest(source: Source) -> str:
    """A hash of the target and of all the code, included files too, whatever its comments and formatting."""
    return storage.cache_key(source.target, *_code_with_includes(text(source), include_dirs(source), set()))


def _code_with_includes(code: str, folders: Sequence[Path], seen: set[Path]) -> Iterator[str]:
    yield _tokens(code)
    for name in re.findall(r'(?m)^\s*#\s*include\s+"([^"]+)"', code):
        path = next((folder / name for folder in folders if (folder / name).is_file()), None)
        if path and path not in seen:
            seen.add(path)
            yield from _code_with_includes(path.read_text(encoding="utf-8"), folders, seen)


@functools.lru_cache(maxsize=256)
def _tokens(code: str) -> str:
    """The code with one space between tokens. Only a directive keeps the end of its line."""
    pieces = []
    for line in _COMMENT.sub(lambda found: found[1] or " ", code.replace("\\\n", "")).splitlines():
        pieces += _TOKEN.findall(line)
        if line.lstrip().startswith("#"):
            pieces.append("\n")
    return " ".join(pieces)


def _built(source: Source, target: str, output: Literal["ptx", "cubin", "hsaco"]) -> bytes:
    code = compiler.compile(text(source), target=target, output=output, include_dirs=include_dirs(source), warn=False)
    return code.images[0].data


def compile_ptx(source: Source) -> bytes:
    """PTX that CUDA 12.4 and later accept. NVRTC stamps its own version whatever instructions it used."""
    ptx = compiler.restamped(_built(source, source.target, "ptx"), PTX_VERSION)
    # NVRTC also declares a variable for each constexpr, which nothing reads but the driver would allocate.
    return _SCALAR_VARIABLE.sub(lambda line: line[0] if ptx.count(line[1]) > 1 else b"", ptx)


def is_cached(source: Source, info: DeviceInfo) -> bool:
    """Whether an earlier process compiled it, so that no compiler need be loaded."""
    return may_compile() and storage.cache_read(_CACHE_SECTION, _cache_key(source, info)) is not None


def prepare(source: Source, info: DeviceInfo) -> CodeObject:
    """Read or compile the kernel without touching the device. Safe to call from many threads."""
    if is_prebuilt(source):
        path = object_path(source)
        if path.suffix == ".ptx":  # our own text, so a first call need not import what finds a file's encoding
            ptx = path.read_text(encoding="utf-8", errors="replace")
            ptx = overlap.twin_ptx(ptx, source.name) if overlap.is_twin(source) else ptx
            return CodeObject((read_text(ptx),), str(path))
        return read(path)
    key = _cache_key(source, info)
    if may_compile() and (cached := storage.cache_read(_CACHE_SECTION, key)):
        return read(cached)
    if not can_compile(info):
        raise CompileError(f"{source.name} is not prebuilt: it needs {compiling_needs(info)}")
    data = _compile(source, info)
    storage.cache_write(_CACHE_SECTION, key, data)
    return read(data)


def _cache_key(source: Source, info: DeviceInfo) -> str:
    return storage.cache_key(digest(source), info.kind, info.target, info.driver)


def _compile(source: Source, info: DeviceInfo) -> bytes:
    if is_amd(source):
        return _built(source, info.target, "hsaco")
    # A cubin saves the driver's own compilation, but loads only in a driver as new as NVRTC.
    loads_cubins = info.kind == "cuda" and int(info.driver.partition(".")[0]) >= nvrtc.version()[0]
    if not loads_cubins or sm_number(info) not in nvrtc.known_sms():
        return compile_ptx(source)
    target = source.target if source.target.endswith("a") else info.target
    return _built(source, target, "cubin")


@functools.cache
def load(device: Device, source: Source, prototype: str | None = None) -> Kernel:
    """The source's only kernel, loaded once for each device."""
    module = device.load(prepare(source, device.info))
    try:
        return module.kernel(None, prototype)
    except LoadError as error:
        raise LoadError(f"{source.name}: {error}") from None

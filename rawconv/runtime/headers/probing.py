"""Compiling an empty kernel with debug information, which then describes the types of its parameters."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rawconv import storage
from rawconv.abi.c.declared import Declared
from rawconv.drivers.cuda import nvrtc
from rawconv.drivers.hip import library as hip_library
from rawconv.errors import CompileError, FormatError
from rawconv.objects.formats.debug import DebugInformation
from rawconv.objects.image import stated_kernels
from rawconv.objects.reader import read
from rawconv.runtime.headers import stand_ins
from rawconv.runtime.headers.files import Headers
from rawconv.text import from_c, shortened

PROBE = "rawconv_probe"

_CACHE_SECTION = "headers-v1"  # an entry is the compiled probe
_STANDARDS = ("-std=c++20", "-std=c++17")  # the later one has names, such as lerp, that a project may define itself
_CLANG_FLAGS = ("-g", "-O0", "-fstandalone-debug", "-w")
_NVCC_FLAGS = ("-ptx", "-G", "-w", "--expt-relaxed-constexpr", "--extended-lambda")
# NVRTC ignores an attribute after a struct's closing brace, with warning 1866, where nvcc obeys it.
_NVRTC_FLAGS = ("-G", "-default-device", "-device-int128", "-diag-error=1866")
_CLANGS = ("amdclang++", "clang++", *(f"clang-{release}" for release in range(30, 16, -1)), "clang")
_IN_THE_PROBE = re.compile(r"\s*probe\.cu[:(]")
_OLDEST_SM = 75  # that CUDA 13 compiles for
_MOST_LOG_LINES = 12
_LONGEST_LOG_LINE = 300


class HeaderError(CompileError):
    """No compiler got as far as the probe's own text."""


class Probed(NamedTuple):
    params: Sequence[Declared]
    offsets: Sequence[int | None]


class _Compiler(NamedTuple):
    name: str
    build: Callable[[Path, list[str]], bytes]  # from the source file and the flags


def probe(headers: Headers, target: str, source: str) -> Probed:
    """`source` defines the kernel PROBE. The first compiler that takes the headers is believed."""
    key = storage.cache_key(headers.fingerprint, target, source, _identity(target))
    data = storage.cache_read(_CACHE_SECTION, key)
    if data is None:
        data = _compile(headers, target, source)
        storage.cache_write(_CACHE_SECTION, key, data)
    return _read(data)


def _identity(target: str) -> str:
    """The toolkit's own headers count too: CUtensorMap's alignment changed in CUDA 13."""
    if target.startswith("gfx"):
        return f"{shutil.which('hipcc')} {hip_library.roots()}"
    return f"{nvrtc.available() and nvrtc.version()} {shutil.which('nvcc')}"


@functools.lru_cache(maxsize=64)
def _read(data: bytes) -> Probed:
    try:
        (image,) = read(data).images
        params = DebugInformation(image.format, lambda: image.data).parameters(PROBE)
    except FormatError as error:
        raise CompileError(f"what the compiler said of the types cannot be used: {error}") from None
    return Probed(params or [], [param.offset for param in stated_kernels(image)[PROBE].explicit])


def _compile(headers: Headers, target: str, source: str) -> bytes:
    failures: dict[str, str] = {}
    reached: list[str] = []  # of a compiler that took the headers, and so has the error that matters
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "probe.cu")
        includes = "".join(f'#include "{path.as_posix()}"\n' for path in headers.as_utf8(Path(folder)))
        file.write_bytes(os.fsencode(includes + source))
        compilers = list(_for_amd(target, headers) if target.startswith("gfx") else _for_nvidia(target))
        for standard in _STANDARDS:
            for compiler in compilers:
                try:
                    return compiler.build(file, [standard, *headers.flags])
                except CompileError as error:
                    log = _first_errors(str(error).replace(folder + os.sep, ""))
                    failures.setdefault(compiler.name, f"  {compiler.name}:{log}")
                    if _IN_THE_PROBE.match(log):
                        reached = [f"  {compiler.name}:{log}"]
            if reached:
                raise CompileError(reached[0])
    if target.startswith("gfx"):
        raise HeaderError(
            "\n".join(failures.values()) or "  For an AMD object that needs hiprtc, hipcc or clang, and none was found."
        )
    if not shutil.which("nvcc"):
        failures["nvcc"] = "  A header that includes the host's C++ library needs nvcc, which is not on the PATH."
    raise HeaderError("\n".join(failures.values()))


def _first_errors(log: str) -> str:
    lines = [line for line in log.splitlines() if line.strip()]
    first = next((number for number, line in enumerate(lines) if "error" in line), 0)
    return "".join(f"\n    {shortened(line, _LONGEST_LOG_LINE)}" for line in lines[first:][:_MOST_LOG_LINES])


def _for_nvidia(target: str) -> Iterator[_Compiler]:
    if int(target.removeprefix("sm_").rstrip("af")) < _OLDEST_SM:
        target = f"sm_{_OLDEST_SM}"

    def with_nvrtc(file: Path, flags: list[str]) -> bytes:
        options = [*_NVRTC_FLAGS, *flags, *stand_ins.write(stand_ins.FOR_NVRTC, file.parent / "nvrtc")]
        known = nvrtc.nearest_target(target, "ptx")
        return nvrtc.compile_source(file.read_text("utf-8"), target=known, options=options, filename=file.name).data

    yield _Compiler("NVRTC", with_nvrtc)
    if nvcc := shutil.which("nvcc"):
        yield _Compiler("nvcc", functools.partial(_run, [nvcc, *_NVCC_FLAGS, f"-arch={target}"]))


def _for_amd(target: str, headers: Headers) -> Iterator[_Compiler]:
    from rawconv.drivers.hip import hiprtc

    def with_hiprtc(file: Path, flags: list[str]) -> bytes:
        options = [*_CLANG_FLAGS, *flags, *stand_ins.write(stand_ins.FOR_HIPRTC, file.parent / "hiprtc")]
        return hiprtc.compile_source(file.read_text("utf-8"), target=target, options=options).data

    device_only = [
        "-x",
        "hip",
        "--cuda-device-only",
        "--no-gpu-bundle-output",
        f"--offload-arch={target}",
        *_CLANG_FLAGS,
        *("-include", "hip/hip_runtime.h"),
    ]

    # The header's own kernels may call the device libraries. They never run, so they may stay unfinished.
    without_libraries = [*device_only, "-nogpulib", "-Xoffload-linker", "--noinhibit-exec"]

    def without_rocm(clang: str, file: Path, flags: list[str]) -> bytes:
        folder = stand_ins.write(stand_ins.FOR_CLANG, file.parent / "clang")
        return _run([clang, *without_libraries, "-nogpuinc"], file, [*folder, *flags])

    if hiprtc.available():
        yield _Compiler("hiprtc", with_hiprtc)
    if hipcc := shutil.which("hipcc"):
        yield _Compiler("hipcc", functools.partial(_run, [hipcc, *device_only, "-c"]))
    if clang := next(filter(None, map(shutil.which, _CLANGS)), None):
        if folder := _hip_headers(headers):
            # HIP's headers count on a macro that clang 22 no longer defines.
            defines = ["-D__HIP_PLATFORM_AMD__", f"-D__AMDGCN_WAVEFRONT_SIZE={64 if target[3] == '9' else 32}"]
            rocm = [f"--rocm-path={folder.parent}", "--hip-version=6.0.0", "-idirafter", str(folder), *defines]
            yield _Compiler("clang with HIP's headers", functools.partial(_run, [clang, *without_libraries, *rocm]))
        yield _Compiler("clang", functools.partial(without_rocm, clang))


def _hip_headers(headers: Headers) -> Path | None:
    folders = [*headers.folders, *(root / "include" for root in hip_library.roots())]
    return next((folder for folder in folders if (folder / "hip/hip_runtime.h").is_file()), None)


def _run(command: list[str], file: Path, flags: list[str]) -> bytes:
    output = file.with_suffix(".out")
    try:
        done = subprocess.run([*command, *flags, file, "-o", output], capture_output=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise CompileError(from_c(done.stderr + done.stdout))
    return output.read_bytes()

"""Compiling an empty kernel with debug information, which then describes the types of its parameters."""

import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rawconv import storage
from rawconv.abi.c.declared import Declared
from rawconv.drivers.cuda import nvrtc
from rawconv.errors import CompileError, FormatError
from rawconv.objects.formats.debug import DebugInformation
from rawconv.objects.image import stated_kernels
from rawconv.objects.reader import read
from rawconv.runtime.headers import stand_ins
from rawconv.runtime.headers.files import Headers
from rawconv.text import from_c, shortened

PROBE = "rawconv_probe"

_CACHE_SECTION = "headers-v1"  # an entry is the compiled probe
_STANDARD = "-std=c++20"
_CLANG_FLAGS = ("-g", "-O0", "-fstandalone-debug", "-w", _STANDARD)
# NVRTC ignores an attribute after a struct's closing brace, with warning 1866, where nvcc obeys it.
_NVRTC_FLAGS = ("-G", _STANDARD, "-default-device", "-device-int128", "-diag-error=1866")
_CLANGS = ("amdclang++", "clang++", *(f"clang-{release}" for release in range(30, 16, -1)))
_OLDEST_SM = 75  # that CUDA 13 compiles for
_MOST_LOG_LINES = 12
_LONGEST_LOG_LINE = 300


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
        return f"{shutil.which('hipcc')} {os.environ.get('ROCM_PATH')}"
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
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "probe.cu")
        includes = "".join(f'#include "{path.as_posix()}"\n' for path in headers.as_utf8(Path(folder)))
        file.write_bytes(os.fsencode(includes + source))
        for compiler in _for_amd(target) if target.startswith("gfx") else _for_nvidia(target):
            try:
                return compiler.build(file, headers.flags)
            except CompileError as error:
                failures.append(f"  {compiler.name}:{_first_errors(str(error).replace(folder + os.sep, ''))}")
    if target.startswith("gfx"):
        raise CompileError(
            "\n".join(failures) or "  For an AMD object that needs hiprtc, hipcc or clang, and none was found."
        )
    if not shutil.which("nvcc"):
        failures.append("  A header that includes the host's C++ library needs nvcc, which is not on the PATH.")
    raise CompileError("\n".join(failures))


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
        command = [
            nvcc,
            "-ptx",
            "-G",
            "-w",
            _STANDARD,
            "--expt-relaxed-constexpr",
            "--extended-lambda",
            f"-arch={target}",
        ]
        yield _Compiler("nvcc", functools.partial(_run, command))


def _for_amd(target: str) -> Iterator[_Compiler]:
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
    ]

    def without_rocm(clang: str, file: Path, flags: list[str]) -> bytes:
        folder = stand_ins.write(stand_ins.FOR_CLANG, file.parent / "clang")
        bare = [clang, *device_only, "-nogpuinc", "-nogpulib", "-include", "hip/hip_runtime.h"]
        return _run(bare, file, [*flags, *folder])

    if hiprtc.available():
        yield _Compiler("hiprtc", with_hiprtc)
    if hipcc := shutil.which("hipcc"):
        yield _Compiler("hipcc", functools.partial(_run, [hipcc, *device_only, "-c", "-include", "hip/hip_runtime.h"]))
    if clang := next(filter(None, map(shutil.which, _CLANGS)), None):
        yield _Compiler("clang", functools.partial(without_rocm, clang))


def _run(command: list[str], file: Path, flags: list[str]) -> bytes:
    output = file.with_suffix(".out")
    try:
        done = subprocess.run([*command, *flags, file, "-o", output], capture_output=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise CompileError(from_c(done.stderr + done.stdout))
    return output.read_bytes()

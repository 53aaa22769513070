"""The pinned clang, for kernels that tests write themselves, and LLVM's disassembler."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import rawconv as rc

KERNELS = Path(__file__).parent.parent / "kernels"
TARGETS = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100")
_FIRST_LLVM_WITH_GFX950 = 20
_CODE_OBJECT = "-mcode-object-version=5"


def unavailable(reason):
    """Skip the test, or fail it in CI, where everything must run."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def emulated_device(target):
    return rc.Device(f"cpu:{target}")


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout


@functools.cache
def objdump():
    for name in (*(f"llvm-objdump-{major}" for major in range(30, _FIRST_LLVM_WITH_GFX950 - 1, -1)), "llvm-objdump"):
        if path := shutil.which(name):
            version = re.search(r"version (\d+)", run(path, "--version"))
            if version and int(version[1]) >= _FIRST_LLVM_WITH_GFX950:
                return path
    return unavailable(f"needs llvm-objdump {_FIRST_LLVM_WITH_GFX950} or later: run tools/setup/llvm.sh")


def c_compiler():
    return shutil.which("cc") or unavailable("needs a C compiler named cc")


def zig(*arguments):
    spec = importlib.util.find_spec("ziglang")
    if spec is None:
        unavailable("needs the ziglang package, from the dev extra")
    return run(Path(spec.origin).parent / "zig", *arguments)


@functools.cache
def compile_to_assembly(source, target, *flags):
    """`source` is HIP that uses no HIP headers."""
    device_only = ("--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", "-fuse-cuid=none")
    options = ("-std=c++20", "-O3", f"-I{KERNELS}", f"--offload-arch={target}", _CODE_OBJECT, *flags)
    with tempfile.TemporaryDirectory() as folder:
        hip, assembly = Path(folder, "kernel.hip"), Path(folder, "kernel.s")
        hip.write_text(source)
        zig("clang", "-x", "hip", *device_only, *options, "-S", hip, "-o", assembly)
        return assembly.read_text()


@functools.cache
def compile_hip(source, target, *flags):
    with tempfile.TemporaryDirectory() as folder:
        assembly, unlinked, linked = (Path(folder, f"kernel.{suffix}") for suffix in ("s", "o", "hsaco"))
        assembly.write_text(compile_to_assembly(source, target, *flags))
        zig("clang", "--target=amdgcn-amd-amdhsa", f"-mcpu={target}", _CODE_OBJECT, "-c", assembly, "-o", unlinked)
        zig("ld.lld", "-shared", unlinked, "-o", linked)
        return linked.read_bytes()


def disassemble(image):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "image.hsaco")
        path.write_bytes(image)
        return run(objdump(), "--disassemble", path)

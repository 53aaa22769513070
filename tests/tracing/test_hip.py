"""Tracing through the real libamdhip64, over the stand-in HSA runtime."""

import re
import struct
import subprocess
import sys

import pytest

from tests.amd.rig import installation, toolchain
from tests.tracing.conftest import HERE

SOURCE = HERE / "chevrons.hip"
BY_MODULE = """
import ctypes, struct, sys
from ctypes import byref, c_size_t, c_void_p
hip = ctypes.CDLL(sys.argv[1])
module, kernel, x, values = c_void_p(), c_void_p(), c_void_p(), (ctypes.c_float * 2)(1, 2)
hip.hipModuleLoad(byref(module), b"kernel.hsaco")
hip.hipModuleGetFunction(byref(kernel), module, b"_Z5scalefPfi")
hip.hipMalloc(byref(x), c_size_t(8)), hip.hipMemcpyHtoD(x, values, c_size_t(8))
def extra(*given, size=20):
    kept.extend([ctypes.create_string_buffer(struct.pack("fQi", *given)), c_size_t(size)])
    return (c_void_p * 5)(1, ctypes.addressof(kept[-2]), 2, ctypes.addressof(kept[-1]), 3)
kept = []
hip.hipModuleLaunchKernel(kernel, 1, 1, 1, 64, 1, 1, 0, None, None, extra(3, x.value, 2))
hip.hipExtModuleLaunchKernel(kernel, 128, 1, 1, 64, 1, 1, c_size_t(0), None, None, extra(1, x.value, 1), None, None, 0)
hip.hipModuleLaunchKernel(kernel, 1, 1, 1, 64, 1, 1, 0, None, None, extra(1, 0x123400, 0, size=16))
hip.hipMemcpyDtoH(values, x, c_size_t(8))
print(*values)
"""


@pytest.fixture(scope="module")
def hsaco():
    return toolchain.compile_hip(SOURCE.read_text(), "gfx942")


def on_the_rig(folder, *command, preload=()):
    environment = installation.emulating_environment()
    environment["LD_PRELOAD"] = ":".join([environment["LD_PRELOAD"], *map(str, preload)])
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(list(map(str, command)), **options)


def rawconv(folder, *words, **options):
    return on_the_rig(folder, sys.executable, "-m", "rawconv", *words, **options)


def launches(done):
    lines = re.findall(r"(?m)^rawconv: #\d+ (.*\))", done.stderr)
    return [re.sub("0x[0-9a-f]{8,}", "X", line) for line in lines]


def test_module_launches_are_listed_checked_captured_and_replayed(tmp_path, hsaco):
    (tmp_path / "kernel.hsaco").write_bytes(hsaco)
    library = installation.runtime_prefix() / "lib/libamdhip64.so"
    done = rawconv(tmp_path, "trace", "--check", "--capture", ".", sys.executable, "-c", BY_MODULE, library)
    assert (done.returncode, done.stdout) == (1, "3.0 6.0\n"), done.stderr
    assert launches(done)[:2] == [
        "hip:0 scale[grid=(1, 1, 1), block=(64, 1, 1)](3.0, X, 2)",
        "hip:0 scale[grid=(2, 1, 1), block=(64, 1, 1)](1.0, X, 1)",
    ]
    assert "#3 scale: its argument buffer has 16 bytes, but the kernel takes 20" in done.stderr
    assert "#3 scale: argument 2 is 0x123400, which is in no allocation" in done.stderr
    (case,) = tmp_path.glob("*.rcap")
    assert "argument 2: passed: 2 elements" in rawconv(tmp_path, "replay", case, "--device", "hip").stdout

    rawconv(tmp_path, "replay", case, "--export", "report")
    headers = installation.installed("hip-6-headers") / "include"
    build = (toolchain.c_compiler(), f"-I{headers}", "-shared", "-fPIC", "repro.c", "-o", "repro.so")
    toolchain.run(*build, cwd=tmp_path / "report")
    run = f"import ctypes; ctypes.CDLL({str(library)!r}, ctypes.RTLD_GLOBAL); ctypes.CDLL('./repro.so').main()"
    assert on_the_rig(tmp_path / "report", sys.executable, "-c", run).stdout == "passed\n"


def test_a_native_program_with_chevrons_and_a_graph(tmp_path, hsaco):
    target, start = b"hipv4-amdgcn-amd-amdhsa--gfx942", 4096
    header = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<4Q", 1, start, len(hsaco), len(target)) + target
    (tmp_path / "bundle").write_bytes(header.ljust(start, b"\0") + hsaco)
    host_only = ("--offload-host-only", "-nogpuinc", "-nogpulib", "-fhip-new-launch-api", "-fPIC", "-fno-exceptions")
    embed = ("-Xclang", "-fcuda-include-gpubinary", "-Xclang", tmp_path / "bundle")
    toolchain.zig("clang", "-x", "hip", *host_only, *embed, "-c", SOURCE, "-o", tmp_path / "main.o")
    libraries = installation.runtime_prefix() / "lib"
    linking = (libraries / "libamdhip64.so", f"-Wl,-rpath,{libraries}", "-Wl,--allow-shlib-undefined")
    toolchain.run(toolchain.c_compiler(), tmp_path / "main.o", *linking, "-o", tmp_path / "main")

    done = rawconv(tmp_path, "trace", "--capture", ".", "./main", preload=[installation.stand_in_library()])
    assert (done.returncode, done.stdout) == (0, "5 5, error 1\n"), done.stderr
    assert launches(done) == [
        "hip:0 scale[grid=(1, 1, 1), block=(64, 1, 1), shared=16](2.5, X, 2)",
        "hip:0 scale[grid=(1, 1, 1), block=(5000, 1, 1)](1.0, X, 2)",
        "hip:0 scale[grid=(1, 1, 1), block=(32, 1, 1), stream=X, graph=1](2.0, X, 1)",
    ]
    assert "a launch failed: hipErrorInvalidValue" in done.stderr
    (case,) = tmp_path.glob("*.rcap")
    assert "argument 2: passed: 2 elements" in rawconv(tmp_path, "replay", case, "--device", "hip").stdout

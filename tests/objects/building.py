"""Objects of every format, built from our own sources by the vendors' tools. Each is built once a process."""

import functools
import os
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest

import rawconv as rc
from tools.check_packages import find_tool

SAMPLE = """
#ifdef __HIP__
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define BOUNDS __attribute__((amdgpu_flat_work_group_size(1, 256)))
#define THREAD (__builtin_amdgcn_workitem_id_x() + __builtin_amdgcn_workgroup_size_y() - 1)
#define __syncthreads __builtin_amdgcn_s_barrier
#else
#define BOUNDS __launch_bounds__(256)
#define THREAD threadIdx.x
#endif
extern "C" __global__ void BOUNDS saxpy(float a, const float* x, float* y, int n) {
  __shared__ float tile[100];
  tile[THREAD] = x[THREAD];
  __syncthreads();
  y[THREAD] += a * tile[n];
}
namespace demo {
template <class T, int N> __global__ void fill(T* out, char tag, T value) { out[N] = value + tag; }
template __global__ void fill<double, 4>(double*, char, double);
}
"""
GLOBAL = "#define __global__ __attribute__((global))\n"
DESCRIBED = """
enum class Mode : short { PLAIN, NEGATED = -4 };
struct Base { int n; };
template <class T> struct Job : Base { T* out; T scale[2]; Mode mode; unsigned on : 1; union { int i; float f; }; };
extern "C" __global__ void run(Job<float> job, const Base* more) {
  *job.out = (job.mode == Mode::NEGATED ? -1 : 1) * job.scale[1] * (job.n + job.on + job.i + more->n);
}
"""
SAXPY_LAYOUT = [(0, 4), (8, 8), (16, 8), (24, 4)]
FILL = "_ZN4demo4fillIdLi4EEEvPT_cS1_"


def tool(name):
    path = find_tool(name)
    if name == "ptxas-12":
        in_wheel = Path(sysconfig.get_path("purelib"), "nvidia", "cuda_nvcc", "bin", "ptxas")
        path = in_wheel if in_wheel.exists() else None
    elif name in ("clang", "llvm-readelf") and not str(path).endswith("-22"):
        path = None  # an older one knows neither the targets nor the formats
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"{name} is missing: install the dev extra and run tools/setup/llvm.sh"
        )
    return str(path)


def make(name, *args, inputs):
    """Run a tool in a folder that holds `inputs`, and return the file `out`."""
    with tempfile.TemporaryDirectory() as folder:
        for file, data in inputs.items():
            Path(folder, file).write_bytes(data.encode() if isinstance(data, str) else data)
        done = subprocess.run([tool(name), *args], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return Path(folder, "out").read_bytes()


@functools.cache
def ptx(source=SAMPLE, target="sm_75"):
    return rc.compile(source, target=target, output="ptx").images[0].data


@functools.cache
def cubin(source=SAMPLE, target="sm_90", *, abi=8, ptx_target="sm_75", options=()):
    text = re.sub(rb"\.target \w+", f".target {target}".encode(), ptx(source, ptx_target))
    if abi == 7:
        text = re.sub(rb"\.version \S+", b".version 8.4", text)
    assembler = "ptxas" if abi == 8 else "ptxas-12"
    return make(assembler, f"-arch={target}", *options, "in.ptx", "-o", "out", inputs={"in.ptx": text})


@functools.cache
def fatbin(source=SAMPLE, targets=("sm_80", "sm_90a"), compression=None, with_ptx=True):
    inputs = {f"{target}.cubin": cubin(source, target) for target in targets}
    images = [f"--image3=kind=elf,sm={target[3:]},file={target}.cubin" for target in targets]
    if with_ptx:
        inputs["in.ptx"] = ptx(source)
        images.append("--image3=kind=ptx,sm=75,file=in.ptx")
    options = {
        None: ["--compress=false"],
        "lz4": ["--compress-all", "--compress-mode=speed"],
        "zstd": ["--compress-all", "--compress-mode=size"],
    }[compression]
    return make("fatbinary", "--create=out", "-64", *options, *images, inputs=inputs)


@functools.cache
def hsaco(source=SAMPLE, target="gfx942", *, version=5, linked=True, debug=()):
    clang = "clang" if version >= 4 else "clang-15"
    abi = f"-mcode-object-version={version}"
    hip = ["-x", "hip", f"--offload-arch={target}", "--cuda-device-only", "--no-gpu-bundle-output"]
    hip += debug
    assembly = make(clang, *hip, "-nogpuinc", "-nogpulib", abi, "-O1", "-S", "in", "-o", "out", inputs={"in": source})
    return assemble(assembly, target, version=version, linked=linked)


def assemble(assembly, target="gfx942", *, version=5, linked=True):
    options = ["--target=amdgcn-amd-amdhsa", f"-mcpu={target}", f"-mcode-object-version={version}", "-nogpulib"]
    unlinked = make(
        "clang" if version >= 4 else "clang-15", *options, "-c", "in.s", "-o", "out", inputs={"in.s": assembly}
    )
    return make("ld.lld", "-shared", "in.o", "-o", "out", inputs={"in.o": unlinked}) if linked else unlinked


@functools.cache
def bundle(source=SAMPLE, targets=("gfx90a:xnack+", "gfx942"), compressed_version=None):
    inputs = {"host": b"", **{f"{number}.co": hsaco(source, target) for number, target in enumerate(targets)}}
    names = ",".join(["host-x86_64-unknown-linux-gnu", *(f"hipv4-amdgcn-amd-amdhsa--{target}" for target in targets)])
    options = ["--type=bc", "--bundle-align=64", f"--targets={names}", *(f"--input={file}" for file in inputs)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPRESSED_BUNDLE_FORMAT_VERSION", str(compressed_version or 3))
        compress = ["--compress"] if compressed_version else []
        return make("clang-offload-bundler", *options, *compress, "--output=out", inputs=inputs)


def host(sections, kind="-c", align=8):
    """A host object (-c), library (-shared) or executable (-pie) with lists of blobs in named sections."""
    lines, inputs = ['.section .note.GNU-stack,"",@progbits'], {"main.c": "int main(void) { return 0; }"}
    for section, blobs in sections.items():
        lines.append(f'.section {section},"a"')
        for blob in blobs:
            name = f"blob{len(inputs)}"
            inputs[name] = blob
            lines.append(f'.balign {align}\n.incbin "{name}"')
    inputs["in.s"] = "\n".join(lines) + "\n"
    return make("gcc", kind, "in.s", *(["main.c"] if kind == "-pie" else []), "-o", "out", inputs=inputs)


@functools.cache
def described(kind, source=DESCRIBED):
    """An object with debug information."""
    if kind.startswith("hsaco"):
        return hsaco(GLOBAL + source, linked=kind == "hsaco", debug=("-g", "-fstandalone-debug"))
    return rc.compile(source, target="sm_80", output=kind, options=["-G", "-w"]).images[0].data


def run_on_host(source):
    """What a C++ program prints."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "program")
        program.write_bytes(make("clang", "-w", "in.cpp", "-o", "out", inputs={"in.cpp": source}))
        program.chmod(0o700)
        return subprocess.run([program], capture_output=True, text=True, check=True).stdout


def archive(members):
    return make("ar", "rc", "out", *members, inputs=members)


def ptx_text(*kernels, target="sm_80"):
    """A module of empty kernels, each given as the text between `.entry` and its body."""
    bodies = "".join(f".visible .entry {kernel}\n{{\n  ret;\n}}\n" for kernel in kernels)
    return f".version 8.4\n.target {target}\n.address_size 64\n{bodies}".encode()


def handwritten_hsaco(name, arguments, segment_size, *, linked=True):
    """A kernel as people write them in assembly: `arguments` are YAML maps, and the descriptor says little."""
    listed = "".join(f"\n      - {{ {argument} }}" for argument in arguments)
    assembly = f"""
.text
.globl kernel
.p2align 8
.type kernel,@function
kernel:
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel kernel
  .amdhsa_next_free_vgpr 8
  .amdhsa_next_free_sgpr 8
  .amdhsa_accum_offset 4
.end_amdhsa_kernel
.amdgpu_metadata
---
amdhsa.version: [1, 0]
amdhsa.kernels:
  - .name: {name}
    .symbol: kernel.kd
    .sgpr_count: 8
    .vgpr_count: 8
    .kernarg_segment_size: {segment_size}
    .kernarg_segment_align: 4
    .group_segment_fixed_size: 0
    .private_segment_fixed_size: 0
    .wavefront_size: 64
    .max_flat_workgroup_size: 256
    .reqd_workgroup_size: [256, 1, 1]
    .args:{listed}
...
.end_amdgpu_metadata
"""
    return assemble(assembly, version=6, linked=linked)


def padded_hsaco():
    """Arguments named `pad`, false types and access marks, and a segment longer than its arguments."""
    arguments = [
        ".name: out, .offset: 0, .size: 8, .value_kind: global_buffer, .actual_access: read_only",
        ".name: pad, .offset: 8, .size: 8, .value_kind: by_value, .value_type: i32",
        ".name: alpha, .offset: 16, .size: 4, .value_kind: by_value, .value_type: i32",
        ".name: pad, .offset: 20, .size: 12, .value_kind: by_value, .value_type: i32",
        ".name: count, .offset: 32, .size: 4, .value_kind: by_value, .value_type: i32",
    ]
    return handwritten_hsaco("kernel", arguments, 64)


@functools.cache
def corpus():
    """One small file for each parser."""
    return {
        "ptx": ptx(),
        "ptx-utf16": ptx_text("k(.param .align 64 .b8 map[0x80], /* n */ .param .u32 n) .reqntid 8,4")
        .decode()
        .encode("utf-16"),
        "cubin-7": cubin(abi=7),
        "cubin-8": cubin(),
        "cubin-debug": described("cubin"),
        "ptx-debug": described("ptx"),
        "hsaco-debug": described("hsaco"),
        "fatbin": fatbin(),
        "fatbin-lz4": fatbin(compression="lz4"),
        "fatbin-zstd": fatbin(compression="zstd"),
        "hsaco-v2": hsaco(target="gfx906", version=2, linked=False),
        "hsaco-v5": hsaco(),
        "hsaco-handwritten": padded_hsaco(),
        "bundle": bundle(),
        "bundle-v2": bundle(compressed_version=2),
        "bundle-v3": bundle(compressed_version=3),
        "host": host({".nv_fatbin": [fatbin(compression="zstd")], ".hip_fatbin": [bundle(compressed_version=3)]}),
        "host-data": host({".rodata": [cubin(), ptx() + b"\0", bundle(compressed_version=2)]}),
        "archive": archive({"a_member_with_a_long_name.o": host({".nv_fatbin": [fatbin(compression="lz4")]})}),
    }

"""Read every kernel in real packages, and hold each against cuobjdump or llvm-readelf.

    pip download --no-deps -d FOLDER nvidia-curand amd-aiter==0.1.7.post2.dev18
    (cd FOLDER && apt-get download librocrand1)
    python tools/check_packages.py FOLDER/*

Takes wheels, Debian packages, folders and single files. Exits with 1 on any failure or disagreement.
"""

import argparse
import hashlib
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

import rawconv as rc
from rawconv.cli.common import progress
from rawconv.objects.image import CodeObject, Image

LLVM_VERSION = 22
GPU_SECTIONS = (b".nv_fatbin\0", b".hip_fatbin\0")
GPU_MACHINES = (190, 224)
RESERVED_SHARED = 1024
ET_REL = 1

Facts = dict[str, dict[str, Any]]  # for each kernel, what a tool says of it


def find_tool(name: str) -> str | None:
    """From NVIDIA's wheels, else under Debian's versioned name, else on the PATH."""
    in_wheel = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin", name)
    return str(in_wheel) if in_wheel.exists() else shutil.which(f"{name}-{LLVM_VERSION}") or shutil.which(name)


def run(tool: str, *args: str | Path, cwd: Path | None = None) -> str:
    path = find_tool(tool)
    if path is None:
        sys.exit(f"{tool} is not installed")
    return subprocess.run([path, *args], cwd=cwd, check=True, capture_output=True, text=True, errors="replace").stdout


def cuobjdump_facts(path: Path) -> Facts:
    facts: Facts = {}
    usage = run("cuobjdump", "-res-usage", path)
    for name, registers, stack, shared in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\w+) SHARED:(\d+)", usage):
        facts[name] = {
            "registers": int(registers),
            "stack": int(stack) if stack.isdigit() else None,
            "shared": int(shared),
        }
    dump = run("cuobjdump", "-elf", path)
    entries = set(re.findall(r"[ _]ENTRY +(\S+)$", run("cuobjdump", "-symbols", path), re.MULTILINE))
    for name, records in re.findall(r"^\.nv\.info\.(\S+)\n((?:\t.*\n|\n)*)", dump, re.MULTILINE):
        rows = re.findall(r"Ordinal : (\w+)\s+Offset\s+: (\w+)\s+Size\s+: (\w+)", records)
        params = sorted(tuple(int(number, 16) for number in row) for row in rows)
        kernel = facts.setdefault(name, {})
        kernel["params"] = [(offset, size, False) for _, offset, size in params]
        shapes = dict(re.findall(r"EIATTR_(MAX_THREADS|REQNTID|CTA_PER_CLUSTER)\n.*\n\s+Value:\s+(.*)", records))
        bounds, kernel["required_block"], kernel["cluster"] = (
            tuple(int(length, 16) for length in shapes[key].split()) if key in shapes else None
            for key in ("MAX_THREADS", "REQNTID", "CTA_PER_CLUSTER")
        )
        kernel["max_threads"] = bounds and bounds[0] * bounds[1] * bounds[2]
    return {name: kernel for name, kernel in facts.items() if name in entries}


def readelf_facts(path: Path) -> Facts:
    facts: Facts = {}
    notes = run("llvm-readelf", "--notes", path)
    for text in re.findall(r"^\s*---\n(.*?)^\.\.\.", notes, re.MULTILINE | re.DOTALL):
        document = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        for kernel in document.get("amdhsa.kernels", []):
            block = kernel.get(".reqd_workgroup_size")
            facts[kernel[".name"]] = {
                "params": [
                    (int(arg[".offset"]), int(arg[".size"]), arg[".value_kind"].startswith("hidden"))
                    for arg in kernel.get(".args", [])
                ],
                "registers": int(kernel[".vgpr_count"]),
                "shared": int(kernel[".group_segment_fixed_size"]),
                "stack": int(kernel[".private_segment_fixed_size"]),
                "max_threads": int(kernel[".max_flat_workgroup_size"]),
                "required_block": block and tuple(map(int, block)),
            }
    return facts


def our_facts(image: Image) -> Facts:
    return {
        name: {
            "params": [(param.offset, param.size, param.hidden) for param in kernel.params],
            **vars(kernel.resources),
            "max_threads": kernel.max_threads,
            "required_block": kernel.required_block,
            "cluster": kernel.cluster,
        }
        for name, kernel in image.kernels.items()
    }


def disagreements(image: Image) -> list[str]:
    """Where our reading of a cubin or an HSACO departs from its vendor's tool."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"image.{image.format}")
        path.write_bytes(image.data)
        theirs = cuobjdump_facts(path) if image.format == "cubin" else readelf_facts(path)
    ours = our_facts(rc.read(image.data).images[0])  # the object alone, without any Triton JSON beside it
    found = [f"only one side lists {name}" for name in ours.keys() ^ theirs.keys()]
    reserves = image.format == "cubin" and int(image.target.strip("sm_af")) >= 90
    is_unlinked_cubin = image.format == "cubin" and image.data[16] == ET_REL
    for name in ours.keys() & theirs.keys():
        if is_unlinked_cubin:  # we give the kernel's own frame, where cuobjdump says 0 until the calls are known
            del theirs[name]["stack"]
        if reserves and theirs[name]["shared"] >= RESERVED_SHARED:  # cuobjdump counts what the system keeps
            theirs[name]["shared"] -= RESERVED_SHARED
        for key in {"params", *theirs[name]}:
            if ours[name][key] != theirs[name].get(key):
                found.append(f"{name}: {key} is {ours[name][key]} here, and {theirs[name].get(key)} there")
    return found


def ptx_disagreements(image: Image, code: CodeObject) -> list[str]:
    """PTX is held against a cubin built from it: its sibling in the fatbin, else one that ptxas makes now."""
    siblings = [other for other in code.images if other.unit == image.unit and other.format == "cubin"]
    cubin = next((other for other in siblings if other.target == image.target), None)
    if cubin is None and not image.kernels:
        return []
    if cubin is None:
        with tempfile.TemporaryDirectory() as folder:
            # The text may be stamped for a newer assembler than ours; the stamp does not move arguments.
            Path(folder, "in.ptx").write_bytes(re.sub(rb"\.version 9\.\d+", b".version 9.0", image.data, count=1))
            run("ptxas", "-O0", f"-arch={image.target}", "in.ptx", "-o", "out.cubin", cwd=Path(folder))
            theirs = cuobjdump_facts(Path(folder, "out.cubin"))
    else:
        theirs = our_facts(cubin)  # which is itself held against cuobjdump
    found = [f"only one side lists {name}" for name in image.kernels.keys() ^ theirs.keys()]
    for name in image.kernels.keys() & theirs.keys():
        params, expected = image.kernels[name].params, theirs[name]["params"]
        if len(params) != len(expected) or any(
            param.size != size or param.offset not in (None, offset)
            for param, (offset, size, _) in zip(params, expected, strict=True)
        ):
            found.append(f"{name}: the PTX and the cubin disagree")
    return found


def missed_images(path: Path, code: CodeObject) -> list[str]:
    """The images that the vendor's tool extracts from a host binary, and we did not find."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "host").symlink_to(path.resolve())
        if any(image.format == "hsaco" for image in code.images):
            run("llvm-objdump", "--offloading", "host", cwd=folder)
        else:
            run("cuobjdump", "-xelf", "all", "host", cwd=folder)
        extracted = [file for file in folder.iterdir() if not file.is_symlink() and file.stat().st_size]
        # cuobjdump drops the zeros that pad an entry.
        ours = {hashlib.sha256(image.data.rstrip(b"\0")).digest() for image in code.images}
        missed = [file for file in extracted if hashlib.sha256(file.read_bytes().rstrip(b"\0")).digest() not in ours]
    return [f"missed {file.name}" for file in missed] if extracted else ["the vendor's tool extracted nothing"]


def kind_of(path: Path) -> str | None:
    """Whether the file must be readable, decided without our readers: "object", "host" or None."""
    with path.open("rb") as file:
        head = file.read(24)
        if head.startswith(b"\x7fELF") and int.from_bytes(head[18:20], "little") not in GPU_MACHINES:
            rest = file.read()
            return "host" if any(name in rest for name in GPU_SECTIONS) else None
    is_object = head.startswith((b"\x7fELF", b"__CLANG_OFFLOAD", b"CCOB", b"\x50\xed\x55\xba"))
    return "object" if is_object or path.suffix in (".co", ".hsaco", ".cubin", ".fatbin", ".ptx") else None


def files_in(package: Path, scratch: Path) -> Iterator[Path]:
    if package.suffix == ".whl":
        with zipfile.ZipFile(package) as wheel:
            wheel.extractall(scratch)
    elif package.suffix == ".deb":
        run("dpkg-deb", "-x", package, scratch)
    elif package.is_file():
        yield package
    for path in sorted((package if package.is_dir() else scratch).rglob("*")):
        if path.is_file() and not path.is_symlink():
            yield path


def check_file(path: Path, kind: str, totals: Counter[str], pool: ThreadPoolExecutor) -> list[str]:
    try:
        code = rc.read(path, search_data=True)
    except rc.Error as error:
        return [str(error)]
    faults = [*code.unreadable, *(missed_images(path, code) if kind == "host" else [])]

    def check(image: Image) -> list[str]:
        found = ptx_disagreements(image, code) if image.format == "ptx" else disagreements(image)
        return [f"{image.format} {image.target}: {fault}" for fault in found]

    for image, found in zip(code.images, pool.map(check, code.images), strict=True):
        totals[f"{image.format} images"] += 1
        totals["kernels"] += len(image.kernels)
        totals["with Triton metadata"] += sum(kernel.triton is not None for kernel in image.kernels.values())
        totals["arguments"] += sum(len(kernel.params) for kernel in image.kernels.values())
        faults += found
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", nargs="+", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="how many of the vendors' tools to run at once")
    options = parser.parse_args()
    passed = True
    for package in options.packages:
        totals: Counter[str] = Counter()
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
            files = [(path, kind) for path in files_in(package, Path(scratch)) if (kind := kind_of(path))]
            faults = []
            with progress(len(files)) as start:
                for path, kind in files:
                    start(path.name)
                    faults += [f"{path.name}: {fault}" for fault in check_file(path, kind, totals, pool)]
        counts = "".join(f"{count} {what}, " for what, count in totals.items() if count)
        print(*faults, f"{package.name}: {len(files)} files, {counts}{len(faults)} faults", sep="\n", flush=True)
        passed &= bool(files) and not faults
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""Build the objects that ship: PTX with NVRTC, and AMD code objects with the clang in ziglang.

Each object carries a fingerprint of its inputs, so only stale ones are rebuilt, and --check needs no compiler.
"""

import argparse
import fnmatch
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from rawconv import storage
from rawconv.errors import CompileError, Error
from rawconv.kernels import sources
from rawconv.kernels.families import FAMILIES
from rawconv.kernels.family import Source
from rawconv.kernels.portable import copy, targets

# The package and the release of each compiler. Another release would give other bytes.
NVRTC = ("nvidia-cuda-nvrtc", "13.0")
ZIG = ("ziglang", "0.17")
HIP_FLAGS = (
    *("-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", "-fuse-cuid=none"),
    *("-std=c++17", "-O3", "-Wall", "-Werror"),
)
MARK = "rawconv source fingerprint "


def shipped() -> list[Source]:
    found: dict[Path, Source] = {}
    copies = [copy.source_for(target) for target in targets.TARGETS]
    for source in [source for family in FAMILIES for source in family.prebuilt()] + copies:
        if found.setdefault(sources.object_path(source), source) != source:
            raise CompileError(f"two different sources are both named {source.name}")
    return list(found.values())


def code_object(target: str) -> str:
    """HIP 5 refuses versions after 4, and generic targets came with 6."""
    return f"-mcode-object-version={6 if target.endswith('-generic') else 4}"


def label(source: Source) -> str:
    return sources.object_path(source).relative_to(sources.ROOT).as_posix()


def fingerprint(source: Source) -> str:
    toolchain = (
        (*ZIG, *HIP_FLAGS, code_object(source.target)) if sources.is_amd(source) else (*NVRTC, sources.PTX_VERSION)
    )
    return MARK + storage.cache_key(sources.digest(source), *toolchain)


def is_current(source: Source) -> bool:
    path = sources.object_path(source)
    return path.is_file() and fingerprint(source).encode() in path.read_bytes()


def orphans(wanted: Iterable[Source]) -> list[Path]:
    present = {*sources.ROOT.glob("ptx/*/*.ptx"), *sources.ROOT.glob("hsaco/*/*.hsaco")}
    return sorted(present - {sources.object_path(source) for source in wanted})


def require(package: str, release: str) -> None:
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:
        installed = "none"
    if not installed.startswith(f"{release}."):
        raise CompileError(f"the objects are built with {package} {release}, but {installed} is installed")


def _compact(line: str) -> str:
    """A tenth of what NVRTC writes is spacing."""
    return " ".join(line.split()).replace(", ", ",")


def build_ptx(source: Source) -> bytes:
    require(*NVRTC)
    stamp = fingerprint(source)
    lines = sources.compile_ptx(source).decode().splitlines()
    kept = [_compact(line) for line in lines if line.strip() and not line.lstrip().startswith("//")]
    header = f"// Built from ptx/src/{source.file} by tools/build_objects.py with NVRTC {NVRTC[1]}.\n// {stamp}\n"
    return (header + "\n".join(kept) + "\n").encode()


def amd_assembly(source: Source, overrides: Sequence[Path] = ()) -> str:
    """Included files are looked for in the folders of `overrides` first."""
    require(*ZIG)
    includes = [f"-I{folder}" for folder in (*overrides, *sources.include_dirs(source))]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.hip").write_text(sources.text(source), encoding="utf-8")
        zig(
            folder,
            "clang",
            *HIP_FLAGS,
            code_object(source.target),
            f"--offload-arch={source.target}",
            *includes,
            "-S",
            "kernel.hip",
            "-o",
            "kernel.s",
        )
        return Path(folder, "kernel.s").read_text(encoding="utf-8")


def link_hsaco(assembly: str, target: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.s").write_text(assembly, encoding="utf-8")
        zig(
            folder,
            "clang",
            "--target=amdgcn-amd-amdhsa",
            f"-mcpu={target}",
            code_object(target),
            "-c",
            "kernel.s",
            "-o",
            "kernel.o",
        )
        zig(folder, "ld.lld", "-shared", "kernel.o", "-o", "kernel.hsaco")
        return Path(folder, "kernel.hsaco").read_bytes()


def build_hsaco(source: Source, overrides: Sequence[Path] = ()) -> bytes:
    stamp = fingerprint(source)
    return link_hsaco(f'{amd_assembly(source, overrides)}\n\t.ident "{stamp}"\n', source.target)


def zig(folder: str, *arguments: str) -> None:
    program = metadata.distribution(ZIG[0]).locate_file("ziglang/zig")
    result = subprocess.run([str(program), *arguments], cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileError(result.stderr.strip())


def build(source: Source) -> bytes:
    return build_hsaco(source) if sources.is_amd(source) else build_ptx(source)


def update(source: Source) -> bool:
    try:
        data = build(source)
    except Error as error:
        print(f"{label(source)}: {error}", file=sys.stderr)
        return False
    sources.object_path(source).parent.mkdir(exist_ok=True)
    storage.write_atomically(sources.object_path(source), data)
    print(f"built {label(source)} ({len(data) // 1024} KB)", file=sys.stderr)
    return True


def is_reproduced(source: Source) -> bool:
    return is_current(source) and build(source) == sources.object_path(source).read_bytes()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="only objects whose path holds this glob")
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if an object is stale or left over")
    parser.add_argument("--force", action="store_true", help="compile current objects too; with --check, compare bytes")
    parser.add_argument("--jobs", "-j", type=int, default=os.cpu_count(), help="compilers to run at once")
    options = parser.parse_args(argv)

    def matches(path: str) -> bool:
        return any(fnmatch.fnmatch(path, f"*{pattern}*") for pattern in options.patterns or ["*"])

    everything = shipped()
    chosen = [source for source in everything if matches(label(source))]
    left_over = [path for path in orphans(everything) if matches(path.relative_to(sources.ROOT).as_posix())]
    if not chosen and not left_over:
        parser.error("no object matches")
    with ThreadPoolExecutor(max(options.jobs, 1)) as pool:
        if options.check:
            verdicts = pool.map(is_reproduced if options.force else is_current, chosen)
            faults = [f"stale: {label(source)}" for source, good in zip(chosen, verdicts, strict=True) if not good]
            faults += [f"left over: {path.relative_to(sources.ROOT)}" for path in left_over]
            print("\n".join(faults) or f"{len(chosen)} objects are current")
            return int(bool(faults))
        for path in left_over:
            path.unlink()
        return int(not all(list(pool.map(update, [s for s in chosen if options.force or not is_current(s)]))))


if __name__ == "__main__":
    sys.exit(main())

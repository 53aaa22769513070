"""The headers that NVRTC sees: the toolkit's, and stand-ins for host headers that give the same ABI as under nvcc."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rawconv import text
from rawconv.drivers.integers import integer_headers, unless_defined

# libcu++ and the compiler's own headers, which may lie apart: CUDA 12 has a folder for each wheel.
_PARTS = {"cuda/std": ("cuda_cccl/include", "cu13/include/cccl"), "crt": ("cuda_nvcc/include", "cu13/include")}

# Under NVRTC these declare the integers themselves, and differently from any host's <stdint.h>.
_WITH_OWN_INTEGERS = (
    "cuda/std/cstdint",
    "cuda/std/__cuda/cstdint_prelude.h",
    "cuda_awbarrier_helpers.h",
    "cuda_pipeline_helpers.h",
)
_OWN_INTEGER = re.compile(
    r"(?m)^(?:typedef [\w ]+ u?int\w+_t;|using u?int\w+_t += [\w ]+;|_LIBCUDACXX_ADDITIONAL_INTS\(\d+\);"
    r"|# *define (?:U?INT(?:\d+|PTR|MAX)_(?:MIN |MAX |C\()|SIZE_MAX |PTRDIFF_M(?:IN|AX) ).*)"
)


@functools.cache
def toolkit_includes(major: int) -> tuple[Path, ...]:
    """Where cuda_fp16.h, cooperative_groups.h and libcu++ are: of this major version of CUDA, if there is a choice."""
    folders = [folder for folder in _possible_includes(major) if (folder / "cuda_fp16.h").is_file()]
    if not folders:
        return ()
    best = min(folders, key=lambda folder: (_major_of(folder) != major, not (folder / "crt").is_dir()))
    found = [best]
    for sign, places in _PARTS.items():
        if not (best / sign).exists():
            wheels = [Path(packages, "nvidia", place) for place in places for packages in filter(None, sys.path)]
            found += [folder for folder in (best / "cccl", *wheels) if (folder / sign).exists()][:1]
    return tuple(found)


def _possible_includes(major: int) -> Iterator[Path]:
    for packages in filter(None, sys.path):
        yield Path(packages, "nvidia", f"cu{major}", "include")
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield Path(home, "include")
    yield from Path(sys.prefix).glob("targets/*/include")  # conda
    yield Path("/usr/local/cuda/include")
    for packages in filter(None, sys.path):
        yield Path(packages, "nvidia", "cuda_runtime", "include")  # the wheels of CUDA 12


def _major_of(folder: Path) -> int | None:
    header = folder / "cuda.h"
    found = header.is_file() and re.search(rb"#define CUDA_VERSION (\d+)", header.read_bytes())
    return int(found[1]) // 1000 if found else None


@functools.cache
def stand_ins(major: int, int64: str) -> dict[str, str]:
    """By name. Nearly every kernel includes one of the first three, which are host headers that NVRTC cannot read."""
    headers = {**integer_headers(int64), "cuda.h": _cuda(major)}
    for name in _WITH_OWN_INTEGERS:
        if path := next((folder / name for folder in toolkit_includes(major) if (folder / name).is_file()), None):
            headers[name] = "#include <stdint.h>\n#line 1\n" + _OWN_INTEGER.sub("", text.from_c(path.read_bytes()))
    return headers


def _cuda(major: int) -> str:
    alignment = 128 if major >= 13 else 64  # as in that toolkit's cuda.h
    return f"""#pragma once
#include <stdint.h>
{unless_defined(("CUDA_VERSION", "(__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)"))}
typedef uint32_t cuuint32_t; typedef uint64_t cuuint64_t;
typedef unsigned long long CUdeviceptr, CUtexObject, CUsurfObject;
typedef struct CUtensorMap_st {{ alignas({alignment}) cuuint64_t opaque[16]; }} CUtensorMap;
"""

"""Finds libamdhip64 and libhiprtc, of ROCm 5, 6 or 7."""

import contextlib
import ctypes
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rawconv.drivers.loading import is_absent

MAJOR_VERSIONS = (7, 6, 5)
ROOT_VARIABLES = ("ROCM_PATH", "HIP_PATH")
_PACKAGES = ("_rocm_sdk_core", "torch")
_USUAL_ROOT = Path("/opt/rocm")


def file_patterns(stem: str, platform: str = sys.platform) -> list[str]:
    """The names that the library goes by, newest first, as glob patterns."""
    if platform == "win32":
        # amdhip64_6.dll and hiprtc0602.dll; the runtime of HIP 5 has no number.
        numbered = "hiprtc0{}[0-9][0-9].dll" if stem == "hiprtc" else stem + "_{}.dll"
        return [*(numbered.format(major) for major in MAJOR_VERSIONS), f"{stem}.dll"]
    return [*(f"lib{stem}.so.{major}" for major in MAJOR_VERSIONS), f"lib{stem}.so"]


def already_loaded(stem: str) -> list[Path]:
    """The copies in this process, such as the one that PyTorch brings."""
    if sys.platform == "win32":
        return _loaded_on_windows(stem)
    try:
        mappings = Path("/proc/self/maps").read_text(errors="surrogateescape")
    except OSError:
        return []
    # A wheel may add a hash to the name: libamdhip64-1a2b3c4d.so.
    paths = re.findall(rf" (/.*/lib{stem}(?:-[0-9a-f]{{8}})?\.so[^/\s]*)$", mappings, re.MULTILINE)
    return [Path(path) for path in dict.fromkeys(paths)]


def _loaded_on_windows(stem: str) -> list[Path]:
    found: list[Path] = []
    if sys.platform == "win32":
        kernel32 = ctypes.WinDLL("kernel32")
        kernel32.GetModuleHandleW.restype = ctypes.c_void_p
        path = ctypes.create_unicode_buffer(32768)
        for name in file_patterns(stem):
            handle = kernel32.GetModuleHandleW(name)
            if handle and kernel32.GetModuleFileNameW(ctypes.c_void_p(handle), path, len(path)):
                found.append(Path(path.value))
    return found


def _package_folders() -> list[Path]:
    """Where AMD's own wheels and a ROCm build of PyTorch keep their libraries, found without importing them."""
    folders: list[Path] = []
    for package in _PACKAGES:
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(package)
            homes = (spec and spec.submodule_search_locations) or ()
            folders += (Path(home, subfolder) for home in homes for subfolder in ("lib", "bin"))
    return folders


def _named_roots() -> list[Path]:
    return [Path(root) for variable in ROOT_VARIABLES if (root := os.environ.get(variable))]


def roots() -> list[Path]:
    """Where ROCm may be installed."""
    return [*_named_roots(), _USUAL_ROOT, *dict.fromkeys(folder.parent for folder in _package_folders())]


def may_be_used() -> bool:
    """Whether this machine or this environment has any sign of HIP. It loads nothing."""
    return os.path.exists("/dev/kfd") or any(map(os.environ.get, ROOT_VARIABLES)) or bool(already_loaded("amdhip64"))


def candidates(stem: str, platform: str = sys.platform) -> Iterator[str]:
    """What to try loading, in order.

    A copy that is already loaded comes first, because streams and pointers mean nothing to a second runtime.
    """
    patterns = file_patterns(stem, platform)
    subfolders = ("bin",) if platform == "win32" else ("lib", "lib64")

    def within(folders: list[Path]) -> Iterator[str]:
        for folder in folders:
            for pattern in patterns:
                yield from map(str, sorted(folder.glob(pattern), reverse=True))

    yield from map(str, already_loaded(stem))
    yield from within([runtime.parent for runtime in already_loaded("amdhip64")])
    yield from within([root / subfolder for root in _named_roots() for subfolder in subfolders])
    yield from (pattern for pattern in patterns if "[" not in pattern)
    yield from within([*(_USUAL_ROOT / subfolder for subfolder in subfolders), *_package_folders()])


def load(stem: str) -> ctypes.CDLL:
    """Raises FileNotFoundError if there is no such library, and OSError if there is one that does not load."""
    failures = []
    for candidate in dict.fromkeys(candidates(stem)):
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            if not is_absent(candidate, error):
                failures.append(f"{candidate} did not load: {error}")
    if failures:
        raise OSError("; ".join(failures))
    raise FileNotFoundError(
        f"{file_patterns(stem)[-1]} (ROCm 5, 6 or 7) was not found in this process, under ROCM_PATH or HIP_PATH, "
        "on the loader's path, or in the pip packages of ROCm and PyTorch"
    )

"""What tools/setup/hip.sh installed, and the stand-in HSA runtime built against it."""

import ctypes.util
import os
import re
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

from rawconv.storage import cache_key
from tests.amd.rig import toolchain

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ROOT = Path(os.environ.get("RAWCONV_RIG") or _CACHE / "rawconv-rig")
STAND_IN_NAME = "libhsa-runtime64.so.1"

# HIP calls these, and there is nothing to do. Any other function that the stand-in lacks fails, and says so.
_NOTHING_TO_DO = re.compile(
    r"hsa_(shut_down|amd_agents_allow_access|amd_coherency_set_type|memory_(de)?register"
    r"|amd_profiling_(async_copy_enable|set_profiler_enabled)|amd_queue_set_priority|queue_destroy|signal_destroy"
    r"|code_object_reader_destroy|executable_freeze|executable_iterate_symbols)"
)


def installed(part):
    if not (ROOT / part / ".complete").exists():
        toolchain.unavailable(f"needs {ROOT / part}: run tools/setup/hip.sh on x86-64 Linux, with micromamba")
    return ROOT / part


def runtime_prefix():
    return installed("hip-6.3.3")


def _fallbacks(hip):
    """Weak definitions of every HSA function that HIP imports, since it does not load without them."""
    with hip.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        names = [symbol.name for symbol in symbols if symbol.name.startswith("hsa_")]
    lines = ["#include <stdio.h>", "enum { SUCCESS = 0, ERROR = 0x1000 };"]
    for name in names:
        complaint = f'fputs("the stand-in has no {name}\\n", stderr); return ERROR;'
        body = "return SUCCESS;" if _NOTHING_TO_DO.fullmatch(name) else complaint
        lines.append(f"__attribute__((weak)) int {name}(void) {{ {body} }}")
    return "\n".join(lines)


def stand_in_library():
    """Built once for each version of its source."""
    prefix, sources = runtime_prefix(), sorted(Path(__file__).with_name("hsa").iterdir())
    version = cache_key(*(path.read_bytes() for path in (*sources, Path(__file__))))
    library = ROOT / f"stand-in-{version[:16]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=ROOT) as folder:
            fallbacks, exports, built = (Path(folder, name) for name in ("fallbacks.c", "exports.map", "built.so"))
            fallbacks.write_text(_fallbacks(prefix / "lib/libamdhip64.so.6"))
            exports.write_text("ROCR_1 { global: hsa_*; stand_in_hooks; local: *; };")
            options = ("-O1", "-g", "-Wall", "-shared", "-fPIC", "-pthread", "-isystem", prefix / "include")
            linking = f"-Wl,--version-script={exports},-soname,{STAND_IN_NAME}"
            c_files = [path for path in sources if path.suffix == ".c"]
            toolchain.run(toolchain.c_compiler(), *options, *c_files, fallbacks, linking, "-o", built)
            built.replace(library)
    return library


def environment():
    """For a process that is to load the installed HIP as it is."""
    prefix = runtime_prefix()
    return {
        **os.environ,
        "ROCM_PATH": str(prefix),
        "LD_PRELOAD": str(prefix / "lib/libstdc++.so.6"),  # before NumPy loads the system's, which may be older
    }


def emulating_environment():
    """For a Python, and those that it starts, in which HIP is to find the stand-in's GPUs."""
    toolchain.objdump()
    stand_in_library()
    here = Path(__file__).parent
    return environment() | {
        "RAWCONV_DEVICE": "hip",
        "PYTHONPATH": os.pathsep.join([str(here / "startup"), str(here.parents[2])]),
        "PYTEST_PLUGINS": "tests.amd.rig.plugin",
        "GPU_FORCE_BLIT_COPY_SIZE": "0",  # copies to and from the host go to the copy engine, not to a kernel
    }


def hip_5_environment():
    """Likewise with Debian's HIP 5.2, whose newest chip is gfx90a."""
    if not ctypes.util.find_library("LLVM-15"):
        toolchain.unavailable("HIP 5.2 needs libllvm15: run tools/setup/llvm.sh")
    libraries = installed("hip-5") / "lib/x86_64-linux-gnu"
    variables = {"ROCM_PATH": "", "LD_PRELOAD": "", "LD_LIBRARY_PATH": str(libraries), "RAWCONV_RIG_TARGET": "gfx90a"}
    return emulating_environment() | variables

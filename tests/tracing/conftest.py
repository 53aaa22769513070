import os
import subprocess
import sys
from pathlib import Path

import pytest

import rawconv as rc
from rawconv.drivers.cuda import nvrtc
from tests.amd.rig import toolchain

HERE = Path(__file__).parent


class Rig:
    """Programs on the stand-in for libcuda and CUPTI."""

    def __init__(self, folder):
        self.folder, self.library = folder, folder / "libcuda.so.1"
        self.compile(HERE / "stand_in.c", self.library, "-shared", "-fPIC", "-Wl,-Bsymbolic")
        (folder / "kernels.ptx").write_bytes(rc.compile(HERE / "kernels.cu", target="sm_80").images[0].data)
        self.environment = {name: value for name, value in os.environ.items() if name != "RAWCONV_DEVICE"} | {
            "RAWCONV_CUDA_LIBRARY": str(self.library),
            "RAWCONV_CUPTI_LIBRARY": str(self.library),
            "KERNELS": str(folder / "kernels.ptx"),
            "PYTHONPATH": os.pathsep.join([str(HERE.parents[1]), str(HERE), *filter(None, sys.path)]),
        }

    def compile(self, source, output, *flags):
        toolchain.run(toolchain.c_compiler(), f"-I{nvrtc.toolkit_includes()[0]}", source, *flags, "-o", output)
        return output

    def run(self, *command, cwd=None, **variables):
        options = {"env": self.environment | variables, "cwd": cwd, "timeout": 120}
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)

    def python(self, folder, code, *options, **variables):
        """With options, even only "--", it runs under `rawconv trace`."""
        (folder / "program.py").write_text(f"from driver import *\n{code}")
        tracing = (sys.executable, "-m", "rawconv", "trace", *options) if options else ()
        return self.run(*tracing, sys.executable, "program.py", cwd=folder, **variables)


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("rig"))

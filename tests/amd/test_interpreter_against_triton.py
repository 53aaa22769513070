"""Matrix products that Triton compiles must come out right in the interpreter.

Our kernels and our interpreter could share a wrong idea of which lane holds which element. Triton's code runs on real
cards, so it settles that for each matrix instruction that a shipped kernel uses.
"""

import json
import os
import re
import struct
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from rawconv.drivers.backend import LaunchConfig
from rawconv.kernels import sources
from tests.amd.rig import toolchain
from tests.amd.rig.backend import InterpreterBackend
from tests.amd.rig.installation import installed

M, N, K = 32, 32, 64
DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "i8": np.int8}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    environment = {**os.environ, "PYTHONPATH": str(installed("triton-3.6.0")), "TRITON_HOME": str(folder)}
    script = toolchain.KERNELS / "triton_product.py"
    toolchain.run(sys.executable, script, folder, M, N, K, *toolchain.TARGETS, env=environment)
    return folder


def matrix_instructions(paths):
    return set(re.findall(r"v_(?:mfma|wmma)\w+", toolchain.run(toolchain.objdump(), "--disassemble", *paths)))


def multiply(target, path, a, b):
    backend, facts = InterpreterBackend(target), json.loads(path.with_suffix(".json").read_text())
    product = np.zeros((M, N), np.int32 if a.dtype == np.int8 else np.float32)
    addresses = [backend.allocate(array.nbytes) for array in (a, b, product)]
    for address, array in zip(addresses, (a, b), strict=False):
        backend.upload(address, array.ctypes.data, array.nbytes, 0)
    function, _ = backend.function(backend.machine.load(path.read_bytes()).base, "product")
    config = LaunchConfig((1, 1, 1), (facts["threads"], 1, 1), facts["shared"])
    backend.run(function, config.grid, config, struct.pack("<5Q", *addresses, 0, 0))
    backend.download(product.ctypes.data, addresses[2], product.nbytes, 0)
    return product


@pytest.mark.parametrize("target", toolchain.TARGETS)
def test_tritons_products_are_exact(target, compiled):
    paths = sorted(Path(compiled, target).glob("*.hsaco"))
    rng = np.random.default_rng(0)
    for path in paths:
        a, b = rng.integers(-100, 100, (M, K)), rng.integers(-100, 100, (N, K))
        dtype = DTYPES[path.stem.partition("_")[0]]
        assert np.array_equal(multiply(target, path, a.astype(dtype), b.astype(dtype)), a @ b.T), path.name

    shipped = matrix_instructions(Path(sources.ROOT, "hsaco", target).glob("*.hsaco"))
    assert shipped and shipped <= matrix_instructions(paths)

"""The emulator's arithmetic against the host's processor, on the same C++ compiled for both."""

import ctypes
import functools

import ml_dtypes
import numpy as np
import pytest

import rawconv as rc
from rawconv.cpu.amdgpu.chips import CHIPS
from tests.amd.rig import toolchain

COUNT = 128
DTYPES = {
    f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iuf" for size in (1, 2, 4, 8) if size > (kind == "f")
}
DTYPES["bf16"] = np.dtype(ml_dtypes.bfloat16)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    library = tmp_path_factory.mktemp("host") / "operations.so"
    source = toolchain.KERNELS / "operations.hip"
    options = ("-std=c++20", "-O1", "-ffp-contract=off", "-fPIC")
    toolchain.zig("clang", "-x", "c++", *options, "-c", source, "-o", library.with_suffix(".o"))
    toolchain.run(toolchain.c_compiler(), "-shared", library.with_suffix(".o"), "-lm", "-o", library)
    return ctypes.CDLL(str(library))


@functools.cache
def operands(type_name):
    """Three arrays, with the type's edge cases in them, and with some elements equal."""
    rng, dtype = np.random.default_rng(7), DTYPES[type_name]
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, (3, COUNT), dtype, endpoint=True)
        values[:, ::2] >>= rng.integers(0, limits.bits, (3, COUNT // 2), dtype)
        edges = np.array([0, 1, limits.min, limits.max, limits.max - 1], dtype)
    else:
        values = (rng.standard_normal((3, COUNT)) * 4.0 ** rng.integers(-3, 5, (3, COUNT))).astype(dtype)
        edges = np.array([0, 1, -1, 2.5, np.inf, -np.inf, np.nan, ml_dtypes.finfo(dtype).max], dtype)
    values[:, :32] = rng.choice(edges, (3, 32))
    return values


def interpret(kernel, grid, block, result_type, inputs):
    result = kernel.device.empty(COUNT, result_type)
    kernel[grid, block](*(rc.ptr(array.address) for array in (result, *inputs)))
    return result.numpy()


def agreement(name, got, expected):
    if expected.dtype.kind in "iu":
        return got == expected
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    if "approximate" in name:
        return np.isclose(got, expected, rtol=2**-22, atol=2**-126, equal_nan=True)
    return (got == expected) | (np.isnan(got) & np.isnan(expected))


@pytest.mark.parametrize("target", CHIPS)
def test_every_operation_agrees_with_the_host(target, host):
    device = toolchain.emulated_device(target)
    image = toolchain.compile_hip('#include "operations.hip"', target, "-ffp-contract=off")
    module, kernels = device.load(image), rc.read(image).images[0].kernels
    names = [name.removeprefix("vector_") for name in kernels if name.startswith("vector_")]
    assert len(names) > 150

    wrong = []
    for name in names:
        types = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(host, f"types_{name}"))).decode().split()
        inputs, expected = operands(types[1]), np.zeros(COUNT, DTYPES[types[0]])
        host[f"host_{name}"](*(ctypes.c_void_p(array.ctypes.data) for array in (expected, *inputs)), COUNT)
        for kernel, grid, block in (f"vector_{name}", COUNT // 64, 64), (f"scalar_{name}", COUNT, 1):
            got = interpret(module.kernel(kernel), grid, block, expected.dtype, [device.array(row) for row in inputs])
            for i in np.flatnonzero(~agreement(name, got, expected))[:1]:
                wrong.append(f"{kernel}{inputs[:, i].tolist()} is {got[i]}, not {expected[i]}")
    assert not wrong, "\n".join(wrong)

"""Kernels that Triton compiles must give NumPy's results.

Our kernels and our emulator could share a wrong idea of which lane holds which element. Triton's code runs on real
cards, so it settles that for each matrix instruction that a shipped kernel uses.
"""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import rawconv as rc
from rawconv.cpu.amdgpu.chips import CHIPS
from rawconv.kernels import sources
from rawconv.numerics import dtypes
from tests.amd.rig import toolchain
from tests.amd.rig.installation import installed

SPELLINGS = {
    **{"fp16": "fp16", "bf16": "bf16", "fp32": "fp32", "tf32": "fp32", "fp64": "fp64", "int8": "i8"},
    **{"e4m3": "fp8e4nv", "e5m2": "fp8e5", "e4m3fnuz": "fp8e4b8", "e5m2fnuz": "fp8e5b16"},
}
SUMS = {"int8": "int32", "fp64": "fp64"}
SCALED = [("e2m1", "e2m1", 16), ("e4m3", "e2m1", 32), ("e2m1", "e5m2", 16)]


def small_floats(chip):
    return list(chip.small_floats.values())[:2] if chip.cdna >= 3 or chip.generation >= 12 else []


def products(chip):
    """The type of the factors, and the rows and columns of the matrix instruction."""
    found = [(name, 16) for name in ("fp16", "bf16", "fp32", "int8", *small_floats(chip)[:1])]
    found += [(name, 32) for name in ("fp16", "bf16", "fp32", "int8")] if chip.cdna else []
    extra = {
        "gfx90a": [("fp64", 16)],
        "gfx942": [("tf32", 32), ("e5m2fnuz", 32)],
    }
    return found + extra.get(chip.name, [])


def product_job(name, size, **options):
    types = f"*{SPELLINGS[name]} " * 2 + f"*{SUMS.get(name, 'fp32').replace('int', 'i')} i32 i32 i32"
    constants = {"M": 32, "N": 32, "K": 16 if name in ("fp32", "fp64") else 64}
    constants["PRECISION"] = "tf32" if name == "tf32" else "ieee"
    return "matmul", types, constants, {"aligned": True, "num_warps": 2, "matrix_instr_nonkdim": size} | options


def jobs(chip):
    found = {f"{name}_{size}": product_job(name, size) for name, size in products(chip)}
    found["softmax"] = "softmax", "*fp16 *fp32 i32", {"BLOCK": 512}, {}
    found["norm"] = "norm", "*bf16 *fp32 *fp32 i32", {"BLOCK": 1024}, {"aligned": True}
    found["scan"] = "scan", "*i32 *i32 *i32 *i32", {"BLOCK": 128}, {"num_warps": 2}
    found["atomics"] = "atomics", "*i32 *fp32 *i32 *fp32 *fp16 *fp32 *i32 *fp32", {"BLOCK": 512}, {"aligned": True}
    sizes = {"BLOCK": 32, "DEPTH": 32}
    found["attention"] = "attention", "*fp16 " * 4 + "i32 fp32", sizes, {"aligned": True, "num_warps": 2}
    for name in small_floats(chip):
        found[f"to_{name}"] = "convert", f"*fp32 *{SPELLINGS[name]} *fp32", {"BLOCK": 1024}, {"aligned": True}
    if chip.cdna >= 3:
        found["straight_to_lds"] = product_job("fp16", 16, async_copy=True)
    for a, b, size in SCALED if chip.cdna == 4 else ():
        types = f"*{SPELLINGS.get(a, 'u8')} *u8 *{SPELLINGS.get(b, 'u8')} *u8 *fp32"
        constants = {"A": a, "B": b, "SIZE": 32, "K": 256}
        found[f"{a}_{b}"] = "scaled_matmul", types, constants, {"num_warps": 1, "matrix_instr_nonkdim": size}
    return found


class Compiled:
    def __init__(self, chip, folder):
        self.chip, self.folder, self.device = chip, folder, toolchain.emulated_device(chip.name)
        environment = {**os.environ, "PYTHONPATH": str(installed("triton-3.6.0"))}
        environment.setdefault("TRITON_CACHE_DIR", str(folder / "cache"))
        script = Path(__file__).with_name("triton_kernels.py")
        toolchain.run(sys.executable, script, folder, chip.name, json.dumps(jobs(chip)), env=environment)

    def run(self, name, grid, *arguments):
        """Returns the arrays as the kernel leaves them."""
        moved = [self.device.array(each) if isinstance(each, np.ndarray) else each for each in arguments]
        self.device.load(self.folder / f"{name}.hsaco").kernel().launcher(grid)(*moved)
        return [each.numpy() for each in moved if isinstance(each, rc.DeviceArray)]

    def instructions(self, pattern, *paths):
        listing = toolchain.run(toolchain.objdump(), "--disassemble", *paths or self.folder.glob("*.hsaco"))
        return set(re.findall(pattern, listing))


@pytest.fixture(scope="module", params=CHIPS)
def compiled(request, tmp_path_factory):
    return Compiled(CHIPS[request.param], tmp_path_factory.mktemp("triton"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def softmax(scores):
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def check_product(compiled, rng, name, file):
    m, n, k = 48, 80, 144
    a, b = rng.integers(-7, 8, (m, k)), rng.integers(-7, 8, (k, n))
    stored, c = dtypes.resolve(name.replace("tf32", "fp32")), np.zeros((m, n), dtypes.resolve(SUMS.get(name, "fp32")))
    *_, c = compiled.run(file, (2, 3), a.astype(stored), b.astype(stored), c, *np.int32([m, n, k]))
    assert np.array_equal(c, a @ b), file


def test_every_kernel(compiled, rng):
    """One test a chip, since a worker that runs any of them must compile them all."""
    for check in (check_rows, check_scan, check_atomics, check_products, check_attention, check_small_floats):
        check(compiled, rng)


def check_rows(compiled, rng):
    x = (4 * rng.standard_normal((5, 300))).astype("f2")
    _, y = compiled.run("softmax", 5, x, np.zeros(x.shape, "f4"), np.int32(300))
    np.testing.assert_allclose(y, softmax(x.astype("f8")), rtol=1e-5)

    x, weight = rng.standard_normal((3, 784)).astype(dtypes.resolve("bf16")), rng.standard_normal(784, "f4")
    *_, y = compiled.run("norm", 3, x, weight, np.zeros(x.shape, "f4"), np.int32(784))
    x = x.astype("f8")
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6)


def check_scan(compiled, rng):
    x = rng.integers(-1000, 1000, (3, 128), "i4")
    _, sums, ordered, largest = compiled.run("scan", 3, x, np.zeros_like(x), np.zeros_like(x), np.zeros(3, "i4"))
    assert np.array_equal(sums, x.cumsum(1)) and np.array_equal(ordered, np.sort(x))
    assert np.array_equal(largest, x.argmax(1))


def check_atomics(compiled, rng):
    keys, values = rng.integers(0, 16, (4, 512), "i4"), rng.integers(-50, 50, (4, 512)).astype("f4")
    targets = np.zeros(16, "i4"), np.zeros(16, "f4"), np.zeros(512, "f2"), np.full(16, -np.inf, "f4")
    results = compiled.run("atomics", 4, keys, values, *targets, np.zeros(1, "i4"), np.zeros(1, "f4"))
    counts, sums, halves, largest, lock, total = results[2:]
    assert np.array_equal(counts, np.bincount(keys.ravel()))
    assert np.array_equal(sums, np.bincount(keys.ravel(), values.ravel())) and np.array_equal(halves, values.sum(0))
    assert largest.tolist() == [values[keys == key].max() for key in range(16)]
    assert (lock[0], total[0]) == (0, values.sum())


def check_products(compiled, rng):
    for name, size in products(compiled.chip):
        check_product(compiled, rng, name, f"{name}_{size}")
    if compiled.chip.cdna >= 3:
        assert compiled.instructions(r"load\w+ .* lds|load_lds", compiled.folder / "straight_to_lds.hsaco")
        check_product(compiled, rng, "fp16", "straight_to_lds")
    if shipped := list(Path(sources.ROOT, "hsaco", compiled.chip.name).glob("*.hsaco")):
        matrix = r"v_(?:mfma|wmma)\w+"
        assert compiled.instructions(matrix, *shipped) <= compiled.instructions(matrix)


def check_attention(compiled, rng):
    q, k, v = rng.standard_normal((3, 2, 96, 32)).astype("f2")
    *_, out = compiled.run("attention", (3, 2), q, k, v, np.zeros_like(q), np.int32(96), np.float32(32**-0.5))
    scores = np.where(np.tri(96, dtype=bool), q.astype("f8") @ k.swapaxes(1, 2) * 32**-0.5, -np.inf)
    np.testing.assert_allclose(out, softmax(scores) @ v, atol=2e-3)


def check_small_floats(compiled, rng):
    for name in small_floats(compiled.chip):
        x, stored = (rng.standard_normal(1024) * 2.0 ** rng.integers(-10, 6, 1024)).astype("f4"), dtypes.resolve(name)
        _, narrow, wide = compiled.run(f"to_{name}", 1, x, np.zeros(1024, stored), np.zeros_like(x))
        assert np.array_equal(narrow.astype("f4"), x.astype(stored).astype("f4")) and np.array_equal(
            wide, narrow.astype("f4")
        )
    for a, b, _ in SCALED if compiled.chip.cdna == 4 else ():
        arguments, factors = [], []
        for name in (a, b):
            values, exponents = rng.integers(-4, 5, (32, 256)), rng.integers(-2, 3, (32, 8))
            codes = values.astype("f4").astype(dtypes.resolve(name))
            nibbles = codes.view("u1")[:, ::2] | codes.view("u1")[:, 1::2] << 4
            arguments += [nibbles if name == "e2m1" else codes, (exponents + 127).astype("u1")]
            factors.append(values * 2.0 ** np.repeat(exponents, 32, axis=1))
        *_, c = compiled.run(f"{a}_{b}", 1, *arguments, np.zeros((32, 32), "f4"))
        assert np.array_equal(c, factors[0] @ factors[1].T), (a, b)

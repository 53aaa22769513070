"""Triton kernels saved ahead of time."""

import importlib.util
import json

import numpy as np
import pytest

import rawconv as rc

KERNELS = """
import triton, triton.language as tl

@triton.jit
def matmul(a, b, c, scale, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(c + at, scale * tl.dot(tl.load(a + at), tl.load(b + at)))

@triton.jit
def scaled(x, y, by, n, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(y + at, by * tl.load(x + at, at < n), at < n)

@triton.jit
def copy(x, y, rows):
    source = tl.make_tensor_descriptor(x, [rows, 32], [32, 1], [16, 32])
    row = tl.program_id(0) * 16
    tl.store(y + (row + tl.arange(0, 16))[:, None] * 32 + tl.arange(0, 32)[None, :], source.load([row, 0]))
"""


def imported(folder):
    (folder / "kernels.py").write_text(KERNELS)
    spec = importlib.util.spec_from_file_location("triton_kernels", folder / "kernels.py")
    kernels = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernels)
    return kernels


@pytest.fixture
def save(tmp_path, nvidia):
    triton = pytest.importorskip("triton")
    kernels = imported(tmp_path)

    def compile_and_save(name, signature, constants, **options):
        compiled = triton.compile(
            triton.compiler.ASTSource(getattr(kernels, name), signature, constants), options=options
        )
        (tmp_path / f"{name}.cubin").write_bytes(compiled.asm["cubin"])
        (tmp_path / f"{name}.json").write_text(json.dumps(compiled.metadata._asdict(), default=vars))
        return tmp_path / f"{name}.cubin"

    return compile_and_save


@pytest.mark.gpu
def test_block_and_shared_memory_come_from_the_json(device, save):
    types = {"a": "*fp16", "b": "*fp16", "c": "*fp32", "scale": "fp32", "N": "constexpr"}
    kernel = device.load(save("matmul", types, {"N": 128}, num_warps=8)).kernel(
        None, "half* a, half* b, float* c, float s"
    )
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 128, 128)).astype("float16")
    c, launch = device.zeros((128, 128)), kernel.launcher(1)
    launch(device.array(a), device.array(b), c, 2.0)
    assert launch.config.block == (256, 1, 1)
    assert launch.config.shared > 48 * 1024
    assert np.array_equal(c.numpy(), 2 * a.astype("f") @ b.astype("f"))


@pytest.mark.gpu
def test_scratch_memory_for_descriptors_made_on_the_device(device, save, hopper):
    kernel = device.load(save("copy", {"x": "*fp32", "y": "*fp32", "rows": "i32"}, {})).kernel()
    host, y = np.arange(64 * 32, dtype="f").reshape(64, 32), device.zeros((64, 32))
    kernel[4](device.array(host), y, np.int32(64))
    assert kernel.needs_scratch
    assert np.array_equal(y.numpy(), host)


STAND_IN = """
extern "C" __global__ void probe(long long* out, long long* scratch, long long* profile) {
  extern __shared__ long long staged[];
  if (threadIdx.x) return;
  scratch[16 * blockIdx.x + 15] = staged[127] = blockDim.x;
  out[blockIdx.x] = scratch[16 * blockIdx.x + 15] + (long long)profile;
}
"""


def test_the_trailing_arguments_are_handled_on_any_device(device, build, tmp_path):
    image = build(STAND_IN).image
    warp = device.info.warp_size
    metadata = {"name": "probe", "num_warps": 2, "warp_size": warp, "num_ctas": 1, "shared": 1024}
    metadata |= {"global_scratch_size": 128, "global_scratch_align": 128, "profile_scratch_size": 0}
    (tmp_path / f"probe.{image.format}").write_bytes(image.data)
    (tmp_path / "probe.json").write_text(json.dumps(metadata))
    kernel, out = (
        device.load(tmp_path / f"probe.{image.format}").kernel(None, "long long* out"),
        device.zeros(3, "int64"),
    )
    kernel[3](out)
    assert out.numpy().tolist() == [2 * warp] * 3
    with pytest.raises(rc.ArgumentError, match="which the kernel requires"):
        kernel[3, 32]
    with pytest.raises(rc.ArgumentError, match="expected the 1024"):
        kernel[3, 2 * warp, 512]


@pytest.mark.gpu
def test_a_kernel_from_tritons_cache_needs_no_prototype(device, nvidia, tmp_path, monkeypatch):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    x, y = torch.arange(64.0, device="cuda"), torch.zeros(64, device="cuda")
    imported(tmp_path).scaled[(1,)](x, y, 1.0, 64, N=64)
    (path,) = (tmp_path / "cache").glob("*/scaled.cubin")
    launch = device.load(path).kernel().launcher(1)
    launch(x=x, y=y, by=2.5, n=32)
    assert y[31].item() == 77.5 and y[32].item() == 32
    for wrong, words in [
        ((x, y, 2.5, 33), "a multiple of 16"),
        ((x[1:], y, 2.5, 32), "a multiple of 16"),
        ((x.half(), y, 2.5, 32), "float32"),
    ]:
        with pytest.raises(rc.ArgumentError, match=words):
            launch(*wrong)

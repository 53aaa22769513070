import json
import shutil
import struct

import numpy as np
import pytest

import rawconv as rc
from tests.objects import building

# Shaped as Triton's output is: a required block, dynamic shared memory, and two trailing pointers.
SOURCE = """
extern "C" __global__ void reverse(int* x, int* global_scratch, int* profile_scratch) {
  extern __shared__ int tile[];
  tile[threadIdx.x] = threadIdx.x;
  __syncthreads();
  int* mine = global_scratch + blockIdx.x * blockDim.x + threadIdx.x;
  *mine = tile[blockDim.x - 1 - threadIdx.x] + (profile_scratch != nullptr);
  x[blockIdx.x * blockDim.x + threadIdx.x] = *mine;
}"""
METADATA = {"name": "reverse", "num_warps": 2, "shared": 256, "global_scratch_size": 256, "profile_scratch_size": 0}


def saved(folder, data, metadata):
    (folder / "kernel.json").write_text(metadata if isinstance(metadata, str) else json.dumps(metadata))
    (folder / "kernel.bin").write_bytes(data)
    return folder / "kernel.bin"


def test_block_shared_memory_and_scratch_are_handled(device, tmp_path):
    if device.info.kind == "hip":
        pytest.skip("the kernel is PTX")
    kernel = device.load(saved(tmp_path, building.ptx(SOURCE), METADATA)).kernel("reverse", "int* x")
    x = device.zeros(128, "int32")
    kernel.launcher(2)(x)
    np.testing.assert_array_equal(x.numpy(), np.tile(np.arange(64)[::-1], 2))


@pytest.mark.parametrize(
    ("keys", "scratch"),
    [
        ({}, 0),
        ({"launch_cooperative_grid": False}, 1),
        ({"launch_cooperative_grid": False, "profile_scratch_size": 0}, 2),
    ],
)
def test_amd_scratch_pointers_follow_the_version(tmp_path, keys, scratch):
    source = 'extern "C" __attribute__((global)) void k(int* a, int* b, int* c) { *a = 1; }'
    path = saved(tmp_path, building.hsaco(source), {"name": "k", "num_warps": 4, "shared": 64, **keys})
    kernel = rc.read(path).images[0].kernels["k"]
    assert [param.is_scratch for param in kernel.explicit] == [False] * (3 - scratch) + [True] * scratch
    assert (kernel.required_block, kernel.triton.shared) == ((256, 1, 1), 64)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (json.dumps(METADATA)[:-9], "line 1 column"),
        ({**METADATA, "name": "other"}, "describes the kernel other"),
        ({**METADATA, "num_warps": "lots"}, "num_warps must be a whole number"),
        ({**METADATA, "num_warps": 4}, "128 threads, but the object beside it was built for 64"),
        (METADATA, "2 trailing scratch pointers"),
    ],
)
def test_metadata_that_does_not_fit_is_refused(tmp_path, metadata, message):
    text = building.ptx_text("reverse(.param .u64 x, .param .u32 n) .reqntid 64")
    with pytest.raises(rc.FormatError, match=rf"kernel\.json: Triton metadata: .*{message}"):
        rc.read(saved(tmp_path, text, metadata))


def test_other_json_is_left_alone(tmp_path):
    path = saved(tmp_path, building.ptx_text("k()"), '{"author": ')
    assert rc.read(path).images[0].kernels["k"].triton is None


@pytest.mark.gpu
@pytest.mark.parametrize(("by_descriptor", "num_ctas"), [(True, 1), (False, 2)])
def test_what_triton_saves_launches(device, tmp_path, monkeypatch, by_descriptor, num_ctas):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    triton = pytest.importorskip("triton")
    if not device.info.target.startswith("sm_9"):
        pytest.skip("descriptors made on the device, which use the scratch memory, need sm_90")
    from triton.backends.compiler import GPUTarget

    from tests.objects.triton_kernel import square

    types = {"x": "*fp16", "out": "*fp32", "rows": "i32", "by_descriptor": "constexpr"}
    target = GPUTarget("cuda", int(device.info.target[3:]), 32)
    source = triton.compiler.ASTSource(square, types, {"by_descriptor": by_descriptor})
    triton.compile(source, target, {"num_warps": 4, "num_ctas": num_ctas})
    for extension in ("cubin", "json"):
        shutil.copy(next(tmp_path.glob(f"cache/*/square.{extension}")), tmp_path)

    kernel = device.load(tmp_path / "square.cubin").kernel("square", "const half* x, float* out, int rows")
    assert kernel.signature.triton.shared > 0
    assert (kernel.signature.triton.scratch[0] > 0) == by_descriptor
    x = np.random.default_rng(0).integers(-3, 4, (5, 128, 128)).astype("float16")
    out = device.zeros(x.shape, "float32")
    kernel.launcher(5)(device.array(x), out, 5 * 128)
    np.testing.assert_array_equal(out.numpy(), x.astype("float32") @ x.astype("float32"))


TTIR = """#loc = loc("kernel.py":5:0)
module {
  tt.func public @fill(%out: !tt.ptr<i32> {tt.divisibility = 16 : i32, tt.pointer_range = 8 : i32} loc("out"(#loc)), \
%n: i32 {tt.divisibility = 16 : i32} loc("n, )"(#loc)), %arg2: f32 loc(#loc)) attributes {noinline = false} {
"""
FILL = 'extern "C" __global__ void fill(int* out, int n, float value) { *out = n + value; }'


@pytest.mark.parametrize("ranged", [False, True])
def test_the_ttir_gives_types_and_refuses_what_it_was_not_specialised_for(device, tmp_path, ranged):
    (tmp_path / "kernel.ttir").write_text(TTIR if ranged else TTIR.replace(", tt.pointer_range = 8 : i32", ""))
    (tmp_path / "kernel.bin").write_bytes(rc.compile(FILL, target=device).images[0].data)
    kernel, out = device.load(tmp_path / "kernel.bin").kernel(strict=True), device.zeros(8, "int32")
    assert [param.name for param in kernel.params][:2] == ["out", "n"]
    launch = kernel[1, 1]
    for n in (32, np.int32(32), np.int64(32)):
        launch(out, n, 1)
    assert out.numpy()[0] == 33
    for args, words in [
        ((out, 33, 1.0), "got 33, expected a multiple of 16, which Triton specialised"),
        ((out, np.int32(33), 1.0), "got 33"),
        ((out[1:], 32, 1.0), "got the address .*4, expected a multiple of 16"),
        *[((device.zeros(32, "int32"), 32, 1.0), "an array of 128 bytes, expected at most 127")] * ranged,
        ((device.zeros(8), 32, 1.0), "a float32 array"),
    ]:
        with pytest.raises(rc.ArgumentError, match=words):
            launch(*args)
    (problem,) = rc.explain(kernel, struct.pack("Qif", 0x7F0000000000, 33, 1)).problems
    assert problem.startswith("argument n is 33, expected a multiple of 16")


@pytest.mark.parametrize("ttir", [TTIR.replace("%n: i32", "%n: i64"), TTIR.replace("@fill", "@other"), "\0"])
def test_another_kernels_ttir_is_a_note(tmp_path, ttir):
    (tmp_path / "kernel.ttir").write_text(ttir)
    (tmp_path / "kernel.cubin").write_bytes(building.cubin(FILL))
    kernel = rc.read(tmp_path / "kernel.cubin").images[0].kernels["fill"]
    assert kernel.params[0].name is None and ".ttir beside it is not used" in kernel.notes[0]


def test_the_parts_of_each_tuple_are_numbered_from_zero(tmp_path):
    """The names are as Triton 3.6 writes them. Gluon leaves only a .ttgir."""
    written = {"x": "x", "x_0": "x", "s": "s", "s_1": "s", "arg0": "arg0", "_C3BC": r"\C3\BC"}
    listed = ", ".join(f'%{value}: i32 loc("{name}"(#loc))' for value, name in written.items())
    (tmp_path / "k.ttgir").write_text(f"tt.func public @k({listed}) {{")
    (tmp_path / "k.ptx").write_bytes(building.ptx(f'extern "C" __global__ void k({", ".join(["int"] * 6)}) {{}}'))
    params = rc.read(tmp_path / "k.ptx").images[0].kernels["k"].params
    assert [param.name for param in params] == ["x", "x_0", "s", "s_0", "arg0", "ü"]

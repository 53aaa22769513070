import numpy as np
import pytest

import rawconv as rc
from rawconv.runtime import tensor_maps

LOADS = r"""
#include <cuda.h>
struct Job { int count; CUtensorMap map; };

template <class Issue> __device__ void load(short* out, int count, Issue issue) {
  __shared__ alignas(1024) short tile[8192];
  __shared__ unsigned long long barrier;
  unsigned to = __cvta_generic_to_shared(tile), bar = __cvta_generic_to_shared(&barrier);
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" :: "r"(bar));
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(bar), "r"(2 * count));
  issue(to, bar);
  for (int done = 0, tries = 0; !done && tries < 10000; tries++)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(bar) : "memory");
  for (int i = 0; i < count; i++) out[i] = tile[i];
}
extern "C" __global__ void tiled(short* out, const __grid_constant__ Job job, int row, int column) {
  load(out, job.count, [&](unsigned to, unsigned bar) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4}], [%2];"
                 :: "r"(to), "l"(&job.map), "r"(bar), "r"(column), "r"(row) : "memory");
  });
}
extern "C" __global__ void im2col(short* out, const __grid_constant__ CUtensorMap map, int count, int h, int w,
                                  unsigned short r, unsigned short s) {
  load(out, count, [&](unsigned to, unsigned bar) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5, %3}], [%2], {%6, %7};"
                 :: "r"(to), "l"(&map), "r"(bar), "r"(0), "r"(w), "r"(h), "h"(s), "h"(r) : "memory");
  });
}
"""
TILED = "struct Job { int count; CUtensorMap map; }; short* out, const __grid_constant__ Job job, int row, int column"
HOST = np.arange(40 * 80, dtype="int16").reshape(40, 80)


@pytest.fixture
def has_maps(device, request):
    if not device.info.emulated:
        request.getfixturevalue("hopper")


def load_tile(device, module, tensor_map, shape, row, column):
    out = device.zeros(shape, "int16")
    module.kernel("tiled", TILED)[1, 1](out, {"count": out.size, "map": tensor_map}, row, column)
    return out.numpy()


@pytest.mark.gpu
@pytest.mark.parametrize("output", ["ptx", "cubin"])
def test_tiles_of_a_view_with_zeros_outside(device, build, hopper, output):
    view = device.array(HOST)[2:30, 8:48]
    tile = load_tile(device, build(LOADS, output=output), rc.tensor_map(view, (8, 16)), (8, 16), 24, 32)
    assert np.array_equal(tile, np.pad(HOST[26:30, 40:48], ((0, 4), (0, 8))))


@pytest.mark.gpu
def test_swizzles_and_element_strides(device, build, hopper):
    module, x = build(LOADS), device.array(HOST)
    tile = load_tile(device, module, rc.tensor_map(x, (8, 64), swizzle=128), (8, 8, 8), 0, 0)
    assert all(np.array_equal(tile[row, np.arange(8) ^ row].ravel(), HOST[row, :64]) for row in range(8))
    tile = load_tile(device, module, rc.tensor_map(x, (12, 8), element_strides=(3, 1), l2_promotion=0), (4, 8), 1, 8)
    assert np.array_equal(tile, HOST[1:13:3, 8:16])


@pytest.mark.gpu
def test_im2col_gathers_one_tap_of_a_convolution(device, build, hopper):
    host = np.arange(1, 1 + 2 * 7 * 6 * 8, dtype="int16").reshape(2, 7, 6, 8)
    # A 3x2 filter with strides (2, 1), and padding (1, 1) above and below, (2, 0) left and right.
    gather = rc.im2col_map(
        device.array(host), channels=8, pixels=56, lower=(-1, -2), upper=(-1, -1), element_strides=(2, 1)
    )
    padded, out = np.pad(host, ((0, 0), (1, 1), (2, 0), (0, 0))), device.zeros((2, 4, 7, 8), "int16")
    for r, s in ((0, 0), (2, 1)):
        build(LOADS).kernel("im2col")[1, 1](out, gather, out.size, -1, -2, r, s)
        assert np.array_equal(out.numpy(), padded[:, r : r + 7 : 2, s : s + 7])


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
def test_a_map_is_rebuilt_from_its_recipe(device, has_maps, rank, dtype):
    first, second = (device.empty((2,) * (rank - 1) + (32,), dtype) for _ in range(2))
    box = (1,) * (rank - 1) + (16,)
    made, direct = rc.tensor_map(first, box), rc.tensor_map(second, box)
    assert tensor_maps.find(bytes(made)) is made
    assert made.data[:8] == first.address.to_bytes(8, "little")
    assert made.over(second).data == tensor_maps.rebuild(device, second.address, made.recipe).data == direct.data


def test_a_map_is_passed_whole_and_refused_once_its_array_is_freed(device, build, has_maps):
    source = '#include <cuda.h>\nextern "C" __global__ void f(char* out, CUtensorMap map) { memcpy(out, &map, 128); }'
    module, x, out = build(source), device.empty((4, 16)), device.zeros(128, "uint8")
    made, typed = rc.tensor_map(x, (4, 16)), module.kernel(None, "void* out, CUtensorMap map")
    for kernel in (module.kernel(), typed):
        kernel[1, 1](out.fill(0), made)
        assert out.numpy().tobytes() == made.data
    with pytest.raises(rc.ArgumentError, match="expected a tensor map"):
        typed[1, 1](out, x)
    x.free()
    with pytest.raises(rc.ArgumentError, match="freed"):
        typed[1, 1](out, made)


IM2COL = {"channels": 8, "pixels": 8, "lower": 0, "upper": 0}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda x: rc.tensor_map(x, (8,)), "got 1 numbers for box, expected 2"),
        (lambda x: rc.tensor_map(x, (257, 8)), "from 1 to 256"),
        (lambda x: rc.tensor_map(x, (8, 4)), "8 bytes, expected a multiple of 16"),
        (lambda x: rc.tensor_map(x, (8, 64), swizzle=64), "at most the swizzle's 64"),
        (lambda x: rc.tensor_map(x, (8, 8), swizzle=16), "swizzle=16"),
        (lambda x: rc.tensor_map(x, (8, 8), element_strides=(9, 1)), "from 1 to 8"),
        (lambda x: rc.tensor_map(x, (8, 8), fill="nan"), "is for floats"),
        (lambda x: rc.tensor_map(x[:, 1:], (8, 8)), "aligned to 16"),
        (lambda x: rc.tensor_map(x.T, (8, 8)), "expected it to be dense"),
        (lambda x: rc.tensor_map(x.reshape(-1, 20), (8, 8)), "dimension 0 has a stride of 40"),
        (lambda x: rc.tensor_map(HOST, (8, 8)), "host memory"),
        (lambda x: rc.im2col_map(x, **IM2COL), "expected 3 to 5"),
        (lambda x: rc.im2col_map(x.reshape(1, 2, 2, -1, 8), **IM2COL | {"lower": -17}), "from -16 to 15"),
        (lambda x: rc.im2col_map(x.reshape(-1, 2, 8), **IM2COL | {"upper": -2}), "leave no pixel"),
    ],
)
def test_an_impossible_map_is_refused(device, make, words):
    with pytest.raises(rc.ArgumentError, match=words):
        make(device.array(HOST))


def test_a_struct_of_the_kernels_own_takes_a_map():
    """Debug information shows its words, where without it the parameter has only a size."""
    device = rc.Device("cpu:sm_90")
    source = """struct alignas(64) Descriptor { unsigned long long words[16]; };
    __global__ void base(const __grid_constant__ Descriptor map, unsigned long long* out) { *out = map.words[0]; }"""
    base = device.load(rc.compile(source, target=device, options=["-G"])).kernel("base")[1, 1]
    x, out = device.zeros((8, 8), "float32"), device.zeros(1, "uint64")
    base(rc.tensor_map(x, (8, 8)), out)
    assert out.numpy()[0] == x.address
    guarded = rc.guard(base, rc.tensor_map(x, (8, 8)), device.zeros(1, "uint64"))
    assert guarded.output("out")[0] not in (0, x.address)  # that of the guard's copy

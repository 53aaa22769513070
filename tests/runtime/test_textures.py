import gc

import numpy as np
import pytest

import rawconv as rc

SOURCE = """
extern "C" __global__ void sample(cudaTextureObject_t t, float x, float y, float* out) { *out = tex2D<float>(t, x, y); }
extern "C" __global__ void voxel(cudaTextureObject_t t, float4* out) { *out = tex3D<float4>(t, 3, 2, 1); }
struct Line { int at; cudaTextureObject_t t; };
extern "C" __global__ void fetch(Line line, int* out) { *out = tex1Dfetch<int>(line.t, line.at); }
extern "C" __global__ void twice(cudaSurfaceObject_t s) {
  surf2Dwrite(2 * surf2Dread<float>(s, threadIdx.x * 4, threadIdx.y), s, threadIdx.x * 4, threadIdx.y);
}"""
IMAGE = np.arange(24, dtype="float32").reshape(3, 8)


@pytest.fixture
def module(device):
    if device.info.kind != "cuda":
        pytest.skip("textures need an NVIDIA GPU")
    return device.load(rc.compile(SOURCE, target=device))


def sampled(module, texture, x, y):
    out = module.device.zeros(1)
    module.kernel("sample")[1, 1](texture, np.float32(x), np.float32(y), out)
    return out.numpy()[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "place", "expected"),
    [
        ({}, (2.5, 1.5), 10),
        ({}, (99, 0), 7),
        ({"address": "border"}, (99, 0), 0),
        ({"filter": "linear"}, (3, 1.5), 10.5),
        ({"address": "wrap", "unit_coordinates": True}, (1.3, 0.5), 10),
        ({"address": "mirror", "unit_coordinates": True}, (1.3, 0.5), 13),
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_sampling(module, options, place, expected, in_place):
    texture = rc.texture(module.device.array(IMAGE), in_place=in_place, **options)
    gc.collect()
    assert sampled(module, texture, *place) == expected


@pytest.mark.gpu
def test_channels_in_three_dimensions_as_unit_values(module):
    voxels, out = np.arange(96, dtype="uint8").reshape(2, 3, 4, 4), module.device.zeros(4)
    module.kernel("voxel")[1, 1](rc.texture(voxels, channels=4, unit_values=True, device=module.device), out)
    assert np.rint(out.numpy() * 255).tolist() == voxels[1, 2, 3].tolist()


@pytest.mark.gpu
def test_a_texture_in_a_struct_sees_its_array_change(module):
    values, out = module.device.zeros(9, "int32"), module.device.zeros(1, "int32")
    texture = rc.texture(values, in_place=True)
    values.fill(7)
    fetch = module.kernel("fetch", "struct Line { int at; cudaTextureObject_t t; }; Line line, int* out")
    fetch[1, 1]({"at": 8, "t": texture}, out)
    assert out.numpy()[0] == 7


@pytest.mark.gpu
def test_a_surface_is_written_and_then_sampled(module):
    surface = rc.surface(IMAGE, device=module.device)
    module.kernel("twice")[1, (8, 3)](surface)
    assert (surface.numpy() == 2 * IMAGE).all() and sampled(module, rc.texture(surface), 2, 1) == 20


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (IMAGE.astype("float64"), {}, "got float64 texels"),
        (IMAGE, {"channels": 4}, "one of 4 channels"),
        (IMAGE, {"channels": 3}, "1, 2 or 4"),
        (IMAGE, {"filter": "nearest"}, "'point', 'linear'"),
        (IMAGE, {"address": "wrap"}, "needs unit_coordinates"),
        (IMAGE, {"unit_values": True}, "integers of 8 or 16 bits"),
        (IMAGE.astype("uint8"), {"filter": "linear"}, "needs floats"),
        (IMAGE, {}, "need an NVIDIA GPU"),
    ],
)
def test_what_would_not_sample_as_asked_is_refused(array, options, message):
    with pytest.raises(rc.ArgumentError, match=message):
        rc.texture(array, device="cpu", **options)

"""PyTorch, CuPy and JAX arrays in and out. On the CPU device, CPU tensors stand in for a GPU's."""

import gc
import os
from types import SimpleNamespace

import numpy as np
import pytest

import rawconv as rc
from rawconv.runtime.array import as_device_array
from tests.runtime.kernels import SLOW, SLOW_PUT


@pytest.fixture
def torch(device):
    module = pytest.importorskip("torch")
    if not device.info.emulated and not module.cuda.is_available():
        pytest.skip("this PyTorch cannot use the GPU")
    return module


@pytest.fixture
def place(device):
    return "cpu" if device.info.emulated else f"cuda:{device.info.index}"


@pytest.fixture
def cupy(nvidia):
    return pytest.importorskip("cupy")


@pytest.fixture
def slow_put(build, nvidia):
    return build(SLOW_PUT).kernel(None, "float* out, const float* in, long long cycles")


def test_tensors_are_used_in_place(device, saxpy, torch, place):
    both = torch.arange(8.0, device=place)
    for _ in range(3):  # the first launch teaches the quick path
        saxpy[1, 4](1.0, both[:4], both[4:], 4)
    assert both.tolist() == [0, 1, 2, 3, 4, 8, 12, 16]
    ours = device.zeros(4)
    saxpy[1, 4](2.0, torch.nn.Parameter(both[:4]), ours, 4)
    assert ours.numpy().tolist() == [0, 2, 4, 6]


def test_wrong_tensors_are_refused_even_after_right_ones(device, saxpy, torch, place):
    good = torch.zeros(8, device=place)
    saxpy[1, 4](1.0, good, good, 4)
    cases = [(good.half(), r"float16 array.*\n.*x.to\(torch.float32\)"), (good[::2], r"strided.*\n.*x.contiguous\(\)")]
    cases += [(good.to("meta"), "no storage"), (good.to_sparse(), "cannot be used")]
    if not device.info.emulated:
        cases += [(good.cpu(), "in host memory"), (good.cpu().pin_memory(), "in host memory")]
    for tensor, words in cases:
        with pytest.raises(rc.ArgumentError, match=f"(?s)saxpy, argument 2 .*{words}"):
            saxpy[1, 4](1.0, tensor, good, 4)


def test_bfloat16_goes_in(device, module, torch, place):
    put = module.kernel("put", "__nv_bfloat16* out, long long index, long long value")
    out = torch.zeros(4, dtype=torch.bfloat16, device=place)
    for bits in (0x3F80, 0x4000):
        put[1, 1](out, 0, bits << 16)
    assert out.tolist() == [0, 2, 0, 0]
    assert device.array(out).numpy().astype("f").tolist() == [0, 2, 0, 0]


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "bfloat16", "float8_e4m3fn", "complex64"])
def test_dlpack_shares_the_memory_and_keeps_it(device, torch, dtype):
    host = np.arange(6).reshape(2, 3).astype(device.empty(0, dtype).dtype)
    array = device.array(host)
    address, tensor = array.address, torch.from_dlpack(array.T)
    array.free()
    assert (tensor.dtype, tensor.data_ptr(), tensor.stride()) == (getattr(torch, dtype), address, (1, 3))
    assert tensor.cpu().tolist() == host.T.tolist()
    del tensor
    gc.collect()
    assert device.allocation_at(address) is None


def test_dlpack_to_the_host_is_a_copy(device):
    capsule = device.array([1, 2, 3]).__dlpack__(dl_device=(1, 0))
    producer = SimpleNamespace(__dlpack__=lambda **options: capsule, __dlpack_device__=lambda: (1, 0))
    assert np.from_dlpack(producer).tolist() == [1, 2, 3]


@pytest.mark.gpu
def test_a_launch_follows_pytorchs_current_stream(torch, place, slow_put):
    launch = slow_put[1, 4]
    for stream in (torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            x, y = torch.zeros(4, device=place), torch.zeros(4, device=place)
            torch.cuda._sleep(SLOW)
            x += 5
            launch(y, x, SLOW)
            assert (y * 2).tolist() == [12] * 4


@pytest.mark.gpu
def test_pytorch_captures_our_launches_though_we_free_meanwhile(device, saxpy, torch, place):
    x, y, doomed = torch.ones(4, device=place), torch.zeros(4, device=place), [device.zeros(2**20), device.event()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        saxpy[1, 4](1.0, x, y, 4)
        doomed.clear()
        saxpy[1, 4, 0, torch.cuda.current_stream()](1.0, x, y, 4)
    graph.replay()
    graph.replay()
    assert y.tolist() == [4] * 4


@pytest.mark.gpu
def test_a_launch_follows_cupys_current_stream(cupy, slow_put):
    launch = slow_put[1, 4]
    for _ in range(3):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x, y = cupy.full(4, 5, "f"), cupy.zeros(4, "f")
            launch(y, x, SLOW)
            assert y.get().tolist() == [6] * 4
        slow_put[1, 4, 0, stream](x, y, SLOW)
        assert x.get(stream=stream).tolist() == [7] * 4
    with pytest.raises(rc.ArgumentError, match="strided"):
        launch(y[::2], x, 0)
    with pytest.raises(rc.ArgumentError, match="float64"):
        launch(cupy.zeros(4), x, 0)


@pytest.mark.gpu
def test_two_frameworks_in_one_launch_are_both_ordered(cupy, torch, place, slow_put):
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        a, b, c = cupy.zeros(4, "f"), cupy.zeros(4, "f"), torch.zeros(4, device=place)
        slow_put[1, 4](b, a, 3 * SLOW)
        slow_put[1, 4](c, b, 0)
        assert c.tolist() == [2] * 4


@pytest.mark.gpu
def test_exports_come_after_our_work(device, cupy, torch, slow_put):
    side = cupy.cuda.Stream(non_blocking=True)
    for take in (cupy.asarray, cupy.from_dlpack, torch.from_dlpack, lambda x: torch.as_tensor(x, device="cuda")):
        x, y = device.zeros(4), device.zeros(4)
        slow_put[1, 4, 0, side](y, x, SLOW)
        theirs = take(y)
        assert theirs.tolist() == [1] * 4
        theirs += 1
        assert y.numpy().tolist() == [2] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", [("__cuda_array_interface__",), ("__dlpack__", "__dlpack_device__")])
def test_any_array_with_a_protocol_goes_in(device, cupy, slow_put, protocol):
    with cupy.cuda.Stream(non_blocking=True):
        a, b, out = cupy.zeros(4, "f"), cupy.zeros(4, "f"), device.zeros(4)
        slow_put[1, 4](b, a, SLOW)
        slow_put[1, 4](out, SimpleNamespace(**{name: getattr(b, name) for name in protocol}), 0)
    assert out.numpy().tolist() == [2] * 4


@pytest.mark.gpu
def test_jax_in_and_out(device, module, slow_put):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() == "cpu":
        pytest.skip("this JAX cannot use the GPU")
    x, y = jax.device_put(np.arange(4, dtype="f")), jax.device_put(np.zeros(4, "f"))
    slow_put[1, 4](y, x, SLOW)
    assert (y + 0).tolist() == [1, 2, 3, 4]
    halves = jax.device_put(np.ones((2, 2), jax.numpy.bfloat16))
    module.kernel("put", "__nv_bfloat16* out, long long index, long long value")[1, 1](halves, 0, 0x4000)
    ours = device.array(halves)
    theirs = jax.numpy.from_dlpack(ours)
    assert (theirs.unsafe_buffer_pointer(), theirs.tolist()) == (ours.address, [[2, 0], [0, 0]])


def test_an_exported_array_comes_back_in(device, saxpy, torch):
    ours = device.array(np.arange(8, dtype="f"))
    saxpy[1, 4](1.0, torch.from_dlpack(ours[4:]), torch.from_dlpack(ours), 4)
    gc.collect()
    saxpy[1, 4](1.0, ours[4:], ours, 4)
    assert ours.numpy()[:4].tolist() == [8, 11, 14, 17]


def test_a_tensor_may_be_resized_between_launches(saxpy, torch, place):
    x = torch.ones(4, device=place)
    saxpy[1, 4](1.0, x, x, 4)
    x.resize_(4096).fill_(3)
    saxpy[16, 256](1.0, x, x, 4096)
    assert x.unique().tolist() == [6]


def test_a_host_tensor_is_copied_by_array(device):
    torch = pytest.importorskip("torch")
    host = np.arange(6, dtype="f")
    tensors = [torch.from_numpy(part) for part in (host, host[2:], host[:3])]  # separate storages that overlap
    assert [device.array(tensor).numpy().tolist() for tensor in tensors] == [tensor.tolist() for tensor in tensors]


def test_a_view_of_a_tensor_is_exported_as_that_tensor(torch, place):
    tensor = torch.arange(6.0, device=place)
    again = torch.from_dlpack(as_device_array(tensor)[2:])
    assert (again.data_ptr(), again.tolist()) == (tensor[2:].data_ptr(), [2, 3, 4, 5])

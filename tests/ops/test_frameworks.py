"""The operations on other libraries' arrays."""

import numpy as np
import pytest

import rawconv as rc
from rawconv.ops import planner
from rawconv.reference.data import make


@pytest.fixture
def torch(device):
    module = pytest.importorskip("torch")
    if not device.info.emulated and not module.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    module.manual_seed(0)
    with module.device("cpu" if device.info.emulated else "cuda"):
        yield module


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("memory_format", ["contiguous_format", "channels_last"])
def test_torch_keeps_its_type_and_memory_format(torch, dtype, memory_format):
    dtype, memory_format = getattr(torch, dtype), getattr(torch, memory_format)
    x = torch.randn(2, 16, 6, 5, dtype=dtype).to(memory_format=memory_format)
    w, bias = torch.nn.Parameter(torch.randn(8, 16, 3, 3, dtype=dtype)), torch.randn(8, dtype=dtype)
    y = rc.conv(x, w, padding=1, bias=bias, activation="relu")
    assert (y.dtype, y.device) == (dtype, x.device)
    assert y.is_contiguous(memory_format=memory_format)
    rc.assert_close(y, rc.reference.conv(x, w, padding=1, bias=bias, activation="relu"))


def test_torch_views_that_are_expanded_or_misaligned(torch):
    x = torch.randn(1, 8, 8, 16).half().expand(2, -1, -1, -1)
    w = torch.randn(16 * 9 * 16 + 1).half()[1:].view(16, 3, 3, 16)
    rc.assert_close(rc.conv(x, w, layout="nhwc"), rc.reference.conv(x, w, layout="nhwc"))
    with pytest.raises(rc.ArgumentError, match="share their memory"):
        rc.conv(x, w, layout="nhwc", out=torch.empty(1, 6, 6, 16).half().expand(2, -1, -1, -1))


def test_a_plan_takes_channels_last_tensors(torch, device):
    shapes = (2, 16, 6, 5), (8, 16, 3, 3), (2, 8, 4, 3)
    x, w, y = (torch.randn(shape).half().to(memory_format=torch.channels_last) for shape in shapes)
    rc.plan(rc.ConvProblem(2, 16, 8, (6, 5), (3, 3), layout="nhwc"), device)(x, w, y)
    rc.assert_close(y, rc.reference.conv(x, w))


@pytest.mark.gpu
@pytest.mark.parametrize("explicit", [False, True])
def test_torch_work_is_ordered_on_its_stream(torch, explicit):
    x, w = torch.zeros(4, 32, 16, 16).half(), torch.ones(32, 32, 3, 3).half()
    rc.conv(x, w)
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        x.fill_(1)
        y = None if explicit else rc.conv(x, w)
    y = rc.conv(x, w, stream=side) if explicit else y
    side.synchronize()
    assert (y == 32 * 9).all()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 512, 7, 7), (8, 64, 28, 28)])
def test_torch_captures_a_call_in_a_graph(torch, shape):
    x, w = torch.randn(shape).half(), torch.randn(64, shape[1], 3, 3).half()
    bias = torch.randn(64).half()
    rc.conv(x, w, padding=1, bias=bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = rc.conv(x, w, padding=1, bias=bias)
    for _ in range(2):
        x.normal_()
        graph.replay()
        rc.assert_close(y, rc.reference.conv(x, w, padding=1, bias=bias))


@pytest.mark.gpu
def test_misaligned_buffers_fall_back_to_a_kernel_that_takes_them(device):
    problem = rc.ConvProblem(8, 64, 64, (14, 14), (3, 3), layout="nhwc")
    fussiest = max((c for c in planner.choices(problem, device) if c.prebuilt), key=lambda c: c.candidate.alignment)
    x, w = make(problem.x_shape, "fp16"), make(problem.w_shape, "fp16", seed=1)
    shifted = device.empty(x.size + 1, "float16")[1:].reshape(x.shape).copy_from(x)
    y = device.empty(problem.y_shape, "float16")
    rc.plan(problem, device, config=fussiest.config)(shifted, device.array(w), y)
    rc.assert_close(y, rc.reference.expect(problem, x, w))


@pytest.mark.gpu
def test_cupy(device):
    cupy = pytest.importorskip("cupy")
    x, w = make((2, 6, 5, 16), "fp16").transpose(0, 3, 1, 2), make((8, 16, 3, 3), "fp16")
    on_device = cupy.asarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2), cupy.asarray(w)
    cupy.cuda.Device().synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        first = rc.conv(*on_device, bias=0.5)
    second = rc.conv(*on_device, bias=0.5, stream=stream)
    stream.synchronize()
    for y in (first, second):
        assert isinstance(y, cupy.ndarray)
        assert y.transpose(0, 2, 3, 1).flags.c_contiguous
        rc.assert_close(y.get(), rc.reference.conv(x, w, bias=0.5))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_jax(monkeypatch, dtype):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x, w = make((2, 6, 5, 16), dtype), make((8, 3, 3, 16), dtype)
    for place in (jax.devices()[0], jax.devices("cpu")[0]):
        y = rc.conv(jax.device_put(x, place), jax.device_put(w, place), layout="nhwc")
        assert isinstance(y, jax.Array)
        rc.assert_close(np.asarray(y), rc.reference.conv(x, w, layout="nhwc"))
    with pytest.raises(rc.ArgumentError, match="must not be written"):
        rc.conv(jax.device_put(x), jax.device_put(w), layout="nhwc", out=jax.device_put(np.asarray(y)))


@pytest.mark.parametrize(("chip", "by_variable"), [("cpu:gfx942", False), ("cpu:sm_90", True)])
def test_a_host_tensor_runs_on_the_chip_that_is_named(chip, by_variable, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("RAWCONV_DEVICE", chip if by_variable else "cpu")
    x, w = torch.arange(42.0).reshape(1, 2, 3, 7), torch.ones(5, 2, 2, 2)
    with rc.trace() as launches:
        y = rc.conv(x, w, bias=[1, 2, 3, 4, 5], device=None if by_variable else chip)
    assert torch.equal(y, torch.nn.functional.conv2d(x, w, torch.arange(1.0, 6)))
    assert {launch.device for launch in launches} == {chip}

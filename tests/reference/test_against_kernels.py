"""The references against kernels that others wrote: PyTorch's on any device, and on a GPU cuBLAS's and Triton's."""

import itertools

import pytest

import rawconv as rc

torch = pytest.importorskip("torch")

LENGTHS = (1, 2, 77, 1000, 8192)
HALVES = ("float16", "bfloat16")


@pytest.fixture
def normal(device):
    generator, place = torch.Generator().manual_seed(0), "cuda" if device.info.kind == "cuda" else "cpu"
    return lambda dtype, *shape: torch.randn(shape, generator=generator).to(place, getattr(torch, dtype))


@pytest.fixture
def hopper(device):
    if device.info.target != "sm_90":
        pytest.skip("these are the orders that cuBLAS takes on Hopper")
    return device


@pytest.mark.parametrize("dtype", [*HALVES, "float32"])
@pytest.mark.parametrize("length", LENGTHS)
def test_pytorchs_softmax_and_norms(normal, dtype, length):
    functional, x = torch.nn.functional, normal(dtype, 2, 6, length) * 3 + 1
    weight, bias = normal(dtype, 2, length)
    assert rc.compare(x.softmax(-1), rc.reference.softmax(x))
    # Along an inner axis, PyTorch's kernel for the host rounds some of its exponentials to the output's type.
    assert rc.compare(x.softmax(1) if x.is_cuda else x.float().softmax(1).to(x.dtype), rc.reference.softmax(x, 1))
    assert rc.compare(functional.layer_norm(x, (length,), weight, bias), rc.reference.layer_norm(x, weight, bias))
    assert rc.compare(functional.layer_norm(x, x.shape[1:], x[0], eps=0.1), rc.reference.layer_norm(x, x[0], eps=0.1))
    assert rc.compare(functional.rms_norm(x, (length,), weight), rc.reference.rms_norm(x, weight))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("length", LENGTHS)
def test_pytorchs_attention(normal, device, dtype, length):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    on_gpu = device.info.kind == "cuda"
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    kernels += [SDPBackend.EFFICIENT_ATTENTION] * on_gpu + [SDPBackend.CUDNN_ATTENTION] * (on_gpu and length > 1)
    q, (k, v) = normal(dtype, 1, 2, length if on_gpu else min(length, 64), 64), normal(dtype, 2, 1, 2, length, 64)
    for causal in (False, True):
        expected = rc.reference.attention(q, k, v, causal=causal, sample=8192)
        for kernel in kernels:
            with sdpa_kernel(kernel):
                got = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
            assert rc.compare(got, expected), kernel


@pytest.mark.parametrize("dtype", HALVES)
def test_masks_and_grouped_heads(normal, dtype):
    q, (k, v) = normal(dtype, 2, 6, 33, 32), normal(dtype, 2, 2, 2, 48, 32)
    added, seen = normal(dtype, 6, 33, 48), normal(dtype, 2, 1, 33, 48) > 0
    lowest = torch.where(seen, 0, torch.finfo(q.dtype).min).to(q.dtype)
    for mask in (added, seen, lowest):
        got = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
        assert rc.compare(got, rc.reference.attention(q, k, v, mask=mask, scale=0.3))
        assert not rc.compare(got, rc.reference.attention(q, k, v, mask=mask.roll(1, -1), scale=0.3))
    seen[:, :, 5] = False
    assert not rc.reference.attention(q, k, v, mask=seen).values[:, :, 5].any()


@pytest.mark.parametrize("dtype", HALVES)
def test_attention_that_is_not_fused(normal, dtype):
    q, k, v = normal(dtype, 3, 2, 100, 64) * 2
    got = (q @ k.mT / 8).softmax(-1) @ v
    assert rc.compare(got, rc.reference.attention(q, k, v, scores=dtype))
    assert not rc.compare(got, rc.reference.attention(q, k, v))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("length", LENGTHS)
def test_tritons_kernels(normal, dtype, length):
    """Those that `torch.compile` writes."""
    from torch.nn.attention.flex_attention import flex_attention

    functional, x, weight = torch.nn.functional, normal(dtype, 24, length) * 3 + 1, normal(dtype, length)

    def rows(x, weight):
        return (
            x.softmax(-1),
            functional.layer_norm(x, (length,), weight),
            functional.rms_norm(x, (length,), weight, 1e-6),
        )

    torch.compiler.reset()
    softmax, layer_norm, rms_norm = torch.compile(rows)(x, weight)
    assert rc.compare(softmax, rc.reference.softmax(x))
    assert rc.compare(layer_norm, rc.reference.layer_norm(x, weight))
    assert rc.compare(rms_norm, rc.reference.rms_norm(x, weight, 1e-6))
    q, k, v = normal(dtype, 3, 1, 2, length, 64)
    assert rc.compare(torch.compile(flex_attention)(q, k, v), rc.reference.attention(q, k, v, sample=8192))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
def test_cublas_bit_for_bit(normal, hopper, dtype):
    a, b = normal(dtype, 2, 1024, 1024)
    assert rc.compare(a @ b, rc.reference.gemm(a, b, hardware=hopper, sample=65536))
    a, b = normal(dtype, 64, 8192), normal(dtype, 8192, 64)
    assert rc.reference.find_order(a @ b, a, b, hardware=hopper)


@pytest.mark.gpu
def test_cublas_on_fp8_bit_for_bit(normal, hopper):
    b, scales = normal("float8_e4m3fn", 256, 1024).T, torch.tensor([[0.3], [1.7]], device="cuda")
    for a_type, out_dtype, fast in itertools.product(
        ("e4m3fn", "e5m2"), (torch.float32, torch.bfloat16), (False, True)
    ):
        a = normal(f"float8_{a_type}", 256, 1024)
        options = {"scale_a": scales[0].clone(), "scale_b": scales[1].clone(), "out_dtype": out_dtype}
        got, order = (
            torch._scaled_mm(a, b, use_fast_accum=fast, **options),
            rc.reference.Order(promote=None if fast else 128),
        )
        assert rc.compare(got, rc.reference.gemm(a, b, hardware=hopper, order=order, **options))
        assert rc.compare(got, rc.reference.gemm(a, b, **options))

"""cuBLAS, cuDNN both ways, attention, cuFFT, Triton with TMA, and a graph. Given a path, it profiles itself."""

import contextlib
import hashlib
import json
import sys
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def double_by_tma(source, target, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS
    target.store([row, 0], source.load([row, 0]) * 2)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype)


def results():
    torch.manual_seed(0)
    a, b = random(2, 512, 512, dtype=torch.float16)
    yield a @ b
    yield a.float() @ b.float()
    x = random(8, 16, 32, 32, dtype=torch.float16).requires_grad_()
    y = torch.nn.Conv2d(16, 32, 3, padding=1).cuda().half()(x)
    y.float().square().mean().backward()
    yield from (y, x.grad)
    q = random(2, 4, 128, 64, dtype=torch.bfloat16)
    yield torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    yield torch.view_as_real(torch.fft.fft(random(16, 1024)))
    u, v = random(4096), random(4096)
    add[(4,)](u, u, v, 4096, BLOCK=1024)
    source, target = random(256, 64), random(256, 64)
    double_by_tma[(4,)](*(TensorDescriptor.from_tensor(each, [64, 64]) for each in (source, target)), ROWS=64)
    yield from (target, torch.cat([u, v]).sort().values)
    graph = torch.cuda.CUDAGraph()
    (u * 3).tanh()
    with torch.cuda.graph(graph):
        z = (u * 3).tanh()
    graph.replay(), graph.replay()
    yield z


profiling = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) if sys.argv[1:] else None
with profiling or contextlib.nullcontext():
    tensors = list(results())
    torch.cuda.synchronize()
if profiling:
    events = [event for event in profiling.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    Path(sys.argv[1]).write_text(json.dumps([event.name for event in events if not event.name.startswith("Mem")]))
print(hashlib.sha256(b"".join(each.detach().cpu().float().numpy().tobytes() for each in tensors)).hexdigest())

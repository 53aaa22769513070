"""Compiles Triton kernels for an AMD chip: triton_kernels.py FOLDER CHIP JOBS.

JOBS is JSON that gives each file's name its kernel, its arguments' types, its constants and Triton's options.
"""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def softmax(x, y, columns, BLOCK: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    row = tl.load(x + at, inside, -float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(y + at, powers / tl.sum(powers), inside)


@triton.jit
def norm(x, weight, y, columns, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * columns + column, column < columns
    row = tl.load(x + at, inside, 0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / columns, 0)
    scale = tl.rsqrt(tl.sum(centred * centred) / columns + 1e-5)
    tl.store(y + at, centred * scale * tl.load(weight + column, inside), inside)


@triton.jit
def scan(x, sums, ordered, largest, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + at)
    tl.store(sums + at, tl.cumsum(row))
    tl.store(ordered + at, tl.sort(row))
    tl.store(largest + tl.program_id(0), tl.argmax(row, 0))


@triton.jit
def atomics(keys, values, counts, sums, halves, largest, lock, total, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key, value = tl.load(keys + at), tl.load(values + at)
    tl.atomic_add(counts + key, 1)
    tl.atomic_add(sums + key, value)
    tl.atomic_add(halves + tl.arange(0, BLOCK), value.to(tl.float16))
    tl.atomic_max(largest + key, value)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total, tl.load(total) + tl.sum(value))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def matmul(a, b, c, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    rows = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    columns = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, k, K):
        depth = start + tl.arange(0, K)
        left = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0.0)
        right = tl.load(b + depth[:, None] * n + columns, (columns < n) & (depth[:, None] < k), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def scaled_matmul(a, a_scales, b, b_scales, c, A: tl.constexpr, B: tl.constexpr, SIZE: tl.constexpr, K: tl.constexpr):
    a_bytes: tl.constexpr = K // 2 if A == "e2m1" else K
    b_bytes: tl.constexpr = K // 2 if B == "e2m1" else K
    line = tl.arange(0, SIZE)
    left = tl.load(a + line[:, None] * a_bytes + tl.arange(0, a_bytes)[None, :])
    right = tl.load(b + line[None, :] * b_bytes + tl.arange(0, b_bytes)[:, None])
    scales = line[:, None] * (K // 32) + tl.arange(0, K // 32)[None, :]
    total = tl.dot_scaled(left, tl.load(a_scales + scales), A, right, tl.load(b_scales + scales), B)
    tl.store(c + line[:, None] * SIZE + line[None, :], total)


@triton.jit
def attention(q, k, v, out, length, scale, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    """Causal, with the softmax taken as the keys go by."""
    rows, depth = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    head = tl.program_id(1) * length * DEPTH
    queries = tl.load(q + head + rows[:, None] * DEPTH + depth[None, :])
    peak, weight = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, DEPTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        scores = tl.dot(queries, tl.load(k + head + keys[None, :] * DEPTH + depth[:, None])) * scale
        scores = tl.where(rows[:, None] >= keys[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        powers, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(v + head + keys[:, None] * DEPTH + depth[None, :])
        total = tl.dot(powers.to(values.dtype), values, total * decay[:, None])
        peak, weight = higher, weight * decay + tl.sum(powers, 1)
    tl.store(out + head + rows[:, None] * DEPTH + depth[None, :], total / weight[:, None])


@triton.jit
def convert(x, narrow, wide, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(narrow + at, tl.load(x + at).to(narrow.dtype.element_ty))
    tl.debug_barrier()
    tl.store(wide + at, tl.load(narrow + at).to(tl.float32))


def main(folder, chip, jobs):
    target = GPUTarget("hip", chip, 32 if len(chip) > len("gfx942") else 64)
    for name, (kernel, types, constants, options) in json.loads(jobs).items():
        function = globals()[kernel]
        signature = dict(zip(function.arg_names, types.split(), strict=False)) | dict.fromkeys(constants, "constexpr")
        hints = [["tt.divisibility", 16], ["tt.pointer_range", 32]] if options.pop("aligned", False) else []
        attributes = {(i,): hints[: 1 + (kind[0] == "*")] for i, kind in enumerate(types.split()) if kind != "fp32"}
        with triton.knobs.amd.scope():
            triton.knobs.amd.use_async_copy = options.pop("async_copy", False)
            source = triton.compiler.ASTSource(function, signature, constants, attributes)
            compiled = triton.compile(source, target=target, options=options)
        Path(folder, f"{name}.hsaco").write_bytes(compiled.asm["hsaco"])
        Path(folder, f"{name}.json").write_text(json.dumps(compiled.metadata._asdict(), default=vars))


if __name__ == "__main__":
    main(*sys.argv[1:])

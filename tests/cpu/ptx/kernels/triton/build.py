"""The Triton kernels whose PTX lies beside this file. Run it to rebuild them: it needs Triton 3.6, and no GPU."""

import json
import os
from pathlib import Path

os.environ["TRITON_DISABLE_LINE_INFO"] = "1"

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def layer_norm(x, weight, y, columns, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    inside = index < columns
    values = tl.load(x + tl.program_id(0) * columns + index, inside, other=0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values) / columns, 0)
    scale = tl.rsqrt(tl.sum(centred * centred) / columns + 1e-5)
    tl.store(y + tl.program_id(0) * columns + index, centred * scale * tl.load(weight + index, inside), inside)


@triton.jit
def row_softmax(x, y, columns, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * columns + index, index < columns, other=float("-inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(y + tl.program_id(0) * columns + index, powers / tl.sum(powers), index < columns)


@triton.jit
def scan_and_sort(x, sums, ordered, bins, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + index) % 1000
    tl.store(sums + index, tl.cumsum(values))
    tl.store(ordered + index, tl.sort(values))
    tl.atomic_add(bins + tl.arange(0, 32), tl.histogram(values & 31, 32))


@triton.jit
def dropout(x, y, seed, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, tl.where(tl.rand(seed, index) > 0.5, tl.load(x + index), 0).to(tl.bfloat16))


@triton.jit
def matmul(a, b, c, n, depth, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, depth, BLOCK):
        k = start + tl.arange(0, BLOCK)
        left = tl.load(a + rows[:, None] * depth + k[None, :], k[None, :] < depth, other=0)
        right = tl.load(b + k[:, None] * n + columns[None, :], k[:, None] < depth, other=0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows[:, None] * n + columns[None, :], sums.to(tl.float16))


@triton.jit
def attention(queries, keys, values, y, length, BLOCK: tl.constexpr):
    tile = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    query = tl.load(queries + tile)
    largest = tl.full((BLOCK,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, length, BLOCK):
        scores = tl.dot(query, tl.trans(tl.load(keys + start * BLOCK + tile)))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        sums = tl.dot(weights.to(tl.float16), tl.load(values + start * BLOCK + tile), sums * decay[:, None])
        total, largest = total * decay + tl.sum(weights, 1), new_largest
    tl.store(y + tile, sums / total[:, None])


# The types of the arguments, with :16 for those that are multiples of 16; the block size; the warps.
BUILDS = {
    layer_norm: ("*fp16:16 *fp32:16 *fp32:16 i32", 256, 4),
    row_softmax: ("*fp32:16 *fp32:16 i32", 128, 2),
    scan_and_sort: ("*i32:16 *i32:16 *i32:16 *i32:16", 64, 2),
    dropout: ("*fp32:16 *bf16:16 i32", 128, 1),
    matmul: ("*fp16:16 *fp16:16 *fp16:16 i32:16 i32:16", 32, 4),
    attention: ("*fp16:16 *fp16:16 *fp16:16 *fp32:16 i32:16", 16, 1),
}

if __name__ == "__main__":
    launches = {}
    for kernel, (arguments, block, warps) in BUILDS.items():
        types = [argument.partition(":")[0] for argument in arguments.split()]
        hints = {(place,): [["tt.divisibility", 16]] for place, text in enumerate(arguments.split()) if ":" in text}
        signature = dict(zip(kernel.arg_names, [*types, "constexpr"], strict=True))
        source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": block}, hints)
        built = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": warps, "num_stages": 3})
        Path(__file__).with_name(f"{kernel.__name__}.ptx").write_text(built.asm["ptx"])
        launches[kernel.__name__] = {"block": 32 * warps, "shared": built.metadata.shared}
    Path(__file__).with_name("launches.json").write_text(json.dumps(launches, indent=1) + "\n")

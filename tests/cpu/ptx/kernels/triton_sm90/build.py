"""The Triton kernels for sm_90 whose PTX lies beside this file. Run it to rebuild them: it needs Triton 3.6, no GPU."""

import json
import os
from pathlib import Path

os.environ["TRITON_DISABLE_LINE_INFO"] = "1"

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def matmul_pointers(a, b, c, n, depth, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, depth, BLOCK):
        k = start + tl.arange(0, BLOCK)
        left = tl.load(a + rows[:, None] * depth + k[None, :], k[None, :] < depth, other=0.0)
        right = tl.load(b + k[:, None] * n + columns[None, :], k[:, None] < depth, other=0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows[:, None] * n + columns[None, :], sums)


@triton.jit
def matmul_tma(a, b, c, m, n, depth, BLOCK: tl.constexpr):
    """The kernel builds its own tensor maps. B is given transposed, as fp8 needs."""
    left = tl.make_tensor_descriptor(a, [m, depth], [depth, 1], [BLOCK, BLOCK])
    right = tl.make_tensor_descriptor(b, [n, depth], [depth, 1], [BLOCK, BLOCK])
    result = tl.make_tensor_descriptor(c, [m, n], [n, 1], [BLOCK, BLOCK])
    row, column = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, depth, BLOCK):
        sums = tl.dot(left.load([row, start]), right.load([column, start]).T, sums)
    result.store([row, column], sums.to(c.dtype.element_ty))


@triton.jit
def attention(queries, keys, values, y, length, BLOCK: tl.constexpr):
    tile = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    query = tl.load(queries + tl.program_id(0) * BLOCK * BLOCK + tile)
    largest = tl.full((BLOCK,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, length, BLOCK):
        scores = tl.dot(query, tl.trans(tl.load(keys + start * BLOCK + tile))) * 0.125
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        sums = tl.dot(weights.to(tl.float16), tl.load(values + start * BLOCK + tile), sums * decay[:, None])
        total, largest = total * decay + tl.sum(weights, 1), new_largest
    tl.store(y + tl.program_id(0) * BLOCK * BLOCK + tile, (sums / total[:, None]).to(tl.float16))


# The kernel, the types of its arguments, which are all multiples of 16, and the block size.
BUILDS = {
    "matmul_pointers": (matmul_pointers, "*fp16 *fp16 *fp32 i32 i32", 64),
    "matmul_tma": (matmul_tma, "*fp16 *fp16 *fp32 i32 i32 i32", 64),
    "matmul_tma_fp8": (matmul_tma, "*fp8e4nv *fp8e4nv *fp16 i32 i32 i32", 64),
    "attention": (attention, "*fp16 *fp16 *fp16 *fp16 i32", 64),
}

if __name__ == "__main__":
    launches = {}
    for name, (kernel, types, block) in BUILDS.items():
        hints = {(place,): [["tt.divisibility", 16]] for place, _ in enumerate(types.split())}
        signature = dict(zip(kernel.arg_names, [*types.split(), "constexpr"], strict=True))
        source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": block}, hints)
        built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 4, "num_stages": 3})
        Path(__file__).with_name(f"{name}.ptx").write_text(built.asm["ptx"])
        launches[name] = {"shared": built.metadata.shared, "scratch": built.metadata.global_scratch_size}
    Path(__file__).with_name("launches.json").write_text(json.dumps(launches, indent=1) + "\n")

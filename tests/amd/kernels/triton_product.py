"""Compiles one tile of a matrix product with Triton, for AMD targets: triton_product.py FOLDER M N K TARGET..."""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def product(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns, depth = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    left, right = tl.load(a + rows * K + depth[None, :]), tl.load(b + columns * K + depth[:, None])
    tl.store(c + rows * N + columns, tl.dot(left, right, input_precision="ieee"))


def main(folder, m, n, k, *targets):
    sizes = {"M": int(m), "N": int(n), "K": int(k)}
    for target in targets:
        width = 32 if target == "gfx1100" else 64
        variants = [(element, 16) for element in ("fp16", "bf16", "fp32", "i8")] + [("fp16", 32)] * (width == 64)
        for element, size in variants:
            pointers = {"a": f"*{element}", "b": f"*{element}", "c": "*i32" if element == "i8" else "*fp32"}
            aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(pointers))}
            source = triton.compiler.ASTSource(product, pointers | dict.fromkeys(sizes, "constexpr"), sizes, aligned)
            options = {"num_warps": 4, "matrix_instr_nonkdim": size}
            kernel = triton.compile(source, target=GPUTarget("hip", target, width), options=options)
            path = Path(folder, target, f"{element}_{size}.hsaco")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(kernel.asm["hsaco"])
            path.with_suffix(".json").write_text(json.dumps({"threads": 4 * width, "shared": kernel.metadata.shared}))


if __name__ == "__main__":
    main(*sys.argv[1:])

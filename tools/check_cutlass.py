"""Launch a CUTLASS GEMM from its object and its header alone, with `Params` given as fields, under guard.

    python tools/check_cutlass.py INCLUDE_FOLDER [OBJECT]

INCLUDE_FOLDER is CUTLASS's `include`, which PyPI's nvidia-cutlass has in cutlass_library/source. Without OBJECT, nvcc
builds one for the device.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import rawconv as rc

HEADER = """#pragma once
#include "cutlass/cutlass.h"
#include "cutlass/numeric_types.h"
#include "cutlass/device_kernel.h"
#include "cutlass/epilogue/thread/linear_combination.h"
#include "cutlass/gemm/kernel/default_gemm.h"
#include "cutlass/gemm/threadblock/threadblock_swizzle.h"
using Gemm = cutlass::gemm::kernel::DefaultGemm<
    cutlass::half_t, cutlass::layout::RowMajor, 8, cutlass::half_t, cutlass::layout::ColumnMajor, 8,
    cutlass::half_t, cutlass::layout::RowMajor, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
    cutlass::gemm::GemmShape<128, 128, 32>, cutlass::gemm::GemmShape<64, 64, 32>, cutlass::gemm::GemmShape<16, 8, 16>,
    cutlass::epilogue::thread::LinearCombination<cutlass::half_t, 8, float, float>,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3, false, cutlass::arch::OpMultiplyAdd>::GemmKernel;
"""
SOURCE = '#include "gemm.h"\ntemplate __global__ void cutlass::Kernel<Gemm>(Gemm::Params);\n'
M, N, K = 200, 264, 96
TILE, TILE_DEPTH, THREADS, SHARED = 128, 32, 128, 49152
HALF = 2  # bytes
# In rows of the output, as the constructor of the epilogue's iterator works them out for this tile.
OUTPUT_STEPS = {
    "stride": 1,
    "increment_row": 2,
    "increment_group": -1,
    "increment_cluster": -1,
    "advance_row": 8,
    "advance_group": 64,
    "advance_cluster": 128,
    "advance_tile": 16,
}


def params(a: rc.DeviceArray, b: rc.DeviceArray, d: rc.DeviceArray, grid: tuple[int, int, int]) -> dict[str, object]:
    """What `Gemm::Params`' constructor would set. A thread loads four rows of a tile, eight apart."""
    step, advance = 8 * K * HALF, TILE_DEPTH * HALF
    loads = {"stride_": K, "inc_strided_": step, "inc_next_": advance - 3 * step, "inc_advance_": advance}
    stores = {name: rows * N * HALF for name, rows in OUTPUT_STEPS.items()}
    scalars = dict.fromkeys(["alpha_ptr", "beta_ptr", "alpha_ptr_array", "beta_ptr_array"])
    return {
        "problem_size": (M, N, K),
        "grid_tiled_shape": grid,
        "swizzle_log_tile": 0,
        "params_A": loads,
        "ref_A": {"ptr_": a, "layout_": [K]},
        "params_B": loads,
        "ref_B": {"ptr_": b, "layout_": [K]},
        "params_C": stores,
        "ref_C": {"ptr_": None, "layout_": [N]},
        "params_D": stores,
        "ref_D": {"ptr_": d, "layout_": [N]},
        "output_op": {"alpha": 1.0, "beta": 0.0, **scalars},
        "gemm_k_size": K,
        **dict.fromkeys(["semaphore", "gather_A_indices", "gather_B_indices", "scatter_D_indices"]),
    }


def build(folder: Path, include: Path, device: rc.Device) -> Path:
    kind = "ptx" if device.info.emulated else "cubin"
    (folder / "gemm.cu").write_text(SOURCE, encoding="utf-8")
    command = ["nvcc", "-w", "-std=c++17", f"-I{include}", f"-{kind}", f"-arch={device.info.target}", "gemm.cu"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / f"gemm.{kind}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("include", type=Path)
    parser.add_argument("object", type=Path, nargs="?")
    options = parser.parse_args()
    device, include = rc.Device(), options.include.absolute()
    with tempfile.TemporaryDirectory() as name:
        header = Path(name, "gemm.h")
        header.write_text(HEADER, encoding="utf-8")
        module = device.load(options.object or build(Path(name), include, device))
        kernel = module.kernel(header=header, include_dirs=[include], strict=True)

    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, K)).astype("float16") for rows in (M, N))
    d, grid = device.empty((M, N), "float16"), (-(-M // TILE), -(-N // TILE), 1)
    launch, fields = kernel.launcher(grid, THREADS, SHARED), params(device.array(a), device.array(b), d, grid)
    print(rc.guard(launch, fields, outputs=[d]))
    launch(params=fields)
    rc.assert_close(d, rc.reference.gemm(a, b.T))
    print(f"{module.image.format} on {device.info.name}: all {d.size} outputs match the reference")


if __name__ == "__main__":
    main()

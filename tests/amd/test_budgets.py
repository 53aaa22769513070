"""What the shipped kernels may use, as their objects state it, and what their main loops may hold."""

import pytest

from tests.amd import figures, shipped
from tests.amd.rig import toolchain

# The most vector registers, accumulators included; the most bytes of LDS; the fewest waves a SIMD.
# Two tiled workgroups must share a CDNA compute unit, and 84 registers still give three waves on gfx908.
TILED = (192, 32 << 10, 2)
BUDGETS = dict.fromkeys(("igemm", "tables", "shift", "data", "weights"), TILED)
BUDGETS |= dict.fromkeys(("copy", "sum", "bias"), (84, 9 << 10, 3)) | {"direct": (84, 4 << 10, 3)}
# The large tiles fill a compute unit's LDS, and hide latency in their own pipeline.
BUDGETS |= {"256x256": (256, 64 << 10, 2), "256x128": (272, 48 << 10, 1)}
BUDGETS |= {"256x64": (192, 40 << 10, 1), "128x128": (192, 32 << 10, 2)}
# A turn of MIOpen's 256x128 kernel for 1x1 filters on gfx942, in the units of `figures.work_ratios`.
MIOPEN_INSTRUCTIONS, MIOPEN_KILOBYTES = 109, 6


@pytest.mark.parametrize("tile", ["256x128", "256x256"])
def test_the_large_tiles_do_little_more_for_a_product_than_miopens(tile):
    loop = figures.large_loop("gfx942", "fp16", tile)
    instructions, kilobytes = figures.work_ratios(loop)
    assert loop.total("v_mfma") == 32 and loop.total("global_load", "scratch", "v_accvgpr") == 0
    assert instructions <= 1.3 * MIOPEN_INSTRUCTIONS and 0 < kilobytes <= MIOPEN_KILOBYTES


@pytest.mark.parametrize("path", shipped.OBJECTS, ids=shipped.label)
def test_registers_lds_and_spills(path):
    registers, lds, waves = BUDGETS[path.stem.split("_")[-1 if path.stem.startswith("amd") else 1]]
    resources = figures.signature_of(path).resources
    assert (resources.spills, resources.stack) == (0, 0)
    assert 0 < resources.registers <= registers
    assert resources.shared <= lds
    assert figures.occupancy(path) >= waves


@pytest.mark.parametrize("target", figures.TARGETS)
def test_main_loops_and_their_figures_in_the_docs(target):
    cells = []
    for kernel, dtype, layout in figures.LOOPS:
        loop, name = figures.main_loop(target, kernel, dtype, layout), f"{kernel} {dtype} {layout}"
        cells.append(figures.cell(loop))
        assert (loop.total("v_mfma", "v_wmma") >= 8) == (target.startswith("gfx9") or dtype != "fp32"), name
        assert loop.total("v_rcp", "v_div") == 0, f"{name} divides"  # every integer division starts from a reciprocal
        wide = loop.total("global_load_dwordx4", "global_load_b128")
        narrow = loop.total("global_load") - wide
        assert wide > 0, name
        if (kernel, layout) == ("igemm", "nhwc"):
            assert narrow == 0, name
        if kernel == "shift":
            assert narrow <= 1 / 4, f"{name}: only the one wave that reads the shifts may load words"
    assert figures.documented(target) == cells, "run: python -m tests.amd.figures"


@pytest.mark.parametrize("target", toolchain.TARGETS)
def test_the_occupancy_formula_agrees_with_the_compiler(target, tmp_path):
    kernel = """
        #include "common.h"
        KERNEL __attribute__((amdgpu_flat_work_group_size(256, 256))) void k(int* out) {
          SHARED int lds[%d];
          asm volatile("" ::: "v%d");
          lds[thread_x()] = 1, barrier(), *out = lds[*out];
        }"""
    path = tmp_path / target / "k.hsaco"
    path.parent.mkdir()
    for words, last_register in (256, 100), (256, 170), (7000, 20):
        source = kernel % (words, last_register)
        path.write_bytes(toolchain.compile_hip(source, target))
        assert f"; Occupancy: {figures.occupancy(path)}\n" in toolchain.compile_to_assembly(source, target)

"""Rounding, subnormal numbers, modifiers and the rarer arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

from rawconv.cpu.amdgpu import mode as modes
from tests.cpu.amdgpu.assembling import USUAL_MODE, Registers


def result(instruction, *sources, dtype="f4", chip="gfx942", mode=USUAL_MODE, gives=None):
    """Sources are in v0, v2 and v4, and the result in v6."""
    registers = Registers(chip, mode=mode)
    registers.v[6:8] = 0
    for number, values in enumerate(sources):
        lanes = np.resize(np.asarray(values, dtype), registers.width).astype(dtype)
        words = lanes.view(f"u{lanes.itemsize}").astype("u8")
        registers.v[2 * number : 2 * number + 2] = words & 0xFFFF_FFFF, words >> 32
    low, high = registers.run(instruction).v[6:8].astype("u8")
    gives = np.dtype(gives or dtype)
    return (high << 32 | low).astype(f"u{gives.itemsize}").view(gives)[: np.size(sources[0])]


def neighbour(exact, dtype, direction):
    """`direction` is that of MODE: up, down, or toward zero."""
    nearest, up = np.dtype(dtype).type(float(exact)), direction == 1 or (direction == 3 and exact < 0)
    is_on_wrong_side = Fraction(float(nearest)) < exact if up else Fraction(float(nearest)) > exact
    return np.nextafter(nearest, nearest.dtype.type(math.inf if up else -math.inf)) if is_on_wrong_side else nearest


@pytest.mark.parametrize("direction", [1, 2, 3])
@pytest.mark.parametrize("width", [16, 32, 64])
def test_directed_rounding(width, direction):
    dtype, rng = f"f{width // 8}", np.random.default_rng(width)
    a, b, c = (rng.standard_normal((3, 64)) * 2.0 ** rng.integers(-6, 6, (3, 64))).astype(dtype)
    d, x, y, z = (f"v[{n}:{n + 1}]" if width == 64 else f"v{n}" for n in (6, 0, 2, 4))
    mode = USUAL_MODE | direction << (0 if width == 32 else 2)
    operations = {
        f"v_add_f{width} {d}, {x}, -{y}": lambda a, b, c: a - b,
        f"v_mul_f{width} {d}, {x}, {y}": lambda a, b, c: a * b,
        f"v_fma_f{width} {d}, {x}, {y}, {z}": lambda a, b, c: a * b + c,
    }
    for instruction, exact in operations.items():
        operands = zip(*(map(Fraction, each.tolist()) for each in (a, b, c)), strict=True)
        expected = [neighbour(exact(*each), dtype, direction) for each in operands]
        assert result(instruction, a, b, c, dtype=dtype, mode=mode).tolist() == expected, instruction


def test_a_fused_product_is_rounded_once():
    assert result("v_fma_f32 v6, v0, v2, v4", 1 + 2**-12, 1 + 2**-12, 2.0**-80) == np.float32(1 + 2**-11 + 2**-23)
    assert result("v_fma_f64 v[6:7], v[0:1], v[0:1], v[4:5]", 1 + 2**-40, 0, -1 - 2**-39, dtype="f8") == 2.0**-80


@pytest.mark.parametrize(("allowed", "expected"), [(0, (0, 0)), (1, (1, 0)), (2, (0, 1)), (3, (1, 1))])
def test_subnormal_inputs_and_outputs(allowed, expected):
    got = result("v_mul_f32 v6, v0, v2", [2.0**-130, 2.0**-100], [2.0**100, 2.0**-30], mode=allowed << 4)
    assert got.tolist() == [expected[0] * 2.0**-30, expected[1] * 2.0**-130]


def test_output_modifiers():
    assert result("v_add_f32 v6, v0, v2 mul:4", 1, 2, mode=0) == 12
    assert result("v_add_f32 v6, v0, v2 mul:4", 1, 2) == 3  # ignored in IEEE mode
    assert result("v_add_f32 v6, v0, v2 div:2", 1, 2, chip="gfx1201") == 1.5
    assert result("v_max_f32 v6, v0, v0 clamp", [-1, 0.5, 2, np.nan]).tolist() == [0, 0.5, 1, 0]
    assert result("v_sub_u32 v6, v0, v2 clamp", [1, 9], 5, dtype="u4").tolist() == [0, 4]
    assert result("v_mad_i32_i24 v6, v0, v0, v2 clamp", [0x7F_FFFF, 0xFF_FFFF], 1, dtype="i4").tolist() == [
        2**31 - 1,
        2,
    ]
    limited = USUAL_MODE | modes.FP16_OVERFLOW
    assert result("v_cvt_f16_f32 v6, v0", [1e6, np.inf], mode=limited, gives="f2").tolist() == [65504, np.inf]


def test_zeros_are_ordered_by_their_signs():
    assert np.signbit(result("v_min_f32 v6, v0, v2", [0.0, -0.0], [-0.0, 0.0])).all()
    assert not np.signbit(result("v_max_f32 v6, v0, v2", [0.0, -0.0], [-0.0, 0.0])).any()


def test_the_bits_of_two_over_pi():
    parts = [result(f"v_trig_preop_f64 v[6:7], v[0:1], {n}", 1.0, dtype="f8")[0] for n in range(2)]
    assert int(sum(map(Fraction, parts)) * 2**96) == 0xA2F9836E_4E441529_FC2757D1


def test_small_floats():
    pair = "v_cvt_pk_fp8_f32 v6, v0, v2 op_sel:[0,0,1]"
    assert result(pair, 1, -240, gives="u4") == 0xFF40_0000  # gfx942's have another bias, and no -0
    assert result(pair, 1, 1000, chip="gfx950", gives="u4") == 0x7F38_0000
    assert result(pair, 1, 1000, chip="gfx950", gives="u4", mode=modes.FP16_OVERFLOW) == 0x7E38_0000
    assert result("v_cvt_f32_fp8 v6, v0 byte_sel:1", 0x40_38_00, dtype="u4", chip="gfx1201", gives="f4") == 1
    assert result("v_cvt_f32_bf8 v6, v0 src0_sel:BYTE_2", 0x40_38_00, dtype="u4", gives="f4") == 1
    narrowing = "v_cvt_scalef32_pk_fp4_f32 v6, v0, v2, v4 op_sel:[0,0,1,0]"
    assert result(narrowing, 12, -100, 4, chip="gfx950", gives="u4") == 0xF500
    widening = "v_cvt_scalef32_pk_f16_fp4 v6, v0, 4.0 op_sel:[1,0,0]"
    assert result(widening, 0xF500, dtype="u4", chip="gfx950").view("f2").tolist() == [12, -24]


def test_registers_chosen_by_m0():
    registers = Registers("gfx1100")
    registers.v[:8], registers.s[:8] = np.arange(8)[:, None], np.arange(8)
    registers.run("s_mov_b32 m0, 3", "v_movrels_b32 v0, v2", "v_movreld_b32 v1, v7", "s_movrels_b32 s0, s4")
    assert (registers.v[0, 0], registers.v[4, 0], registers.s[0]) == (5, 7, 7)

"""Forms from after sm_90, which no recording holds, against the recorded instructions that PTX defines them by."""

import numpy as np
import pytest

KERNEL = """.version 8.8
.target sm_100
.address_size 64
.visible .entry both(.param .u64 rows) {{
  .reg .u32 thread; .reg .b64 at, a, b, c, d; .reg .f32 a<2>, b<2>, c<2>, d<2>;
  ld.param.u64 at, [rows]; mov.u32 thread, %tid.x; mad.wide.u32 at, thread, 40, at;
  ld.global.b64 a, [at]; ld.global.b64 b, [at+8]; ld.global.b64 c, [at+16];
  mov.b64 {{a0, a1}}, a; mov.b64 {{b0, b1}}, b; mov.b64 {{c0, c1}}, c;
  {later} st.global.b64 [at+24], d;
  {first} {second} st.global.v2.f32 [at+32], {{d0, d1}};
  ret;
}}"""
VALUES = np.array([0, -0.0, 1e-40, -1e-39, 1.2e-38, 1 / 3, -7.1, 16777215, 3e38, -np.inf, np.nan], "f")
COUNT = 512


def assert_alike(cpu, later, by_halves):
    rows = cpu.array(np.random.default_rng(0).choice(VALUES, (COUNT, 10)))
    text = KERNEL.format(later=later, first=by_halves.replace("#", "0"), second=by_halves.replace("#", "1"))
    cpu.load(text.encode()).kernel("both", "float* rows")[1, COUNT](rows)
    bits = rows.numpy().view("u4")
    np.testing.assert_array_equal(bits[:, 6:8], bits[:, 8:])


@pytest.mark.parametrize("opcode", ["add", "sub.rm", "mul.rz.ftz", "add.ftz", "fma.rn", "fma.rp.ftz"])
def test_arithmetic_on_pairs(cpu, opcode):
    operands = "dabc" if opcode.startswith("fma") else "dab"
    assert_alike(cpu, f"{opcode}.f32x2 {', '.join(operands)};", f"{opcode}.f32 {'#, '.join(operands)}#;")


@pytest.mark.parametrize("opcode", ["min.f32", "max.ftz.f32", "max.NaN.f32"])
def test_the_extreme_of_three(cpu, opcode):
    later = f"{opcode} d0, a0, b0, c0; {opcode} d1, a1, b1, c1; mov.b64 d, {{d0, d1}};"
    assert_alike(cpu, later, f"{opcode} d#, a#, b#; {opcode} d#, d#, c#;")

"""Divergence, against the same program run one thread at a time in Python."""

import random

import numpy as np
import pytest

HEADER = ".version 8.4\n.target sm_80\n.address_size 64\n"
VARIABLES = 6
FUEL = 24  # blocks that a thread may enter
GRID, BLOCK = 3, 40
WORD = 2**32


def random_program(seed):
    """Blocks of steps, each with jumps to anywhere, so loops have many entries and exits."""
    choose = random.Random(seed)
    count = choose.randint(3, 9)

    def step():
        kind = choose.choice(["add", "xor", "mov", "guarded", "fma", "fma", "fma", "fma", "swap"])
        return kind, *choose.choices(range(VARIABLES), k=4)

    return [
        (
            [step() for _ in range(choose.choice([0, 2, 5, 24]))],
            choose.choice(["bra", "brx"]),
            choose.randrange(VARIABLES),
            choose.choices(range(count), k=4),
        )
        for _ in range(count)
    ]


def as_ptx(program):
    steps = {
        "add": "mad.lo.u32 r{0}, r{1}, 3, r{2};",
        "xor": "xor.b32 r{0}, r{1}, r{2};",
        "mov": "mov.u32 r{0}, r{1};",
        "guarded": "setp.lt.u32 p, r{1}, r{2}; @!p add.u32 r{0}, r{3}, 1;",
        "fma": "fma.rn.f32 f{0}, f{1}, 0.5, f{2};",
        "swap": "mov.f32 f{0}, f{1};",
    }
    lines = [
        HEADER + ".entry wander(.param .u64 out) {",
        f".reg .b32 r<{VARIABLES}>, fuel, t; .reg .b32 f<{VARIABLES}>; .reg .pred p; .reg .u64 to;",
        f"mov.u32 r0, %tid.x; mov.u32 r1, %ctaid.x; mad.lo.u32 r2, r1, {BLOCK}, r0; mov.u32 fuel, {FUEL};",
        f"ld.param.u64 to, [out]; mad.wide.u32 to, r2, {8 * VARIABLES}, to;",
        *(f"mov.u32 r{v}, {v};" for v in range(3, VARIABLES)),
        *(f"cvt.rn.f32.u32 f{v}, r{v};" for v in range(VARIABLES)),
    ]
    for number, (body, jump, tested, targets) in enumerate(program):
        lines += [f"B{number}: sub.u32 fuel, fuel, 1; setp.eq.u32 p, fuel, 0; @p bra done;"]
        lines += [steps[kind].format(*variables) for kind, *variables in body]
        lines += [f"and.b32 t, r{tested}, 3;"]
        if jump == "bra":
            lines += [f"setp.eq.u32 p, t, 1; @p bra B{targets[0]};"]
        else:
            lines += [f"T{number}: .branchtargets {', '.join(f'B{t}' for t in targets)}; brx.idx t, T{number};"]
    lines += ["done:", *(f"st.global.v2.b32 [to+{8 * v}], {{r{v}, f{v}}};" for v in range(VARIABLES)), "exit; }"]
    return "\n".join(lines)


def run_one_thread(program, block, thread):
    r = [thread, block, block * BLOCK + thread, *range(3, VARIABLES)]
    f = [np.float32(value) for value in r]
    at = 0
    for _ in range(FUEL - 1):
        if at == len(program):
            break
        body, jump, tested, targets = program[at]
        for kind, d, a, b, c in body:
            if kind == "fma":
                f[d] = f[a] * np.float32(0.5) + f[b]  # halving is exact, so this rounds once
            elif kind == "swap":
                f[d] = f[a]
            else:
                guarded = r[d] if r[a] < r[b] else r[c] + 1
                r[d] = {"add": r[a] * 3 + r[b], "xor": r[a] ^ r[b], "mov": r[a], "guarded": guarded}[kind] % WORD
        at = targets[r[tested] & 3] if jump == "brx" else targets[0] if r[tested] & 3 == 1 else at + 1
    return [(integer, real.view("u4")) for integer, real in zip(r, f, strict=True)]


@pytest.mark.parametrize("seed", range(25))
def test_threads_that_wander_apart_keep_their_own_values(device, seed):
    program = random_program(seed)
    out = device.zeros((GRID, BLOCK, VARIABLES, 2), "u4")
    device.load(as_ptx(program).encode()).kernel("wander", "unsigned* out")[GRID, BLOCK](out)
    expected = [[run_one_thread(program, block, thread) for thread in range(BLOCK)] for block in range(GRID)]
    np.testing.assert_array_equal(out.numpy(), expected)


HAND_WRITTEN = """
.global .u16 table[2][3] = {{1, 0x2}, {010, 0b100, -5}};
.global .u64 second_row = generic(table) + 6;
.func (.reg .u32 result) twice(.reg .u32 value) {
    .reg .pred odd;
    and.b32 result, value, 1;
    setp.ne.u32 odd, result, 0;
    @odd ret;
    add.u32 result, value, value;
}
.entry unusual(.param .u64 .ptr .global .align 4 out) .maxntid 64, 1, 1 {
    .reg .v2 .u32 pair; .reg .u32 t; .reg .u64 to, row; .reg .pred p;
    mov.u32 t, %tid.x; /* a comment; { with
    a brace */ ld.param.u64 to, [out];
    mad.wide.u32 to, t, 8, to;
    call (t), twice, (t);
    mov.u32 pair.x, t;
    ld.global.u64 row, [second_row];
    ld.s16 pair.y, [row + 4];
    { .reg .u32 t; mov.u32 t, 3; again: add.u32 pair.y, pair.y, WARP_SZ;
      sub.u32 t, t, 1; setp.ne.u32 p, t, 0; @p bra again; }
    { .reg .u32 t; bra again; trap; again: ld.global.u16 t, [table+6]; add.u32 pair.y, pair.y, t; }
    st.global.v2.u32 [to], pair;
}
"""


def test_forms_that_only_people_write(device):
    out = device.zeros((4, 2), "u4")
    device.load((HEADER + HAND_WRITTEN).encode()).kernel("unusual", "unsigned* out")[1, 4](out)
    assert out.numpy().tolist() == [[0, 100], [1, 100], [4, 100], [1, 100]]  # an H100's

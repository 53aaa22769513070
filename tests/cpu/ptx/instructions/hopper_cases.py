"""The forms that came with sm_90 and that one warp can do."""

import itertools

from tests.cpu.ptx.instructions.cases import ROUNDINGS, Case, expand, forms, mma_case, patterns, register_list


def hopper_arithmetic():
    yield from forms("cvt.rn.satfinite.{relu -}.{e4m3x2 e5m2x2}.f32", "b16: f32 f32")
    yield from forms("cvt.rn.satfinite.{relu -}.{e4m3x2 e5m2x2}.f16x2", "b16: f16x2")
    for name, limit in itertools.product(("e4m3x2", "e5m2x2"), ("", ".relu")):
        opcode = f"cvt.rn{limit}.f16x2.{name}"
        every_byte = "mad.lo.u32 t0, row, 257, 128; cvt.u16.u32 y1, t0;"
        yield Case(opcode, f"{every_byte} {opcode} y0, y1;", ("b32", "b32"), ("b32", "b16"))
    yield from forms("cvt.{rn rz}.{relu -}.tf32.f32", "b32: f32")
    yield from forms("{add sub mul}.rn.{bf16 bf16x2}", "T: T T")
    yield from forms(f"cvt.{{{ROUNDINGS}}}.bf16.{{f16 f64 s32 u64}}", "R: T")
    yield from forms("cvt.rn.f16.bf16", "R: T")
    yield from forms("cvt.{rni rzi}.{s32 u16 bf16}.bf16", "R: T")
    yield from forms("setp.{lt neu}.bf16", "pred: T T")
    yield from forms("{add min max}.{u16x2 s16x2}", "b32: b32 b32")
    yield from forms("{min max}.relu.{s16x2 s32}", "b32: b32 b32")


def hopper_memory():
    updates = "add.v2.f32 add.v4.f32 {add min max}.noftz.{v2 v8}.{f16 bf16} {add max}.noftz.v4.{f16x2 bf16x2}"
    for update in itertools.chain(*map(expand, patterns(updates))):
        count, kind = int(update.split(".")[-2][1]), update.split(".")[-1]
        bits = 16 if kind in ("f16", "bf16") else 32
        old, new = ("{" + ", ".join(f"x{(n + first) % 2}" for n in range(count)) + "}" for first in (0, 1))
        found = register_list("y", 2, count)
        code = f"st.global.v2.b64 [global_], {{0, 0}}; red.global.{update} [global_], {old};"
        code += f"atom.global.{update} {found}, [global_], {new};"
        code += f"ld.volatile.global.v2.b{bits} {{y0, y1}}, [global_];"
        yield Case(f"atom.{update}", code, (kind, kind), (kind,) * (2 + count))
    for space, kind in itertools.product(("global", "shared"), ("bf16", "bf16x2")):
        bits = 16 if kind == "bf16" else 32
        code = f"st.{space}.b{bits} [{space}_], x0; atom.{space}.add.noftz.{kind} y1, [{space}_], x1;"
        yield Case(
            f"atom.{space}.{kind}", f"{code} ld.volatile.{space}.b{bits} y0, [{space}_];", (kind,) * 2, (kind,) * 2
        )
    for update in ("exch.b128 c, [global_], b", "cas.b128 c, [global_], b, c"):
        code = ".reg .b128 a, b, c; mov.b128 a, {x0, x1}; mov.b128 b, {x1, x0}; mov.b128 c, {x1, x1};"
        code += f"st.global.b128 [global_], a; atom.global.{update}; mov.b128 {{y0, y1}}, c;"
        yield Case(
            f"atom.{update[:9]}", code + "ld.volatile.global.v2.b64 {y2, y3}, [global_];", ("b64",) * 2, ("b64",) * 4
        )
    for count, transposed in itertools.product((1, 2, 4), ("", ".trans")):
        opcode = f"stmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16"
        code = "st.shared.v2.b64 [shared_], {0, 0}; bar.sync 0; xor.b64 w0, shared_, 0x50;"
        code += f"{opcode} [w0], {register_list('x', 0, count)}; bar.sync 0;"
        yield Case(
            opcode, code + "ld.shared.v4.b32 {y0, y1, y2, y3}, [shared_]; bar.sync 0;", ("real f32",) * 4, ("b32",) * 4
        )
    halves = "mov.u32 t0, %laneid; setp.lt.u32 q, t0, 12; selp.b32 t0, 0xfff, 0xfffff000, q;"
    yield Case("elect", "elect.sync y0|y1, -1;", ("b16",), ("b32", "pred"))
    yield Case("elect in two parts", f"{halves} elect.sync y0|y1, t0;", ("b16",), ("b32", "pred"))
    code = "mbarrier.init.shared.b64 [shared_], 2; mbarrier.arrive.expect_tx.shared.b64 w0, [shared_], 48;"
    code += "mbarrier.expect_tx.shared.b64 [shared_], 16; mbarrier.arrive.shared.b64 _, [shared_];"
    code += "mbarrier.complete_tx.shared.b64 [shared_], 48; mbarrier.test_wait.shared.b64 y0, [shared_], w0;"
    code += "mbarrier.complete_tx.shared.b64 [shared_], 16; mbarrier.try_wait.shared.b64 y1, [shared_], w0;"
    code += "mbarrier.try_wait.parity.shared.b64 y2, [shared_], 1, 10; mbarrier.arrive.shared.b64 _, [shared_], 2;"
    code += "mbarrier.try_wait.parity.shared.b64 y3, [shared_], 1; mbarrier.inval.shared.b64 [shared_];"
    yield Case("mbarrier transactions", code, ("b16",), ("pred",) * 4)


def hopper_tensor():
    for a, b in itertools.product(("e4m3", "e5m2"), repeat=2):
        yield mma_case("m16n8k32", f"f32.{a}.{b}.f32", (4, 4, 2), ("real f16", "real f32"))
    for depth, counts in ((4, (4, 2, 1)), (8, (4, 4, 2)), (16, (4, 8, 4))):
        yield mma_case(f"m16n8k{depth}", "f64.f64.f64.f64", counts, ("real f64",) * 2)


FAMILIES = {family.__name__: family for family in (hopper_arithmetic, hopper_memory, hopper_tensor)}

"""The forms of each instruction that are held to a GPU's results. A case reads x0, x1, ... and writes y0, y1, ..."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

INTEGERS = "u16 u32 u64 s16 s32 s64"
ROUNDINGS = "rn rz rm rp"


class Case(NamedTuple):
    name: str
    code: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    tolerance: tuple[float, float] | None = None  # relative and absolute; None is bit for bit


def expand(pattern):
    """`add.{rn rz}.{ftz -}.f32` is four opcodes; a dash leaves the word out."""
    parts = [part.strip("{}").split() for part in re.findall(r"\{[^}]*\}|[^.]+", pattern)]
    return [".".join(word for word in words if word != "-") for words in itertools.product(*parts)]


def patterns(text):
    """Apart at the spaces outside braces."""
    return re.findall(r"(?:\{[^}]*\}|[^\s{])+", text)


def forms(pattern, signature, *, tolerance=None, suffix=""):
    """`signature` is "outputs: inputs". T is the opcode's last type, R the one before, and W is T widened."""
    for opcode in expand(pattern):
        *_, before, last = opcode.split(".")
        wide = re.sub(r"\d+", lambda match: str(2 * int(match[0])), last)
        outputs, inputs = (
            tuple({"T": last, "R": before, "W": wide}.get(word, word) for word in side.split())
            for side in signature.split(":")
        )
        results = "|".join(f"y{place}" for place in range(len(outputs)))
        sources = ", ".join(f"x{place}" for place in range(len(inputs)))
        name = opcode + suffix + (" with two results" if len(outputs) > 1 else "")
        yield Case(name, f"{opcode} {results}, {sources}{suffix};", inputs, outputs, tolerance)


def integer():
    yield from forms(f"{{add sub div rem min max mul.lo mul.hi}}.{{{INTEGERS}}}", "T: T T")
    yield from forms("{add sub}.sat.s32", "T: T T")
    yield from forms("mul.wide.{u16 s16 u32 s32}", "W: T T")
    yield from forms("mad.wide.{u16 s16 u32 s32}", "W: T T W")
    yield from forms(f"{{mad.lo mad.hi sad}}.{{{INTEGERS}}}", "T: T T T")
    yield from forms("{mad mad24}.hi.sat.s32", "T: T T T")
    yield from forms("mul24.{lo hi}.{u32 s32}", "T: T T")
    yield from forms("mad24.{lo hi}.{u32 s32}", "T: T T T")
    yield from forms("{abs neg}.{s16 s32 s64}", "T: T")
    yield from forms("{dp4a dp2a.lo dp2a.hi}.{u32 s32}.{u32 s32}", "u32: u32 u32 u32")
    for name, parts in itertools.product(("vadd", "vsub", "vavrg", "vabsdiff", "vmin", "vmax"), "24"):
        yield from forms(f"{name}{parts}.{{u32.u32.u32.sat s32.s32.s32 s32.s32.u32.add}}", "b32: b32 b32 b32")
    for kind in ("u32", "s32", "u64"):
        for name in ("add", "sub"):
            code = f"{name}.cc.{kind} y0, x0, x1; {name}c.cc.{kind} y1, x1, x2; {name}c.{kind} y2, x2, 0;"
            yield Case(f"{name}c.{kind}", code, (kind,) * 3, (kind,) * 3)
        code = f"mad.lo.cc.{kind} y0, x0, x1, x2; madc.hi.cc.{kind} y1, x0, x1, x2; madc.lo.{kind} y2, x0, x0, 0;"
        yield Case(f"madc.{kind}", code, (kind,) * 3, (kind,) * 3)


def bits():
    yield from forms("{and or xor}.{pred b16 b32 b64}", "T: T T")
    yield from forms("{not mov}.{pred b16 b32 b64}", "T: T")
    yield from forms("cnot.{b16 b32 b64}", "T: T")
    for table in (0x00, 0x80, 0x96, 0xEA, 0x1B):
        yield from forms("lop3.b32", "T: T T T", suffix=f", {table:#x}")
    yield from forms("{shl shr}.{b16 b32 b64}", "T: T count")
    yield from forms(f"shr.{{{INTEGERS}}}", "T: T count")
    yield from forms("shf.{l r}.{clamp wrap}.b32", "T: T T count")
    yield from forms("{popc clz}.{b32 b64}", "u32: T")
    yield from forms("bfind.{shiftamt -}.{u32 u64 s32 s64}", "u32: T")
    yield from forms("brev.{b32 b64}", "T: T")
    yield from forms("bfe.{u32 u64 s32 s64}", "T: T count count")
    yield from forms("bfi.{b32 b64}", "T: T T count count")
    for kind in ("b32", "b64"):
        code = f"not.{kind} y0, x0; bfi.{kind} y0, y0, x0, x1, x2;"
        yield Case(f"bfi.{kind} with long fields", code, (kind, "count", "count"), (kind,))
    yield from forms("bmsk.{clamp wrap}.b32", "T: count count")
    yield from forms("szext.{clamp wrap}.{u32 s32}", "T: T count")
    yield from forms("prmt.b32.{- f4e b4e rc8 ecl ecr rc16}", "b32: b32 b32 b32")
    for selector in (0x5410, 0x7632, 0x8880, 0x0123, 0xF9C4, 0x3210, 0x7770, 0x3340):
        yield from forms("prmt.b32", "T: T T", suffix=f", {selector:#x}")
    code = "and.b32 t0, x1, 31; and.b32 t1, x2, 15; sub.s32 t1, t1, 7; fns.b32 y0, x0, t0, t1;"
    yield Case("fns.b32", code, ("b32", "count", "count"), ("b32",))
    yield Case("mov.b32 packs", "mov.b32 y0, {x0, x1};", ("b16", "b16"), ("b32",))
    yield Case("mov.b64 packs", "mov.b64 y0, {x0, x1};", ("b32", "b32"), ("b64",))
    yield Case("mov.b64 packs four", "mov.b64 y0, {x0, x1, x1, x0};", ("b16", "b16"), ("b64",))
    yield Case(
        "mov.b64 unpacks", "mov.b64 {y0, y1}, x0; mov.b64 {_, y2, y3, _}, x0;", ("b64",), ("b32", "b32", "b16", "b16")
    )


def single():
    yield from forms(f"{{add sub mul div}}.{{{ROUNDINGS}}}.{{ftz -}}.f32", "T: T T")
    yield from forms("{add sub mul}.{ftz -}.sat.f32", "T: T T")
    yield from forms(f"fma.{{{ROUNDINGS}}}.{{ftz -}}.f32", "T: T T T")
    yield from forms("{fma.rn.sat mad.rn}.f32", "T: T T T")
    yield from forms(f"{{rcp sqrt}}.{{{ROUNDINGS}}}.{{ftz -}}.f32", "T: T")
    yield from forms("{abs neg}.{ftz -}.f32", "T: T")
    yield from forms("{min max}.{ftz -}.{NaN -}.f32", "T: T T")
    yield from forms("copysign.f32", "T: T T")
    yield from forms("div.{approx full}.{ftz -}.f32", "T: T T", tolerance=(2**-22, 2**-148))
    yield from forms("{rcp sqrt rsqrt ex2}.approx.{ftz -}.f32", "T: T", tolerance=(2**-22, 2**-148))
    yield from forms("lg2.approx.{ftz -}.f32", "T: T", tolerance=(2**-22, 2**-22))
    yield from forms("tanh.approx.f32", "T: T", tolerance=(2**-11, 0))
    for opcode in expand("{sin cos}.approx.{ftz -}.f32"):  # their error is stated only for small arguments
        code = f"min.NaN.f32 t0, x0, 3.14; max.NaN.f32 t0, t0, -3.14; {opcode} y0, t0;"
        yield Case(opcode, code, ("f32",), ("f32",), (0, 2**-20))


def double():
    yield from forms(f"{{add sub mul div}}.{{{ROUNDINGS}}}.f64", "T: T T")
    yield from forms(f"fma.{{{ROUNDINGS}}}.f64", "T: T T T")
    yield from forms(f"{{rcp sqrt}}.{{{ROUNDINGS}}}.f64", "T: T")
    yield from forms("{abs neg}.f64", "T: T")
    yield from forms("{min max copysign}.f64", "T: T T")
    yield from forms("{rcp rsqrt}.approx.ftz.f64", "T: T", tolerance=(2**-19, 0))
    yield from forms("rsqrt.approx.f64", "T: T", tolerance=(2**-51, 0))
    code = "mul.rn.f64 y0, x0, x1; neg.f64 y0, y0; fma.rn.f64 y0, x0, x1, y0;"
    yield Case("fma.rn.f64 finds a product's error", code, ("real f64", "real f64"), ("f64",))


def half():
    yield from forms("{add sub mul}.{ftz -}.{sat -}.{f16 f16x2}", "T: T T")
    yield from forms("fma.rn.{- ftz sat relu ftz.relu}.{f16 f16x2}", "T: T T T")
    yield from forms("fma.rn.{relu -}.{bf16 bf16x2}", "T: T T T")
    yield from forms("{abs neg}.{f16 f16x2 ftz.f16 ftz.f16x2 bf16 bf16x2}", "T: T")
    yield from forms("{min max}.{NaN -}.{f16 f16x2 bf16 bf16x2}", "T: T T")
    yield from forms("{min max}.ftz.{f16 f16x2}", "T: T T")
    yield from forms("{ex2 tanh}.approx.{f16 f16x2}", "T: T", tolerance=(2**-9, 2**-24))


def compare():
    ordered, unordered = "eq ne lt le gt ge", "equ neu ltu leu gtu geu num nan"
    yield from forms(f"setp.{{{ordered}}}.{{{INTEGERS}}}", "pred: T T")
    yield from forms("setp.{lo ls hi hs}.u32", "pred: T T")
    yield from forms("setp.{eq ne}.{b16 b32 b64}", "pred: T T")
    yield from forms(f"setp.{{{ordered} {unordered}}}.{{f16 f32 f64 ftz.f32 ftz.f16}}", "pred: T T")
    yield from forms("setp.{lt neu}.{f16x2 f32}", "pred pred: T T")
    yield from forms("setp.lt.{and or xor}.{s32 f32 f16x2}", "pred pred: T T pred")
    yield Case("setp with a negated predicate", "setp.ge.and.u32 y0, x0, x1, !x2;", ("u32", "u32", "pred"), ("pred",))
    yield from forms("set.{lt ne}.{u32 s32 f32}.{s32 u64 f32 f64}", "R: T T")
    yield from forms("set.{le gtu}.{f16.f16 f16.f32 u16.f16 u32.f16 f16x2.f16x2 u32.f16x2}", "R: T T")
    yield from forms("set.gt.or.u32.f32", "R: T T pred")
    yield from forms("selp.{b16 s32 u64 f32 f64}", "T: T T pred")
    yield from forms("slct.{u32.s32 b64.f32 ftz.u16.f32}", "R: R R T")
    yield from forms("testp.{finite infinite number notanumber normal subnormal}.{f32 f64}", "pred: T")


def convert():
    integers = f"u8 s8 {INTEGERS}"
    yield from forms(f"cvt.{{{integers}}}.{{{integers}}}", "R: T")
    for result, source in itertools.product(integers.split(), repeat=2):
        narrower = int(result[1:]) < int(source[1:]) + (result[0] != source[0])
        if narrower or (source[0], result[0]) == ("s", "u"):
            yield from forms(f"cvt.sat.{result}.{source}", "R: T")
    yield from forms("cvt.{s8 u8 s16}.s32", "b64: T", suffix=" ")  # into a wider register
    yield from forms("cvt.s32.{s8 u8 s16}", "R: b64", suffix="  ")  # from one
    yield from forms(f"cvt.{{{ROUNDINGS}}}.{{f16 f32 f64}}.{{{integers}}}", "R: T")
    yield from forms(f"cvt.{{rni rzi rmi rpi}}.{{{integers}}}.{{f16 f32 f64}}", "R: T")
    yield from forms("cvt.{rni rzi rmi rpi}.{f16.f16 f32.f32 f64.f64 ftz.f32.f32 ftz.s32.f32 sat.s8.f32}", "R: T")
    yield from forms(f"cvt.{{{ROUNDINGS}}}.{{f16.f32 f16.f64 f32.f64 ftz.f32.f64 ftz.f16.f32 sat.f16.f32}}", "R: T")
    yield from forms("cvt.{f32.f16 f64.f16 f64.f32 ftz.f64.f32 f32.bf16 sat.f32.f32 ftz.f32.f32 sat.f64.f64}", "R: T")
    yield from forms("cvt.{rn rz}.{relu -}.{satfinite -}.bf16.f32", "R: T")
    yield from forms("cvt.{rn rz}.{relu satfinite}.f16.f32", "R: T")
    yield from forms("cvt.{rn rz}.{relu -}.{f16x2 bf16x2}.f32", "R: T T")
    yield from forms("cvt.rna.{satfinite -}.tf32.f32", "b32: T")
    yield from forms("cvt.pack.sat.{u16 s16}.s32", "b32: T T")
    yield from forms("cvt.pack.sat.{u8 s8 u4 s4 u2 s2}.s32.b32", "b32: s32 s32 b32")


def memory():
    """Each thread has 16 bytes at `global_`, `shared_` and `local_`, and `generic_` points to its shared ones."""
    for space, kind in itertools.product(
        ("global", "shared", "local", "generic"), ["s8", "u8", "s16", "u16", "s32", "u32"]
    ):
        prefix = "" if space == "generic" else f".{space}"
        code = f"st{prefix}.v2.b64 [{space}_], {{x0, x0}}; st{prefix}.{kind} [{space}_+4], 200;"
        code += f"ld{prefix}.{kind} y0, [{space}_+8]; ld{prefix}.v2.{kind} {{y1, y2}}, [{space}_];"
        yield Case(f"ld and st, {space} {kind}", code, ("b64",), ("b64", "b32", "b32"))
    code = "st.global.v2.b64 [global_], {x0, x0}; ldu.global.u32 y0, [table+4]; ld.const.s8 y1, [constants+2];"
    yield Case("ldu and ld.const", code, ("b64",), ("b32", "b32"))
    code = "isspacep.shared y0, generic_; isspacep.global y1, generic_; isspacep.global y2, global_;"
    code += "cvta.local.u64 w0, local_; isspacep.local y3, w0; cvta.to.local.u64 w0, w0; setp.eq.u64 y4, w0, local_;"
    yield Case("cvta and isspacep", code, ("b64",), ("pred",) * 5)
    code = "createpolicy.fractional.L2::evict_last.b64 w0, 1.0; prefetch.global.L2 [global_]; prefetchu.L1 [global_];"
    code += "st.global.L2::cache_hint.b64 [global_], x0, w0; membar.gl; fence.acq_rel.gpu; nanosleep.u32 1; pmevent 1;"
    code += "applypriority.global.L2::evict_normal [table], 128; ld.global.L1::evict_last.b64 y0, [global_];"
    yield Case("hints change nothing", code, ("b64",), ("b64",))
    for size, length in ((4, ""), (8, ", x1"), (16, ", t0")):
        code = "st.global.v2.b64 [global_], {x0, x0}; st.shared.v2.b64 [shared_], {-1, -1}; rem.u32 t0, x2, 17;"
        code += f"membar.gl; cp.async.ca.shared.global [shared_], [global_], {size}{length}; cp.async.commit_group;"
        code += "cp.async.wait_group 0; ld.shared.v2.b64 {y0, y1}, [shared_];"
        yield Case(f"cp.async of {size}", code, ("b64", "pred", "count"), ("b64", "b64"))
    code = "mbarrier.init.shared.b64 [shared_], 5; mbarrier.arrive.noComplete.shared.b64 w0, [shared_], 2;"
    code += "mbarrier.pending_count.b64 y0, w0; mbarrier.arrive_drop.shared.b64 w0, [shared_];"
    code += "mbarrier.arrive.b64 w0, [generic_]; mbarrier.test_wait.shared.b64 y1, [shared_], w0;"
    code += "mbarrier.arrive.shared.b64 _, [shared_]; mbarrier.test_wait.shared.b64 y2, [shared_], w0;"
    code += "mbarrier.test_wait.parity.shared.b64 y3, [shared_], 1; mbarrier.arrive.noComplete.b64 w0, [generic_], 1;"
    code += "mbarrier.pending_count.b64 y4, w0; mbarrier.inval.shared.b64 [shared_];"
    yield Case("mbarrier", code, ("b16",), ("b32", "pred", "pred", "pred", "b32"))
    updates = "{add min max}.{u32 s32 u64} {min max}.s64 {inc dec}.u32 {and or xor exch cas}.{b32 b64} cas.b16"
    updates += " add.{f32 f64} add.noftz.{f16 f16x2}"
    for pattern in patterns(updates):
        for space, update in itertools.product(("global", "shared"), expand(pattern)):
            kind = update.split(".")[-1]
            width = {"f16x2": "32"}.get(kind, kind[1:])
            inputs = (kind,) * (3 if update.startswith("cas") else 2)
            store, load = f"st.{space}.b{width} [{space}_], x0;", f"ld.volatile.{space}.b{width} y0, [{space}_];"
            sources = ", ".join(f"x{place}" for place in range(1, len(inputs)))
            code = f"{store} atom.{space}.{update} y1, [{space}_], {sources}; {load}"
            yield Case(f"atom.{space}.{update}", code, inputs, (kind, kind))
            if space == "global" and not update.startswith(("cas", "exch")):
                yield Case(f"red.{update}", f"{store} red.{space}.{update} [{space}_], x1; {load}", inputs, (kind,))


def _collective(name, code, inputs, outputs):
    return Case(name, code, tuple(inputs), tuple(outputs))


def warp():
    halves = "mov.u32 t0, %laneid; setp.lt.u32 q, t0, 12; selp.b32 t0, 0xfff, 0xfffff000, q;"
    for mode, control in itertools.product(("up", "down", "bfly", "idx"), ("0", "31", "0x181f", "0x1000", "0x0c07")):
        for distance in ("x1", "3"):
            code = f"shfl.sync.{mode}.b32 y0|y1, x0, {distance}, {control}, -1;"
            yield _collective(f"shfl.{mode} {distance} {control}", code, ("b32", "count"), ("b32", "pred"))
    for members, start in (("-1", ""), ("t0", halves)):
        for mode in ("all.pred", "any.pred", "uni.pred", "ballot.b32"):
            code = f"{start} setp.lt.u32 q, x0, 200; vote.sync.{mode} y0, !q, {members};"
            yield _collective(f"vote.{mode} {members}", code, ("b32", "count"), (mode.split(".")[1],))
        for kind in ("b32", "b64"):
            code = f"{start} match.any.sync.{kind} y0, x0, {members}; match.all.sync.{kind} y1|y2, x0, {members};"
            yield _collective(f"match.{kind} {members}", code, (kind, kind), ("b32", "b32", "pred"))
        for opcode in (*expand("redux.sync.{add min max}.{u32 s32}"), *expand("redux.sync.{and or xor}.b32")):
            yield _collective(f"{opcode} {members}", f"{start} {opcode} y0, x0, {members};", ("b32", "count"), ("b32",))
    yield _collective("activemask", "bar.warp.sync -1; activemask.b32 y0;", ("b32", "count"), ("b32",))
    for name in [
        "laneid",
        "lanemask_eq",
        "lanemask_lt",
        "lanemask_le",
        "lanemask_ge",
        "lanemask_gt",
        "ntid.x",
        "nctaid.x",
        "tid.y",
    ]:
        yield _collective(f"%{name}", f"mov.u32 y0, %{name};", ("b32", "count"), ("b32",))
    for opcode in expand("{bar barrier}.red.{popc.u32 and.pred or.pred}"):
        code = f"setp.lt.u32 q, x0, 200; {opcode} y0, 1, !q;"
        yield _collective(opcode, code, ("b32", "count"), (opcode.split(".")[-1],))


def register_list(prefix, start, count):
    return "{" + ", ".join(f"{prefix}{place}" for place in range(start, start + count)) + "}"


def mma_case(shape, types, counts, kinds, ending=""):
    (d, a, b), name = counts, f"mma.sync.aligned.{shape}.row.col.{types}{ending}"
    operands = (
        register_list("y", 0, d),
        register_list("x", 0, a),
        register_list("x", a, b),
        register_list("x", a + b, d),
    )
    code = f"{name} {', '.join(operands)};"
    result = {"f16": "f16x2", "satfinite": "s32"}.get(types.split(".")[0], types.split(".")[0])
    return _collective(f"{name} on {kinds[0]}", code, [kinds[0]] * (a + b) + [kinds[1]] * d, [result] * d)


def tensor():
    for count, transposed in itertools.product((1, 2, 4), ("", ".trans")):
        opcode = f"ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16"
        code = "st.shared.v4.b32 [shared_], {x0, x1, x2, x3}; bar.sync 0; xor.b64 w0, shared_, 0x50;"
        code += f"{opcode} {register_list('y', 0, count)}, [w0]; bar.sync 0;"
        yield _collective(opcode, code, ["real f32"] * 4, ["b32"] * count)
    yield _collective("movmatrix", "movmatrix.sync.aligned.m8n8.trans.b16 y0, x0;", ["real f32"] * 4, ["b32"])
    for style in ("whole", "real"):
        for element, shapes in (("f16", (8, 16)), ("bf16", (8, 16)), ("tf32", (4, 8))):
            kinds = (f"{style} {element.replace('tf', 'f')}", f"{style} f32")
            for depth, counts in zip(shapes, ((4, 2, 1), (4, 4, 2)), strict=True):
                yield mma_case(f"m16n8k{depth}", f"f32.{element}.{element}.f32", counts, kinds)
        yield mma_case("m16n8k16", "f16.f16.f16.f16", (2, 4, 2), [f"{style} f16"] * 2)
        yield mma_case("m8n8k4", "f64.f64.f64.f64", (2, 1, 1), [f"{style} f64"] * 2)
    sizes = (("m8n8", 1, (2, 1, 1)), ("m16n8", 1, (4, 2, 1)), ("m16n8", 2, (4, 4, 2)))
    for (size, factor, counts), (a, b) in itertools.product(sizes, (("s", "s"), ("u", "s"), ("u", "u"))):
        for width in (8, 4):
            yield mma_case(
                f"{size}k{128 * factor // width}", f"s32.{a}{width}.{b}{width}.s32", counts, ("whole f32", "b32")
            )
    yield mma_case("m16n8k32", "s32.s8.u8.s32", (4, 4, 2), ("b32", "b32"))
    yield mma_case("m16n8k32", "satfinite.s32.s8.s8.s32", (4, 4, 2), ("b32", "b32"))
    for logic in ("and", "xor"):
        yield mma_case("m16n8k256", "s32.b1.b1.s32", (4, 4, 2), ("b32", "b32"), ending=f".{logic}.popc")


FAMILIES: dict[str, Callable[[], Iterator[Case]]] = {
    family.__name__: family for family in (integer, bits, single, double, half, compare, convert, memory, warp, tensor)
}

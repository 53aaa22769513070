"""What the CPU device refuses to load, and that damaged PTX gets a clear error."""

import contextlib
import random
import re
from pathlib import Path

import pytest

import rawconv as rc
from rawconv.cpu.machine.heap import Heap
from rawconv.cpu.ptx.linker import LinkedKernel, Module

ROOT = Path(__file__).parents[3]


def kernel_with(line):
    return f""".version 8.4
.target sm_80
.address_size 64
.extern .func elsewhere();
.visible .entry only() {{
    .reg .b32 %r<4>; /* two
    lines */ .reg .b64 %rd<2>;
    {line}
    ret;
}}""".encode()


@pytest.mark.parametrize(
    "line",
    [
        "tcgen05.fence::before_thread_sync;",
        "tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [%rd0, {%r0}];",
        "add.unheard_of.s32 %r0, %r1, %r2;",
        "cvt.rn.satfinite.e2m1x2.f32 %r0, %r1, %r2;",
    ],
)
def test_a_missing_instruction_refuses_its_kernel_by_name_and_line(cpu, line):
    module = cpu.load(kernel_with(line) + b".visible .entry other() { ret; }")
    module.kernel("other")[1, 1]()
    opcode = re.match(r"[\w.:]+", line)[0]
    with pytest.raises(rc.LoadError, match=f"{re.escape(opcode)} at PTX line 8: the CPU device lacks"):
        module.kernel("only")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("mov.u32 %r0, %pm0;", "%pm0 is not declared"),
        (".local .texref picture;", "the declaration .* is not supported"),
        ("mov.u32 %r4, 0;", "does not go to a declared register"),
        ("add.u32 %r0, %r1;", "it has 2 operands, not 3"),
        ("shfl.sync.up.b32 %r0, %r1, 1, 0, %lanes;", "%lanes is not declared"),
        ("bra nowhere;", "its target is not a label"),
        ("call elsewhere;", "the function elsewhere is not defined"),
    ],
)
def test_a_bad_operand_is_refused(cpu, line, cause):
    with pytest.raises(rc.LoadError, match=f"PTX line 8: .*{cause}"):
        cpu.load(kernel_with(line)).kernel("only")


@pytest.mark.parametrize("target", ["sm_90", "sm_90a", "sm_100f", "sm_120"])
def test_ptx_for_a_later_target_runs(cpu, target):
    with pytest.raises(rc.KernelError, match="trap"):
        cpu.load(kernel_with("trap;").replace(b"sm_80", target.encode())).kernel("only")[1, 1]()


def test_a_texture_in_the_module_spoils_no_other_kernel(cpu):
    cpu.load(kernel_with("").replace(b".extern", b".global .texref picture; .extern")).kernel("only")[1, 1]()


def test_vector_registers_may_be_parameters_and_come_in_ranges(cpu):
    text = b""".version 7.0 .target sm_80 .address_size 64
    .func (.reg .v2 .u32 both) turn(.reg .v2 .u32 pair) { mov.u32 both.x, pair.y; mov.u32 both.y, pair.x; ret; }
    .visible .entry only(.param .u64 out) {
        .reg .b64 to; .reg .v2 .u32 %v<3>;
        mov.u32 %v1.x, 3; mov.u32 %v1.g, 4; call (%v2), turn, (%v1);
        ld.param.u64 to, [out]; st.global.v2.u32 [to], %v2;
    }"""
    out = cpu.zeros(2, "u4")
    cpu.load(text).kernel("only")[1, 1](out)
    assert out.numpy().tolist() == [4, 3]


def test_parameters_past_cudas_limit_are_refused(cpu):
    cpu.load(kernel_with("").replace(b"only()", b"only(.param .b8 all[32764])")).kernel("only")
    with pytest.raises(rc.LoadError, match="32765 bytes of parameters; the limit is 32764"):
        cpu.load(kernel_with("").replace(b"only()", b"only(.param .b8 all[32765])")).kernel("only")


def test_waiting_for_an_earlier_launch_is_accepted(cpu):
    module = cpu.load(kernel_with("griddepcontrol.wait; griddepcontrol.launch_dependents; brkpt;"))
    with pytest.raises(rc.KernelError, match="stopped itself with brkpt"):
        module.kernel("only").launcher(1, 1, overlap=True)()


def test_a_cubin_is_refused(cpu):
    cubin = rc.compile('extern "C" __global__ void only() {}', target="sm_80", output="cubin")
    with pytest.raises(rc.LoadError, match="PTX"):
        cpu.load(cubin)


def test_every_shipped_kernel_for_sm_80_loads(cpu):
    shipped = [path for path in sorted((ROOT / "ptx").rglob("*.ptx")) if ".target sm_80" in path.read_text()]
    assert shipped
    for path in shipped:
        assert cpu.load(path).kernel().signature.params


def test_damaged_ptx_loads_or_raises_a_load_error():
    text = (Path(__file__).parent / "kernels" / "triton" / "attention.ptx").read_text()
    tokens, choose, heap = re.findall(r"[\w%$]+\s*|\W\s*", text), random.Random(0), Heap()
    refused = 0
    for _ in range(150):
        damaged = tokens.copy()
        damaged[choose.randrange(len(tokens))] = choose.choice(["", choose.choice(tokens)])
        refused += 1
        with contextlib.suppress(rc.LoadError):
            LinkedKernel(Module(heap, "".join(damaged)), "attention")
            refused -= 1
    assert refused > 50


def test_a_whole_module_may_stand_on_one_line(cpu):
    text = b".version 8.4 .target sm_80, debug .address_size 64 .visible .entry only() { trap; }"
    with pytest.raises(rc.KernelError, match="trap"):
        cpu.load(text).kernel("only")[1, 1]()

"""What only assembly programmers write, and what the device says of their mistakes."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import rawconv as rc
from rawconv.cli.main import main
from tests.amd.rig import toolchain
from tests.cpu.amdgpu.assembling import kernel_image

X = np.arange(1000, 1256, dtype="u4")
STORE = "\nglobal_store_dword v1, v2, s[10:11]"
LOAD = "global_load_dword v2, v1, s[8:9]\n"


def buffer(records, stride=0, flags=0x20000):
    return f"s_mov_b32 s4, s8\ns_or_b32 s5, s9, {stride << 16}\ns_mov_b32 s6, {records}\ns_mov_b32 s7, {flags}\n"


def run(body, threads=64, blocks=1, chip="gfx942", **options):
    device = toolchain.emulated_device(chip.partition(":")[0])
    x, y = device.array(X), device.zeros(256, "u4")
    device.load(kernel_image(body, chip, **options)).kernel()[blocks, threads](x, y)
    return y.numpy().tolist()


def test_labels_calls_and_register_indexing():
    body = """
        s_branch start
        double: v_add_u32 v2, v2, v2
        s_setpc_b64 s[12:13]
        start: v_mov_b32 v5, 21
        s_set_gpr_idx_on 2, gpr_idx(SRC0)
        v_mov_b32 v2, v3
        s_set_gpr_idx_off
        s_call_b64 s[12:13], double
        s_setvskip 1, 0
        v_mov_b32 v2, 0
        s_setvskip 0, 0"""
    assert run(body + STORE)[0] == 42


def test_the_descriptors_modes_and_changing_them():
    add = "v_mov_b32 v2, 1.0\nv_add_f32 v2, 0x33C00000, v2" + STORE
    assert (run(add)[0], run(add, float_round_mode_32=3)[0]) == (0x3F80_0001, 0x3F80_0000)
    assert run("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3\n" + add)[0] == 0x3F80_0000
    tiny = "v_mov_b32 v2, 1\nv_add_f32 v2, v2, v2" + STORE
    assert (run(tiny, float_denorm_mode_32=0)[0], run(tiny, float_denorm_mode_32=3)[0]) == (0, 2)
    assert run("s_getreg_b32 s4, hwreg(HW_REG_MODE, 2, 2)\nv_mov_b32 v2, s4" + STORE, float_round_mode_16_64=2)[0] == 2


def test_preloaded_arguments():
    prologue = "s_endpgm\n.p2align 8\ns_mov_b64 s[10:11], s[2:3]\nv_lshlrev_b32 v1, 2, v0"
    preload = {"user_sgpr_kernarg_preload_length": 2, "user_sgpr_kernarg_preload_offset": 2}
    assert run("v_mov_b32 v2, 7" + STORE, prologue=prologue, **preload)[0] == 7


def test_a_buffers_range():
    wait = "\ns_waitcnt vmcnt(0)"
    raw = buffer(24) + "buffer_load_dwordx2 v[2:3], v1, s[4:7], 8 offen" + wait
    assert run(raw + STORE)[:5] == [1002, 1003, 1004, 1005, 0]
    assert run(raw + "\nv_mov_b32 v2, v3" + STORE)[:4] == [1003, 1004, 1005, 0]
    assert run(buffer(2, stride=12) + "buffer_load_dword v2, v0, s[4:7], 0 idxen offset:4" + wait + STORE)[:3] == [
        1001,
        1004,
        0,
    ]
    assert run(buffer(0, stride=8, flags=1 << 23) + "buffer_load_dword v2, off, s[4:7], 0" + wait + STORE)[:2] == [
        1000,
        1002,
    ]


def test_a_buffer_with_no_format_is_all_out_of_range():
    both = "buffer_load_dword v2, v1, s[4:7], 0 offen\ns_waitcnt vmcnt(0)\nbuffer_store_dword v1, v1, s[4:7], 0 offen"
    assert not any(run(buffer(-1, flags=0) + "s_mov_b64 s[4:5], 0\n" + both + STORE))


@pytest.mark.parametrize(("chip", "other_half"), [("gfx942", 0), ("gfx942:sramecc-", 7)])
@pytest.mark.parametrize(
    "load", ["global_load_short_d16_hi v2, v1, s[8:9]", "ds_write_b32 v1, v3\nds_read_u16_d16_hi v2, v1"]
)
def test_under_ecc_a_load_of_half_a_register_clears_the_other(load, chip, other_half):
    body = f"v_mov_b32 v2, 7\nv_mov_b32 v3, 1000\n{load}\ns_waitcnt 0" + STORE
    assert run(body, chip=chip)[0] == 1000 << 16 | other_half


def test_waves_may_count_each_other_in_the_lds_and_spin_on_the_count():
    body = """
        v_mov_b32 v3, 0
        ds_write_b32 v3, v3 offset:64
        s_waitcnt lgkmcnt(0)
        s_barrier
        s_mov_b32 m0, 0x20040
        s_movk_i32 s4, 192
        ds_append v2 offset:64
        spin: v_cmp_eq_u32_e64 vcc, src_lds_direct, s4
        s_cbranch_vccz spin
        s_waitcnt lgkmcnt(0)
        v_add_u32 v2, src_lds_direct, v2"""
    assert sorted(run(body + STORE, 192, chip="gfx908")[:192]) == [192] * 64 + [256] * 64 + [320] * 64


def test_unaligned_and_scalar_memory():
    assert (
        run("global_load_dword v2, v1, s[8:9] offset:1\ns_waitcnt vmcnt(0)" + STORE)[:64]
        == X.view("u1")[1:257].view("u4").tolist()
    )
    count = "s_mov_b32 s4, 3\ns_atomic_add s4, s[10:11], 4\ns_store_dword s4, s[10:11], 0"
    assert run(count, threads=128, blocks=2)[:2] == [3, 12]


@pytest.mark.parametrize("load", ["buffer_load_dword v1, s[4:7], 0 offen lds", "global_load_lds_dword v1, s[8:9]"])
def test_a_load_to_lds_must_be_waited_for(load):
    body = buffer(1024) + f"s_mov_b32 m0, 64\n{load}\nglobal_load_dword v3, v1, s[8:9]\ns_waitcnt vmcnt(%d)\n"
    body += "ds_read_b32 v2, v1 offset:64\ns_waitcnt lgkmcnt(0)" + STORE
    assert run(body % 1)[:64] == X[:64].tolist()
    with pytest.raises(rc.KernelError, match="a load to LDS may still be writing"):
        run(body % 2)


def test_what_lies_past_the_lds_is_reported_and_may_be_waived():
    body = "v_mov_b32 v2, 7\nds_write_b32 v1, v2 offset:4088\nds_read_b32 v2, v1 offset:4088\ns_waitcnt lgkmcnt(0)"
    with pytest.raises(rc.KernelError, match="write of 4 bytes at shared address 4096; the block has 4096 bytes"):
        run(body + STORE)
    with rc.sanitize(waive="shared-overrun"):
        assert run(body + STORE)[:3] == [7, 7, 0]
    assert not any(run("v_mov_b32 v3, 0xF00000\n" + body.replace("v1", "v3") + STORE))


@pytest.mark.parametrize("load", ["ds_read_b32 v2, v1", "scratch_load_dword v2, off, off"])
def test_unwritten_memory_is_a_finding_only_if_a_result_depends_on_it(load):
    scratch = {"enable_private_segment": 1, "private_segment_fixed_size": 16}
    with rc.sanitize():
        run(f"{load}\ns_waitcnt 0\nv_mov_b32 v2, 1" + STORE, **scratch)
    with rc.sanitize(check=False) as findings:
        run(f"{load}\ns_waitcnt 0" + STORE, **scratch)
    assert [finding.kind for finding in findings] == ["uninitialised"]


def test_a_transposing_read():
    body = (
        "v_lshlrev_b32 v3, 3, v0\nglobal_load_dwordx2 v[4:5], v3, s[8:9]\ns_waitcnt vmcnt(0)\nds_write_b64 v3, v[4:5]\n"
    )
    body += "ds_read_b64_tr_b16 v[4:5], v3\ns_waitcnt lgkmcnt(0)\nglobal_store_dwordx2 v3, v[4:5], s[10:11]"
    expected = X[:128].view("u2").reshape(4, 4, 16).swapaxes(1, 2).copy().reshape(-1).view("u4")
    assert run(body, chip="gfx950")[:128] == expected.tolist()


def test_waves_may_store_one_value_and_may_wait_for_each_other():
    run("v_mov_b32 v2, 7\nv_mov_b32 v3, 0\nds_write_b32 v3, v2\ns_waitcnt lgkmcnt(0)\ns_barrier", threads=128)
    body = """
        v_mov_b32 v3, 0
        s_cmp_eq_u32 s2, 1
        s_cbranch_scc1 signal
        spin: global_load_dword v2, v3, s[10:11] sc1
        s_waitcnt vmcnt(0)
        v_cmp_eq_u32 vcc, 0, v2
        s_cbranch_vccnz spin
        global_store_dword v3, v2, s[10:11] offset:4
        s_endpgm
        signal: s_barrier
        v_mov_b32 v2, 5
        global_store_dword v3, v2, s[10:11] sc1"""
    assert run(body, threads=128, blocks=2)[:2] == [5, 5]


@pytest.mark.parametrize(
    ("body", "register", "wait"),
    [
        (LOAD + "v_add_u32 v2, 1, v2", "v2", "vmcnt(0)"),
        (LOAD + "v_mov_b32 v2, 1", "v2", "vmcnt(0)"),
        (LOAD + "global_load_dword v3, v1, s[8:9]\ns_waitcnt vmcnt(2)" + STORE, "v2", "vmcnt(1)"),
        ("ds_swizzle_b32 a3, v1\ns_waitcnt vmcnt(0)\nv_accvgpr_read_b32 v2, a3", "a3", "lgkmcnt(0)"),
        (
            "s_load_dword s4, s[8:9], 0\ns_load_dword s5, s[8:9], 4\ns_waitcnt lgkmcnt(1)\ns_mov_b32 s6, s4",
            "s4",
            "lgkmcnt(0)",
        ),
        (
            "s_mov_b32 s4, 0\nagain: v_mov_b32 v3, v2\n" + LOAD + "s_xor_b32 s4, s4, 1\ns_cbranch_scc1 again",
            "v2",
            "vmcnt(0)",
        ),
    ],
)
def test_a_missing_wait_is_named_at_run_time_and_by_inspect(body, register, wait, tmp_path, monkeypatch):
    with pytest.raises(rc.KernelError) as caught:
        run(body, next_free_vgpr=24)
    assert f"{register} is used while a load" in str(caught.value) and f"Put s_waitcnt {wait} " in str(caught.value)
    (path := tmp_path / "k.hsaco").write_bytes(kernel_image(body))
    shown = CliRunner().invoke(main, ["inspect", str(path)])
    assert shown.exit_code == 0 and f"warning: k (gfx942) may use {register} before s_waitcnt {wait}" in shown.stderr
    monkeypatch.setenv("RAWCONV_CPU_WAITS", "0")
    run(body, next_free_vgpr=24)


def test_a_wait_that_only_the_path_taken_has_is_enough_to_run():
    body = LOAD + "s_cmp_eq_u32 0, 0\ns_cbranch_scc0 skip\ns_waitcnt vmcnt(0)\nskip:" + STORE
    assert run(body)[:64] == X[:64].tolist()


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (
            "v_cubeid_f32 v2, v1, v1, v1\nbuffer_load_format_x v2, off, s[4:7], 0",
            rc.LoadError,
            r"v_cubeid.*\n.*format_x",
        ),
        ("s_getreg_b32 s4, hwreg(HW_REG_GPR_ALLOC)", rc.LoadError, "s_getreg_b32.*hardware register 5"),
        (".long 0xffffffff", rc.LoadError, "0xffffffff starts no compute instruction of gfx942"),
        ("s_branch 0x7000", rc.LoadError, "a branch leads outside the object"),
        ("s_setpc_b64 s[8:9]", rc.KernelError, "leads outside the object"),
        ("v_mov_b32 v40, 0", rc.KernelError, "it uses v40, but its descriptor asks for 16"),
        ("s_sendmsg sendmsg(MSG_INTERRUPT)", rc.KernelError, "a message to the host"),
        ("s_trap 2", rc.KernelError, r"(?s)trapped.*k\+0x10"),
        ("forever: s_barrier\ns_branch forever", rc.KernelError, "never ends"),
    ],
)
def test_what_cannot_run_is_named(body, error, message):
    with pytest.raises(error, match=message):
        run(body)


def test_only_the_chosen_blocks_run():
    with rc.only_blocks([1, -1]):
        assert np.flatnonzero(run("v_lshlrev_b32 v1, 2, s2\nv_mov_b32 v2, 1" + STORE, 1, 200)).tolist() == [1, 199]


def test_run_and_replay_choose_the_chip_and_other_devices_point_to_it(tmp_path):
    path, capture = tmp_path / "k.hsaco", tmp_path / "k.rcap"
    path.write_bytes(kernel_image(LOAD + "s_waitcnt vmcnt(0)" + STORE, "gfx90a"))
    with pytest.raises(rc.LoadError, match=r'rc.Device\("cpu:gfx90a"\)'):
        rc.Device("cpu").load(path)
    np.save(tmp_path / "x.npy", X[:64])
    arguments = [str(path), "k", "--grid", "1", "--block", "64", str(tmp_path / "x.npy"), "zeros:uint32:64"]
    commands = (
        ["run", *arguments, "--expect", f"y={tmp_path / 'x.npy'}", "--capture", str(capture)],
        ["replay", str(capture)],
    )
    for command in commands:
        done = CliRunner().invoke(main, [*command, "--json"], env={"RAWCONV_DEVICE": "cpu"})
        assert done.exit_code == 0, done.output
        assert json.loads(done.stdout)["passed"] and "gfx90a" in done.stdout

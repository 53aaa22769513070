"""What the interpreter must catch, and what it must let pass."""

import numpy as np
import pytest

import rawconv as rc
from tests.amd.isa.decode import decode
from tests.amd.isa.errors import UnknownInstruction
from tests.amd.rig import toolchain
from tests.amd.rig.backend import emulated_device


@pytest.fixture(scope="module", params=["gfx908", "gfx942", "gfx1100"])
def module(request):
    # The compiler would otherwise combine the lanes' atomics with DPP, which no shipped kernel uses.
    plain_atomics = ("-mllvm", "-amdgpu-atomic-optimizer-strategy=None")
    return emulated_device(request.param).load(
        toolchain.compile_hip('#include "checks.hip"', request.param, *plain_atomics)
    )


def access(module, name, index):
    source, out = module.device.array(np.arange(100, dtype="i4")), module.device.zeros(64, "i4")
    module.kernel(name)[1, 64](source, out, np.int64(index))
    return out.numpy()


@pytest.mark.parametrize("name", ["read_at", "read_uniform"])
def test_a_read_is_held_to_its_allocation(module, name):
    assert access(module, name, 99)[3] == 99
    for index in 100, -1, 1 << 40:
        with pytest.raises(rc.KernelError, match=f"{name}: out of bounds: reads .*load"):
            access(module, name, index)


def test_a_write_is_held_to_its_allocation(module):
    assert access(module, "write_at", 0).all()
    with pytest.raises(rc.KernelError, match=r"writes 4 bytes .* offset 256 of the nearest allocation, of 256 bytes"):
        access(module, "write_at", 1)


def test_a_freed_allocation_is_out_of_bounds(module):
    out = module.device.zeros(64, "i4")
    address = out.address
    out.free()
    with pytest.raises(rc.KernelError, match="out of bounds"):
        module.kernel("write_at")[1, 64](None, rc.ptr(address), np.int64(0))


def rotate(module, distance, barriers):
    values = module.device.array(np.arange(512, dtype="i4"))
    module.kernel("rotate")[2, 256](values, np.uint32(distance), np.uint32(barriers))
    return values.numpy().tolist()


@pytest.mark.parametrize(("distance", "barriers"), [(64, 0b11), (1, 0b00)], ids=["with barriers", "within a wave"])
def test_an_ordered_exchange_passes(module, distance, barriers):
    assert rotate(module, distance, barriers) == list(range(1, 513))


@pytest.mark.parametrize("barriers", [0b10, 0b01], ids=["read after write", "write after read"])
def test_an_exchange_between_waves_without_a_barrier_races(module, barriers):
    with pytest.raises(rc.KernelError, match=r"LDS race: `ds_(read|load)_b32"):
        rotate(module, 64, barriers)


def test_waves_may_write_to_one_word_but_not_to_one_byte(module):
    out, launch = module.device.zeros(256, "u1"), module.kernel("write_bytes")[1, 256]
    launch(out, np.uint32(0xFF))
    assert np.array_equal(out.numpy(), np.arange(256).reshape(4, 64).T.ravel())
    with pytest.raises(rc.KernelError, match=r"LDS race: `ds_(write|store)_b8"):
        launch(out, np.uint32(0xFC))


def test_lds_has_bounds(module):
    with pytest.raises(rc.KernelError, match=r"out of bounds: 4 bytes at \d+ of the 1024 bytes of LDS"):
        rotate(module, 256, 0b11)


def test_an_endless_loop_is_stopped(module, monkeypatch):
    monkeypatch.setattr(module.device.backend.machine, "instruction_limit", 1000)
    with pytest.raises(rc.KernelError, match="still running"):
        module.kernel("spin")[1, 1](module.device.zeros(1, "i4"))


def test_divergent_lanes_and_waves(module):
    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    steps = module.device.zeros(300, "u4")
    module.kernel("collatz")[2, 256](steps, np.uint32(300))
    blocks = np.split(np.array([collatz(n) for n in range(1, 301)]), [256])
    assert np.array_equal(steps.numpy(), np.concatenate([1000 * block.max() + block for block in blocks]))


def test_three_dimensional_grids_of_partly_filled_waves(module):
    out = module.device.zeros(2 * 3 * 40 * 7 * 5 * 3, "u4")
    module.kernel("coordinates")[(2, 3, 40), (7, 5, 3)](out)
    assert np.array_equal(out.numpy(), np.arange(out.size))


@pytest.mark.parametrize(
    "text",
    [
        "v_cubeid_f32 v0, v1, v2, v3",
        "v_add_f32_dpp v0, v1, v2 row_shr:1 row_mask:0xf bank_mask:0xf",
        "v_mul_f32_e64 v0, v1, v2 mul:2",
        "v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3] blgp:1",
        "v_mfma_f32_16x16x4f16 a[0:15], v[0:1], v[2:3], a[0:15]",
        "s_mov_b32 s0, ttmp9",
        "global_load_lds_dword v[0:1], off",
    ],
)
def test_an_unknown_name_operand_or_modifier_raises(text):
    with pytest.raises(UnknownInstruction, match="unknown instruction"):
        decode(text, rdna=False)

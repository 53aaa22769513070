"""What the emulator must catch, and what it must let pass."""

import numpy as np
import pytest

import rawconv as rc
from tests.amd.rig import toolchain
from tests.amd.rig.toolchain import emulated_device


@pytest.fixture(scope="module", params=["gfx908", "gfx942", "gfx1100", "gfx1201"])
def module(request):
    return emulated_device(request.param).load(toolchain.compile_hip('#include "checks.hip"', request.param))


def access(module, name, index):
    source, out = module.device.array(np.arange(100, dtype="i4")), module.device.zeros(64, "i4")
    module.kernel(name)[1, 64](source, out, np.int64(index))
    return out.numpy()


@pytest.mark.parametrize("name", ["read_at", "read_uniform"])
def test_a_read_is_held_to_its_allocation(module, name):
    assert access(module, name, 99)[3] == 99
    for index in 100, -1, 1 << 40:
        with pytest.raises(rc.KernelError, match=f"(?s){name}: out-of-bounds read.*load"):
            access(module, name, index)


def test_a_write_is_held_to_its_allocation(module):
    assert access(module, "write_at", 0).all()
    with pytest.raises(rc.KernelError, match=r"0 bytes past the end of the 256-byte buffer of argument 2"):
        access(module, "write_at", 1)


def test_a_freed_allocation_is_out_of_bounds(module):
    out = module.device.zeros(64, "i4")
    address = out.address
    out.free()
    with pytest.raises(rc.KernelError, match="freed memory"):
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
    with pytest.raises(rc.KernelError, match=r"(?s)race in shared memory.*ds_(read|load)_b32"):
        rotate(module, 64, barriers)


def test_waves_may_write_to_one_word_but_not_to_one_byte(module):
    out, launch = module.device.zeros(256, "u1"), module.kernel("write_bytes")[1, 256]
    launch(out, np.uint32(0xFF))
    assert np.array_equal(out.numpy(), np.arange(256).reshape(4, 64).T.ravel())
    with pytest.raises(rc.KernelError, match=r"(?s)race in shared memory.*ds_(write|store)_b8"):
        launch(out, np.uint32(0xFC))


def test_lds_has_bounds(module):
    with pytest.raises(rc.KernelError, match=r"read of 4 bytes at shared address \d+; the block has 1024 bytes"):
        rotate(module, 256, 0b11)


def test_an_endless_loop_is_stopped(module):
    with pytest.raises(rc.KernelError, match="never ends"):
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


def test_a_loop_of_compare_and_swap_is_no_race(module):
    out = module.device.zeros(4, "u4")
    with rc.sanitize():
        module.kernel("nand_everywhere")[3, 67](out)
    assert (out.numpy() == 0xFFFF_FFFF).all()


def test_calls_scratch_and_flat_pointers(module):
    values, thread = module.device.array(np.arange(512, dtype="i4")), np.arange(256)
    module.kernel("through_any_pointer")[1, 256](values)
    assert np.array_equal(values.numpy()[256:], np.choose(thread % 3, [0, 1000, 2000 + 24 * thread]) + thread % 24)


def test_atomics_on_bytes_without_optimisation():
    image = toolchain.compile_hip('#include "checks.hip"', "gfx942", "-O0")
    test_an_atomic_on_bytes_may_reach_into_a_buffers_last_word(emulated_device("gfx942").load(image))


def test_an_atomic_on_bytes_may_reach_into_a_buffers_last_word(module):
    counts = module.device.zeros(7, "u1")
    module.kernel("count_in_bytes")[1, 70](counts, np.uint32(7))
    assert counts.numpy().tolist() == [10] * 7
    with pytest.raises(rc.KernelError, match="out-of-bounds atomic update"):
        module.kernel("count_in_bytes")[1, 8](counts, np.uint32(8))

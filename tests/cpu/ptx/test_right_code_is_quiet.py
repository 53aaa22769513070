"""The thorough checks on code that is right, in the usual order of warps and in others."""

import functools

import numpy as np
import pytest

import rawconv as rc
from rawconv.cpu.machine import watch
from rawconv.cpu.ptx.scheduling.scheduler import Scheduler
from tests.cpu.ptx import hopper_runs
from tests.cpu.ptx.kernel_cases import ALL, FOLDER, run_kernel

X = np.arange(512, dtype="i")


def in_groups(size, values=X):
    return values.reshape(-1, size)


def thirds():
    y = np.zeros_like(X)
    for lanes in in_groups(32):
        present = lanes[lanes % 128 % 3 == 0]
        y[present] = present.sum() + present.cumsum() - present
    return y


def at_first_threads(values):
    return np.eye(1, 128, dtype="i") * values[:, None]


def starting_with(*values):
    return np.concatenate([values, np.zeros(512 - len(values), "i")])


EXPECTED = {
    "tiles_of_two_warps": in_groups(64).sum(1, keepdims=True) + in_groups(64).cumsum(1),
    "coalesced_threads": thirds(),
    "tiles_of_eight": X ^ 7,
    "copy_and_wait": X ^ 127,
    "cub_collectives": at_first_threads(in_groups(128)[:, :100].sum(1))
    + in_groups(128).cumsum(1)
    - in_groups(128)
    + X[:128],
    "cub_raking": in_groups(128).cumsum(1) + at_first_threads(in_groups(128)[:, :24].sum(1)),
    "chain_of_blocks": X + (X >= 128) * (127 - X % 128),
    "lock_in_shared_memory": np.repeat(in_groups(128)[:, ::16].sum(1), 128),
    "compare_and_swap_loop": starting_with(511),
    # In bfloat16, a sum of ones stops at 256, and one of twos at 512.
    "sums_of_halves": starting_with(0x4280_4380, 0xDC00_6000 - (1 << 32), 0x4400),
    "roles_at_a_named_barrier": (X - 64) * (X % 128 >= 64),
    "one_value_from_all": starting_with(1),
}


@functools.cache
def idioms(target):
    return rc.compile(FOLDER / "idioms.cu", target=target, options=["-lineinfo", "-diag-suppress=20054"])


def run(device, name):
    y = device.zeros(512, "i")
    kernel = device.load(idioms(device.info.target)).kernel(name, "const int* x, int* y, int* flags")
    kernel.launcher(4, 128, shared=0)(device.array(X), y, device.zeros(4, "i"))
    np.testing.assert_array_equal(y.numpy(), EXPECTED[name].ravel())


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_an_idiom_is_right_and_quiet(target, name):
    device = rc.Device(f"cpu:{target}")
    run(device, name)
    for seed in (None, 1):
        with rc.sanitize(), watch.watching(seed=seed):
            run(device, name)


def test_every_lane_may_start_the_same_bulk_store(hopper_cpu):
    store = "cp.async.bulk.global.shared::cta.bulk_group [other], [near], 16;"
    store += "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
    with rc.sanitize():
        hopper_runs.launch(hopper_cpu, f"mov.u32 near, tile; {store}", X, hopper_cpu.zeros(4, "i"))
    with pytest.raises(rc.KernelError, match="a bulk copy may still be writing"), rc.sanitize():
        hopper_runs.launch(hopper_cpu, f"mad.lo.u32 near, thread, 16, tile; {store}", X, hopper_cpu.zeros(4, "i"))


def test_blocks_that_hand_over_across_batches_are_quiet(cpu, monkeypatch):
    monkeypatch.setattr("rawconv.cpu.machine.grid._THREADS_A_BATCH", 128)
    with rc.sanitize():
        run(cpu, "chain_of_blocks")


def test_contended_sums_of_halves_take_no_turn_for_each_thread(cpu, monkeypatch):
    blocks, run_block = [], Scheduler.run_block
    monkeypatch.setattr(Scheduler, "run_block", lambda *arguments: blocks.append(run_block(*arguments)))
    run(cpu, "sums_of_halves")
    assert len(blocks) < 20


@pytest.mark.parametrize(("source", "kernel"), ALL, ids=[kernel.name for _, kernel in ALL])
def test_a_recorded_kernel_is_quiet(hopper_cpu, source, kernel):
    with rc.sanitize():
        run_kernel(hopper_cpu, source, kernel)


SPLIT_TILE = """extern "C" __global__ void split(int* parts, int* y, int kept) {
  __shared__ alignas(16) int s[32];
  int t = threadIdx.x, word;
  if (t < 16) s[t] = t;
  __syncthreads();
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
               : "=r"(word) : "l"(__cvta_generic_to_shared(s + t % 8 * 4)) : "memory");
  parts[t] = word;
  __syncthreads();
  word = parts[31 - t];
  y[t] += word * (31 - t < kept);
}"""


@pytest.mark.parametrize(("kept", "kinds"), [(16, []), (17, ["uninitialised"])])
def test_padding_may_pass_through_a_workspace(cpu, kept, kinds):
    kernel = cpu.load(rc.compile(SPLIT_TILE, target="sm_80")).kernel("split", "int* parts, int* y, int kept")
    parts, y = cpu.zeros(32, "i"), cpu.array(np.ones(32, "i"))
    with rc.sanitize(check=False) as findings:
        kernel[1, 32](parts, y, kept)
    assert [finding.kind for finding in findings] == kinds
    assert parts.numpy().tolist() == [*range(16), *[-1] * 16]  # as one run leaves them
    assert y.numpy()[::-1].tolist() == [*range(1, 17), *[0] * (kept - 16), *[1] * (32 - kept)]


def test_the_warps_of_a_warpgroup_come_to_a_wgmma_together(hopper_cpu):
    kernel = hopper_cpu.load(rc.compile(FOLDER / "late_warp.cu", target="sm_90a")).kernel("late_warp", "float* y")
    expected = np.tile(np.repeat(np.float32([32, 0]), 128), 8)
    rc.guard(kernel[8, 256], hopper_cpu.zeros(2048, "f"), expected=expected)

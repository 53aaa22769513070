"""Whole kernels against a GPU's recorded results."""

import contextlib

import numpy as np
import pytest

import rawconv as rc
from tests.cpu.ptx import recordings, triton_runs
from tests.cpu.ptx.kernel_cases import ALL, HALF_RESULT, OPTIONS, run_kernel

CUDA = [(source, kernel) for source, kernel in ALL if source != "triton"]


def assert_recorded(kernel, results):
    assert results
    for name, got in results.items():
        recorded = recordings.load("kernels")[name]
        if kernel.tolerance:
            np.testing.assert_allclose(got, recorded, *kernel.tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), recorded.view(f"u{got.itemsize}"), name)


@pytest.mark.parametrize(("source", "kernel"), ALL, ids=[kernel.name for _, kernel in ALL])
def test_results_are_the_gpus(h100, source, kernel):
    assert_recorded(kernel, run_kernel(h100, source, kernel))


@pytest.mark.parametrize(("source", "kernel"), CUDA, ids=[kernel.name for _, kernel in CUDA])
def test_a_debug_build_gives_them_too(hopper_cpu, source, kernel):
    """Nothing is inlined there, barriers and shuffles included, and every address is generic."""
    assert_recorded(kernel, run_kernel(hopper_cpu, source, kernel, (*OPTIONS, "-G")))


@pytest.mark.parametrize(("source", "kernel"), ALL, ids=[kernel.name for _, kernel in ALL])
def test_results_do_not_depend_on_how_blocks_are_batched(hopper_cpu, monkeypatch, source, kernel):
    monkeypatch.setattr("rawconv.cpu.machine.grid._THREADS_A_BATCH", 64)
    assert_recorded(kernel, run_kernel(hopper_cpu, source, kernel))


@pytest.mark.parametrize("name", triton_runs.RUNS)
def test_tritons_hopper_kernels_give_the_gpus_results_and_no_finding(h100, name):
    with rc.sanitize() if h100.info.emulated else contextlib.nullcontext():
        got, recorded = triton_runs.RUNS[name](h100), recordings.load("triton_runs")[name]
    if name == "attention":  # it uses ex2.approx
        np.testing.assert_allclose(got, recorded, *HALF_RESULT)
    else:
        assert got.tobytes() == recorded.tobytes()

"""Addresses that no type announces: in opaque bytes, and stored in device memory."""

import struct
from pathlib import Path

import numpy as np
import pytest

import rawconv as rc

SOURCE = Path(__file__).parents[1] / "tracing" / "kernels.cu"
pytestmark = pytest.mark.filterwarnings("ignore:.*raw address")


@pytest.fixture(scope="module")
def gather(device):
    return device.load(rc.compile(SOURCE, target=device)).kernel("gather")[1, 4]


def job(n, rows, sums):
    return struct.pack("iQQ", n, rows, sums)


def test_a_capture_takes_what_a_table_points_to(device, gather, tmp_path):
    x, sums = device.array([1, 2, 3], "float32"), device.zeros(2)
    rows = device.array([x.address + 8, x.address], "uint64")
    path = rc.capture(tmp_path / "case.rcap", gather, job(2, rows.address, sums.address))
    assert rows.numpy().tolist() == [x.address + 12, x.address + 4]
    x.fill(0)
    assert set(rc.replay(path, device, isolate=True).comparisons) == {"argument 1 (byte 8)", "argument 1 (byte 16)"}


def test_a_guard_leaves_the_real_addresses_in_a_table(device, gather):
    x, sums = device.array([1, 2, 3], "float32"), device.zeros(1)
    rows = device.array([x.address], "uint64")
    assert "no type is known for 24 bytes: #1 (0 to 23)" in str(rc.guard(gather, job(1, rows.address, sums.address)))
    assert (rows.numpy().tolist(), sums.numpy().tolist()) == ([x.address + 4], [1])


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_an_overrun_inside_a_frameworks_pool_is_found(device, gather, library):
    framework = pytest.importorskip(library)
    sums = framework.zeros(3, device=device.spec) if library == "torch" else framework.zeros(3, "f")
    address = sums.data_ptr() if library == "torch" else sums.data.ptr
    x = device.array(np.ones(1, "f"))
    rows = device.array([x.address] * 4, "uint64")
    assert rc.guard(gather, job(3, rows.address, address))
    rows.fill(x.address)
    assert rc.guard(gather, job(4, rows.address, address), check=False).kinds == ("overrun",)

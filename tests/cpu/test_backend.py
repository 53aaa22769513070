"""The CPU device's side of the back-end interface. The runtime's tests cover what it shares with GPUs."""

import ctypes

import numpy as np
import pytest

import rawconv as rc
from rawconv.cpu.backend import open_device

SOURCE = """
struct alignas(64) Wide { int values[16]; };
extern "C" __global__ void add_one(int* x) { x[threadIdx.x] += 1; }
extern "C" __global__ void aligned(int* x, Wide wide, int index) { *x = wide.values[index]; }
"""


@pytest.fixture(scope="module")
def module(cpu):
    return cpu.load(rc.compile(SOURCE, target="sm_80"))


def test_device_memory_is_host_memory_and_starts_dirty(cpu):
    array = cpu.empty(8, "u1")
    assert array.address % 256 == 0
    assert ctypes.string_at(array.address, 8) == b"\xcd" * 8


def test_copies_and_frees_are_checked(cpu):
    backend, host = cpu.backend, np.zeros(16, "u1")
    address = backend.allocate(8)
    with pytest.raises(rc.DeviceError, match=r"9 bytes .* not within a live allocation"):
        backend.upload(address, host.ctypes.data, 9, 0)
    backend.free(address)
    with pytest.raises(rc.DeviceError, match="not within a live allocation"):
        backend.download(host.ctypes.data, address, 8, 0)
    with pytest.raises(rc.DeviceError, match="cannot free"):
        backend.free(address)


def test_too_much_memory_is_refused(cpu):
    with pytest.raises(rc.OutOfMemoryError):
        cpu.backend.allocate(cpu.info.memory + 1)


def test_mapped_host_memory_is_used_in_place(cpu, module):
    host = np.arange(5, dtype="i")
    address = cpu.backend.map_host(host[1:].ctypes.data, 12)
    module.kernel("add_one", "int* x")[1, 3](rc.ptr(address))
    cpu.backend.unmap_host(address)
    assert host.tolist() == [0, 2, 3, 4, 4]


def test_offsets_are_those_that_ptxas_gives_for_sm_80(cpu, module):
    (cubin,) = rc.compile(SOURCE, target="sm_80", output="cubin").images
    kernel = module.kernel("aligned")
    assert [param.offset for param in kernel.signature.params] == [p.offset for p in cubin.kernels["aligned"].params]
    out = cpu.zeros(1, "i")
    kernel[1, 1](out, np.arange(16, dtype="i").view("V64")[0], np.int32(11))
    assert out.numpy()[0] == 11


def test_a_graph_takes_in_a_stream_that_waits_for_it(cpu):
    backend, array = cpu.backend, cpu.zeros(2, "u1")
    first, second, event = backend.create_stream(), backend.create_stream(), backend.create_event()
    backend.begin_capture(first)
    backend.fill(array.address, 7, 1, first)
    backend.record_event(event, first)
    backend.wait_event(second, event)
    backend.copy(array.address + 1, array.address, 1, second)
    graph = backend.end_capture(first)
    assert array.numpy().tolist() == [0, 0]
    backend.launch_graph(graph, second)
    assert array.numpy().tolist() == [7, 7]


def test_what_sm_80_cannot_launch_is_refused(cpu, module):
    kernel, x = module.kernel("add_one", "int* x"), cpu.zeros(1024, "i")
    with pytest.raises(rc.ArgumentError, match="cluster"):
        kernel.launcher(2, 1, cluster=2)(x)
    with pytest.raises(rc.ArgumentError, match="cooperative"):
        kernel.launcher(1000, 1024, cooperative=True)(x)


def test_there_is_one_cpu_device():
    with pytest.raises(rc.NoDeviceError, match="cpu:1"):
        open_device(1)

"""Threads, leaks, running out of memory, forks and exits.

With RAWCONV_SOAK=1 the leak tests run their full counts and also watch free memory, so give them a GPU of their own.
"""

import functools
import gc
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rawconv as rc

PUT = "long long* out, long long index, long long value"
THREADS = 8
SOAK = os.environ.get("RAWCONV_SOAK") == "1"


def run_script(device, module, tmp_path, body):
    (tmp_path / "object").write_bytes(module.image.data)
    start = f"""
        import os, numpy as np, rawconv as rc
        dev = rc.Device({device.spec!r})
        module = dev.load({str(tmp_path / "object")!r})
        put, out = module.kernel("put", {PUT!r})[1, 1], dev.zeros(4, "int64")
    """
    code = textwrap.dedent(start) + textwrap.dedent(body)
    return subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code], capture_output=True, text=True
    )


def test_threads_never_mix_their_arguments(device, module):
    kernel, count = module.kernel("put", PUT), 3000 if device.info.kind == "cuda" else 15
    shared = kernel[1, 1]
    outputs = [device.zeros(count, "int64") for _ in range(THREADS)]

    def work(number):
        out, own = outputs[number], kernel[1, 1, 0, device.stream()]
        ways = (shared, own, lambda *args: shared.raw(kernel.pack(*args)))
        for index in range(count):
            ways[index % 3](out, index, number * count + index)
        device.synchronize()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(work, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)
    assert np.array_equal(np.concatenate([out.numpy() for out in outputs]), np.arange(THREADS * count))


def count_calls(monkeypatch, backend, *names):
    counts = dict.fromkeys(names, 0)

    def counted(name, real, *args):
        result = real(*args)
        counts[name] += 1
        return result

    for name in names:
        monkeypatch.setattr(backend, name, functools.partial(counted, name, getattr(backend, name)))
    return counts


def usage(device):
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return np.array([-device.free_memory(), resident, len(gc.get_objects())])


def assert_no_leak(device, monkeypatch, one_round, count, take, release):
    for index in range(count // 10):  # lets the driver and Python fill their pools
        one_round(index)
    before = usage(device)
    counts = count_calls(monkeypatch, device.backend, take, release)
    for index in range(count):
        one_round(index)
    assert counts == {take: count, release: count}
    device_bytes, host_bytes, objects = usage(device) - before
    if device.info.kind == "cuda":  # an emulator remembers freed memory, to report its use
        assert objects < count // 2 + 20
    if SOAK:
        print(f"{count} rounds: {device_bytes} bytes on the device, {host_bytes} on the host, {objects} objects")
        assert (device_bytes <= 0, host_bytes < 2 * 2**20, objects < 100) == (True, True, True)


def test_allocating_launching_and_freeing_leaks_nothing(device, module, monkeypatch):
    kernel, lasting = module.kernel("put", PUT), device.empty(1)  # which keeps the driver's pool mapped

    def one_round(index):
        out = device.empty(16, "int64")
        kernel[1, 1](out, 0, index)
        if index % 2:
            out.free()

    assert_no_leak(device, monkeypatch, one_round, 100_000 if SOAK else 100, "allocate", "free")
    assert device.allocation_at(lasting.address)


def test_loading_and_unloading_leaks_nothing(device, monkeypatch):
    code = rc.compile(f'extern "C" __global__ void put({PUT}) {{ out[index] = value; }}', target=device)
    out, count = device.zeros(1, "int64"), 1000 if SOAK else 40

    def one_round(index):
        own = device.load(code)
        own.kernel(None, PUT)[1, 1](out, 0, index)
        if index % 2:
            own.unload()

    assert_no_leak(device, monkeypatch, one_round, count, "load", "unload")
    assert out.numpy()[0] == count - 1


@pytest.mark.parametrize("size", [2**41, 2**64 + 16])
def test_running_out_of_memory_is_survived(device, module, size):
    with pytest.raises(rc.OutOfMemoryError, match=r"out of memory on .*asked for .* TiB, with .* free of"):
        device.empty(size, "uint8")
    out = device.zeros(1, "int64")
    module.kernel("put", PUT)[1, 1](out, 0, 5)
    assert out.numpy()[0] == 5


def test_exit_is_silent_with_everything_alive(device, module, tmp_path):
    body = """
        stream, event, pinned = dev.stream(), dev.event().record(), dev.pinned(4)
        with stream.capture() as graph:
            put.on(stream)(out, 0, 1)
        graph.launch()
        cycle = [out[1:], module.variable("table"), out.__dlpack__()]
        cycle.append(cycle)
    """
    result = run_script(device, module, tmp_path, body)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_use_after_a_fork(device, module, tmp_path):
    body = """
        put(out, 0, 1)
        if not os.fork():
            for use in (lambda: put(out, 0, 2), out.numpy, lambda: rc.Device(dev.spec).zeros(1)):
                try:
                    use()
                except rc.DeviceError as error:
                    print("spawn" in str(error), flush=True)
            del out, put, module
            os._exit(0)
        os.wait()
        print(out.numpy()[0])
    """
    result = run_script(device, module, tmp_path, body)
    assert (result.stdout.split(), result.stderr) == (["True"] * 3 * (not device.info.emulated) + ["1"], "")


@pytest.mark.gpu
def test_fenced_memory_faults_just_past_its_end(device, module, tmp_path, nvidia):
    body = """
        fenced = dev.empty(5, "int64", fenced=True)
        put(fenced, 4, 7)
        print(fenced.numpy()[4])
        fenced = dev.empty(5, "int64", fenced=True)
        put(fenced, 5, 7)
        try:
            dev.synchronize()
        except rc.KernelError as error:
            print(error)
        del fenced, out
    """
    result = run_script(device, module, tmp_path, body)
    assert result.stdout.startswith("7\n")
    assert "ILLEGAL_ADDRESS" in result.stdout
    assert result.stderr == ""


@pytest.mark.gpu
def test_the_callers_context_is_left_alone(device, module, tmp_path, nvidia):
    body = """
        from cuda.bindings import driver
        current = lambda: int(driver.cuCtxGetCurrent()[1])
        put(out, 0, 1)
        assert current() == 0
        primary = driver.cuDevicePrimaryCtxRetain(dev.info.index)[1]
        foreign = driver.cuCtxCreate(None, 0, dev.info.index)[1]
        stream = dev.stream()
        for index, context in enumerate((foreign, driver.CUcontext(0)), 1):
            for launch in (put, put.on(stream)):
                driver.cuCtxSetCurrent(primary)
                for _ in range(100):
                    launch(out, 0, 1)
                driver.cuCtxSetCurrent(context)
                launch(out, index, 5)
                assert out.numpy()[index] == 5 and current() == int(context)
                out.fill(0)
            driver.cuCtxSetCurrent(primary)
            for _ in range(100):
                put(out, 0, 1)
            driver.cuCtxSetCurrent(context)
            with stream.capture() as graph:
                put.on(stream)(out, 3, index)
            graph.launch()
            assert out.numpy()[3] == index and current() == int(context)
    """
    result = run_script(device, module, tmp_path, body)
    assert (result.returncode, result.stderr) == (0, "")

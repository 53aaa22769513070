"""Threads, leaks, running out of memory, forks and exits. A real GPU gets the full counts."""

import functools
import gc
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


def rounds(device, full, emulated):
    return full if device.info.kind == "cuda" else emulated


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
    kernel, count = module.kernel("put", PUT), rounds(device, 3000, 15)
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


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_allocating_launching_and_freeing_leaks_nothing(device, module, monkeypatch):
    # Other processes may share the GPU, so this counts the driver's successful calls and not its free bytes.
    kernel, count = module.kernel("put", PUT), rounds(device, 100_000, 200)
    anchor = device.empty(1)  # keeps the driver's pool mapped, as any real program's other arrays do
    gc.collect()
    counts = count_calls(monkeypatch, device.backend, "allocate", "free")
    objects, resident = len(gc.get_objects()), resident_bytes()
    for index in range(count):
        out = device.empty(16, "int64")
        kernel[1, 1](out, 0, index)
        if index % 2:
            out.free()
    del out
    assert counts == {"allocate": count, "free": count}
    if device.info.kind == "cuda":
        assert len(gc.get_objects()) - objects < 1000
        assert resident_bytes() - resident < 8 * 2**20
    del anchor


def test_loading_and_unloading_leaks_nothing(device, module, monkeypatch):
    code = rc.compile(f'extern "C" __global__ void put({PUT}) {{ out[index] = value; }}', target=device)
    out, count = device.zeros(1, "int64"), rounds(device, 1000, 20)
    gc.collect()
    counts = count_calls(monkeypatch, device.backend, "load", "unload")
    for index in range(count):
        own = device.load(code)
        own.kernel(None, PUT)[1, 1](out, 0, index)
        if index % 2:
            own.unload()
    del own
    assert counts == {"load": count, "unload": count}
    assert out.numpy()[0] == count - 1
    gc.collect()
    assert len(device.sites) < 500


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

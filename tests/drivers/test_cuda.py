"""The CUDA back end with no GPU, over a stand-in driver. The real one is tested by tests/runtime on a GPU."""

import ctypes
import json
import os
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest

import rawconv as rc
from rawconv.drivers.cuda import api as cuda_api
from rawconv.drivers.cuda import backend as cuda
from rawconv.drivers.cuda import library as libraries
from rawconv.runtime.interop import foreign
from tests.drivers import stand_in

PTX = b""".version 8.4
.target sm_80
.address_size 64
.visible .entry pair(.param .u64 a, .param .u64 b) { .shared .align 4 .b8 held[16384]; ret; }
"""
PRIMARY, FOREIGN = 0x1000, 0x2000


@pytest.fixture(scope="module")
def library_path(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def library(library_path):
    return stand_in.load(library_path)


@pytest.fixture
def gpu(library):
    return stand_in.device(library)


def current(library):
    context = ctypes.c_void_p()
    library.cuCtxGetCurrent(ctypes.byref(context))
    return context.value


def run(library_path, *args, **settings):
    environment = {key: value for key, value in os.environ.items() if key != "RAWCONV_DEVICE"}
    environment |= {libraries.OVERRIDE: library_path, **settings}
    return subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)


def test_a_launch_reaches_the_driver_whole(gpu, library):
    kernel = gpu.load(PTX).kernel(None, "long long a, long long b")
    kernel.launcher((4, 6, 2), (8, 4, 2), 40_000, 0x7F0012345678, cluster=(2, 3), cooperative=True, overlap=True)(1, -2)
    assert json.loads(library.last_launch()) == {
        "grid": [4, 6, 2],
        "block": [8, 4, 2],
        "shared": 40_000,
        "opted_in": (227 - 16) * 1024,  # 40,000 bytes need it only because of the kernel's static 16 KiB
        "stream": 0x7F0012345678,
        "cluster": [2, 3, 1],
        "cooperative": 1,
        "overlap": 1,
        "data": struct.pack("qq", 1, -2).hex(),
    }


@pytest.mark.parametrize("first", [None, PRIMARY, FOREIGN])
@pytest.mark.parametrize("later", [None, PRIMARY, FOREIGN])
def test_the_callers_context_is_left_alone(gpu, library, first, later):
    library.cuCtxSetCurrent(ctypes.c_void_p(first))
    launch, x = gpu.load(PTX).kernel().launcher(1, 1), gpu.array([1, 2, 3])
    launch(x, 0)
    assert current(library) == first
    library.cuCtxSetCurrent(ctypes.c_void_p(later))
    launch(x, 7)
    assert json.loads(library.last_launch())["data"] == struct.pack("QQ", x.address, 7).hex()
    assert x.numpy().tolist() == [1, 2, 3]
    assert current(library) == later


def test_a_context_that_is_current_is_not_pushed(gpu, library):
    launch = gpu.load(PTX).kernel().launcher(1, 1)
    library.cuCtxSetCurrent(ctypes.c_void_p(PRIMARY))
    for _ in range(100):
        launch(0, 0)
    before = library.push_count()
    for _ in range(100):
        launch(0, 0)
    assert library.push_count() == before


def test_another_thread_needs_no_set_up(gpu, library):
    thread = threading.Thread(target=gpu.load(PTX).kernel().launcher(77, 1), args=(0, 0))
    thread.start()
    thread.join()
    assert json.loads(library.last_launch())["grid"] == [77, 1, 1]


def test_memory_and_modules_go_with_their_last_reference(gpu, library):
    before = library.live_count()
    x, kernel = gpu.empty(10), gpu.load(PTX).kernel()
    launch = kernel[1, 1]
    del kernel
    launch(x, 0)
    assert library.live_count() == before + 2
    del x, launch
    assert library.live_count() == before


def test_im2col_is_encoded_from_the_innermost_dimension(gpu, library):
    x = gpu.empty((2, 5, 7, 40), "float16")[..., :32]
    found = rc.im2col_map(x, channels=32, pixels=64, lower=(-1, -2), upper=(0, -3), element_strides=(2, 3), swizzle=64)
    expected = b"shape 32 7 5 2 pitches 80 560 2800 lower -2 -1 upper -3 0 box 32 64 steps 1 3 2 1 type 6 swizzle 2"
    assert library.last_tensor_map() == expected
    after_address = np.unpackbits(np.frombuffer(found.data[8:], "u1"), bitorder="little")
    assert np.flatnonzero(after_address == 0).tolist() == [21]


@pytest.mark.parametrize(
    ("status", "words"), [(222, r"PTX is version 8.4, newer than this driver \(CUDA 13.0\)"), (218, "refused the ptx")]
)
def test_a_refused_load_says_why_with_the_log(gpu, monkeypatch, status, words):
    monkeypatch.setenv("STAND_IN_LOAD", str(status))
    with pytest.raises(rc.LoadError, match=f"(?s){words}.*the JIT's own words"):
        gpu.load(PTX)


def test_errors_have_their_classes(gpu, monkeypatch):
    with pytest.raises(rc.OutOfMemoryError, match="asked for 2 GiB, with 1 GiB free"):
        gpu.empty(2**31, "uint8")
    monkeypatch.setenv("STAND_IN_FAULT", "700")
    with pytest.raises(rc.KernelError, match="cannot use the GPU again"):
        gpu.synchronize()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_are_exported_as_bytes_of_their_size(gpu, dtype):
    x = gpu.empty(4, dtype)
    interface = x.__cuda_array_interface__
    assert np.dtype(interface["typestr"]) == np.dtype(interface["descr"][0][1]) == f"V{x.itemsize}"


def test_a_read_only_array_goes_only_to_a_const_pointer(library_path):
    code = f"""
import rawconv as rc
class ReadOnly:
    __cuda_array_interface__ = dict(version=3, data=(1 << 40, True), shape=(4,), typestr="<f4")
from rawconv.drivers.cuda import backend
backend.device_of = lambda address: 0
launch = rc.Device("cuda").load({PTX!r}).kernel(None, "const float* a, float* b")[1, 1]
launch(ReadOnly(), None)
launch(None, rc.ptr(ReadOnly()))
launch(None, ReadOnly())"""
    refusal = run(library_path, "-c", code).stderr
    assert "argument 2" in refusal and "got a read-only array" in refusal


def test_an_array_with_both_protocols_is_still_read_only(gpu):
    x = gpu.empty(4)

    class Both:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__
        __cuda_array_interface__ = x.__cuda_array_interface__ | {"data": (x.address, True)}

    assert foreign.describe(Both()).read_only and not foreign.describe(x).read_only


def test_a_small_number_is_not_taken_for_a_stream(gpu):
    with pytest.raises(rc.ArgumentError, match="4096 is not a stream's handle"):
        gpu.load(PTX).kernel()[1, 1, 0, 4096]


def test_ptx_is_stamped_for_an_older_driver(library, monkeypatch):
    monkeypatch.setenv("STAND_IN_VERSION", "12040")
    old = rc.Device.from_backend(cuda.CudaBackend(cuda_api.Driver(library), 0))
    assert rc.compile("__global__ void f() {}", target=old).images[0].version == "8.4"


DEFAULT = "import rawconv as rc; print(rc.Device(), rc.Device())"


def test_the_default_is_the_first_gpu(library_path):
    result = run(library_path, "-c", DEFAULT)
    assert (result.stdout, result.stderr) == ("cuda:0 cuda:0\n", "")


@pytest.mark.parametrize(
    ("settings", "why"),
    [({"STAND_IN_INIT": "100"}, "found no GPU"), ({libraries.OVERRIDE: "/none"}, "no NVIDIA driver")],
)
def test_with_no_gpu_the_default_falls_back_with_one_warning(library_path, device, settings, why):
    if device.info.kind == "hip":
        pytest.skip("this machine has an AMD GPU to fall back to")
    result = run(library_path, "-W", "always", "-c", DEFAULT, **settings)
    assert result.stdout == "cpu cpu\n"
    assert result.stderr.count("Using the CPU device") == 1
    assert why in result.stderr


@pytest.mark.parametrize(
    ("code", "settings", "words"),
    [
        (DEFAULT, {"STAND_IN_INIT": "803"}, ".DeviceError: starting the NVIDIA driver failed"),
        (DEFAULT, {"STAND_IN_VERSION": "12020"}, "supports CUDA 12.2; rawconv needs 12.4"),
        (DEFAULT, {libraries.OVERRIDE: __file__}, "is installed but does not load"),
        (DEFAULT, {"STAND_IN_INIT": "100", "RAWCONV_DEVICE": "cuda"}, "NoDeviceError"),
        ("import rawconv as rc; rc.Device('cuda:1')", {}, "there is no cuda:1"),
    ],
)
def test_a_failing_driver_or_a_named_device_never_falls_back(library_path, code, settings, words):
    result = run(library_path, "-c", code, **settings)
    assert result.returncode == 1
    assert words in result.stderr


def test_the_devices_command_reports_each_back_end(library_path):
    working = run(library_path, "-m", "rawconv", "devices", "--json", STAND_IN_BUSY="46")  # no context
    first = json.loads(working.stdout)["devices"][0]
    assert (working.returncode, first["device"], first["name"], first["target"]) == (0, "cuda:0", "Stand-in", "sm_90")
    broken = run(library_path, "-m", "rawconv", "devices", STAND_IN_INIT="803")
    assert broken.returncode == 3
    assert "cuda: FAILED" in broken.stdout
    assert "cpu " in broken.stdout


def test_use_after_a_fork_says_to_spawn(library_path):
    code = f"""if True:
        import os, rawconv as rc
        launch = rc.Device().load({PTX!r}).kernel()[1, 1]
        launch(0, 0)
        if os.fork():
            os.wait()
        launch(0, 0)
        print("the parent carries on")
    """
    result = run(library_path, "-c", code)
    assert result.stdout == "the parent carries on\n"
    assert "Start workers with spawn" in result.stderr


def test_importing_loads_no_driver_and_no_slow_library(library_path):
    code = """if True:
        import sys, rawconv as rc
        rc.Device, rc.compile, rc.tensor_map
        assert "libcuda" not in open("/proc/self/maps").read()
        print(sorted({"ml_dtypes", "torch", "cupy", "cuda.bindings"} & set(sys.modules)))
    """
    assert run(library_path, "-c", code).stdout == "[]\n"


def test_the_driver_is_looked_for_where_each_system_keeps_it(monkeypatch):
    monkeypatch.delenv(libraries.OVERRIDE, raising=False)
    assert libraries.cuda_candidates("win32") == ("nvcuda.dll",)
    assert libraries.cuda_candidates("linux")[:2] == ("libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1")

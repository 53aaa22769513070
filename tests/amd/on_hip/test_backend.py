"""What is particular to HIP. These run on an AMD card, and on the stand-in."""

import ctypes
import dataclasses
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import rawconv as rc
from rawconv.drivers.backend import LaunchConfig
from rawconv.drivers.hip import api as hip_api
from tests.amd import shipped
from tests.kernels.checking import prebuilt_candidates

SOURCE = """
extern "C" __global__ void sizes(unsigned* out, unsigned char extra) {
  out[0] = gridDim.x, out[1] = gridDim.y, out[2] = blockDim.x, out[3] = blockDim.z, out[4] = extra;
}
"""


@pytest.fixture(scope="module")
def kernel(device):
    return device.load(rc.compile(SOURCE, target=device)).kernel("sizes", "unsigned* out, unsigned char extra")


@pytest.mark.parametrize("cooperative", [False, True], ids=["plain", "cooperative"])
def test_hip_fills_the_hidden_arguments(device, kernel, cooperative):
    out = device.zeros(5, "u4")
    kernel.launcher((2, 3), (5, 1, 4), cooperative=cooperative)(out, 200)
    assert out.numpy().tolist() == [2, 3, 5, 4, 200]


def test_raw_takes_the_explicit_arguments_up_to_the_whole_segment(device, kernel):
    out, launch, segment = device.zeros(5, "u4"), kernel.launcher(3, 1), kernel.signature.segment_size
    explicit = struct.pack("<QB", out.address, 9)
    for size in len(explicit), 12, segment:
        out.fill(0)
        launch.raw(explicit.ljust(size, b"\xff"))
        assert out.numpy().tolist() == [3, 1, 1, 1, 9]
    with pytest.raises(rc.ArgumentError):
        launch.raw(explicit[:-1])


def test_spare_bytes_are_taken_with_one_warning(device):
    source = 'extern "C" __global__ void add(const int* a, const int* b, int* sum) { *sum = *a + *b; }'
    launch = device.load(rc.compile(source, target=device)).kernel("add").launcher(1, 1)
    a, b, total = device.array([2], "i4"), device.array([3], "i4"), device.zeros(1, "i4")
    with pytest.warns(UserWarning, match="never sees the last 8 bytes") as warned:
        for _ in range(2):
            launch.raw(struct.pack("<4Q", a.address, b.address, total.address, 0x1234))
    assert len(warned) == 1 and total.numpy()[0] == 5


def test_hip_itself_accepts_a_short_buffer(device, kernel):
    """Which is why the length is checked before HIP sees it."""
    out = device.zeros(5, "u4")
    module = device.backend.load(kernel.module.image)
    function, _ = device.backend.function(module, "sizes")
    launch = device.backend.prepare(function, kernel.signature, LaunchConfig((1, 1, 1), (1, 1, 1)), 8)
    ctypes.memmove(launch.buffer, struct.pack("<Q", out.address), 8)
    assert launch.fire() == 0
    assert out.numpy().tolist() == [1, 1, 1, 1, 0]
    device.backend.unload(module)


def test_launches_that_hip_would_get_wrong_are_refused(device, kernel):
    out = device.zeros(5, "u4")
    with pytest.raises(rc.ArgumentError, match=r"sizes.*4294967295"):
        kernel[1 << 24, 256](out, 0)
    with pytest.raises(rc.ArgumentError, match="cluster"):
        kernel.launcher(2, 64, cluster=2)(out, 0)


def test_an_error_is_not_left_for_the_next_user_of_hip(device):
    with pytest.raises(rc.OutOfMemoryError, match="free"):
        device.backend.allocate(1 << 50)
    assert hip_api.load().functions["hipGetLastError"]() == 0
    assert device.zeros(3, "f").numpy().tolist() == [0, 0, 0]


def test_hips_refusals_to_load_are_load_errors(device, kernel):
    other_target = next(path for path in shipped.OBJECTS if not device.info.target.startswith(path.parent.name))
    with pytest.raises(rc.LoadError, match=other_target.parent.name):
        device.backend.load(rc.read(other_target).images[0])
    with pytest.raises(rc.LoadError, match="not ptx"):
        device.backend.load(dataclasses.replace(kernel.module.image, format="ptx"))
    module = device.backend.load(kernel.module.image)
    for look_up in device.backend.function, device.backend.variable:
        with pytest.raises(rc.LoadError, match="'absent'"):
            look_up(module, "absent")
    device.backend.unload(module)


def test_hiprtc_instantiates_templates_with_defines_and_headers(device, tmp_path):
    (tmp_path / "scale.h").write_text("template <class T> __global__ void scale(T* x) { x[threadIdx.x] *= FACTOR; }")
    code = rc.compile(
        '#include "scale.h"', target=device, defines={"FACTOR": 3}, include_dirs=[tmp_path], names=["scale<short>"]
    )
    x = device.array(np.arange(5, dtype="i2"))
    device.load(code).kernel("scale<short>")[1, 5](x)
    assert x.numpy().tolist() == [0, 3, 6, 9, 12]


def test_hiprtc_builds_for_another_target_and_reports_errors():
    assert rc.compile(SOURCE, target="gfx1100").images[0].kernels["sizes"].resources.warp_size == 32
    with pytest.raises(rc.CompileError, match=r"(?m)^kernel\.hip:2:.*undeclared identifier 'typo'"):
        rc.compile("__global__ void k() {\n typo; }", target="gfx942")
    for unknown in "gfx4", "gfx1100:xnack+":
        with pytest.raises(rc.CompileError, match="does not know the target"):
            rc.compile(SOURCE, target=unknown)


@pytest.mark.parametrize("dtype", shipped.TYPES)
def test_shipped_kernels(device, dtype):
    case = shipped.case(next(shipped.ragged_problems(dtype)))
    candidates = prebuilt_candidates(case.problem, device.info)
    assert candidates
    for family, candidate in candidates:
        shipped.check_exactly(case, device, family, candidate.config)


def test_a_kernel_that_hiprtc_builds_from_the_shipped_source(device):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype("f2") for shape in ((2, 9, 8, 16), (11, 3, 3, 16)))
    problem = rc.ConvProblem(2, 16, 11, (9, 8), (3, 3), layout="nhwc", input_op="v * v")
    y = device.empty(problem.y_shape, "f2")
    rc.plan(problem, device, algorithm="implicit_gemm")(device.array(x), device.array(w), y)
    assert np.array_equal(y.numpy(), rc.reference.conv(x * x, w, layout="nhwc"))


def test_the_four_pointer_example(device, monkeypatch, capsys):
    script = Path(__file__).parents[3] / "examples/four_pointers.py"
    monkeypatch.setattr(sys, "argv", [str(script)])
    with pytest.warns(UserWarning, match="takes 24 bytes, so it never sees debug") as warned:
        runpy.run_path(str(script), run_name="__main__")
    assert len(warned) == 1
    printed = capsys.readouterr().out
    assert f"four_pointers.co on {device.info.name}" in printed
    assert "lists 3 pointers, and was given 4" in printed and "all 3136 outputs match the reference" in printed


@pytest.mark.parametrize("thing", ["array", "pinned", "module", "stream"])
def test_a_release_leaves_another_librarys_capture_alone(device, thing):
    hip, global_mode = hip_api.load().functions, 0
    make = {"array": device.empty, "pinned": device.pinned, "stream": lambda _: device.stream()}
    make["module"] = lambda _: device.load(rc.compile(SOURCE, target=device))
    kept, stream, graph = [make[thing](16)], ctypes.c_void_p(), ctypes.c_void_p()
    assert not hip["hipStreamCreateWithFlags"](ctypes.byref(stream), 1)
    assert not hip["hipStreamBeginCapture"](stream, global_mode)
    kept.clear()
    assert hip["hipStreamEndCapture"](stream, ctypes.byref(graph)) == 0

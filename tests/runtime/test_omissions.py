"""A forgotten `shared=` or `cooperative=`."""

import subprocess
import sys
import warnings

import pytest

import rawconv as rc
from rawconv.objects import needs
from tests.objects import building

BODY = "{ s[(int)y[0]] = 1; __syncthreads(); *y = s[3]; }"
DYNAMIC = f'extern "C" __global__ void dynamic(float* y) {{ extern __shared__ float s[]; {BODY} }}'
FIXED = f'extern "C" __global__ void fixed(float* y) {{ __shared__ float s[8]; {BODY} }}'
BARE = 'extern "C" __global__ void bare(float* y) { *y = 1; }'
GRID = """#include <cooperative_groups.h>
extern "C" __global__ void grid(float* y) { y[1] = 1; cooperative_groups::this_grid().sync(); *y = y[2]; }
extern "C" __global__ void rank(float* y) { *y = cooperative_groups::this_grid().thread_rank(); }
"""


def found(need, data):
    image = rc.read(data).images[0]
    return {name: need(image, kernel) for name, kernel in image.kernels.items()}


def test_what_ptx_shows():
    text = building.ptx(GRID + DYNAMIC + FIXED)
    assert found(needs.dynamic_shared, text) == {"grid": "no", "rank": "no", "dynamic": "yes", "fixed": "no"}
    assert found(needs.cooperative, text) == {"grid": "yes", "rank": "no", "dynamic": "no", "fixed": "no"}


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_what_a_cubin_shows(target):
    assert found(needs.dynamic_shared, building.cubin(DYNAMIC, target)) == {"dynamic": "yes"}
    assert found(needs.dynamic_shared, building.cubin(BARE, target)) == {"bare": "no"}
    assert found(needs.dynamic_shared, building.cubin(DYNAMIC + FIXED, target))["dynamic"] == "perhaps"
    assert found(needs.cooperative, building.cubin(GRID + DYNAMIC + FIXED, target)) == {
        "grid": "perhaps", "rank": "no", "dynamic": "no", "fixed": "no"
    }  # fmt: skip


def test_what_an_hsaco_shows():
    source = (
        building.GLOBAL
        + """
    extern "C" __global__ void grid(long* y) { *y = ((long*)__builtin_amdgcn_implicitarg_ptr())[11]; }
    extern "C" __global__ void sized(int* y) { *y = ((int*)__builtin_amdgcn_implicitarg_ptr())[1]; }"""
    )
    assert found(needs.cooperative, building.hsaco(source)) == {"grid": "yes", "sized": "no"}


def test_one_warning_for_each():
    module = rc.Device("cpu").load(building.ptx(GRID + DYNAMIC + FIXED))
    with warnings.catch_warnings(action="error"):
        module.kernel("dynamic").launcher(1, 1, shared=0)
        module.kernel("grid").launcher(1, 1, cooperative=True)
        module.kernel("fixed")[1, 1]
    for name, words in [("dynamic", "uses dynamic shared memory.*shared="), ("grid", "cooperative=True")]:
        kernel = module.kernel(name)
        with pytest.warns(UserWarning, match=words) as warned:
            kernel[1, 1], kernel.launcher(2, 32)
        assert len(warned) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "words"), [("dynamic", "may use dynamic shared"), ("grid", "cooperative=True")])
def test_the_hint_comes_with_the_fault(device, nvidia, name, words):
    code = rc.compile(GRID + DYNAMIC, target=device, output="cubin").images[0].data
    program = (
        "import sys, rawconv as rc; dev = rc.Device('cuda'); y = dev.array([40000, 0, 0], 'float32'); "
        f"dev.load(sys.stdin.buffer.read()).kernel({name!r})[2, 32](y); dev.synchronize()"
    )
    done = subprocess.run([sys.executable, "-c", program], input=code, capture_output=True, timeout=60)
    assert b"KernelError" in done.stderr and words.encode() in done.stderr, done.stderr

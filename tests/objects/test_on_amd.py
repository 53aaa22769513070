"""Loading and launching on an AMD device, whose instructions are interpreted."""

import json

import numpy as np
import pytest

from tests.objects import building

OTHER_HIP = 'extern "C" __attribute__((global)) void other(int* p) { *p = 7; }'


@pytest.fixture
def device():
    building.tool("clang")
    from tests.amd.rig.toolchain import emulated_device

    return emulated_device("gfx942")


def test_an_amd_device_loads_its_image_from_a_library(device):
    units = [building.bundle(compressed_version=3), building.bundle(OTHER_HIP)]
    library = building.host({".hip_fatbin": units, ".nv_fatbin": [building.fatbin()]}, "-shared", align=4096)
    module = device.load(library)
    whole, real = device.zeros(1, "int32"), device.zeros(5, "float64")
    module.kernel("other")[1, 1](whole)
    module.kernel("fill")[1, 1](real, 2, 0.5)
    assert (whole.numpy()[0], real.numpy()[4]) == (7, 2.5)


def test_an_hsaco_launches_with_its_block_lds_and_scratch(device, tmp_path):
    source = """
    extern "C" __attribute__((global)) void reverse(int* x, int* global_scratch, int* profile_scratch) {
      extern __attribute__((shared)) int tile[];
      int thread = __builtin_amdgcn_workitem_id_x();
      tile[thread] = thread;
      __builtin_amdgcn_s_barrier();
      x[thread] = tile[127 - thread] + (global_scratch != nullptr) + (profile_scratch != nullptr);
    }"""
    metadata = {"name": "reverse", "num_warps": 2, "shared": 512, "profile_scratch_size": 0}
    path = tmp_path / "reverse.hsaco"
    path.write_bytes(building.hsaco(source))
    path.with_suffix(".json").write_text(json.dumps(metadata))
    x = device.zeros(128, "int32")
    device.load(path).kernel().launcher(1)(x)
    np.testing.assert_array_equal(x.numpy(), np.arange(128)[::-1])

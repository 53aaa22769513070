"""Only the stand-in can tell which GPU a kernel went to."""

import threading

import numpy as np
import pytest

import rawconv as rc
from rawconv.drivers.hip import api as hip_api
from rawconv.drivers.hip import backend as hip

SOURCE = 'extern "C" __global__ void mark(int* x, int value) { *x = value; }'


def test_each_gpu_is_described():
    infos = [rc.Device(f"hip:{index}").info for index in range(hip.device_count())]
    assert [info.pci_bus_id for info in infos] == ["0000:02:00.0", "0000:03:00.0"]
    info = infos[1]
    assert (info.index, info.name, info.target) == (1, "Emulated (not a GPU)", "gfx942:sramecc+:xnack-")
    assert (info.driver, info.memory, info.multiprocessors, info.warp_size) == ("6.3", 4 << 30, 4, 64)
    assert (info.max_threads, info.max_shared, info.l2_size) == (1024, 64 << 10, 1 << 20)
    with pytest.raises(rc.NoDeviceError, match="hip:2"):
        rc.Device("hip:2")


@pytest.mark.parametrize(("index", "current"), [(0, 1), (1, 0), (1, 1)])
def test_a_launch_goes_to_its_own_gpu_and_leaves_the_current_one_alone(stand_in, index, current):
    api, device, seen = hip_api.load(), rc.Device(f"hip:{index}"), []

    def work():
        api.call("hipSetDevice", current)
        x = device.zeros(1, "i4")
        device.load(rc.compile(SOURCE, target=device)).kernel()[1, 1](x, np.int32(7))
        device.synchronize()
        seen.extend([stand_in.last_gpu, x.numpy()[0], api.get("hipGetDevice")])

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [index, 7, current]

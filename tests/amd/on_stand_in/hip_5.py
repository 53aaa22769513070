"""What HIP 5.2 cannot do is refused. test_real_hip.py runs these on that version."""

import pytest

import rawconv as rc


def test_it_is_hip_5(device):
    assert (device.info.driver, device.info.target, device.info.memory) == ("5.2", "gfx90a:sramecc+:xnack-", 4 << 30)


def test_a_graph_is_refused(device):
    with pytest.raises(rc.DeviceError, match=r"HIP 5\.2 cannot capture"), device.stream().capture():
        pass


def test_a_cooperative_launch_is_refused(device):
    kernel = device.load(rc.compile('extern "C" __global__ void k() {}', target=device)).kernel()
    with pytest.raises(rc.ArgumentError, match="no cooperative launch"):
        kernel.launcher(1, 1, cooperative=True)()

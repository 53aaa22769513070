import pytest

import rawconv as rc


@pytest.fixture(scope="session")
def cpu():
    """For what only the CPU device does, whichever device the other tests run on."""
    return rc.Device("cpu")


@pytest.fixture(scope="session")
def hopper_cpu():
    return rc.Device("cpu:sm_90")


@pytest.fixture(scope="session")
def h100(device, hopper_cpu):
    """What must give the recorded results: the emulated Hopper, or a real one, which checks the recordings."""
    if not device.info.emulated and device.info.target != "sm_90":
        pytest.skip("the recordings are an H100's")
    return hopper_cpu if device.info.emulated else device

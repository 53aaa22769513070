import pytest

from tests.verify import kernels


@pytest.fixture(scope="session")
def module(device):
    return device.load(kernels.code())


@pytest.fixture
def saxpy(module):
    return kernels.launcher(module, "saxpy", kernels.SAXPY)


@pytest.fixture
def copy(module):
    return kernels.launcher(module, "copy", "const float* x, float* y, int n, int step_x, int step_y")

"""These tests run on whichever device is chosen, so their kernels keep to what CUDA and HIP have in common."""

import pytest

import rawconv as rc
from tests.runtime.kernels import COMMON, SAXPY


@pytest.fixture(scope="session")
def build(device):
    return lambda source, **options: device.load(rc.compile(source, target=device, **options))


@pytest.fixture(scope="session")
def module(build):
    return build(COMMON)


@pytest.fixture(scope="session")
def saxpy(module):
    return module.kernel("saxpy", SAXPY)


@pytest.fixture
def ptx(device):
    if device.info.kind == "hip":
        pytest.skip("needs a device that runs PTX")


@pytest.fixture
def nvidia(device):
    if device.info.kind != "cuda":
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def hopper(device, nvidia):
    if int(device.info.target.removeprefix("sm_")) < 90:
        pytest.skip("needs sm_90 or later")

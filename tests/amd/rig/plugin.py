"""The pytest plugin of a run on the stand-in, which carries the interpreter's failures to the tests."""

import pytest

from tests.amd.rig import stand_in as _stand_in

_attached = _stand_in.attach()


@pytest.fixture
def stand_in():
    return _attached


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test fails if the interpreter did, even where it never looked at the kernel's result."""
    from rawconv.drivers.hip import api as hip_api

    try:
        return (yield)
    finally:
        hip_api.load().functions["hipDeviceSynchronize"]()
        _attached.raise_failures()


def pytest_runtest_teardown(item):
    _attached.raise_failures()

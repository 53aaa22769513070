"""Tests run on the CPU device unless RAWCONV_DEVICE names another. Those marked `gpu` need one that is real."""

import importlib.util
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("RAWCONV_DEVICE", "cpu")
if "RAWCONV_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="rawconv-tests-")
    os.environ["RAWCONV_CACHE"] = _cache.name

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    if os.environ.get("CI") == "true" and not importlib.util.find_spec("torch"):
        raise pytest.UsageError("CI must not skip the tests against PyTorch: install the dev-torch extra")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and os.environ["RAWCONV_DEVICE"] == "cpu":
        pytest.skip("needs a GPU: run tools/test-gpu on a machine that has one")

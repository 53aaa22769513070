"""A pytest plugin with a `device` fixture. Every pytest run loads it, so it imports nothing heavy."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from rawconv.runtime.device import Device

DEFAULT_DEVICE = "cpu"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("rawconv").addoption(
        "--rawconv-device",
        metavar="SPEC",
        help=f"what the `device` fixture opens, such as cuda:0 (default: RAWCONV_DEVICE, else {DEFAULT_DEVICE})",
    )


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> Device:
    """The rawconv device named by --rawconv-device or RAWCONV_DEVICE, else the CPU device.

    A device that was asked for and cannot be opened is an error: skipping would let a broken GPU job pass.
    """
    from rawconv.runtime.device import Device

    spec = pytestconfig.getoption("--rawconv-device") or os.environ.get("RAWCONV_DEVICE") or DEFAULT_DEVICE
    return Device(spec)

"""Which back ends and devices this machine has."""

import importlib
import re
from dataclasses import dataclass
from typing import Any

from rawconv.drivers.backend import Backend, DeviceInfo
from rawconv.errors import ArgumentError, DeviceError, NoDeviceError

GPU_KINDS = ("cuda", "hip")
_MODULES = {"cuda": "rawconv.drivers.cuda.backend", "hip": "rawconv.drivers.hip.backend", "cpu": "rawconv.cpu.backend"}


@dataclass(frozen=True)
class Finding:
    """One back end's devices, or why it has none."""

    kind: str
    devices: tuple[DeviceInfo, ...] = ()
    error: DeviceError | None = None

    @property
    def failed(self) -> bool:
        """Whether a driver is there and does not work."""
        return self.error is not None and not isinstance(self.error, NoDeviceError)


def parse_name(name: str) -> tuple[str, int]:
    found = re.fullmatch(r"(cuda|hip|cpu)(?::(\d{1,6}))?", name.strip().lower(), re.ASCII)
    if not found:
        raise ArgumentError(f'{name!r} is not a device: expected "cuda", "hip" or "cpu", or one such as "cuda:1"')
    return found[1], int(found[2] or 0)


def spec_of(kind: str, index: int) -> str:
    return "cpu" if (kind, index) == ("cpu", 0) else f"{kind}:{index}"


def open_backend(kind: str, index: int) -> Backend:
    backend: Backend = _module(kind).open_device(index)
    return backend


def first_gpu_kind() -> tuple[str | None, list[str]]:
    """The first back end with a GPU, and why those before it have none. A driver that fails raises."""
    reasons = []
    for kind in GPU_KINDS:
        try:
            _module(kind).device_count()
        except NoDeviceError as error:
            reasons.append(str(error))
        else:
            return kind, reasons
    return None, reasons


def survey() -> list[Finding]:
    findings = []
    for kind in _MODULES:
        devices = []
        try:
            for index in range(_module(kind).device_count()):
                devices.append(open_backend(kind, index).info)
        except DeviceError as error:
            findings.append(Finding(kind, tuple(devices), error))
        else:
            findings.append(Finding(kind, tuple(devices)))
    return findings


def _module(kind: str) -> Any:
    return importlib.import_module(_MODULES[kind])

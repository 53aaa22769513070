"""Which devices this machine has."""

import functools
import os
import warnings
from dataclasses import dataclass, field

from rawconv.drivers import registry
from rawconv.drivers.backend import DeviceInfo
from rawconv.errors import DeviceError, NoDeviceError

registry.register("cpu", "rawconv.cpu.backend", emulates="sm_80")  # here, since it is built on the drivers' layer


@dataclass
class Survey:
    """The devices by name, and the errors of the back ends or single devices that are not among them."""

    devices: dict[str, DeviceInfo] = field(default_factory=dict)
    errors: list[tuple[str, DeviceError]] = field(default_factory=list)  # with the back end's kind


def survey() -> Survey:
    found = Survey()
    for kind in registry.kinds():
        try:
            count = registry.provider(kind).device_count()
        except DeviceError as error:
            found.errors.append((kind, error))
            continue
        for index in range(count):
            name = str(registry.DeviceName(kind, index))
            try:
                found.devices[name] = registry.provider(kind).describe(index)
            except DeviceError as error:
                found.errors.append((kind, DeviceError(f"{name}: {error}")))
    return found


def default_name() -> str:
    return os.environ.get("RAWCONV_DEVICE", "").strip() or _first_gpu_or_cpu()


def named_cpu_device() -> str | None:
    """RAWCONV_DEVICE, if it names a CPU device."""
    name = os.environ.get("RAWCONV_DEVICE", "").strip()
    return name if name.lower().startswith("cpu") else None


@functools.cache
def _first_gpu_or_cpu() -> str:
    """A driver that is there and fails raises."""
    reasons = []
    for kind in registry.gpu_kinds():
        try:
            registry.provider(kind).device_count()
        except NoDeviceError as error:
            reasons.append(str(error).rstrip("."))
        else:
            return kind
    why = "; ".join(reasons)
    message = f"Using the CPU device, which emulates a GPU slowly: {why}. RAWCONV_DEVICE=cpu silences this."
    warnings.warn(message, RuntimeWarning, stacklevel=4)
    return "cpu"

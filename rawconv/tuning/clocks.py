"""The SM clock and the reasons for throttling, from NVML where it is installed."""

import ctypes
import functools
from dataclasses import dataclass

from rawconv.drivers.backend import DeviceInfo

_NVML_CLOCK_SM = 1
# The bits of nvmlClocksThrottleReasons that slow a busy GPU; idling and clocks set on purpose are left out.
_THROTTLE_REASONS = {
    0x04: "the power cap",
    0x08: "a hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "the power brake",
}


@dataclass(frozen=True)
class Reading:
    mhz: int
    top_mhz: int
    throttled_by: frozenset[str]


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
        return library if library.nvmlInit_v2() == 0 else None
    except (OSError, AttributeError):
        return None


@functools.cache
def _handle(pci_bus_id: str) -> ctypes.c_void_p | None:
    """By bus address, since NVML ignores CUDA_VISIBLE_DEVICES and so numbers devices differently."""
    library, handle = _library(), ctypes.c_void_p()
    if library is None:
        return None
    if library.nvmlDeviceGetHandleByPciBusId_v2(pci_bus_id.encode(), ctypes.byref(handle)) == 0:
        return handle
    count = ctypes.c_uint()  # some containers hide bus addresses; one GPU leaves no doubt
    if library.nvmlDeviceGetCount_v2(ctypes.byref(count)) == 0 and count.value == 1:
        return handle if library.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(handle)) == 0 else None
    return None


def read(info: DeviceInfo) -> Reading | None:
    """The clock now, or None where NVML cannot tell."""
    if info.kind != "cuda" or (library := _library()) is None or (handle := _handle(info.pci_bus_id)) is None:
        return None
    now, top, reasons = ctypes.c_uint(), ctypes.c_uint(), ctypes.c_ulonglong()
    if library.nvmlDeviceGetClockInfo(handle, _NVML_CLOCK_SM, ctypes.byref(now)):
        return None
    if library.nvmlDeviceGetMaxClockInfo(handle, _NVML_CLOCK_SM, ctypes.byref(top)) or not (now.value and top.value):
        return None
    library.nvmlDeviceGetCurrentClocksThrottleReasons(handle, ctypes.byref(reasons))
    return Reading(
        now.value, top.value, frozenset(why for bit, why in _THROTTLE_REASONS.items() if reasons.value & bit)
    )

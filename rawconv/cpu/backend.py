"""The CPU device: which emulator stands for which chip."""

from rawconv.cpu.ptx.backend import PtxBackend
from rawconv.cpu.ptx.chips import AMPERE, CHIPS
from rawconv.drivers.backend import Backend, DeviceInfo
from rawconv.errors import NoDeviceError


def device_count() -> int:
    return 1


def open_device(index: int) -> Backend:
    if index != 0:
        raise NoDeviceError(f"there is no cpu:{index}; there is one CPU device")
    return PtxBackend(AMPERE)


def describe(index: int) -> DeviceInfo:
    return open_device(index).info


def open_target(target: str) -> Backend:
    if target.startswith("gfx"):
        from rawconv.cpu.amdgpu.backend import AmdgpuBackend

        return AmdgpuBackend(target)
    if chip := CHIPS.get(target.removesuffix("a")):
        return PtxBackend(chip)
    raise NoDeviceError(f"the CPU device does not emulate {target}")

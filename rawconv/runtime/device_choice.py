"""The device for a command that is given code, and perhaps no device."""

from collections.abc import Sequence

from rawconv.cpu.amdgpu import chips
from rawconv.objects.image import CodeObject
from rawconv.objects.selection import suits
from rawconv.runtime.core.base import BaseDevice
from rawconv.runtime.device import Device


def device_for(codes: Sequence[CodeObject], requested: BaseDevice | str | None, ran_on: str = "") -> Device:
    """The device asked for, or else the default one; but an emulated chip where only that can run the code.

    Emulation presents the target that the code `ran_on` if it can, since chips differ in their sums and their waves.
    """
    device = Device(requested)
    if requested is not None and requested != "cpu":
        return device
    can_run = all(_runs(device, code) for code in codes)
    if can_run and device.spec != "cpu":
        return device
    if (twin := _twin_of(ran_on)) and all(_runs(twin, code) for code in codes):
        return twin
    target = None if can_run else chips.emulated_target(codes)
    return Device(f"cpu:{target}") if target else device


def _twin_of(target: str) -> Device | None:
    chip = target.partition(":")[0]
    return Device(f"cpu:{chip}") if chip in (*chips.TARGETS, "sm_90") else None


def _runs(device: Device, code: CodeObject) -> bool:
    if device.info.emulated and not device.info.is_amd:
        return any(image.format == "ptx" for image in code.images)
    return any(suits(image, device.info.target) for image in code.images)

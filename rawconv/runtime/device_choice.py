"""The device for a command that is given code, and perhaps no device."""

from collections.abc import Sequence

from rawconv.cpu.amdgpu import chips
from rawconv.objects.image import CodeObject
from rawconv.objects.selection import suits
from rawconv.runtime.core.base import BaseDevice
from rawconv.runtime.device import Device


def device_for(codes: Sequence[CodeObject], requested: BaseDevice | str | None) -> Device:
    """The device asked for, or else the default one; but an emulated AMD chip where only that can run the code."""
    device = Device(requested)
    is_open_choice = requested is None or requested == "cpu"
    if not is_open_choice or all(_runs(device, code) for code in codes):
        return device
    target = chips.emulated_target(codes)
    return Device(f"cpu:{target}") if target else device


def _runs(device: Device, code: CodeObject) -> bool:
    if device.info.emulated and not device.info.is_amd:
        return any(image.format == "ptx" for image in code.images)
    return any(suits(image, device.info.target) for image in code.images)

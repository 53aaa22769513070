"""Devices, arrays, streams, modules and launches."""

from rawconv.runtime.core import base


def _open_device(name: str) -> base.BaseDevice:
    from rawconv.runtime.device import Device

    return Device(name)


base.open_device = _open_device

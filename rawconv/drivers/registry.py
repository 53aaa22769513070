"""The back ends, and the names of their devices. Each is one module, imported when it is first needed."""

import importlib
import re
from typing import NamedTuple, Protocol, cast

from rawconv.drivers.backend import Backend, DeviceInfo
from rawconv.errors import ArgumentError

_NAME = re.compile(r"([a-z]+)(?::(?:(\d{1,6})|([a-z]\w{1,30})))?", re.ASCII)
_modules = {"cuda": "rawconv.drivers.cuda.backend", "hip": "rawconv.drivers.hip.backend"}
_default_targets: dict[str, str] = {}  # of the emulators


class Provider(Protocol):
    """The module of a back end."""

    def device_count(self) -> int:
        """NoDeviceError where there is no driver or no device, and DeviceError where the driver fails."""

    def describe(self, index: int) -> DeviceInfo:
        """Without opening the device: a context takes memory, and a busy GPU refuses one."""

    def open_device(self, index: int) -> Backend: ...

    def open_target(self, target: str) -> Backend:
        """Only an emulator has this: the device that presents itself as another chip."""


class DeviceName(NamedTuple):
    kind: str
    index: int = 0  # type: ignore[assignment]
    target: str | None = None  # the chip that an emulator presents, unless it is its default

    def __str__(self) -> str:
        if self.kind in _default_targets and not self.index:
            return f"{self.kind}:{self.target}" if self.target else self.kind
        return f"{self.kind}:{self.index}"


def register(kind: str, module: str, *, emulates: str | None = None) -> None:
    """`module` is a Provider. An emulator names the target that it presents by default."""
    _modules[kind] = module
    if emulates:
        _default_targets[kind] = emulates


def kinds() -> list[str]:
    return list(_modules)


def gpu_kinds() -> list[str]:
    return [kind for kind in _modules if kind not in _default_targets]


def provider(kind: str) -> Provider:
    return cast(Provider, importlib.import_module(_modules[kind]))


def match(text: str) -> DeviceName | None:
    found = _NAME.fullmatch(text.strip().lower())
    if not found or found[1] not in (_default_targets if found[3] else _modules):
        return None
    kind, index, target = found.groups()
    return DeviceName(kind, int(index or 0), None if target == _default_targets.get(kind) else target)


def parse(text: str) -> DeviceName:
    if (name := match(text)) is None:
        *others, last = (f'"{kind}"' for kind in _modules)
        raise ArgumentError(
            f'{text!r} is not a device: expected {", ".join(others)} or {last}, or one such as "cuda:1" or "cpu:sm_90"'
        )
    return name


def open_backend(name: DeviceName) -> Backend:
    found = provider(name.kind)
    return found.open_target(name.target) if name.target else found.open_device(name.index)

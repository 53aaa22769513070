"""A case set up on a device: fresh memory between canaries, and its launches pointed at that memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rawconv.errors import ArgumentError, DeviceError, FormatError, LoadError
from rawconv.runtime import tensor_maps
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.runtime.kernel import Kernel
from rawconv.runtime.launcher import Launcher
from rawconv.runtime.module import Module
from rawconv.text import counted
from rawconv.verify import numbers
from rawconv.verify.case import ALIGNMENT, POINTER_SIZE, Bytes, Case, Region, Step, View, arguments
from rawconv.verify.case.links import Move
from rawconv.verify.worker import on_the_clock

MIN_CANARY = 256 << 10  # bytes on each side; between these limits, as long as the region
MAX_CANARY = 4 << 20
CANARY_PERIOD = 4096
CANARY_EXPONENTS = range(0x3D, 0x43)

Distances = NDArray[np.intp]


@dataclass(frozen=True)
class Run:
    """For each region: its bytes before and after, and how far below and above it canaries changed, from 0."""

    before: tuple[Bytes, ...]
    after: tuple[Bytes, ...]
    broken_canaries: tuple[tuple[Distances, Distances], ...]


@dataclass(frozen=True)
class Launches:
    """A stage's packed launches, as one launch that takes no arguments."""

    device: Device
    name: str
    packed: tuple[tuple[Launcher, bytes], ...]
    stream: Any = None
    params: tuple[()] = ()
    kept: object = None  # what owns their memory

    def on(self, stream: Any) -> "Launches":
        return replace(self, stream=stream)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for launcher, data in self.packed:
            launcher.raw(data, self.stream)


@dataclass(frozen=True)
class _Home:
    below: DeviceArray
    body: DeviceArray
    above: DeviceArray
    address: int  # of the body, which an empty one does not know


class Stage:
    """Without `kernels`, one a step, the case's code is loaded afresh. `fence` is an alignment, or 0 for none."""

    def __init__(self, device: Device, case: Case, kernels: Sequence[Kernel] | None = None, *, fence: int = 0) -> None:
        if kernels is None and case.hidden:
            raise ArgumentError(
                f"{case.name} cannot run in another process: {', '.join(case.hidden)} is a raw address, which hides "
                "its buffer.\n  Pass the array itself, or rc.ptr(array)."
            )
        self.device, self.case = device, case
        self._kernels = self._load() if kernels is None else kernels
        self._homes = [self._house(region, fence) for region in case.regions]
        self._move = Move(case.regions, [home.address for home in self._homes])
        packed = tuple(map(self._pack, case.steps, self._kernels))
        self.launches = Launches(device, case.name, packed)
        self.notes = tuple(
            f"to stay aligned to {fence} bytes, {buffer.title} ends {counted(slack, 'byte')} short of its fence"
            for buffer in case.buffers
            if fence and (slack := self._homes[buffer.view.region].above.size)
        )

    @property
    def addresses(self) -> list[int]:
        """Of the regions."""
        return [home.address for home in self._homes]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._homes.clear()  # a traceback that holds the stage must not hold its memory

    def restore(self) -> None:
        for region, home in zip(self.case.regions, self._homes, strict=True):
            home.body.copy_from(self._move.forth(region, region.data))

    def run(self, poisoned: Sequence[View], poison: int, varied: Sequence[int]) -> Run:
        """Restore every region, launch, and read all back. The regions in `varied` get other canaries."""
        before = [region.data for region in self.case.regions]
        for view in poisoned:
            if before[view.region] is self.case.regions[view.region].data:
                before[view.region] = before[view.region].copy()
            target = numbers.bits(view.over(before[view.region]))
            target[...] = np.full(target.itemsize, poison, np.uint8).view(target.dtype)[0]
        canaries = []
        for number, home in enumerate(self._homes):
            canaries.append([_canary(side, number, number in varied) for side in (home.below, home.above)])
            home.below.copy_from(canaries[-1][0])
            home.above.copy_from(canaries[-1][1])
            home.body.copy_from(self._move.forth(self.case.regions[number], before[number]))
        try:
            with on_the_clock():
                self.launches()
                self.device.synchronize()
        except DeviceError as error:
            raise arguments.naming(self.case.name, error) from None
        broken = tuple(
            (np.flatnonzero((home.below.numpy() != below)[::-1]), np.flatnonzero(home.above.numpy() != above))
            for home, (below, above) in zip(self._homes, canaries, strict=True)
        )
        after = map(self._move.back, self.case.regions, (home.body.numpy() for home in self._homes))
        return Run(tuple(before), tuple(after), broken)

    def _load(self) -> list[Kernel]:
        modules = [self.device.load(code.read()) for code in self.case.codes]
        return [modules[step.code].kernel(step.kernel) for step in self.case.steps]

    def _house(self, region: Region, fence: int) -> _Home:
        size = len(region.data)
        if region.variable is not None:
            code, name = region.variable
            module = next(
                (k.module for k, s in zip(self._kernels, self.case.steps, strict=True) if s.code == code), None
            )
            if not isinstance(module, Module) or (whole := module.variable(name)).size != size:
                raise LoadError(f"the variable {name} had {size} bytes, and no longer does")
            return _Home(whole[:0], whole, whole[:0], whole.address)
        margin = min(MAX_CANARY, max(MIN_CANARY, size // ALIGNMENT * ALIGNMENT))
        start, after = margin + region.misalignment, margin
        if fence:  # the CPU device checks every access against an allocation's exact size, which is as good
            after = 0 if self.device.info.emulated else -(start + size) % fence
        whole = self.device.empty(start + size + after, "uint8", fenced=bool(fence) and not self.device.info.emulated)
        return _Home(whole[:start], whole[start : start + size], whole[start + size :], whole.address + start)

    def _pack(self, step: Step, kernel: Kernel) -> tuple[Launcher, bytes]:
        params = kernel.signature.as_stated().explicit
        had, has = [len(value) for value in step.values], [param.size for param in params]
        if had != has:
            name = kernel.signature.short_name
            raise LoadError(f"the ABI of {name} changed: its parameters had {had} bytes, and now have {has}")
        values = [bytearray(value) for value in step.values]
        for pointer in step.addresses:
            address = self._homes[pointer.region].address + pointer.offset
            values[pointer.param][pointer.at : pointer.at + POINTER_SIZE] = address.to_bytes(POINTER_SIZE, "little")
        for slot in step.maps:
            try:
                rebuilt = tensor_maps.rebuild(self.device, self._homes[slot.region].address + slot.offset, slot.recipe)
            except (LookupError, TypeError) as error:
                raise FormatError(f"cannot make a tensor map from its recipe: {error}") from None
            values[slot.param][slot.at : slot.at + len(rebuilt.data)] = rebuilt.data
        data = bytearray(kernel.size)
        for param, value in zip(params, values, strict=True):
            start = param.offset or 0
            data[start : start + param.size] = value
        return kernel.configured(step.config), bytes(data)


def _canary(side: DeviceArray, region: int, varied: bool) -> Bytes:
    """Noise that differs between regions, so that copying one canary over another shows.

    As floats of any width it is near 1, so that adding to it shows too: a huge value or a NaN would absorb the sum.
    """
    pattern = np.random.default_rng([region, varied]).integers(0, 256, CANARY_PERIOD, np.uint8)
    pattern[1 - side.address % 2 :: 2] = CANARY_EXPONENTS[(region + varied) % len(CANARY_EXPONENTS)]
    return np.resize(pattern, side.size)

"""Turn a call into a Case without running it: watch its launches, and find what their bytes point to."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

from rawconv.abi import coverage
from rawconv.objects.image import CodeObject
from rawconv.runtime.array import DeviceArray
from rawconv.runtime.device import Device
from rawconv.runtime.interop import pools
from rawconv.runtime.kernel import Kernel
from rawconv.runtime.launching import observers
from rawconv.runtime.launching.observers import Launch
from rawconv.runtime.module import Module
from rawconv.verify import numbers
from rawconv.verify.case import (
    ALIGNMENT,
    POINTER_SIZE,
    TENSOR_MAP_SIZE,
    Address,
    Buffer,
    Bytes,
    Case,
    Code,
    MapSlot,
    Region,
    Step,
    View,
    arguments,
    reach,
)
from rawconv.verify.case.arguments import Call, Launchable
from rawconv.verify.case.roles import Role
from rawconv.verify.case.slots import Slot, slots_of, values_of

Span = tuple[int, int]
Snapshots = dict[Span, Bytes]  # of arguments' memory, for a caller who records often and knows that it is unchanged

PLAUSIBLE_ADDRESSES = range(1 << 40, 1 << 48)  # where drivers map device memory
_MOST_FOLLOWED = 4096  # of one array's words


@dataclass(frozen=True)
class Recording:
    """A case, and its ties to this process."""

    case: Case
    kernels: tuple[Kernel, ...] | None  # one a step; None for a capture's, whose code is loaded afresh
    sources: tuple[Any, ...]  # one a buffer: the caller's array, or None
    homes: tuple[DeviceArray, ...]  # one a region: the memory that it was read from

    def download(self) -> tuple[Bytes, ...]:
        return tuple(home.numpy() for home in self.homes)

    def unjudged(self) -> list[str]:
        """A note for each kernel that has bytes of unknown type, where the call gave no array."""
        arrays = {buffer.position for buffer in self.case.buffers if not buffer.private}
        notes = []
        for kernel in dict.fromkeys(self.kernels or ()):
            given = {kernel.params[at].offset for at in arrays if at is not None and at < len(kernel.params)}
            spans = [s for s in coverage.unjudged(kernel.signature) if s.size >= POINTER_SIZE and s.offset not in given]
            if spans:
                notes.append(
                    f"no type is known for {coverage.in_words(spans)}. Words there that point into device memory "
                    f"were followed, but nothing else was judged: {coverage.ADVICE}"
                )
        return notes

    def write_back(self, results: Sequence[Bytes], cast: Sequence[Role]) -> None:
        """Put what a run wrote where it was allowed to into the real buffers."""
        for number, (region, home) in enumerate(zip(self.case.regions, self.homes, strict=False)):
            pairs = zip(self.case.buffers, cast, strict=True)
            views = [buffer.view for buffer, role in pairs if buffer.view.region == number and role != "input"]
            if views:
                merged = region.data.copy()
                for view in views:
                    numbers.bits(view.over(merged))[...] = numbers.bits(view.over(results[number]))
                home.copy_from(merged)


def record(launch: Launchable, call: Call, snapshots: Snapshots | None = None) -> Recording:
    launches: list[Launch] = []
    thread = threading.get_ident()

    def swallow(seen: Launch) -> bool:
        if threading.get_ident() != thread:
            return False
        launches.append(seen)
        return True

    with observers.observing(swallow):
        launch(*call.args, **call.kwargs)
    return of_launches(arguments.name_of(launch), launches, call, snapshots)


def of_launches(name: str, launches: Sequence[Launch], call: Call, snapshots: Snapshots | None = None) -> Recording:
    return _Recorder(call, launches).finish(name, {} if snapshots is None else snapshots)


def code_of(code: CodeObject, kernels: Collection[str]) -> Code:
    return Code(code.origin, tuple(image.data for image in code.images if any(k in image.kernels for k in kernels)))


@dataclass(frozen=True)
class _Known:
    """Memory of known extent."""

    array: DeviceArray
    name: str
    position: int | None = None
    const: bool = False
    private: bool = False
    source: Any = None
    variable: tuple[int, str] | None = None
    may_point: bool = False  # its type is unknown, and it is no workspace


class _Recorder:
    def __init__(self, call: Call, launches: Sequence[Launch]) -> None:
        self._device: Device = call.device
        self._launches = launches
        self._modules = list(dict.fromkeys(cast(Module, launch.kernel.module) for launch in launches))
        self._known = [_Known(f.array, f.name, f.position, f.const, source=f.source) for f in call.arrays]
        self._raw = {address: (name, position) for name, position, address in call.addresses}
        self._has_arguments = bool(call.args or call.kwargs)  # a raw launch has only bytes
        self._single = call.single
        self._hidden: list[str] = []
        self._notes: list[str] = []
        for number, module in enumerate(self._modules):
            symbols = {module.code.aliases.get(name, name): array for name, array in module.variables.items()}
            self._known += [_Known(array, symbol, variable=(number, symbol)) for symbol, array in symbols.items()]
        self._slots = [[slot for slot in slots_of(launch) if self._locate(slot)] for launch in launches]
        self._is_linked = self._follow_tables()
        self._spans = _merge([known.array.extent for known in self._known])

    def _locate(self, slot: Slot) -> bool:
        """Whether the slot points into known memory, which grows by any allocation of ours that it points into."""
        extents = [known.array.extent for known in self._known]
        if any(low <= slot.address < high for low, high in extents):
            return True
        passed = slot.position if self._single and self._has_arguments else None
        name, position = self._raw.get(slot.address, (slot.label, passed))
        title = Buffer.title_of(name, position)
        if allocation := self._allocation_at(slot.address):
            start, size = allocation
            if position is not None:
                self._notes.append(f"{title} is a raw address, which hides its buffer; its whole allocation was taken")
            elif self._has_arguments:
                name = f"workspace {sum(known.private for known in self._known) + 1}"
            whole = DeviceArray.at(self._device, start, size, "uint8")
            self._known.append(_Known(whole, name, position, private=True, may_point=self._single))
            return True
        if any(slot.address == high for _, high in extents):  # an end pointer
            return True
        if slot.certain or slot.address in self._raw:
            self._hidden.append(title)
            self._notes.append(f"{title} is a raw address, which hides its buffer: that was not guarded or saved")
        elif slot.address in PLAUSIBLE_ADDRESSES:
            self._notes.append(f"{title} looks like a raw address; if it is one, its buffer was not guarded or saved")
        return False

    def _allocation_at(self, address: int) -> tuple[int, int] | None:
        """Of any library. Where a framework's pool holds it, that is the one array, so that canaries can touch it."""
        if ours := self._device.allocation_at(address):
            return ours
        whole = reach.may_be_address(address, is_typed=True) and self._device.backend.allocation_at(address)
        found = whole and (pools.block_at(address) or whole)
        return found if found and found[1] <= reach.DEFAULT_LIMIT else None

    def _follow_tables(self) -> bool:
        """Take in what arrays of pointers, records and variables point to. Whether any does."""
        is_linked = False
        for known in self._known:  # which grows
            dtype = known.array.dtype
            is_table = dtype.kind in "iu" and dtype.itemsize == POINTER_SIZE
            if not (is_table or dtype.names or known.variable or known.may_point):
                continue
            low, high = known.array.extent
            data = DeviceArray.at(self._device, low, high - low, "uint8").numpy()
            extents = [each.array.extent for each in self._known]
            for word in reach.addresses_in(data, low, [start for start, _ in extents])[:_MOST_FOLLOWED].tolist():
                if any(start <= word < end for start, end in extents):
                    is_linked = True
                elif allocation := self._allocation_at(word):
                    array = DeviceArray.at(self._device, *allocation, "uint8")
                    name = f"memory {len(self._known) + 1}, reached through {known.name}"
                    self._known.append(_Known(array, name, may_point=True))
                    extents.append(array.extent)
                    is_linked = True
        return is_linked

    def _place(self, address: int) -> tuple[int, int]:
        """The region of an address, and the offset in it."""
        holding = [number for number, (low, high) in enumerate(self._spans) if low <= address < high]
        (region, *_) = holding or [number for number, (_, high) in enumerate(self._spans) if address == high]
        return region, address - self._spans[region][0]

    def finish(self, name: str, snapshots: Snapshots) -> Recording:
        buffers = tuple(
            Buffer(
                known.name,
                View(*self._place(known.array.address), known.array.shape, known.array.strides, known.array.dtype),
                known.position,
                known.const,
                known.private,
            )
            for known in self._known
        )
        homes = tuple(DeviceArray.at(self._device, low, high - low, "uint8", owner=self) for low, high in self._spans)
        regions = []
        for number, (span, home) in enumerate(zip(self._spans, homes, strict=True)):
            here = [known for known, buffer in zip(self._known, buffers, strict=True) if buffer.view.region == number]
            variable = next((known.variable for known in here if known.variable), None)
            reusable = not any(known.private or known.variable or known.may_point for known in here)
            if reusable and span not in snapshots:
                snapshots[span] = home.numpy()
            data = snapshots[span] if reusable else home.numpy()
            regions.append(Region(data, span[0] % ALIGNMENT, variable, span[0] if self._is_linked else 0))
        codes = tuple(
            code_of(module.code, {launch.kernel.name for launch in self._launches if launch.kernel.module is module})
            for module in self._modules
        )
        steps = tuple(map(self._step, self._launches, self._slots))
        hidden, notes = tuple(dict.fromkeys(self._hidden)), tuple(dict.fromkeys(self._notes))
        info = self._device.info
        case = Case(name, info.name, codes, steps, tuple(regions), buffers, hidden, notes, target=info.target)
        kernels = tuple(cast(Kernel, launch.kernel) for launch in self._launches)
        return Recording(case, kernels, tuple(known.source for known in self._known), homes)

    def _step(self, launch: Launch, slots: Sequence[Slot]) -> Step:
        """Addresses are zeroed in the values, so that the same call gives the same case."""
        values = [bytearray(value) for value in values_of(launch)]
        addresses, maps = [], []
        for slot in slots:
            region, offset = self._place(slot.address)
            size = POINTER_SIZE if slot.recipe is None else TENSOR_MAP_SIZE
            values[slot.param][slot.at : slot.at + size] = bytes(size)
            if slot.recipe is None:
                addresses.append(Address(slot.param, slot.at, region, offset))
            else:
                maps.append(MapSlot(slot.param, slot.at, region, offset, slot.recipe))
        code = self._modules.index(cast(Module, launch.kernel.module))
        return Step(code, launch.kernel.name, launch.config, tuple(map(bytes, values)), tuple(addresses), tuple(maps))


def _merge(extents: Sequence[Span]) -> list[Span]:
    """Join the spans that overlap. Those that only touch stay apart, so that each gets canaries of its own."""
    merged: list[Span] = []
    for low, high in sorted(set(extents), key=lambda span: (span[0], -span[1])):
        if merged and low < merged[-1][1]:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))

    def first_use(span: Span) -> int:
        return next(number for number, (low, high) in enumerate(extents) if span[0] <= low and high <= span[1])

    return sorted(merged, key=first_use)  # so that a case does not depend on where its memory happens to lie

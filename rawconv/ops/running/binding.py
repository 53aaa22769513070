"""Running a program again and again without packing its arguments again."""

import contextlib
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rawconv.errors import Error
from rawconv.kernels.family import Step
from rawconv.runtime.launcher import Launcher
from rawconv.runtime.launching import observers

Addresses = tuple[int, ...]

_REMEMBERED = 256  # sets of addresses
_ALIGNMENT = 256  # a program decides on no more of an address than its remainder by this
_SHIFT = 0x1_0305_0700  # aligned, and with bits in every other byte, so that anything computed from an address shows
_WORD = struct.Struct("<Q")


class Packed(NamedTuple):
    launcher: Launcher
    data: bytes
    step: Step  # keeps alive what the bytes point to


class _Movable(NamedTuple):
    """A packed launch, and the words in it that are an address plus a constant."""

    packed: Packed
    pointers: list[tuple[int, int, int]]  # where the word is, which address it follows, and the constant

    def moved(self, addresses: Addresses) -> Packed:
        data = bytearray(self.packed.data)
        for position, index, constant in self.pointers:
            _WORD.pack_into(data, position, addresses[index] + constant)
        return Packed(self.packed.launcher, bytes(data), self.packed.step)


class Bindings:
    """The packed launches for each set of addresses seen lately. `check` may refuse a new set.

    Binding takes ten times as long as launching, and an allocator may never repeat itself. So after a few sets,
    the launches of an earlier one are moved to the new addresses.
    """

    def __init__(
        self, bind: Callable[[Addresses], Sequence[Step]], check: Callable[[Addresses], None] | None = None
    ) -> None:
        self._bind, self._check = bind, check
        self._packed: dict[Addresses, list[Packed]] = {}
        self._observed: dict[Addresses, list[Packed]] = {}  # never moved, since observers look tensor maps up
        self._movable: dict[Addresses, list[_Movable] | None] = {}  # by the addresses' remainders

    def run(self, addresses: Addresses, stream: int) -> None:
        if observers.active:
            for launcher, data, _ in self._observed.get(addresses) or self._add(self._observed, addresses, self._bound):
                launcher.raw(data, stream)
        else:
            for launcher, data, _ in self._packed.get(addresses) or self._add(self._packed, addresses, self._moved):
                launcher._fire(data, stream)

    def _add(
        self, table: dict[Addresses, list[Packed]], addresses: Addresses, make: Callable[[Addresses], list[Packed]]
    ) -> list[Packed]:
        if self._check is not None:
            self._check(addresses)
        packed = make(addresses)
        if len(table) >= _REMEMBERED:
            with contextlib.suppress(RuntimeError, KeyError):  # another thread may be here too
                del table[next(iter(table))]
        table[addresses] = packed
        return packed

    def _bound(self, addresses: Addresses) -> list[Packed]:
        return [Packed(step.launcher, step.launcher.kernel.pack(*step.args), step) for step in self._bind(addresses)]

    def _moved(self, addresses: Addresses) -> list[Packed]:
        remainders = tuple([address % _ALIGNMENT for address in addresses])
        if movable := self._movable.get(remainders):
            return [launch.moved(addresses) for launch in movable]
        packed = self._bound(addresses)
        if len(self._packed) > 1 and remainders not in self._movable:
            self._movable[remainders] = self._find_pointers(addresses, packed)
        return packed

    def _find_pointers(self, addresses: Addresses, packed: list[Packed]) -> list[_Movable] | None:
        """Bind again with each address shifted by an amount of its own. None if more changes than pointers."""
        shifts = {(index + 1) * _SHIFT: index for index in range(len(addresses))}
        try:
            shifted = self._bound(tuple(addresses[index] + shift for shift, index in shifts.items()))
        except Error:
            return None
        if [_shape_of(each) for each in packed] != [_shape_of(each) for each in shifted]:
            return None
        found = []
        for before, after in zip(packed, shifted, strict=True):
            pointers = []
            for position in range(0, len(before.data), _WORD.size):
                old, new = (int.from_bytes(each.data[position:][: _WORD.size], "little") for each in (before, after))
                if new - old in shifts:
                    pointers.append((position, shifts[new - old], old - addresses[shifts[new - old]]))
                elif new != old:
                    return None
            found.append(_Movable(before, pointers))
        return found


def _shape_of(packed: Packed) -> tuple[object, ...]:
    return packed.launcher.kernel, packed.launcher.config

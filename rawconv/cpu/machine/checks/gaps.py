"""Unused bytes that a thorough run leaves between shared arrays, so that any pointer is caught as it leaves one."""

from typing import NamedTuple

from rawconv.abi.mangled import demangled_text
from rawconv.cpu.machine.access import Access, Piece, Transfer
from rawconv.cpu.machine.faults import Fault
from rawconv.cpu.machine.values import any_set, both, first_set, value_at
from rawconv.text import shortened


class SharedArray(NamedTuple):
    symbol: str
    start: int
    size: int | None  # None: the dynamic one

    def describe(self, address: int) -> str:
        extent = "dynamic" if self.size is None else f"{self.size}-byte"
        name = demangled_text(self.symbol).rpartition("::")[2]
        return f"out-of-bounds access to byte {address - self.start} of the {extent} shared array {shortened(name)}"


class Gap(NamedTuple):
    start: int
    end: int
    before: SharedArray
    after: SharedArray


def overrun(gap: Gap, access: Access, place: Piece | Transfer) -> Fault | None:
    offsets = place.cell * access.size
    inside = (offsets + access.size > gap.start) & (offsets < gap.end)
    if not any_set(inside := inside if isinstance(place, Transfer) else both(place.mask, inside)):
        return None
    where = place.where if isinstance(place, Transfer) else first_set(inside)
    offset = max(gap.start, int(offsets[inside].min() if isinstance(place, Transfer) else value_at(offsets, where)))
    nearer = gap.before if offset - gap.start < gap.end - offset else gap.after
    return Fault(nearer.describe(offset), where, kind="shared-overrun", site=access.site)

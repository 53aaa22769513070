"""What a thread has learned from others by locks, flags and mbarriers: a sparse vector clock.

A view maps a block's number to a time for each of its threads, and an agent's completion to one time. The accesses
before those times happened before whatever the holder of the view does next. Views are never changed in place.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np

from rawconv.cpu.machine.values import Shape, Value

View = dict[Hashable, Value]
Item = TypeVar("Item")

_FEWEST_PRUNED = 256
_MOST_PUT_OFF = 256


def join(views: Iterable[View]) -> View:
    """All that any of them knows. That is one of them, not a copy, where that is cheap to see."""
    largest, *others = sorted({id(view): view for view in views}.values(), key=len, reverse=True)
    joined = largest
    for view in others:
        if joined is not largest and joined.keys().isdisjoint(view):
            joined.update(view)
            continue
        for key, times in view.items():
            known = joined.get(key)
            if known is not times:
                joined = dict(joined) if joined is largest else joined
                joined[key] = times if known is None else np.maximum(known, times)
    return joined


class Channels:
    """What was released to the addresses of one region. Most atomics are never read, so the work is put off."""

    def __init__(self) -> None:
        self._views: dict[int, dict[int | None, View]] = {}  # by address; for all, and for one block's number alone
        self._put_off: list[Callable[[], Iterable[tuple[int, int | None, View]]]] = []

    def __bool__(self) -> bool:
        return bool(self._views or self._put_off)

    def release(self, work: Callable[[], Iterable[tuple[int, int | None, View]]]) -> None:
        """`work` gives addresses, each with a scope and a view."""
        self._put_off.append(work)
        if len(self._put_off) > _MOST_PUT_OFF:
            self.by_address()

    def by_address(self) -> dict[int, dict[int | None, View]]:
        gathered: dict[tuple[int, int | None], list[View]] = {}
        for work in self._put_off:
            for address, scope, view in work():
                gathered.setdefault((address, scope), []).append(view)
        self._put_off = []
        for (address, scope), views in gathered.items():
            channel = self._views.setdefault(address, {})
            channel[scope] = join([channel.get(scope, {}), *views])
        return self._views


class PerThread(Generic[Item]):
    """An object for each thread, where many threads hold the same one. All start with the one numbered 0."""

    def __init__(self, shape: Shape, first: Item) -> None:
        self.ids = np.zeros(shape, np.int64)
        self.items = {0: first}
        self.version = 1  # the number that the next one gets
        self._limit = _FEWEST_PRUNED

    def assign(self, index: Value, item: Item) -> None:
        self.ids[index], self.items[self.version] = self.version, item
        self.version += 1
        if len(self.items) > self._limit:
            self.items = {number: self.items[number] for number in {0, *np.unique(self.ids).tolist()}}
            self._limit = 2 * len(self.items) + _FEWEST_PRUNED

    def share(self, mask: Value, ids: Value) -> None:
        """Give these threads objects that others hold."""
        np.copyto(self.ids, ids, where=mask)
        self.version += 1

    def held_by(self, block: Value, threads: Value) -> dict[int, Item]:
        return {number: self.items[number] for number in set(self.ids[block, threads].tolist())}

    def copy(self) -> "PerThread[Item]":
        twin = PerThread((0, 0), self.items[0])
        twin.ids, twin.items = self.ids.copy(), self.items  # entries are only added, or left to an old dict
        return twin

"""Pointers that are stored in a case's own memory, which must move with it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rawconv.verify.case import Bytes, Region
from rawconv.verify.case.reach import words_of


class Move:
    """From where regions were recorded to where they lie now. Only regions with an origin take part."""

    def __init__(self, regions: Sequence[Region], addresses: Sequence[int]) -> None:
        pairs = [(region, address) for region, address in zip(regions, addresses, strict=True) if region.origin]
        self._forth = [(region.origin, len(region.data), address) for region, address in pairs]
        self._back = [(address, len(region.data), region.origin) for region, address in pairs]

    def forth(self, region: Region, data: Bytes) -> Bytes:
        """A copy with each aligned word that pointed into a region moved; or `data` itself, if none did."""
        if not region.origin or not len(places := pointing_into(words_of(data, region.origin)[0], self._forth)):
            return data
        moved = data.copy()
        _translate(words_of(moved, region.origin)[0], places, self._forth)
        return moved

    def back(self, region: Region, data: Bytes) -> Bytes:
        """The reverse, in place, so that results compare alike wherever a run had its memory."""
        if region.origin:
            words = words_of(data, region.origin)[0]
            places = pointing_into(words, self._back)
            recorded = words_of(region.data, region.origin)[0][places]
            unmoved = np.ones(len(places), bool)
            unmoved[pointing_into(recorded, self._forth)] = False
            _translate(words, places[~(unmoved & (words[places] == recorded))], self._back)
        return data


def pointing_into(words: NDArray[np.uint64], spans: Sequence[tuple[int, int, int]]) -> NDArray[np.intp]:
    """The places of the words that lie in a span or at its end. A span starts with its address and its size."""
    if not spans:
        return np.empty(0, np.intp)
    lowest, highest = min(span[0] for span in spans), max(span[0] + span[1] for span in spans)
    places = np.flatnonzero((words >= lowest) & (words <= highest))
    found = words[places]
    return places[np.logical_or.reduce([(found >= start) & (found <= start + size) for start, size, _ in spans])]


def _translate(words: NDArray[np.uint64], places: NDArray[np.intp], spans: Sequence[tuple[int, int, int]]) -> None:
    old = words[places]
    for start, size, to in sorted(spans):  # so that a start wins over the end of the span before
        inside = (old >= start) & (old <= start + size)
        words[places[inside]] = old[inside] - np.uint64(start) + np.uint64(to)

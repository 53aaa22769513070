"""Patterns in where the wrong elements are."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rawconv.text import counted
from rawconv.verify.findings import Finding

Mask = NDArray[np.bool_]

CHANCE = 1e-3  # a pattern is named only if scattered errors would form it less often than this
SOLID = 0.75  # some elements of a missed tile are right by luck
RARELY_CLEAN = 0.02
MIN_TILE = 8
MAX_TILE = 1024
MAX_PERIOD = 256
PERIOD_WINDOW = 1 << 16
MAX_BORDER = 8
CHANNEL_AXES = ("c", "k")


@dataclass(frozen=True)
class _Axis:
    """One axis, and the indices along it at which something is wrong."""

    number: int
    name: str | None
    hit: Mask

    @property
    def title(self) -> str:
        return f"axis {self.number}" + (f" ({self.name})" if self.name else "")


def find(mask: Mask, wrong: int, names: Sequence[str] | None, checked: Mask | None = None) -> list[Finding]:
    """`checked` marks the elements that were compared, if not all were."""
    total = mask.size if checked is None else int(np.count_nonzero(checked))
    if wrong == total:
        return []
    axes = [
        _Axis(number, names[number] if names else None, _project(mask, number))
        for number, length in enumerate(mask.shape)
        if length > 1
    ]

    def is_telling(region: tuple[slice, ...], *, outside: bool = False) -> bool:
        inside = mask[region].size if checked is None else int(np.count_nonzero(checked[region]))
        share = 1 - inside / total if outside else inside / total
        return bool(share**wrong < CHANCE)

    if checked is None and (tail := _tail(mask, wrong, axes)):
        return [tail]
    found = []
    border = _border(mask, axes)
    if border and is_telling(border[1], outside=True):
        return [border[0]]
    for axis in axes:
        for finding, span in _along(axis, len(axes)):
            if is_telling((slice(None),) * axis.number + (span,)):
                found.append(finding)
                break
    if not found and checked is None:
        found.extend(filter(None, map(_periodic, axes)))
    if not found and checked is None:
        found.extend(filter(None, (_some_slices(axis, wrong) for axis in axes)))
    return found


def _project(mask: Mask, axis: int) -> Mask:
    if mask.size == mask.shape[axis]:
        return mask.reshape(-1)
    folded = mask.reshape(math.prod(mask.shape[:axis]), mask.shape[axis], -1)
    outer = folded[0] if len(folded) == 1 else np.asarray(folded.any(axis=0))
    return np.asarray(outer.any(axis=1))


def _span(hit: Mask) -> tuple[int, int]:
    """The first index that is set, and one past the last."""
    start = len(hit)
    while not hit[max(0, start - PERIOD_WINDOW) : start].any():  # argmax would copy a reversed array whole
        start -= PERIOD_WINDOW
    window = hit[max(0, start - PERIOD_WINDOW) : start]
    return int(hit.argmax()), start - int(window[::-1].argmax())


def _tile_before(first: int, length: int) -> int | None:
    """The tile size that would leave `first` to `length` as the last tile."""
    tile = min(first & -first, MAX_TILE)
    if first and length - first <= tile:
        return tile
    return next(
        (size for size in range(length - first, min(first, MAX_TILE) + 1) if first % size == 0 == size % MIN_TILE), None
    )


def _along(axis: _Axis, rank: int) -> Iterator[tuple[Finding, slice]]:
    length = len(axis.hit)
    first, stop = _span(axis.hit)
    span = slice(first, stop)
    where = f"indices {first} to {stop - 1} of {length} along {axis.title}"
    if stop - first == 1 and rank > 1:
        if axis.name in CHANNEL_AXES:
            yield Finding("one-channel", f"only one channel is wrong: {first} of {length}, along {axis.title}"), span
        elif axis.name:
            yield Finding("one-slice", f"only index {first} of {length} along {axis.title} is wrong"), span
        else:
            message = f"only one channel (or row, or image) is wrong: index {first} of {length} along {axis.title}"
            yield Finding("one-channel", message), span
    elif stop == length and first and (tile := _tile_before(first, length)):
        yield (
            Finding("last-tile", f"only the last tile is wrong: {where}, as if a tile of {tile} missed its tail"),
            span,
        )
    elif stop - first <= length // 2:
        yield Finding("one-range", f"only {where} are wrong"), span


def _tail(mask: Mask, wrong: int, axes: Sequence[_Axis]) -> Finding | None:
    """The last tile of a kernel that tiles the flattened array. Whole rows are better told by their axis."""
    first, stop = _span(mask.reshape(-1))
    length = mask.size - first
    whole_rows = len(axes) > 1 and first % (mask.size // len(axes[0].hit)) == 0
    if stop < mask.size or whole_rows or wrong < SOLID * length or length > mask.size // 2 or first < MIN_TILE:
        return None
    message = f"only the last tile is wrong: the last {counted(length, 'element')}, from position {first}"
    return Finding("last-tile", f"{message}, as if the tail were missed")


def _border(mask: Mask, axes: Sequence[_Axis]) -> tuple[Finding, tuple[slice, ...]] | None:
    """Errors confined to the rim of some axes, at both ends of one of them or along two; and the clean interior."""
    spatial = [axis for axis in axes if axis.name in (None, "d", "h", "w", "m") or (axis.name, mask.ndim) == ("n", 2)]
    for width in range(1, MAX_BORDER + 1):
        usable = [axis for axis in spatial if len(axis.hit) > 2 * width and (axis.hit[0] or axis.hit[-1])]

        def interior(chosen: Sequence[_Axis], width: int = width) -> tuple[slice, ...]:
            numbers = {axis.number for axis in chosen}
            return tuple(slice(width, -width) if number in numbers else slice(None) for number in range(mask.ndim))

        if not usable or mask[interior(usable)].any():
            continue
        for axis in list(usable):
            rest = [other for other in usable if other is not axis]
            if not mask[interior(rest)].any():
                usable = rest
        if len(usable) == 1 and not (usable[0].hit[0] and usable[0].hit[-1]):
            return None
        titles = " and ".join(axis.title for axis in usable)
        message = f"only the border is wrong, {width} deep along {titles}: look at the padding"
        return Finding("border", message), interior(usable)
    return None


def _some_slices(axis: _Axis, wrong: int) -> Finding | None:
    """Far more indices are clean than scattered errors would leave."""
    length, hits = len(axis.hit), int(np.count_nonzero(axis.hit))
    if math.exp(-wrong / length) > RARELY_CLEAN or hits > SOLID * length:
        return None
    first, stop = _span(axis.hit)
    return Finding(
        "some-slices", f"only {hits} of {length} indices along {axis.title} are wrong, {first} to {stop - 1}"
    )


def _periodic(axis: _Axis) -> Finding | None:
    hit = axis.hit[:PERIOD_WINDOW]
    if hit.all() or not hit.any():
        return None
    for period in range(2, min(MAX_PERIOD, len(hit) // 4) + 1):
        if np.array_equal(hit[period:], hit[:-period]):
            phases = np.flatnonzero(hit[:period])
            shown = ", ".join(map(str, phases)) if len(phases) <= 4 else f"{len(phases)} values from {phases[0]}"
            return Finding("periodic", f"wrong only where the index along {axis.title}, modulo {period}, is {shown}")
    return None

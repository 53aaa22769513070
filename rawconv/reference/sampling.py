"""Which outputs to check when there are too many to check them all."""

import math

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_FEWEST = 64
_PRODUCTS_FOR_FEWEST = 1 << 21
_RUN = 4  # neighbours drawn together, which share their inputs in the host's cache


def sample_positions(extents: tuple[int, ...], count: int, depth: int = 1) -> Indices:
    """About `count` sorted flat positions in a grid: its corners, its faces, its first and last tiles, and others.

    There are never very few, unless each is a sum of so great a `depth` as a weight gradient's.
    """
    total, count = math.prod(extents), max(count, min(_FEWEST, _PRODUCTS_FOR_FEWEST // depth), 1)
    if count >= total:
        return np.arange(total)
    rng = np.random.default_rng(0)
    corners = np.meshgrid(*([0, extent - 1] for extent in extents))
    parts = [
        np.ravel_multi_index(corners, extents).reshape(-1),
        np.arange(count // 8),
        total - 1 - np.arange(count // 4),
    ]

    on_each_face = max(1, count // (8 * len(extents)))
    for axis, extent in enumerate(extents):
        for edge in (0, extent - 1):
            coordinates = [rng.integers(0, length, on_each_face) for length in extents]
            coordinates[axis][:] = edge
            parts.append(np.ravel_multi_index(coordinates, extents))

    # One run from each of many equal stretches, so that no large region goes unseen.
    runs = max(1, 3 * count // (8 * _RUN))
    starts = ((np.arange(runs) + rng.random(runs)) * (total / runs)).astype(np.int64)
    parts.append(np.minimum(starts[:, np.newaxis] + np.arange(_RUN), total - 1).reshape(-1))
    return np.unique(np.concatenate(parts))

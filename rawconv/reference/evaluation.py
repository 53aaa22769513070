"""Working through a product block by block, so that the memory needed beyond the result stays bounded."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rawconv.numerics.dtypes import resolve
from rawconv.numerics.rounding import Floats
from rawconv.reference.epilogue import Epilogue
from rawconv.reference.expected import Expected
from rawconv.reference.products import Array, Product
from rawconv.reference.sampling import Indices, sample_positions
from rawconv.reference.sums import Arithmetic, Estimate, Weights, sum_products

Widen = Callable[[Array], Floats]

_WEIGHT_BLOCK = 1 << 21  # elements
_ROW_BLOCK = 1 << 20
_OUTPUT_BLOCK = 1 << 17
_LARGEST_BLOCK = 1 << 23
_FEWEST_WORTH_MULTIPLYING = 16


def _at_once(block: int, length: int) -> int:
    """How many rows of this length to take. A weight gradient's are so long that a usual block would hold too few."""
    return max(block // length, min(_FEWEST_WORTH_MULTIPLYING, _LARGEST_BLOCK // length), 1)


def _weight_blocks(groups: int, channels: int, depth: int) -> Iterator[tuple[slice, slice]]:
    """Several whole groups, or a part of one: either way a run of output channels."""
    channel_step = _at_once(_WEIGHT_BLOCK, depth)
    group_step = max(1, _WEIGHT_BLOCK // (channels * depth))
    for group in range(0, groups, group_step):
        for channel in range(0, channels, channel_step):
            yield slice(group, min(group + group_step, groups)), slice(channel, min(channel + channel_step, channels))


def _rows(product: Product, positions: Indices, groups: slice, widen: Widen) -> Floats:
    gathered, outside = product.gather(positions, groups)
    rows = widen(gathered)
    if outside is not None:
        rows[outside] = 0
    count, taps, _ = rows.shape
    by_group = rows.reshape(count, taps, groups.stop - groups.start, -1).transpose(2, 0, 1, 3)
    return by_group.reshape(len(by_group), count, -1)


def _sum_blocks(
    product: Product, positions: Indices, arithmetic: Arithmetic, widen: tuple[Widen, Widen]
) -> Iterator[tuple[slice, slice, Estimate]]:
    """The sums for a run of the positions and a run of the channels, as (positions, channels)."""
    group_count, per_group, taps, inputs = product.weights.shape
    for groups, channels in _weight_blocks(group_count, per_group, taps * inputs):
        weights = Weights(widen[1](product.weights[groups, channels]))
        run = slice(groups.start * per_group + channels.start, (groups.stop - 1) * per_group + channels.stop)
        row_size = (groups.stop - groups.start) * taps * inputs
        step = min(_at_once(_ROW_BLOCK, row_size), max(_OUTPUT_BLOCK // (run.stop - run.start), 1))
        for start in range(0, len(positions), step):
            block = positions[start : start + step]
            sums = sum_products(_rows(product, block, groups, widen[0]), weights, arithmetic)
            by_position = Estimate(*(part.transpose(1, 0, 2).reshape(len(block), -1) for part in sums))
            yield slice(start, start + step), run, by_position


def evaluate(
    product: Product,
    shape: tuple[int, ...],
    arithmetic: Arithmetic,
    epilogue: Epilogue,
    widen: tuple[Widen, Widen],
    sample: int | None,
) -> Expected:
    k, total = math.prod(product.weights.shape[:2]), math.prod(product.grid)
    positions = np.arange(total) if sample is None else sample_positions(product.grid, -(-sample // k))
    dtypes: list[Any] = [resolve(epilogue.out_dtype), float, float, float]
    results = [np.empty((len(positions), k), dtype) for dtype in dtypes]

    parts = product.parts(positions) if product.parts else [(np.arange(len(positions)), product)]
    with np.errstate(all="ignore"):
        for members, part in parts:
            for block, channels, sums in _sum_blocks(part, positions[members], arithmetic, widen):
                rounded, estimate = epilogue.apply(sums, positions[members[block]], channels)
                for result, values in zip(results, (rounded, *estimate), strict=True):
                    result[members[block], channels] = values

    inner, lanes = total // product.outer, product.lanes
    indices = None
    if len(positions) < total:
        outer, position = np.divmod(positions[:, np.newaxis], inner)
        vector, lane = np.divmod(np.arange(k), lanes)
        indices = (((outer * (k // lanes) + vector) * inner + position) * lanes + lane).reshape(-1)
        order = np.argsort(indices, kind="stable")
        indices = indices[order]
    for number, result in enumerate(results):
        if indices is None:
            in_layout = result.reshape(product.outer, inner, k // lanes, lanes).transpose(0, 2, 1, 3)
            results[number] = np.ascontiguousarray(in_layout).reshape(shape)
        else:
            results[number] = result.reshape(-1)[order]
    values, exact, bound, rms = results
    return Expected(values, exact, bound, rms, shape, indices, product.axes)

"""The gradients of a convolution as matrix products whose rows are gathered on demand."""

import math
from collections.abc import Iterator

import numpy as np

from rawconv.problems import packing
from rawconv.problems.conv import ConvProblem
from rawconv.problems.phases import Phase, axis_phase
from rawconv.reference.products import Array, Gathered, Product
from rawconv.reference.sampling import Indices


def _channels_last(problem: ConvProblem, array: Array) -> Array:
    return np.moveaxis(array, 1, -1) if problem.layout == "nchw" else array


def data_product(problem: ConvProblem, w: Array, y: Array) -> Product:
    """Each phase is a product of its own, over only the taps that it meets."""
    if problem.filter_layout is not None:
        w = packing.unpack_filter(w, layout=problem.layout)
    filters = problem.k // problem.groups
    weights = _channels_last(problem, w).reshape(problem.groups, filters, *problem.filter, -1).swapaxes(1, -1)
    pixels = _channels_last(problem, y).reshape(problem.n, -1, problem.k)
    grid, spatial = (problem.n, *problem.size), tuple("dhw"[-problem.dims :])
    lanes, axes = (1, ("n", "c", *spatial)) if problem.layout == "nchw" else (problem.c, ("n", *spatial, "c"))

    def product(phases: list[Phase]) -> Product:
        def gather(positions: Indices, groups: slice) -> Gathered:
            image, *coordinates = np.unravel_index(positions, grid)
            count = len(positions)
            pixel, outside = np.zeros((count, 1, 1), np.int64), np.zeros((count, 1, 1), bool)
            for phase, coordinate, stride, extent in zip(
                phases, coordinates, problem.stride, problem.out_size, strict=True
            ):
                offsets = phase.reach - np.arange(max(phase.taps, 1)) * phase.output_step
                wanted = (coordinate // stride).reshape(-1, 1, 1) + offsets
                nearest = np.clip(wanted, 0, extent - 1)
                pixel = (pixel * extent + nearest).reshape(count, -1, 1)
                outside = (outside | (wanted != nearest) | (phase.taps == 0)).reshape(count, -1, 1)
            channels = slice(groups.start * filters, groups.stop * filters)
            return pixels[image[:, np.newaxis], pixel[..., 0], channels], outside[..., 0]

        taps = [slice(phase.first_tap, None if phase.taps else 1, phase.tap_step) for phase in phases]
        met = weights[:, :, *taps].reshape(*weights.shape[:2], -1, filters)
        if not all(phase.taps for phase in phases):
            met = np.zeros_like(met)
        return Product(grid, met, gather, problem.n, lanes, axes)

    def phases_at(starts: tuple[int, ...]) -> list[Phase]:
        columns = (starts, problem.size, problem.filter, problem.stride, problem.dilation, problem.pad_left)
        return list(map(axis_phase, *columns))

    def parts(positions: Indices) -> Iterator[tuple[Indices, Product]]:
        periods = tuple(map(min, problem.stride, problem.size))
        numbers = np.ravel_multi_index(np.unravel_index(positions, grid)[1:], periods, mode="wrap")
        order = np.argsort(numbers, kind="stable")
        present, firsts = np.unique(numbers[order], return_index=True)
        for number, members in zip(present, np.split(order, firsts[1:]), strict=True):
            yield members, product(phases_at(tuple(map(int, np.unravel_index(number, periods)))))

    return product(phases_at((0,) * problem.dims))._replace(parts=parts)


def _by_filter(problem: ConvProblem, y: Array) -> Array:
    """y in the place of a product's weights: each of its pixels is a tap with one input."""
    return np.moveaxis(_channels_last(problem, y), -1, 0).reshape(problem.groups, problem.k // problem.groups, -1, 1)


def _read_by_tap(problem: ConvProblem, axis: int, tap: int) -> tuple[slice, slice]:
    """The outputs at which a tap lies inside the image, and the inputs that it reads there."""
    stride, offset = problem.stride[axis], tap * problem.dilation[axis] - problem.pad_left[axis]
    first = max(0, -(offset // stride))
    stop = min(problem.out_size[axis], -((offset - problem.size[axis]) // stride))
    if stop <= first:
        return slice(0), slice(0)
    return slice(first, stop), slice(first * stride + offset, (stop - 1) * stride + offset + 1, stride)


def weights_product(problem: ConvProblem, x: Array, y: Array) -> Product:
    """A position is an element of one filter, and its row holds what that element meets at each output."""
    inputs, spatial = problem.c // problem.groups, tuple("trs"[-problem.dims :])
    images = _channels_last(problem, x).reshape(problem.n, *problem.size, problem.groups, inputs)
    channel_first = problem.layout == "nchw" or problem.filter_layout is not None
    grid = (inputs, *problem.filter) if channel_first else (*problem.filter, inputs)
    names = ("c", *spatial) if channel_first else (*spatial, "c")

    def gather(positions: Indices, groups: slice) -> Gathered:
        rows = np.zeros((len(positions), problem.n, *problem.out_size, groups.stop - groups.start), x.dtype)
        for row, place in zip(rows, np.transpose(np.unravel_index(positions, grid)).tolist(), strict=True):
            channel = place.pop(0 if channel_first else -1)
            outputs, read = zip(*(_read_by_tap(problem, axis, tap) for axis, tap in enumerate(place)), strict=True)
            row[:, *outputs] = images[:, *read, groups, channel]
        return rows.reshape(len(positions), problem.depth, -1), None

    lanes, axes = (1, ("k", *names)) if problem.filter_layout is None else (problem.k, (*names, "k"))
    return Product(grid, _by_filter(problem, y), gather, 1, lanes, axes)


def bias_product(problem: ConvProblem, y: Array) -> Product:
    """One row of ones."""

    def gather(positions: Indices, groups: slice) -> Gathered:
        return np.ones((1, problem.n * math.prod(problem.out_size), groups.stop - groups.start), y.dtype), None

    return Product((1,), _by_filter(problem, y), gather, 1, 1, ("k",))

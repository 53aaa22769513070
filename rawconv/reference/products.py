"""Each operation as a matrix product whose rows are gathered on demand, one for each output position."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rawconv.problems import packing
from rawconv.problems.conv import ConvProblem
from rawconv.problems.gemm import GemmProblem
from rawconv.problems.shift import ShiftProblem
from rawconv.reference.sampling import Indices

Array = NDArray[Any]
Gathered = tuple[Array, NDArray[np.bool_] | None]


class Product(NamedTuple):
    grid: tuple[int, ...]  # of output positions
    weights: Array  # (groups, channels, taps, inputs)
    gather: Callable[[Indices, slice], Gathered]  # (positions, taps, inputs of those groups), and where it is padding
    outer: int  # y is (outer, channels / lanes, the other positions, lanes)
    lanes: int
    axes: tuple[str, ...]
    # Where positions differ in their weights: which of some positions belong to each product of the same grid.
    parts: "Callable[[Indices], Iterator[tuple[Indices, Product]]] | None" = None

    def places(self, flat: Indices) -> tuple[Indices, Indices]:
        """The position and the channel of elements of the flattened output."""
        inner, vectors = math.prod(self.grid) // self.outer, math.prod(self.weights.shape[:2]) // self.lanes
        outer, vector, position, lane = np.unravel_index(flat, (self.outer, vectors, inner, self.lanes))
        return outer * inner + position, vector * self.lanes + lane

    def by_position(self, output: Array) -> Array:
        """A tensor like the output, as (positions, channels)."""
        inner = math.prod(self.grid) // self.outer
        return output.reshape(self.outer, -1, inner, self.lanes).transpose(0, 2, 1, 3).reshape(self.outer * inner, -1)


def conv_product(problem: ConvProblem, x: Array, w: Array) -> Product:
    if problem.filter_layout is not None:
        w = packing.unpack_filter(w, layout=problem.layout, vector=problem.vector)
    elif problem.vector > 1:
        w = packing.unpack_channels(w)
    if problem.vector > 1:
        x = packing.unpack_channels(x)
    spatial = tuple("dhw"[-problem.dims :])
    if problem.layout == "nchw":
        x, w = np.moveaxis(x, 1, -1), np.moveaxis(w, 1, -1)
        lanes, axes = problem.vector, ("n", "k", *spatial) + (("lane",) if problem.vector > 1 else ())
    else:
        lanes, axes = problem.k, ("n", *spatial, "k")
    pixels = x.reshape(problem.n, -1, problem.c)
    inputs = problem.c // problem.groups
    grid = (problem.n, *problem.out_size)

    def gather(positions: Indices, groups: slice) -> Gathered:
        image, *coordinates = np.unravel_index(positions, grid)
        count = len(positions)
        pixel, outside = np.zeros((count, 1, 1), np.int64), np.zeros((count, 1, 1), bool)
        for axis, extent in enumerate(problem.size):
            offsets = np.arange(problem.filter[axis]) * problem.dilation[axis] - problem.pad_left[axis]
            wanted = (coordinates[axis] * problem.stride[axis]).reshape(-1, 1, 1) + offsets
            nearest = np.clip(wanted, 0, extent - 1)
            pixel = (pixel * extent + nearest).reshape(count, -1, 1)
            outside = (outside | (wanted != nearest)).reshape(count, -1, 1)
        channels = slice(groups.start * inputs, groups.stop * inputs)
        return pixels[image[:, np.newaxis], pixel[..., 0], channels], outside[..., 0]

    weights = w.reshape(problem.groups, -1, math.prod(problem.filter), inputs)
    return Product(grid, weights, gather, problem.n, lanes, axes)


def shift_product(problem: ShiftProblem, x: Array, w: Array) -> Product:
    grid = (*problem.size, problem.n)
    (height, width), (margin_h, margin_w) = problem.size, problem.margin
    shift_h, shift_w = np.array(problem.shift_h), np.array(problem.shift_w)

    def gather(positions: Indices, groups: slice) -> Gathered:
        row, column, image = (index[:, np.newaxis] for index in np.unravel_index(positions, grid))
        moves: Any = 1
        if problem.border == "unshifted":
            moves = (margin_h <= row) & (row < height - margin_h) & (margin_w <= column) & (column < width - margin_w)
        row, column = row + moves * shift_h, column + moves * shift_w
        outside = (row < 0) | (row >= height) | (column < 0) | (column >= width)
        values = x[np.arange(problem.c), row % height, column % width, image]
        values[outside] = 0
        return values[:, np.newaxis], None

    return Product(grid, w.T[np.newaxis, :, np.newaxis], gather, 1, 1, ("k", "h", "w", "n"))


def gemm_product(problem: GemmProblem, a: Array, b: Array) -> Product:
    rows, columns = a.T if problem.trans_a else a, b if problem.trans_b else b.T

    def gather(positions: Indices, groups: slice) -> Gathered:
        return rows[positions, np.newaxis], None

    return Product((problem.m,), columns[np.newaxis, :, np.newaxis], gather, 1, problem.n, ("m", "n"))

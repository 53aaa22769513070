"""The order in which the Hopper kernels add up an output's products, for references that give their bits."""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from rawconv.numerics.order import ZERO, Order, Terms, walk
from rawconv.problems.conv import ConvProblem


def in_steps(problem: ConvProblem, row: int, *, taps_inside: bool, transposes: bool = False) -> Order:
    """Each step takes `row` bytes of one tap's channels. TMA rounds to tf32, unless a warp `transposes` the input."""
    channels = row // problem.itemsize
    order = Order(channels=channels if taps_inside else None, pad=channels, step=channels)
    if problem.math == "fp32":
        return dataclasses.replace(order, tf32="split", promote=channels)
    return dataclasses.replace(order, tf32=("away", "even")) if transposes and problem.math == "tf32" else order


def by_patches(problem: ConvProblem, row: int, *, transposes: bool) -> Order:
    """For each tap along D, each block of channels goes through the other taps."""
    order = in_steps(problem, row, taps_inside=True, transposes=transposes)
    layers, inputs = problem.as_3d().filter[0], problem.c // problem.groups
    if layers == 1:
        return order
    taps = math.prod(problem.filter) // layers
    one = walk(taps, inputs, order.step, order.step)
    terms = np.where(one == ZERO, ZERO, one + np.arange(layers)[:, np.newaxis] * taps * inputs)
    return dataclasses.replace(order, terms=terms.reshape(-1))


def unfolded(order: Order, problem: ConvProblem, folded: ConvProblem) -> Order:
    """An order for the problem whose taps count as channels, as one for the problem that was given."""
    terms = order.sequence(math.prod(folded.filter), folded.c, order.step)
    if problem.layout == "nchw":  # each row of each channel's window is padded
        tall, wide = problem.filter
        channel, row, column = np.unravel_index(np.maximum(terms, 0), (problem.c, tall, folded.c // problem.c // tall))
        terms = np.where((terms == ZERO) | (column >= wide), ZERO, (row * wide + column) * problem.c + channel)
    return dataclasses.replace(order, terms=terms)


def skipping_padding(order: Order, problem: ConvProblem, tile_pixels: int) -> Order:
    """A split sum whose tiles leave out the slowest axis's taps that read only padding, and divide what remains."""
    taps, slice_taps = math.prod(problem.filter), math.prod(problem.filter[1:])
    blocks, slice_pixels = -(-problem.c // problem.groups // order.step), math.prod(problem.out_size[1:])

    def taps_before(edge: int, output: NDArray[np.int64]) -> NDArray[np.int64]:
        corner = output * problem.stride[0] - problem.pad_left[0]
        return np.clip(-((corner - edge) // problem.dilation[0]), 0, problem.filter[0])

    def cuts(positions: NDArray[np.int64]) -> Terms:
        first = positions[:, np.newaxis] // tile_pixels * tile_pixels
        last = np.minimum(first + tile_pixels, problem.n * math.prod(problem.out_size)) - 1
        (first_image, first_output), (last_image, last_output) = (
            np.divmod(pixel // slice_pixels, problem.out_size[0]) for pixel in (first, last)
        )
        begin, end = taps_before(0, last_output), taps_before(problem.size[0], first_output)
        skips = (first_image == last_image) & (begin < end)
        first_tap, own_taps = skips * begin * slice_taps, np.where(skips, (end - begin) * slice_taps, taps)
        steps = own_taps * blocks * np.arange(1, order.splits) // order.splits
        if order.channels is None:
            return np.asarray((first_tap * blocks + steps) * order.step)
        return np.asarray((steps // own_taps * taps + first_tap + steps % own_taps) * order.step)

    return dataclasses.replace(order, cuts=cuts)

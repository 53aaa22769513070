"""The order in which the portable kernels add up an output's products, for references that give their bits."""

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.pitches import input_pitches
from rawconv.kernels.portable import split_sum, tiles
from rawconv.numerics.order import Order
from rawconv.problems.conv import ConvProblem


def of_tiles(problem: ConvProblem, info: DeviceInfo, splits: int = 1) -> Order | None:
    """That of the weights. AMD's instructions are given a tile's depths in another, which an order does not state."""
    if info.is_amd or problem.direction != "forward" or splits > split_sum.PARTS_IN_TURN:
        return None
    cores = "scalar" if problem.math == "fp32" else "mma"
    channels, step = input_pitches(problem).inner, tiles.tile_depth(problem.math)
    return Order(channels=channels, pad=1, splits=splits, step=step, tf32="away", cores=cores)

"""The order in which the portable kernels add up an output's products, for references that give their bits."""

from rawconv.drivers.backend import DeviceInfo
from rawconv.kernels.pitches import input_pitches
from rawconv.numerics.order import Order
from rawconv.problems.conv import ConvProblem


def of_tiles(problem: ConvProblem, info: DeviceInfo) -> Order | None:
    """That of the weights. AMD's instructions are given a tile's depths in another, which an order does not state."""
    if info.is_amd or problem.direction != "forward":
        return None
    cores = "scalar" if problem.math == "fp32" else "mma"
    return Order(channels=input_pitches(problem).inner, pad=1, tf32="away", cores=cores)

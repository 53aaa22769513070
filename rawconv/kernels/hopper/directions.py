"""A data gradient of stride 1 as the forward convolution that the Hopper kernels run."""

import dataclasses
from collections.abc import Callable

from rawconv.kernels.hopper.operands import Operands
from rawconv.numerics.order import Order
from rawconv.problems.conv import ConvProblem

DIRECTIONS = ("forward", "data")
STRIDED = "it takes data gradients only of stride 1, and with less padding than the filter's reach"


def forward(problem: ConvProblem) -> ConvProblem | None:
    return problem.as_forward() if problem.direction == "data" else problem


def transpositions(problem: ConvProblem) -> tuple[int, ...]:
    """The values that a configuration's `transposed` can have."""
    return (1, 0) if problem.direction == "data" else (0,)


def operands(
    problem: ConvProblem, transposed: int, way_in: Callable[[ConvProblem], Operands | None]
) -> Operands | None:
    """Those that `way_in` gives for the forward convolution, with the problem's own weights."""
    restated = forward(problem)
    found = way_in(restated) if restated and transposed in transpositions(problem) else None
    return found.for_gradient(problem, transposed) if found and problem.direction == "data" else found


def order(problem: ConvProblem, of_forward: Order) -> Order:
    return dataclasses.replace(of_forward, reversed_taps=problem.direction == "data")

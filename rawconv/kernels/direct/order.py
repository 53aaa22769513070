"""The order in which the direct kernels add up an output's products, for references that give their bits.

`scatter` and `banded` state none: theirs depend on where an output lies.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rawconv.numerics.order import ZERO, Order, Terms, walk
from rawconv.problems.conv import ConvProblem

_QUAD = 4  # lanes that share a row of a matrix instruction's depth
_WORD = 4

Fields = Mapping[str, Any]  # a kernel's defines, and its tiling


def _extents(problem: ConvProblem) -> tuple[int, int]:
    return math.prod(problem.filter), problem.c // problem.groups


def _on_matrix_cores(problem: ConvProblem, terms: Terms) -> Order | None:
    """An order cannot state how these kernels split fp32."""
    return None if problem.math == "fp32" else Order(terms=terms.reshape(-1), tf32="away")


def _gather(problem: ConvProblem, fields: Fields) -> Order | None:
    """The weights as they lie, with each run padded to whole pieces."""
    runs = walk(*_extents(problem), 1 if problem.layout == "nchw" else None, 1).reshape(-1, fields["run_length"])
    padded = int(fields["run_pieces"]) * fields["PIECE_BYTES"] // problem.itemsize
    sides = (fields["run_lead"], padded - fields["run_lead"] - fields["run_length"])
    return _on_matrix_cores(problem, np.pad(runs, ((0, 0), sides), constant_values=ZERO))


def _blocks(problem: ConvProblem, fields: Fields) -> Order | None:
    """An instruction takes two words from each lane of a quad, and a band of taps is whole instructions."""
    (taps, inputs), words, length = _extents(problem), fields["LANE_WORDS"], _WORD // problem.itemsize
    if problem.groups > 1 and words > 1 and inputs % (words * length):  # then each group lies differently in the lanes
        return None
    tap, word, lane, within = np.ogrid[:taps, :words, :_QUAD, :length]
    channel = (lane * words + word) * length + within
    terms = np.where(channel < inputs, tap * inputs + channel, ZERO)
    bands = terms.reshape(-1, fields["BAND_H"] * fields["FILTER_W"] * words, _QUAD * length)
    return _on_matrix_cores(problem, np.pad(bands, ((0, 0), (0, bands.shape[1] % 2), (0, 0)), constant_values=ZERO))


def _depthwise(problem: ConvProblem, fields: Fields) -> Order:
    """Each of a group's channels goes through a row's unrolled taps."""
    taps, inputs = _extents(problem)
    terms = np.arange(taps * inputs).reshape(-1, fields["FILTER_W"], inputs).swapaxes(1, 2)
    return Order(terms=terms.reshape(-1), cores="scalar")


def _planes(problem: ConvProblem, fields: Fields) -> Order:
    return Order(channels=1, cores="scalar")


BY_KERNEL: dict[str, Callable[[ConvProblem, Fields], Order | None]] = {
    "gather": _gather,
    "blocks": _blocks,
    "depthwise": _depthwise,
    "planes": _planes,
}

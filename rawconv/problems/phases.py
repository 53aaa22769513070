"""A strided data gradient as a few convolutions of stride 1, with no multiplication by inserted zeros.

Along one axis, input i is read by tap t of output o if o * stride + t * dilation = i + pad_left. Inputs a stride apart
therefore meet the same taps, and form a phase.
"""

import math
from typing import NamedTuple


class Phase(NamedTuple):
    """Input `start + j * stride` meets tap `first_tap + q * tap_step` at output `j + reach - q * output_step`.

    j runs below `inputs`, and q below `taps`, which may be 0. An output outside y counts as zero.
    """

    start: int
    inputs: int
    first_tap: int
    taps: int
    reach: int
    tap_step: int
    output_step: int


def axis_phase(start: int, size: int, taps: int, stride: int, dilation: int, pad_left: int) -> Phase:
    shared = math.gcd(stride, dilation)
    tap_step, output_step = stride // shared, dilation // shared
    inputs, position = -(-(size - start) // stride), start + pad_left
    first_tap = position // shared * pow(output_step, -1, tap_step) % tap_step
    if position % shared or first_tap >= taps:
        return Phase(start, inputs, 0, 0, 0, tap_step, output_step)
    count = -(-(taps - first_tap) // tap_step)
    return Phase(start, inputs, first_tap, count, (position - first_tap * dilation) // stride, tap_step, output_step)


def axis_phases(size: int, taps: int, stride: int, dilation: int, pad_left: int) -> list[Phase]:
    return [axis_phase(start, size, taps, stride, dilation, pad_left) for start in range(min(stride, size))]


def most_taps(taps: int, stride: int, dilation: int) -> int:
    """Of any one phase."""
    return -(-taps // (stride // math.gcd(stride, dilation)))

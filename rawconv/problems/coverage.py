"""How much of its input a convolution reads along one axis."""

import math


def positions_read(size: int, taps: int, stride: int, dilation: int, pad_left: int, outputs: int) -> int:
    """Each tap reads a run of positions a stride apart; count the union of the runs, residue by residue."""
    if stride == 1 and dilation == 1:
        return size
    if taps > outputs:  # a position is output * stride + tap * dilation, so the shorter loop serves
        stride, dilation, taps, outputs = dilation, stride, outputs, taps
    # Taps `period` apart share a residue, and their runs start `step` apart: they all join up, or none meet.
    shared = math.gcd(stride, dilation)
    period, step = stride // shared, dilation // shared
    joined = step <= outputs
    count = 0
    for tap in range(min(taps, period) if joined else taps):
        first, residue = divmod(tap * dilation - pad_left, stride)
        length = outputs + (taps - 1 - tap) // period * step if joined else outputs
        count += max(0, min(first + length, -((residue - size) // stride)) - max(first, 0))
    return count

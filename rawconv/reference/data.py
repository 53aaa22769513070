"""Seeded inputs for checking and timing kernels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawconv.numerics.dtypes import resolve
from rawconv.problems import fields
from rawconv.problems.base import Problem

KINDS = ("reals", "integers", "ones", "checkerboard")

# A large array repeats its values with this period. It is prime, so no stride of a tensor falls in step with it.
_PERIOD = 1_048_573
_SMALL_INTEGERS = (-5, 5)
_WIDE_INTEGERS = (2**11, 2**12)
_WIDE_SHARE = 1 / 256
_INT8_RMS = 74.0  # of uniform int8 values

# What checking one problem may cost, so that the largest take about a second.
_SAMPLE_OUTPUTS = 1 << 19
_SAMPLE_FLOP = 4e9
_SAMPLE_INPUTS = 1 << 23


def make(shape: tuple[int, ...], dtype: str, kind: str = "reals", seed: Any = 0, *, wide: bool = False) -> NDArray[Any]:
    """Reals are uniform in -1 to 1, or over all of int8; integers are -5 to 4; a checkerboard is 1 and -1.

    With `wide`, a few integers need 12 bits, so that tf32 cannot pass for fp32.
    """
    kind, stored = fields.choice("the kind of data", kind, KINDS), resolve(dtype)
    if kind == "ones":
        return np.ones(shape, stored)
    if kind == "checkerboard":
        board = np.ones((), np.int8)
        for extent in shape:
            board = np.multiply.outer(board, np.resize(np.array([1, -1], np.int8), extent))
        return board.astype(stored)

    rng, size = np.random.default_rng(seed), math.prod(shape)
    count = min(size, _PERIOD)
    values: NDArray[Any]
    if kind == "integers":
        values = rng.integers(*_SMALL_INTEGERS, count)
        if wide:
            chosen = rng.random(count) < _WIDE_SHARE
            values[chosen] = np.sign(values[chosen]) * (rng.integers(*_WIDE_INTEGERS, chosen.sum()) | 1)
    elif dtype == "int8":
        values = rng.integers(-128, 128, count)
    else:
        values = rng.uniform(-1, 1, count)
    return np.tile(values.astype(stored), -(-size // max(count, 1)))[:size].reshape(shape)


def factor_names(problem: Problem) -> tuple[str, str]:
    """The factor in the place of a forward convolution's x, and the one in the place of its w."""
    return {"y": ("x", "w"), "x": ("y", "w"), "w": ("x", "y")}[problem.written]


def operands(problem: Problem, x_kind: str = "reals", w_kind: str = "reals", seed: int = 0) -> dict[str, NDArray[Any]]:
    """All that the problem reads, by name. The scale keeps most int8 outputs from saturating."""
    shapes = {operand.name: operand.shape for operand in problem.inputs}
    first, second = factor_names(problem)
    arrays = {
        first: make(shapes[first], problem.dtype, x_kind, (seed, 0), wide=problem.math == "fp32"),
        second: make(shapes[second], problem.dtype, w_kind, (seed, 1)),
    }
    channels, per_channel = (problem.out_channels,), problem.epilogue.bias_dtype
    if problem.epilogue.bias:
        arrays["bias"] = make(channels, per_channel, "integers" if problem.dtype == "int8" else w_kind, (seed, 2))
    if problem.epilogue.scaled:
        x_rms, w_rms = _rms(arrays[first]), _rms(arrays[second])
        target = _INT8_RMS / 2 if problem.out_dtype == "int8" else 1.0
        typical = 2.0 ** round(math.log2(target / (x_rms * w_rms * math.sqrt(problem.depth))))
        eighths = np.random.default_rng((seed, 3)).integers(4, 9, channels)
        arrays["scale"] = (eighths * (typical / 8)).astype(resolve(per_channel))
    if problem.epilogue.residual:
        arrays["residual"] = make(shapes["residual"], problem.output.dtype, x_kind, (seed, 4))
    return arrays


def _rms(array: NDArray[Any]) -> float:
    return math.sqrt(np.square(array.reshape(-1)[:4096].astype(np.float64)).mean()) or 1.0


def affordable_sample(problem: Problem) -> int | None:
    """How many outputs the reference can give in about a second; None if it can give them all."""
    outputs = problem.output.size
    sharing = problem.out_channels // getattr(problem, "groups", 1)
    count = int(min(_SAMPLE_OUTPUTS, _SAMPLE_FLOP / (2 * problem.depth), _SAMPLE_INPUTS * sharing / problem.depth))
    return None if count >= outputs else max(count, 1)

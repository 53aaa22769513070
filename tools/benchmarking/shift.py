"""Timing the shift convolution beside cuBLAS on the same product with no shifts."""

import statistics
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import rawconv as rc
from tools.benchmarking.measure import ROUNDS, Replay

_CHANNELS, _SIDE, _BATCH = 1024, 32, 32
_SETS = 2  # each is larger than L2
_TOLERANCE = 5e-4


def measure() -> dict[str, Any]:
    shift_h, shift_w = np.random.default_rng(0).integers(-1, 2, (2, _CHANNELS)).tolist()
    problem = rc.ShiftProblem(_BATCH, _CHANNELS, _CHANNELS, (_SIDE, _SIDE), shift_h, shift_w, "zero", "fp16")
    shapes = (problem.x_shape, problem.w_shape, problem.y_shape)
    sets = [tuple(torch.randn(shape, dtype=torch.half, device="cuda") for shape in shapes) for _ in range(_SETS)]
    plan = rc.plan(problem, "cuda")
    ours = Replay(sets, plan)
    theirs = Replay(sets, lambda x, w, y: torch.mm(w.t(), x.view(_CHANNELS, -1), out=y.view(_CHANNELS, -1)))
    rounds = [(theirs.microseconds(), ours.microseconds()) for _ in range(ROUNDS)]

    x, w, y = sets[-1]
    padded = functional.pad(x, (0, 0, 1, 1, 1, 1))
    planes = [
        padded[c, 1 + down :, 1 + across :][:_SIDE, :_SIDE]
        for c, (down, across) in enumerate(zip(shift_h, shift_w, strict=True))
    ]
    exact = w.t().double() @ torch.stack(planes).view(_CHANNELS, -1).double()
    if not (y.view(_CHANNELS, -1) - exact).norm() < _TOLERANCE * exact.norm():
        raise rc.VerificationError(f"{plan.kernel} is wrong")
    cublas_us, us = map(statistics.median, zip(*rounds, strict=True))
    return {"group": "shift", "name": "shift", "us": us, "cublas_us": cublas_us}

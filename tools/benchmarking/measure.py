"""Timing one case on the GPU, beside cuDNN."""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

import rawconv as rc
from rawconv.kernels.family import Config
from rawconv.numerics.types import TYPES
from rawconv.problems.conv import ConvProblem
from tools.benchmarking.cases import Case, Lineup

_ROTATED_BYTES = 150e6  # three times L2
_MOST_SETS = 48
ROUNDS = 7
_TUNING_ROUNDS = 2
_INT8_SPREAD = 8
_ROW = {"size": 1, "filter": 1, "stride": 1, "dilation": 1, "pad_left": 0, "pad_right": 0}  # an axis of one pixel
# Of the error's norm over the result's. These only catch a wrong kernel: tools/check_suites.py
# holds each output to its bound.
_TOLERANCE = {"fp16": 5e-4, "bf16": 4e-3, "tf32": 1e-3, "fp32": 2e-6, "int8": 2e-2}


class Tensors:
    """Random inputs and an output for each set in the rotation."""

    def __init__(self, problem: ConvProblem) -> None:
        self.problem = problem
        count = max(2, min(_MOST_SETS, math.ceil(_ROTATED_BYTES / problem.min_bytes)))
        shapes = {"x": problem.x_shape, "w": problem.w_shape, "y": problem.y_shape}
        self.written = list(shapes).index(problem.written)
        self.sets = [tuple(self._tensor(name, shape) for name, shape in shapes.items()) for _ in range(count)]
        self.scale = torch.full((problem.k,), problem.depth**-0.5, device="cuda") if problem.scaled else None

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Any:
        if name == self.problem.written:
            return torch.empty(shape, dtype=getattr(torch, TYPES[str(self.problem.out_dtype)].numpy), device="cuda")
        if self.problem.dtype == "int8":
            return torch.randint(-_INT8_SPREAD, _INT8_SPREAD + 1, shape, dtype=torch.int8, device="cuda")
        return torch.randn(shape, dtype=getattr(torch, TYPES[self.problem.dtype].numpy), device="cuda")

    def logical(self, tensor: Any) -> Any:
        """The same memory with its axes as PyTorch orders them."""
        return tensor.movedim(-1, 1) if self.problem.layout == "nhwc" else tensor

    def by_pytorch(self, *tensors: Any) -> Any:
        """The written tensor, with its axes as PyTorch orders them."""
        problem = self.problem
        if problem.dims == 1:  # PyTorch would first copy a channels-last tensor to channels-first
            problem = dataclasses.replace(
                problem, **{name: (one, *getattr(problem, name)) for name, one in _ROW.items()}
            )
            tensors = tuple(tensor.unsqueeze(1 if problem.layout == "nhwc" else 2) for tensor in tensors)
        x, w, y = map(self.logical, tensors)
        padding, zeros = problem.pad_left, (0,) * problem.dims
        if problem.pad_left != problem.pad_right:
            sides = zip(problem.pad_left[::-1], problem.pad_right[::-1], strict=True)
            x, padding = functional.pad(x, [side for pair in sides for side in pair]), zeros
        options = (problem.stride, padding, problem.dilation, False, zeros, problem.groups)
        if problem.direction == "forward":
            result = torch.ops.aten.convolution(x, w, None, *options)
        else:
            wanted = [self.written == index for index in range(3)]
            result = torch.ops.aten.convolution_backward(y, x, w, None, *options, wanted)[self.written]
        if problem.direction == "data" and problem.pad_left != problem.pad_right:
            result = result[
                ..., *(slice(left, left + size) for left, size in zip(problem.pad_left, problem.size, strict=True))
            ]
        return result.squeeze(2) if self.problem.dims == 1 else result

    @functools.cached_property
    def _exact(self) -> Any:
        """From the last set, in float64: the last image, or the last group's last filter."""
        x, w, y = self.sets[-1]
        if self.problem.direction == "weights":
            return self._last_filter(x, w, y)
        with torch.backends.cudnn.flags(enabled=False):
            exact = self.by_pytorch(x[-1:].double(), w.double(), y[-1:].double())
        return exact if self.scale is None else (exact * float(self.scale[0])).clamp(-128, 127)

    def _last_filter(self, x: Any, w: Any, y: Any) -> Any:
        problem = self.problem
        sides = zip(problem.pad_left[::-1], problem.pad_right[::-1], strict=True)
        x = functional.pad(
            self.logical(x)[:, -(problem.c // problem.groups) :], [side for pair in sides for side in pair]
        )
        y, exact = self.logical(y)[:, -1:].double(), self.logical(w)[-1:].double()
        for tap in itertools.product(*map(range, problem.filter)):
            axes = zip(tap, problem.dilation, problem.stride, problem.out_size, strict=True)
            read = [
                slice(t * dilation, t * dilation + (outputs - 1) * stride + 1, stride)
                for t, dilation, stride, outputs in axes
            ]
            exact[0, :, *tap] = (x[..., *read] * y).transpose(0, 1).flatten(1).sum(1)
        return exact

    def error(self, written: Any) -> float:
        return float((written[-1:].double() - self._exact).norm() / self._exact.norm())


class Replay:
    """A graph of one call on each set."""

    def __init__(self, sets: Sequence[tuple[Any, ...]], call: Callable[..., Any]) -> None:
        self.graph, self.count = torch.cuda.CUDAGraph(), len(sets)
        call(*sets[0])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            self.graph.capture_begin()
            self.results = [call(*each) for each in sets]
            self.graph.capture_end()

    def microseconds(self) -> float:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        self.graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3 / self.count


class Contender:
    """One of our configurations, checked."""

    def __init__(self, tensors: Tensors, config: Config) -> None:
        self.plan = rc.plan(tensors.problem, "cuda", config=config)
        self.replay = Replay(tensors.sets, functools.partial(self.plan, scale=tensors.scale))
        y = tensors.sets[-1][tensors.written]
        y.view(torch.uint8).fill_(0x7F)
        self.replay.graph.replay()
        self.error = tensors.error(tensors.logical(y))
        if not self.error < _TOLERANCE[tensors.problem.math]:
            raise rc.VerificationError(f"{config} is off by {self.error:.2g} on {tensors.problem}")


def machine() -> str:
    info, cudnn = rc.Device("cuda").info, torch.backends.cudnn.version()
    versions = f"cuDNN {cudnn // 10000}.{cudnn // 100 % 100}, PyTorch {torch.__version__}"
    return f"{info.name}, driver for CUDA {info.driver}, {versions}"


def measure(case: Case, lineup: Lineup, with_cudnn: bool) -> dict[str, Any]:
    """The case's row: medians over rounds in which the contenders and cuDNN take turns."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.benchmark_limit = True, 0
    torch.backends.cudnn.allow_tf32 = case.problem.math == "tf32"
    torch.cuda.empty_cache()  # the last case's graphs had pools of their own
    tensors = Tensors(case.problem)
    configs = {str(config): config for config in (*lineup.picks.values(), *lineup.shortlist)}
    built = {key: Contender(tensors, config) for key, config in configs.items()}
    trials = {key: min(each.replay.microseconds() for _ in range(_TUNING_ROUNDS)) for key, each in built.items()}
    ours = {mode: built[str(config)] for mode, config in lineup.picks.items()}
    if lineup.shortlist:
        ours["tuned"] = built[min(trials, key=trials.__getitem__)]
    replays = list(dict.fromkeys(each.replay for each in ours.values()))
    peer = Replay(tensors.sets, tensors.by_pytorch) if with_cudnn and case.has_peer else None
    replays += [peer] if peer else []
    rounds = [[replay.microseconds() for replay in replays] for _ in range(ROUNDS)]
    medians = dict(zip(replays, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    row: dict[str, Any] = {"group": case.group, "name": case.name, "floor_us": case.floor_us, "machine": machine()}
    for mode, each in ours.items():
        row[mode] = {"us": medians[each.replay], "kernel": each.plan.kernel, "error": each.error}
    if peer:
        row["cudnn"] = {"us": medians[peer], "error": tensors.error(peer.results[-1])}
    row["device"] = dataclasses.asdict(rc.Device("cuda").info)
    row["trials"] = [[built[key].plan.config, round(us, 2)] for key, us in trials.items()]
    return row

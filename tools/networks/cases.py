"""One network in one layout and one way of running it, on PyTorch's kernels and on ours."""

import collections
import copy
import functools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

import rawconv.torch
from tools.networks.models import NETWORKS

Step = Callable[[], Any]

ROUNDS = 5
NEW_SIZES = 8
_STOCK_OPS = ("aten::convolution", "aten::convolution_backward")


class Case(NamedTuple):
    mode: str
    network: str
    layout: str


def _memory_format(case: Case) -> torch.memory_format:
    if case.layout == "nchw":
        return torch.contiguous_format
    return torch.channels_last if len(NETWORKS[case.network].shape) == 4 else torch.channels_last_3d


def _input(case: Case, dtype: torch.dtype, shape: tuple[int, ...] | None = None) -> torch.Tensor:
    x = torch.randn(shape or NETWORKS[case.network].shape, device="cuda")
    return x.to(dtype, memory_format=_memory_format(case))


@functools.cache
def _built(network: str) -> nn.Module:
    """With batch norms that have seen an input, so that activations stay in fp16's range."""
    torch.manual_seed(0)
    with torch.device("cuda"), torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        model = NETWORKS[network].build()
        norms = [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
        for layer in norms:
            layer.momentum = None
        if norms:
            model(torch.randn(2, *NETWORKS[network].shape[1:]))
        for layer in norms:
            layer.momentum = 0.1
    return model


def models(case: Case, dtype: torch.dtype, **options: bool) -> tuple[nn.Module, nn.Module]:
    stock = copy.deepcopy(_built(case.network)).to(dtype=dtype, memory_format=_memory_format(case))
    stock.train(case.mode == "train")
    return stock, rawconv.torch.switch(copy.deepcopy(stock), **options)


def _inference(model: nn.Module, x: torch.Tensor) -> Step:
    def step() -> torch.Tensor:
        with torch.no_grad():
            return model(x)

    return step


def _training(model: nn.Module, x: torch.Tensor) -> Step:
    optimiser = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def step() -> torch.Tensor:
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def _in_fp32(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """What a step should give: the output, or in training the first loss."""
    torch.manual_seed(0)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        y = copy.deepcopy(model).float()(x.float())
    return y.square().mean() if model.training else y


@functools.cache
def _graph_pool() -> object:
    """The graphs replay one at a time, and only their times are used."""
    return torch.cuda.graph_pool_handle()


def _graphed(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=_graph_pool()):
        step()
    return lambda: (graph.replay(), step)  # the step keeps the model and the input alive


def seconds(step: Step, count: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def handed_back(step: Step) -> dict[str, int]:
    """The shapes of the convolutions that PyTorch's own kernels ran, as its profiler saw them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        step()
    seen = [f"{event.name} {event.input_shapes[:2]}" for event in profile.events() if event.name in _STOCK_OPS]
    return dict(collections.Counter(seen))


class Repeated:
    """Everything slow happens here, in `__init__`: cuDNN's search, compiling, capturing."""

    def __init__(self, case: Case) -> None:
        self.case, torch.backends.cudnn.benchmark = case, True
        dtype, make = (torch.float32, _training) if case.mode == "train" else (torch.float16, _inference)
        pair, x = models(case, dtype, **({"fold": True} if case.mode == "fold" else {})), _input(case, dtype)
        truth = _in_fp32(pair[0], x)
        if case.mode == "compile":
            pair = [torch.compile(model, dynamic=False) for model in pair]
        self.steps, errors = [make(model, x) for model in pair], []
        for step in self.steps:
            torch.manual_seed(0)  # for dropout
            errors.append(((step() - truth).norm() / truth.norm()).item())
        self.facts = {"errors": errors, "handed_back": handed_back(self.steps[1])}
        if case.mode == "graph":
            self.steps = [_graphed(step) for step in self.steps]

    def measure(self, budget: float) -> list[float]:
        """The medians of rounds that alternate, over about `budget` seconds."""
        torch.backends.cudnn.benchmark = True
        once = [seconds(step) for step in self.steps]
        count = max(2, round(budget / ROUNDS / sum(once)))
        rounds = [[seconds(step, count) for step in self.steps] for _ in range(ROUNDS)]
        return [statistics.median(side) for side in zip(*rounds, strict=True)]


class FirstPass:
    """A model that has run at one size meets others. cuDNN does no search here, which would take it far longer."""

    def __init__(self, case: Case) -> None:
        self.case, torch.backends.cudnn.benchmark = case, False
        self.models, self.rng = models(case, torch.float16), random.Random(repr(case))
        steps = [_inference(model, _input(case, torch.float16, self._new_shape())) for model in self.models]
        steps[0]()
        self.facts = {"handed_back": handed_back(steps[1])}

    def _new_shape(self) -> tuple[int, ...]:
        _, (batch, channels, *size), step = NETWORKS[self.case.network]
        return (
            min(batch, 2),
            channels,
            *(self.rng.randint(extent // step, 2 * extent // step) * step for extent in size),
        )

    def measure(self, budget: float) -> list[float]:
        torch.backends.cudnn.benchmark, rounds = False, []
        for _ in range(NEW_SIZES):
            x = _input(self.case, torch.float16, self._new_shape())
            for model in self.models:  # neither side pays for the allocator's growth
                torch.empty(4 << 30, dtype=torch.uint8, device="cuda")
                rounds.append(seconds(_inference(model, x)))
        self.facts["slowest_ms"] = [1e3 * max(rounds[side::2]) for side in (0, 1)]
        return [statistics.median(rounds[side::2]) for side in (0, 1)]


def prepare(case: Case) -> Repeated | FirstPass:
    return FirstPass(case) if case.mode == "first" else Repeated(case)


def row(prepared: Repeated | FirstPass, budget: float) -> dict[str, Any]:
    stock, ours = prepared.measure(budget)
    return prepared.case._asdict() | {"stock_ms": 1e3 * stock, "ours_ms": 1e3 * ours} | prepared.facts

"""One network in one layout and one way of running it, on PyTorch's kernels and on ours."""

import collections
import contextlib
import copy
import functools
import gc
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import rawconv.torch
from tools.networks.catalogue import NETWORKS, TINY, Case
from tools.networks.models import build

Step = Callable[[], Any]

ROUNDS = 5
NEW_SIZES = 8
_STOCK_OPS = ("aten::convolution", "aten::convolution_backward")
_PLACE = "cuda" if torch.cuda.is_available() else "cpu"
_ROOM = 4 << 30  # bytes that the allocator holds before a pass at a new size, so that neither side pays for its growth


def _memory_format(case: Case) -> torch.memory_format:
    if case.layout == "nchw":
        return torch.contiguous_format
    return torch.channels_last if len(NETWORKS[case.network].shape) == 4 else torch.channels_last_3d


def _input(case: Case, dtype: torch.dtype, shape: tuple[int, ...] | None = None) -> torch.Tensor:
    x = torch.randn(shape or NETWORKS[case.network].shape, device=_PLACE)
    return x.to(dtype, memory_format=_memory_format(case))


@functools.lru_cache(1)
def _built(network: str) -> nn.Module:
    """With batch norms that have seen an input, so that activations stay in fp16's range."""
    torch.manual_seed(0)
    with torch.device(_PLACE), torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        model = build(NETWORKS[network].model)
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
        with torch.autocast(_PLACE, torch.bfloat16):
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


def _graphed(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda: (graph.replay(), step)  # the step keeps the model and the input alive


def _wait() -> None:
    if _PLACE == "cuda":
        torch.cuda.synchronize()


def seconds(step: Step, count: int = 1) -> float:
    _wait()
    start = time.perf_counter()
    for _ in range(count):
        step()
    _wait()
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
        for step in self.steps:  # the allocator grows again
            step()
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
        for step in steps:
            step()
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
            for model in self.models:
                torch.empty(0 if self.case.network == TINY else _ROOM, dtype=torch.uint8, device=_PLACE)
                rounds.append(seconds(_inference(model, x)))
        self.facts["slowest_ms"] = [1e3 * max(rounds[side::2]) for side in (0, 1)]
        return [statistics.median(rounds[side::2]) for side in (0, 1)]


def _release() -> None:
    """Other processes share the GPU's memory. A switched model holds cycles, so only a collection frees it."""
    gc.collect()
    _wait()
    torch.cuda.empty_cache()


def _machine() -> str:
    if _PLACE == "cpu":
        return f"The CPU, emulating a GPU, PyTorch {torch.__version__}"
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


@contextlib.contextmanager
def prepared(case: Case, budget: float) -> Iterator[Callable[[], dict[str, Any]]]:
    """Gives the function that times the case and returns its row."""
    if _PLACE == "cpu" and case.network != TINY:
        raise RuntimeError("this PyTorch finds no GPU")
    ready: Any = FirstPass(case) if case.mode == "first" else Repeated(case)

    def row() -> dict[str, Any]:
        stock, ours = ready.measure(budget)
        return case._asdict() | {"stock_ms": 1e3 * stock, "ours_ms": 1e3 * ours, "machine": _machine()} | ready.facts

    _release()
    yield row
    ready = None
    if case.mode == "compile":
        torch.compiler.reset()
    _release()

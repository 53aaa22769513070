"""Batch norms as a scale and a bias, computed afresh on each pass, for all layers by the same few launches."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch


class Norm(NamedTuple):
    """All but the first two tensors may be None."""

    mean: Any
    variance: Any
    gain: Any
    shift: Any
    bias: Any  # of the convolution before it
    eps: float

    @property
    def tensors(self) -> list[Any]:
        return [tensor for tensor in self[:5] if tensor is not None]


class Norms:
    def __init__(self, norms: Sequence[Norm]) -> None:
        alike: dict[Hashable, list[int]] = collections.defaultdict(list)
        for number, norm in enumerate(norms):
            alike[norm.eps, norm.mean.device, *(tensor is None for tensor in norm[:5])].append(number)
        self._count = len(norms)
        self._groups = [(numbers, _Group([norms[number] for number in numbers])) for numbers in alike.values()]

    def scales_and_biases(self) -> list[Any]:
        """A pair for each, in fp32."""
        found = [None] * self._count
        for numbers, group in self._groups:
            for number, pair in zip(numbers, group.scales_and_biases(), strict=True):
                found[number] = pair
        return found


class _Group:
    """Norms on one device that have the same tensors and the same epsilon."""

    def __init__(self, norms: Sequence[Norm]) -> None:
        self._first, self._means = norms[0], [norm.mean for norm in norms]
        self._tensors = [tensor for column in zip(*(norm.tensors for norm in norms), strict=True) for tensor in column]

    def scales_and_biases(self) -> Any:
        if self._tensors[0].is_cpu and torch.is_autocast_enabled("cpu"):  # whose `cat` refuses some types
            with torch.autocast("cpu", enabled=False):
                return self.scales_and_biases()
        sizes = list(map(torch.Tensor.numel, self._means))  # pruning may replace `.data`
        rows = iter(torch.cat(self._tensors).float().view(-1, sum(sizes)).unbind())
        mean, variance, gain, shift, bias = (None if tensor is None else next(rows) for tensor in self._first[:5])
        scale = torch.rsqrt_(torch.add(variance, self._first.eps))
        scale = scale if gain is None else scale.mul_(gain)
        mean = mean if bias is None else torch.sub(mean, bias)
        shift = torch.mul(mean, scale).neg_() if shift is None else torch.addcmul(shift, mean, scale, value=-1)
        return zip(scale.split_with_sizes(sizes), shift.split_with_sizes(sizes), strict=True)

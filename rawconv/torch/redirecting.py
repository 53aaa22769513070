"""Layers whose own code calls `F.conv2d` or its kin: a mode hands those calls to our kernels while that code runs."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rawconv.torch.functional import ours
from rawconv.torch.options import Switch
from rawconv.torch.stock import PLAIN_TYPES

# With the axes of their weights.
_FORWARD = {torch.conv1d: 3, torch.conv2d: 4, torch.conv3d: 5}
_TRANSPOSED = {torch.conv_transpose1d: 3, torch.conv_transpose2d: 4, torch.conv_transpose3d: 5}
_NAMES = frozenset(function.__name__ for function in (*_FORWARD, *_TRANSPOSED))


def calls_convolution(layer: Any) -> bool:
    """Whether it is likely to. The mode slows every op a little, so whole blocks are left alone."""
    names = getattr(getattr(type(layer).forward, "__code__", None), "co_names", ())
    if isinstance(layer, nn.modules.conv._ConvNd):
        return bool(layer.transposed) or not {"_conv_forward", "forward"}.intersection(names)
    return not layer._modules and not _NAMES.isdisjoint(names)


def _forward(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> tuple[Any, ...]:
    return input, weight, bias, (stride, padding, dilation, groups, None)


def _transposed(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> tuple[Any, ...]:
    return input, weight, bias, (stride, padding, dilation, groups, output_padding)


def is_convolution(function: Any) -> bool:
    return any(function is each for each in (*_FORWARD, *_TRANSPOSED))


def redirected(switch: Switch, function: Any, /, *args: Any, **named: Any) -> Any:
    """What one of PyTorch's convolution functions would give."""
    x, w, bias, geometry = (_forward if function in _FORWARD else _transposed)(*args, **named)
    fits = type(w) in PLAIN_TYPES and w.dim() == (_FORWARD.get(function) or _TRANSPOSED[function])
    y = ours(x, w, bias, (*geometry, None, switch.precision, True, switch.keep_copies)) if fits else None
    return function(*args, **named) if y is None else y


class Redirecting(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, switch: Switch) -> None:
        super().__init__()
        self._switch = switch

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _FORWARD or function in _TRANSPOSED:
            return redirected(self._switch, function, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))

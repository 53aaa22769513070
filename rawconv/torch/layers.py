"""Moving a model's layers over to our kernels, and back."""

import copy
import functools
from typing import Any

import torch
from torch import nn

from rawconv.errors import ArgumentError
from rawconv.torch.functional import ours
from rawconv.torch.options import checked_precision

_FORWARD = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def switch(model: Any, *, precision: str | None = None) -> Any:
    """Make every convolution layer of `model`, transposed ones too, run on rawconv, in place, and return the model.

    The layers keep their classes, parameters and hooks. fp32 layers keep fp32 accuracy unless `precision="tf32"`.
    """
    precision = checked_precision(precision)
    for layer in _modules(restore(model)):
        # Subclasses with a convolution of their own, quantisation-aware ones for example, keep it.
        if isinstance(layer, _FORWARD) and _inherits(layer, "_conv_forward", _FORWARD):
            layer._conv_forward = functools.partial(_layer_forward, layer, precision)
        elif _inherits(layer, "forward", _TRANSPOSED) and "forward" not in vars(layer):
            _switch_transposed(layer, precision)
    return model


def restore(model: Any) -> Any:
    """Undo `switch`."""
    for layer in _modules(model):
        for name, value in list(vars(layer).items()):
            if isinstance(value, functools.partial) and getattr(value.func, "__module__", None) == __name__:
                delattr(layer, name)
    return model


def _modules(model: Any) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("a TorchScript module's layers cannot be switched; switch the model before scripting it")
    return list(model.modules())


def _inherits(layer: Any, method: str, kinds: tuple[Any, ...]) -> bool:
    return any(getattr(type(layer), method) is getattr(kind, method) for kind in kinds)


def _layer_forward(layer: Any, precision: str | None, x: Any, w: Any, bias: Any) -> Any:
    padded, padding = x, layer.padding
    if layer.padding_mode != "zeros":
        padded, padding = nn.functional.pad(x, layer._reversed_padding_repeated_twice, mode=layer.padding_mode), 0
    y = ours(padded, w, bias, (layer.stride, padding, layer.dilation, layer.groups, None, None, precision, True))
    return type(layer)._conv_forward(layer, x, w, bias) if y is None else y


def _switch_transposed(layer: Any, precision: str | None) -> None:
    """These have no method that is given the weights, so `forward` itself is replaced."""
    layer.forward = functools.partial(_transposed_forward, layer, precision)
    layer._replicate_for_data_parallel = functools.partial(_replicate, layer, precision)
    layer.__prepare_scriptable__ = functools.partial(_plain_twin, layer)


def _plain_twin(layer: Any) -> Any:
    """TorchScript compiles `forward` from its source, so it gets a layer that has the class's own."""
    return restore(copy.copy(layer))


def _replicate(layer: Any, precision: str | None) -> Any:
    """DataParallel's shallow copy would go on reading the weights of the first."""
    replica = type(layer)._replicate_for_data_parallel(layer)
    _switch_transposed(replica, precision)
    return replica


def _transposed_forward(layer: Any, precision: str | None, input: Any, output_size: Any = None) -> Any:
    y, extra = None, layer.output_padding
    if output_size is not None:
        geometry = (layer.stride, layer.padding, layer.kernel_size, len(layer.kernel_size), layer.dilation)
        extra = tuple(layer._output_padding(input, output_size, *geometry))
    if layer.padding_mode == "zeros":
        settings = (layer.stride, layer.padding, layer.dilation, layer.groups, extra, None, precision, True)
        y = ours(input, layer.weight, layer.bias, settings)
    return type(layer).forward(layer, input, output_size) if y is None else y

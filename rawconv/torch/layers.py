"""Moving a model's layers over to our kernels, and back.

Pickled models name the functions here that stand for methods, so those keep their names and arguments.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rawconv.errors import ArgumentError
from rawconv.torch import copies
from rawconv.torch.folding.forward import Folded, holds_convolution
from rawconv.torch.functional import ours
from rawconv.torch.options import checked_precision

_FORWARD = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def switch(model: Any, *, precision: str | None = None, fold: bool = False) -> Any:
    """Make every convolution layer of `model`, transposed ones too, run on rawconv, in place, and return the model.

    The layers keep their classes, parameters and hooks. fp32 layers keep fp32 accuracy unless `precision="tf32"`.
    With `fold`, eager inference runs a layer's batch norm, residual and activation in the same launch.
    """
    precision = checked_precision(precision)
    copies.forget()
    for layer in _modules(restore(model)):
        # Subclasses with a convolution of their own, quantisation-aware ones for example, keep it.
        if isinstance(layer, _FORWARD) and _inherits(layer, "_conv_forward", _FORWARD):
            layer._conv_forward = functools.partial(_layer_forward, layer, precision)
        elif _inherits(layer, "forward", _TRANSPOSED) and "forward" not in vars(layer):
            _replace_forward(layer, _transposed_forward, precision)
    if fold:
        for module in _modules(model):
            has_forward = type(module).forward is not nn.Module.forward and "forward" not in vars(module)
            if has_forward and holds_convolution(module):
                _replace_forward(module, _folded_forward, Folded(precision))
    return model


def restore(model: Any) -> Any:
    """Undo `switch`."""
    for layer in _modules(model):
        _restore_one(layer)
    return model


def _restore_one(module: Any) -> Any:
    for name, value in list(vars(module).items()):
        if isinstance(value, functools.partial) and getattr(value.func, "__module__", None) == __name__:
            delattr(module, name)
    return module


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


def _replace_forward(module: Any, forward: Callable[..., Any], option: Any) -> None:
    module.forward = functools.partial(forward, module, option)
    if forward is _folded_forward:  # libraries read a model's signature
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
        module.forward.__signature__ = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    module._replicate_for_data_parallel = functools.partial(_replicate, module, forward, option)
    module.__prepare_scriptable__ = functools.partial(_plain_twin, module)


def _plain_twin(module: Any) -> Any:
    """TorchScript compiles `forward` from its source, so it gets a module that has the class's own."""
    return _restore_one(copy.copy(module))


def _replicate(module: Any, forward: Callable[..., Any], option: Any) -> Any:
    """DataParallel's shallow copy would go on reading the weights of the first."""
    replica = _restore_one(type(module)._replicate_for_data_parallel(module))
    if forward is _transposed_forward:
        _replace_forward(replica, forward, option)
    return replica


def _folded_forward(module: Any, folded: Folded, /, *args: Any, **named: Any) -> Any:
    function = None if named or torch.compiler.is_compiling() else folded.function(module, args)
    return type(module).forward(module, *args, **named) if function is None else function(module, *args)


def _transposed_forward(layer: Any, precision: str | None, input: Any, output_size: Any = None) -> Any:
    """These layers have no method that is given the weights, so this stands for `forward` itself."""
    if layer.padding_mode != "zeros":
        return type(layer).forward(layer, input, output_size)
    extra, dims, w, bias = layer.output_padding, len(layer.kernel_size), layer.weight, layer.bias
    stride, padding, dilation = layer.stride, layer.padding, layer.dilation
    if output_size is not None:
        extra = tuple(layer._output_padding(input, output_size, stride, padding, layer.kernel_size, dims, dilation))
    y = ours(input, w, bias, (stride, padding, dilation, layer.groups, extra, None, precision, True))
    if y is None:
        stock = getattr(nn.functional, f"conv_transpose{dims}d")
        y = stock(input, w, bias, stride, padding, extra, layer.groups, dilation)
    return y

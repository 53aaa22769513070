"""Moving a model's layers over to our kernels, and back.

Pickled models name the functions here that stand for methods, so those keep their names and arguments.
"""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rawconv.errors import ArgumentError
from rawconv.torch import copies
from rawconv.torch.folding.forward import Folded, may_fold
from rawconv.torch.functional import ours
from rawconv.torch.options import Switch, checked_precision
from rawconv.torch.redirecting import Redirecting, calls_convolution

_FORWARD = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_STOCK_CONV_FORWARDS = tuple(kind._conv_forward for kind in _FORWARD)
_STOCK_TRANSPOSED_FORWARDS = tuple(kind.forward for kind in _TRANSPOSED)
_REPLACED = ("_conv_forward", "forward", "__reduce_ex__", "_replicate_for_data_parallel", "__prepare_scriptable__")


def switch(model: Any, *, precision: str | None = None, fold: bool = False, keep_copies: bool = False) -> Any:
    """Make every convolution layer of `model`, transposed ones too, run on rawconv, in place, and return the model.

    The layers keep their classes, parameters and hooks. fp32 layers keep fp32 accuracy unless `precision="tf32"`.
    With `fold`, eager inference runs a layer's batch norm, residual and activation in the same launch.
    With `keep_copies`, it converts weights to the input's memory format once, and again when it sees them written.
    """
    options = Switch(checked_precision(precision), bool(fold), bool(keep_copies))
    copies.forget()
    for module in _modules(restore(model)):
        _switch_one(module, options)
    return model


def _switch_one(module: Any, options: Switch) -> None:
    """Subclasses keep a method of their own, and so does a module on which another library has put one."""
    methods: dict[str, Callable[..., Any]] = {}
    if isinstance(module, _FORWARD) and type(module)._conv_forward in _STOCK_CONV_FORWARDS:
        methods["_conv_forward"] = _layer_forward
    if type(module).forward in _STOCK_TRANSPOSED_FORWARDS:
        methods["forward"] = _transposed_forward
    elif calls_convolution(module):
        methods["forward"] = _redirected_forward
    elif options.fold and may_fold(module):
        methods["forward"] = _folded_forward
    if methods := {name: function for name, function in methods.items() if name not in vars(module)}:
        _install(module, methods, options)


def _install(module: Any, methods: dict[str, Callable[..., Any]], options: Switch) -> None:
    own = vars(module)
    if "_conv_forward" in methods:
        named = {"keep_copies": True} if options.keep_copies else {}
        own["_conv_forward"] = functools.partial(_layer_forward, module, options.precision, **named)
    if forward := methods.get("forward"):
        own["forward"] = functools.partial(forward, module, Folded(options) if forward is _folded_forward else options)
        own["forward"].__signature__ = _signature(type(module).forward)
        own["__prepare_scriptable__"] = functools.partial(_plain_twin, module)
    # A shallow copy would otherwise go on running the module that it was copied from.
    own["__reduce_ex__"] = functools.partial(_reduce, module, options)
    own["_replicate_for_data_parallel"] = functools.partial(_replicate, module, options)


@functools.lru_cache(1024)
def _signature(method: Callable[..., Any]) -> inspect.Signature:
    """Libraries read a model's. Annotations are left out, since not all can be pickled."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def restore(model: Any) -> Any:
    """Undo `switch`."""
    for layer in _modules(model):
        _restore_one(layer)
    return model


def _restore_one(module: Any) -> Any:
    for name, value in list(vars(module).items()):
        if _is_ours(value) and name in _REPLACED:
            delattr(module, name)
        elif _is_ours(value):  # another library has wrapped it, and still calls it
            method = "_conv_forward" if value.func is _layer_forward else "forward"
            setattr(module, name, types.MethodType(getattr(type(value.args[0]), method), value.args[0]))
    return module


def _is_ours(value: Any) -> bool:
    return isinstance(value, functools.partial) and getattr(value.func, "__module__", None) == __name__


def _modules(model: Any) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("a TorchScript module's layers cannot be switched; switch the model before scripting it")
    return [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]


def _layer_forward(layer: Any, precision: str | None, x: Any, w: Any, bias: Any, keep_copies: bool = False) -> Any:
    stock, padded, padding = type(layer)._conv_forward, x, layer.padding
    if stock not in _STOCK_CONV_FORWARDS:  # patched since
        return stock(layer, x, w, bias)
    if layer.padding_mode != "zeros":
        padded, padding = nn.functional.pad(x, layer._reversed_padding_repeated_twice, mode=layer.padding_mode), 0
    settings = (layer.stride, padding, layer.dilation, layer.groups, None, None, precision, True, keep_copies)
    y = ours(padded, w, bias, settings)
    return stock(layer, x, w, bias) if y is None else y


def _folded_forward(module: Any, folded: Folded, /, *args: Any, **named: Any) -> Any:
    function = None if named or torch.compiler.is_compiling() else folded.function(module, args)
    return type(module).forward(module, *args, **named) if function is None else function(*args)


def _redirected_forward(layer: Any, options: Switch, /, *args: Any, **named: Any) -> Any:
    if torch.compiler.is_compiling():
        return type(layer).forward(layer, *args, **named)
    with Redirecting(options):
        return type(layer).forward(layer, *args, **named)


def _transposed_forward(layer: Any, options: Switch, input: Any, output_size: Any = None) -> Any:
    """These layers have no method that is given the weights, so this stands for `forward` itself."""
    if layer.padding_mode != "zeros" or type(layer).forward not in _STOCK_TRANSPOSED_FORWARDS:  # patched since
        return type(layer).forward(layer, input, *(() if output_size is None else (output_size,)))
    extra, dims, w, bias = layer.output_padding, len(layer.kernel_size), layer.weight, layer.bias
    stride, padding, dilation, (precision, _, keep_copies) = layer.stride, layer.padding, layer.dilation, options
    if output_size is not None:
        extra = tuple(layer._output_padding(input, output_size, stride, padding, layer.kernel_size, dims, dilation))
    y = ours(input, w, bias, (stride, padding, dilation, layer.groups, extra, None, precision, True, keep_copies))
    if y is None:
        stock = getattr(nn.functional, f"conv_transpose{dims}d")
        y = stock(input, w, bias, stride, padding, extra, layer.groups, dilation)
    return y


def _reduce(module: Any, options: Switch, protocol: int) -> Any:
    reduced = module.__class__.__reduce_ex__(module, protocol)
    if len(reduced) < 3 or not isinstance(state := reduced[2], dict):
        return reduced
    methods = {name: state[name].func for name in ("_conv_forward", "forward") if _is_ours(state.get(name))}
    rest = {name: value for name, value in state.items() if name not in _REPLACED or not _is_ours(value)}
    return _rebuild, (*reduced[:2], methods, options), rest, *reduced[3:]


def _rebuild(make: Callable[..., Any], args: tuple[Any, ...], methods: dict[str, Any], options: Switch) -> Any:
    module = make(*args)
    _install(module, methods, options)
    return module


def _replicate(module: Any, options: Switch) -> Any:
    replica = _restore_one(type(module)._replicate_for_data_parallel(module))
    _switch_one(replica, options._replace(fold=False))  # a replica lasts for one call
    return replica


def _plain_twin(module: Any) -> Any:
    """TorchScript compiles `forward` from its source, so it gets a module that has the class's own."""
    return _restore_one(copy.copy(module))

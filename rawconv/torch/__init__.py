"""The convolution as a PyTorch custom op, `torch.ops.rawconv.conv`, and a switch for a model's layers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from rawconv.errors import ArgumentError
from rawconv.ops import api, strides
from rawconv.problems import calls, fields

__all__ = ["conv", "restore", "switch"]

_LAYERS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_PRECISIONS = ("fp32", "tf32")
_NAME = "rawconv::conv"

torch.library.define(
    _NAME,
    "(Tensor x, Tensor w, Tensor? bias, int[] stride, int[] pad_left, int[] pad_right, int[] dilation, int groups, "
    "str? activation, str? precision) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)


def _run(
    x: Any,
    w: Any,
    bias: Any,
    stride: list[int],
    pad_left: list[int],
    pad_right: list[int],
    dilation: list[int],
    groups: int,
    activation: str | None,
    precision: str | None,
) -> Any:
    padding = tuple(zip(pad_left, pad_right, strict=True))
    return api.conv(
        x, w, tuple(stride), padding, tuple(dilation), groups, bias=bias, activation=activation, precision=precision
    )


def _fake(x: Any, w: Any, bias: Any, *options: Any) -> Any:
    """An output with the shape and strides that `_run` gives; its sizes may be symbols."""
    axes = zip(x.shape[2:], w.shape[2:], *options[:4], strict=True)
    size = [(left + n + right - (taps - 1) * gap - 1) // step + 1 for n, taps, step, left, right, gap in axes]
    shape = (x.shape[0], w.shape[0], *size)
    stored = strides.memory_format(strides.Layout(x.shape, x.stride(), ""), "nchw")
    order = strides.axis_order(x.dim(), "nchw", stored)
    dtype = torch.int32 if x.dtype == torch.int8 else x.dtype
    return x.new_empty_strided(shape, strides.dense_strides(shape, order), dtype=dtype)


def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """PyTorch's own gradients. Without them, torch.compile would refuse any model whose weights require one."""
    stride, pad_left, pad_right, dilation, groups, activation, _ = ctx.options
    sides = [pad for pair in zip(pad_left[::-1], pad_right[::-1], strict=True) for pad in pair]

    def forward(x: Any, w: Any, bias: Any = None) -> Any:
        y = getattr(functional, f"conv{len(stride)}d")(functional.pad(x, sides), w, None, stride, 0, dilation, groups)
        if bias is not None:
            y = y + bias.to(y.dtype).reshape(-1, *[1] * len(stride))
        return y if activation in (None, "none") else getattr(functional, activation)(y)

    gradients = torch.func.vjp(forward, *(tensor for tensor in ctx.saved_tensors if tensor is not None))[1](gradient)
    return (*gradients, *[None] * (3 - len(gradients) + len(ctx.options)))


torch.library.impl(_NAME, ("cpu", "cuda"), _run)
torch.library.register_fake(_NAME, _fake)
torch.library.register_autograd(_NAME, _backward, setup_context=_remember)


def _each(name: str, value: Any, count: int) -> list[Any]:
    """`count` items from one or from that many. They are not converted, since under torch.compile they are symbols."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if len(items) not in (1, count) or any(item is None or isinstance(item, float | str) for item in items):
        raise ArgumentError(f"{name} takes one integer or {count}, got {value!r}")
    return items * count if len(items) == 1 else items


def _sides(padding: Any, x: Any, w: Any, stride: list[Any], dilation: list[Any]) -> tuple[Any, Any]:
    if isinstance(padding, str):
        if fields.choice("a named padding", padding, ("same", "valid")) == "same":
            return calls.same_padding(x.shape[2:], w.shape[2:], tuple(stride), tuple(dilation))
        padding = 0
    pairs = [_each("a dimension's padding", item, 2) for item in _each("padding", padding, len(stride))]
    return tuple(first for first, _ in pairs), tuple(second for _, second in pairs)


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    precision: str | None = None,
) -> Any:
    """Like `torch.nn.functional.conv1d`, `conv2d` and `conv3d`, and usable under torch.compile and CUDA graphs.

    `padding` also takes a (left, right) pair a dimension. `precision="tf32"` applies if the tensors are fp32.
    """
    for name, tensor in (("x", x), ("w", w), ("bias", x if bias is None else bias)):
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"{name} must be a tensor, got {type(tensor).__name__}; rawconv.conv takes other kinds")
    dims = w.dim() - 2
    if x.dim() == w.dim() - 1:
        batch = x.unsqueeze(0)
        return conv(batch, w, bias, stride, padding, dilation, groups, activation=activation, precision=precision)[0]
    if x.is_floating_point() and x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        lower = torch.get_autocast_dtype(x.device.type)
        x, w = x.to(lower), w.to(lower)
    stride, dilation = _each("stride", stride, dims), _each("dilation", dilation, dims)
    left, right = _sides(padding, x, w, stride, dilation)
    if precision is not None:
        precision = fields.choice("precision", precision, _PRECISIONS)
    precision = precision if x.dtype == torch.float32 else None
    return torch.ops.rawconv.conv.default(x, w, bias, stride, left, right, dilation, groups, activation, precision)


def _layer_forward(layer: Any, precision: str | None, x: Any, w: Any, bias: Any) -> Any:
    padding = layer.padding
    if layer.padding_mode != "zeros":
        x, padding = functional.pad(x, layer._reversed_padding_repeated_twice, mode=layer.padding_mode), 0
    if w.dim() == 3:
        x = x.contiguous()  # PyTorch has no channels-last in 1D, so what follows may count on a contiguous result
    return conv(x, w, bias, layer.stride, padding, layer.dilation, layer.groups, precision=precision)


def _layers(model: Any) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("a TorchScript module's layers cannot be switched; switch the model before scripting it")
    return [module for module in model.modules() if isinstance(module, _LAYERS)]


def switch(model: Any, *, precision: str | None = None) -> Any:
    """Make every Conv1d, Conv2d and Conv3d layer of `model` run on rawconv, in place, and return the model.

    The layers keep their classes, parameters and hooks. fp32 layers keep fp32 accuracy unless `precision="tf32"`.
    """
    if precision is not None:
        precision = fields.choice("precision", precision, _PRECISIONS)
    for layer in _layers(model):
        # Subclasses with a convolution of their own, quantisation-aware ones for example, keep it.
        if any(type(layer)._conv_forward is kind._conv_forward for kind in _LAYERS):
            layer._conv_forward = functools.partial(_layer_forward, layer, precision)
    return model


def restore(model: Any) -> Any:
    """Undo `switch`."""
    for layer in _layers(model):
        vars(layer).pop("_conv_forward", None)
    return model

"""The custom ops, which stand for our kernels in a compiled graph.

`torch.ops.rawconv.conv` is the public one. It is made of `convolution`, whose gradients are `convolution` again and
`weight_gradient`.
"""

import functools
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from rawconv.torch import compiled, stock
from rawconv.torch.options import Options, dense_strides

_OPTIONS = (
    "int[] stride, SymInt[] pad_left, SymInt[] pad_right, int[] dilation, int groups, bool transposed, "
    "bool? channels_last, str? activation, str? precision"
)
_SCHEMAS = {
    "conv": "Tensor x, Tensor w, Tensor? bias, int[] stride, int[] pad_left, int[] pad_right, int[] dilation, "
    "int groups, str? activation, str? precision",
    "convolution": f"Tensor x, Tensor w, Tensor? bias, Tensor? scale, Tensor? residual, {_OPTIONS}",
    "weight_gradient": f"Tensor x, Tensor gradient, SymInt[] w_shape, ScalarType dtype, {_OPTIONS}",
}
for _name, _schema in _SCHEMAS.items():
    torch.library.define(f"rawconv::{_name}", f"({_schema}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)


def convolve(x: Any, w: Any, bias: Any, options: Options) -> Any:
    """Through the dispatcher. An activation's gradient needs its input, so then it is an op of its own."""
    if stock.is_transformed():
        return stock.convolution(x, w, bias, None, None, options)
    recorded = torch.is_grad_enabled() and (x.requires_grad or w.requires_grad or getattr(bias, "requires_grad", False))
    fused = options._replace(activation=None) if recorded else options
    y = torch.ops.rawconv.convolution.default(x, w, bias, None, None, *fused)
    return stock.activated(y, options.activation) if recorded else y


def _conv(x: Any, w: Any, bias: Any, *arguments: Any) -> Any:
    *geometry, activation, precision = arguments
    options = Options.of((*geometry, False, None, None if activation == "none" else activation, precision))
    return convolve(x, w, bias, options)


@functools.cache
def _teach_inductor() -> None:
    """Importing Inductor takes seconds, so this waits for the first graph that is compiled."""
    try:
        from rawconv.torch.inductor import lowering

        lowering.install()
    except (ImportError, AttributeError, TypeError) as error:
        message = f"this PyTorch's Inductor is not one that rawconv knows, so nothing is fused into its op: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _fake_convolution(x: Any, w: Any, bias: Any, scale: Any, residual: Any, *arguments: Any) -> Any:
    if "torch._dynamo" in sys.modules:
        _teach_inductor()
    options = Options.of(arguments).for_tensors(x, w)
    shape, dtype = options.output_shape(x.shape, w.shape), torch.int32 if x.dtype == torch.int8 else x.dtype
    return x.new_empty_strided(shape, dense_strides(shape, options.channels_last), dtype=dtype)


def _fake_weight_gradient(x: Any, gradient: Any, w_shape: Sequence[Any], dtype: Any, *arguments: Any) -> Any:
    return x.new_empty_strided(w_shape, dense_strides(tuple(w_shape), Options.of(arguments).channels_last), dtype=dtype)


def _remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, w, bias, scale, residual = inputs[:5]
    ctx.options = Options.of(inputs[5:]).for_tensors(x, w)
    if scale is not None or residual is not None or ctx.options.activation is not None:
        raise NotImplementedError("a convolution with a fused scale, residual or activation has no gradient")
    ctx.save_for_backward(x, w)
    ctx.bias = None if bias is None else (bias.shape, bias.dtype)


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    (x, w), options = ctx.saved_tensors, ctx.options
    wants_x, wants_w, wants_bias = ctx.needs_input_grad[:3]
    of_x = of_w = of_bias = None
    if wants_x:
        of_x = convolve(gradient, w, None, options.of_data_gradient(x.shape, w.shape))
    if wants_w and (torch.is_grad_enabled() or stock.is_transformed()):  # it may be differentiated again
        of_w = stock.weight_gradient(x, gradient, w.shape, options, w.dtype)
    elif wants_w:
        of_w = torch.ops.rawconv.weight_gradient.default(x, gradient, w.shape, w.dtype, *options)
    if wants_bias:
        shape, dtype = ctx.bias
        sums = stock.bias_gradient(gradient, dtype)
        of_bias = (sums.sum() if shape.numel() == 1 else sums).reshape(shape)
    return (of_x, of_w, of_bias, *[None] * (2 + len(options)))


torch.library.impl("rawconv::conv", "CompositeImplicitAutograd", _conv)
torch.library.impl("rawconv::convolution", ("cpu", "cuda"), compiled.convolution)
torch.library.impl("rawconv::weight_gradient", ("cpu", "cuda"), compiled.weight_gradient)
torch.library.register_fake("rawconv::convolution", _fake_convolution)
torch.library.register_fake("rawconv::weight_gradient", _fake_weight_gradient)
torch.library.register_autograd("rawconv::convolution", _backward, setup_context=_remember)

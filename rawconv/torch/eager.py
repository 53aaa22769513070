"""Eager calls, which go round the dispatcher: one look-up leads from the tensors to a ready launch."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from rawconv.errors import ArgumentError
from rawconv.problems import calls
from rawconv.torch import copies, launches, stock
from rawconv.torch.options import Settings, dense, dense_strides, is_dense, parse, spread

_LOWERED = frozenset({torch.float32, torch.float16, torch.bfloat16})  # autocast leaves other types alone

_is_grad_enabled, _is_autocast_enabled = torch.is_grad_enabled, torch.is_autocast_enabled
_is_compiling, _has_storage = torch.compiler.is_dynamo_compiling, torch._C._has_storage
_known: dict[Hashable, launches.Launch] = {}


def convolve(x: Any, w: Any, bias: Any, settings: tuple[Any, ...], scale: Any = None, residual: Any = None) -> Any:
    """For plain tensors, and the fields of `Settings`. None if it is a layer that no kernel of ours runs."""
    kind = "cuda" if x.is_cuda else "cpu"
    lower = _is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    try:
        key = (
            settings,
            lower,
            x.shape,
            x.stride(),
            x.dtype,
            x.device,
            x.is_neg(),
            w.shape,
            w.stride(),
            w.dtype,
            w.device,
            w.is_neg(),
            None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device, bias.is_neg()),
        )
        run = _known.get(key)
    except TypeError:
        if (frozen := _frozen(settings)) == settings:
            raise
        return convolve(x, w, bias, frozen, scale, residual)
    except RuntimeError:  # a sparse or nested tensor, which has no strides
        return None
    if run is None:
        run = launches.remember(_known, key, _prepare(x, w, bias, Settings(*settings), lower))
    return run(x, w, bias, scale, residual)


def lowered(dtype: Any, lower: Any) -> Any:
    """A tensor's type under autocast to `lower`, which is False where there is none."""
    return lower if lower and dtype in _LOWERED else dtype


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _prepare(x: Any, w: Any, bias: Any, settings: Settings, lower: Any) -> launches.Launch:
    try:
        if x.dim() != w.dim() - 1:
            return Prepared(x, w, bias, settings, lower).run
        batched = Prepared(x.unsqueeze(0), w, bias, settings, lower).run
    except stock.REFUSALS as error:
        if not settings.is_layer:
            raise
        stock.note_refusal((x.shape, w.shape), error)
        return lambda *_: None
    if settings.residual:
        return lambda *_: None
    return lambda x, *others: batched(x.unsqueeze(0), *others).squeeze(0)


class Prepared:
    """A convolution and its gradients, for tensors of certain shapes, strides and types."""

    def __init__(self, x: Any, w: Any, bias: Any, settings: Settings, lower: Any) -> None:
        for name, tensor in (("x", x), ("w", w), ("bias", x if bias is None else bias)):
            if tensor.device != x.device or tensor.layout != torch.strided:
                raise ArgumentError(f"{name} must be a strided tensor on {x.device}, and is on {tensor.device}")
        self.dtype = dtype = lowered(x.dtype, lower)
        calls.common_type(dtype, lowered(w.dtype, lower))
        self.options = options = parse(settings, x, w, dtype).for_tensors(x, w)
        epilogue = (bias is not None, settings.scaled, settings.residual, launches.per_channel_type(bias))
        self.call = call = launches.Call(tuple(x.shape), tuple(w.shape), options, dtype, x.device, *epilogue)
        if settings.is_layer:
            _check_layer(call, settings, bias, lower)
        self.forward = launches.convolution(call)
        self.y_shape = options.output_shape(x.shape, w.shape)
        self.channels = self.y_shape[1]
        self.x_is_ready, self.w_is_ready = (is_dense(each, options.channels_last, dtype) for each in (x, w))
        self._w_form = (w.shape, w.stride(), dtype, options.channels_last)
        self._keeps_w = settings.keep_copies and w.dtype is dtype
        self.empty = launches.allocator(x.device)
        self.x_strides = x.stride() if self.x_is_ready else dense_strides(call.x_shape, options.channels_last)
        self.w_strides = w.stride() if self.w_is_ready else dense_strides(call.w_shape, options.channels_last)
        self.y_strides = dense_strides(self.y_shape, options.channels_last)
        self.sums_bias = not options.transposed and len(x) > 0  # in the kernel of the weight gradient
        # Under autocast that is the parameter's own fp32, which saves a conversion and a rounding.
        self._weight_gradient_type = torch.float32 if w.dtype == torch.float32 else dtype
        self.bias_is_ready = True
        if bias is not None:
            calls.check_per_channel("bias", bias.shape, self.channels)
            self.bias_is_ready = self.per_channel(bias) is bias

    def dense(self, tensor: Any) -> Any:
        return dense(tensor, self.options.channels_last, self.dtype)

    def dense_weights(self, w: Any) -> Any:
        """A copy that records no gradient, in half the host's time of `w.to`."""
        return self.empty(self.call.w_shape, self.w_strides, self.dtype).copy_(w)

    def per_channel(self, values: Any) -> Any:
        return dense(spread(values, self.channels), False, self.call.per_channel_type)

    def run(self, x: Any, w: Any, bias: Any, scale: Any, residual: Any) -> Any:
        if residual is not None:
            if (residual.shape, residual.dtype, residual.device) != (self.y_shape, self.dtype, self.call.place):
                return None
            if not is_dense(residual, self.options.channels_last, self.dtype):  # the sum might take its format
                return None
        if not self.x_is_ready:
            x = self.dense(x)
        if _is_grad_enabled() and (w.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)):
            y = _record(x, w, bias if self.bias_is_ready else spread(bias, self.channels), self)
            return y if self.options.activation is None else stock.activated(y, self.options.activation)
        if not self.w_is_ready:
            w = copies.converted(w, self.dense_weights, self._w_form) if self._keeps_w else self.dense_weights(w)
        if not self.bias_is_ready:
            bias = self.per_channel(bias)
        return self.forward(x, w, bias, scale, residual)

    @functools.cached_property
    def _linear(self) -> launches.Call:
        return self.call._replace(options=self.options._replace(activation=None))

    @functools.cached_property
    def before_activation(self) -> launches.Launch:
        return launches.convolution(self._linear)

    @functools.cached_property
    def data_gradient(self) -> launches.Launch:
        x_shape, w_shape, options, dtype, place = self.call[:5]
        back = options.of_data_gradient(x_shape, w_shape)
        y_shape = options.output_shape(x_shape, w_shape)
        return launches.convolution_or_stock(launches.Call(y_shape, w_shape, back, dtype, place))

    @functools.cached_property
    def weight_gradient(self) -> launches.Launch:
        return launches.weight_gradient(launches.Call(*self._linear[:5]), self._weight_gradient_type)

    @functools.cached_property
    def weight_and_bias_gradient(self) -> launches.Launch:
        return launches.weight_gradient(self._linear, self._weight_gradient_type)


def _check_layer(call: launches.Call, settings: Settings, bias: Any, lower: Any) -> None:
    """Refuse what PyTorch would refuse, or would give another type for."""
    if call.dtype not in _LOWERED or (call.bias and not call.scaled and lowered(bias.dtype, lower) != call.dtype):
        raise ArgumentError("a layer's tensors must have one floating-point type")
    channels = call.w_shape[1] * call.options.groups if call.options.transposed else call.w_shape[0]
    if call.bias and bias.shape != (channels,):
        raise ArgumentError("a layer's bias must have one value for each channel")
    options = call.options
    if settings.padding == "same" and max(options.stride) > 1:
        raise ArgumentError("a layer with a stride cannot have the padding 'same'")
    axes = zip(options.pad_left, options.pad_right, options.stride, options.dilation, strict=True)
    if options.transposed and not all(0 <= left - right < max(step, gap) for left, right, step, gap in axes):
        raise ArgumentError("a layer's output padding must be less than its stride or its dilation")
    launches.check_worth_emulating(call)


class RawconvConvolution(torch.autograd.Function):  # type: ignore[misc]
    """Its name is what profiles and `grad_fn` show."""

    @staticmethod
    def forward(ctx: Any, x: Any, w: Any, bias: Any, prepared: Prepared) -> Any:
        ctx.prepared = prepared
        dense_w = w if prepared.w_is_ready else prepared.dense_weights(w)
        # What PyTorch's own op saves: a checkpoint may recompute with that one. So under autocast the parameter
        # may be written before the backward pass.
        if w.dtype is prepared.dtype:
            ctx.save_for_backward(x, w)
        else:
            ctx.save_for_backward(x, dense_w)
            ctx.unlowered = w
        if bias is not None:
            ctx.bias_dtype, bias = bias.dtype, bias if prepared.bias_is_ready else prepared.per_channel(bias)
        return prepared.before_activation(x, dense_w, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        if _is_grad_enabled() or _is_compiling() or stock.is_watched() or type(gradient) not in stock.PLAIN_TYPES:
            return _stock_backward(ctx, gradient)
        if not _has_storage(gradient) or gradient._is_zerotensor():
            return _stock_backward(ctx, gradient)
        prepared, (x, w) = ctx.prepared, ctx.saved_tensors
        wants_x, wants_w, wants_bias, _ = ctx.needs_input_grad
        of_x = of_w = of_bias = None
        if gradient.stride() != prepared.y_strides or gradient.is_neg():
            gradient = prepared.dense(gradient)
        # Hooks on saved tensors may give them back in another memory format.
        if wants_x:
            if w.stride() != prepared.w_strides or w.dtype is not prepared.dtype or w.is_neg():
                w = prepared.dense(w)
            of_x = prepared.data_gradient(gradient, w)
        if wants_w:
            if x.stride() != prepared.x_strides or x.dtype is not prepared.dtype or x.is_neg():
                x = prepared.dense(x)
            if wants_bias and prepared.sums_bias:
                of_bias = prepared.empty((prepared.channels,), (1,), prepared.call.per_channel_type)
                of_w = prepared.weight_and_bias_gradient(x, gradient, of_bias)
            else:
                of_w = prepared.weight_gradient(x, gradient)
        if wants_bias and of_bias is None:
            of_bias = stock.bias_gradient(gradient, ctx.bias_dtype)
        return of_x, of_w, of_bias, None


def _stock_backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """By ops that can be watched, batched and differentiated again."""
    options, (x, w), unlowered = ctx.prepared.options, ctx.saved_tensors, getattr(ctx, "unlowered", None)
    wants_x, wants_w, wants_bias, _ = ctx.needs_input_grad
    of_x = of_w = None
    if wants_x:
        if unlowered is not None and _is_grad_enabled() and not w.requires_grad:
            w = w + (unlowered - unlowered.detach()).to(w.dtype)  # the saved values, with the parameter's gradient
        with torch.autocast(x.device.type, enabled=False):
            of_x = stock.convolution(gradient, w, None, None, None, options.of_data_gradient(x.shape, w.shape))
    if wants_w:
        of_w = stock.weight_gradient(x, gradient, w.shape, options, w.dtype)
    return of_x, of_w, stock.bias_gradient(gradient, ctx.bias_dtype) if wants_bias else None, None


# What `apply` does in Python first concerns only torch.func, which never gets here.
_record = super(torch.autograd.Function, RawconvConvolution).apply

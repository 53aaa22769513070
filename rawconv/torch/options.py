"""All that describes a convolution but its tensors, and the shape and memory format of what it gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._prims_common import suggest_memory_format

from rawconv.errors import ArgumentError
from rawconv.ops import strides
from rawconv.problems import calls, fields

Sizes = tuple[Any, ...]  # integers, or symbols under torch.compile

_NOT_SIZES = (float, str, torch.Tensor)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Options(NamedTuple):
    """In the order of the op's arguments. A transposed layer's output padding is taken off `pad_right`."""

    stride: Sizes
    pad_left: Sizes
    pad_right: Sizes
    dilation: Sizes
    groups: int
    transposed: bool = False
    channels_last: bool | None = None  # of every tensor; None for what PyTorch would choose
    activation: str | None = None
    precision: str | None = None

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> "Options":
        """From the op's arguments, which hold lists."""
        stride, pad_left, pad_right, dilation, *rest = arguments
        return cls(tuple(stride), tuple(pad_left), tuple(pad_right), tuple(dilation), *rest)

    def output_shape(self, x_shape: Sizes, w_shape: Sizes) -> Sizes:
        axes = zip(x_shape[2:], w_shape[2:], self.stride, self.pad_left, self.pad_right, self.dilation, strict=True)
        if self.transposed:
            size = [(n - 1) * step + (taps - 1) * gap + 1 - left - right for n, taps, step, left, right, gap in axes]
            return (x_shape[0], w_shape[1] * self.groups, *size)
        size = [(left + n + right - (taps - 1) * gap - 1) // step + 1 for n, taps, step, left, right, gap in axes]
        return (x_shape[0], w_shape[0], *size)

    def for_tensors(self, x: Any, w: Any) -> "Options":
        """With the memory format settled."""
        return self if self.channels_last is not None else self._replace(channels_last=_is_channels_last(x, w))

    def of_data_gradient(self, x_shape: Sizes, w_shape: Sizes) -> "Options":
        """The convolution that takes the output's gradient to that of x."""
        if self.transposed:
            return self._replace(transposed=False, activation=None)
        back = self._replace(transposed=True, activation=None)
        reached = back.output_shape(self.output_shape(x_shape, w_shape), w_shape)[2:]
        unread = [whole - part for whole, part in zip(x_shape[2:], reached, strict=True)]
        return back._replace(pad_right=tuple(pad - more for pad, more in zip(self.pad_right, unread, strict=True)))


class Switch(NamedTuple):
    """What `switch` was asked for."""

    precision: str | None
    fold: bool
    keep_copies: bool


class Settings(NamedTuple):
    """The options as a layer or a caller wrote them."""

    stride: Any
    padding: Any
    dilation: Any
    groups: int
    output_padding: Any  # None unless it is transposed
    activation: str | None
    precision: str | None
    is_layer: bool  # it does what PyTorch's would, where ours would refuse or differ
    keep_copies: bool = False
    scaled: bool = False  # these two are for folding, which records no gradient
    residual: bool = False


def parse(settings: Settings, x: Any, w: Any, dtype: Any) -> Options:
    """For batched tensors that are multiplied as `dtype`."""
    dims = w.dim() - 2
    stride, dilation = _each("stride", settings.stride, dims), _each("dilation", settings.dilation, dims)
    left, right = _sides(settings.padding, x, w, stride, dilation)
    transposed = settings.output_padding is not None
    if transposed:
        extra = _each("output_padding", settings.output_padding, dims)
        right = tuple([right[axis] - extra[axis] for axis in range(dims)])
    # PyTorch has no channels-last in 1D, so what follows a layer may count on a contiguous result.
    channels_last = False if dims == 1 and settings.is_layer else None
    precision = settings.precision if dtype == torch.float32 else None
    activation = None if settings.activation == "none" else settings.activation
    return Options(stride, left, right, dilation, settings.groups, transposed, channels_last, activation, precision)


def checked_precision(precision: Any) -> str | None:
    return None if precision is None else fields.choice("precision", precision, ("fp32", "tf32"))


def _each(name: str, value: Any, count: int) -> Sizes:
    """`count` items from one or from that many. They are not converted, since under torch.compile they are symbols."""
    items = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    if len(items) not in (1, count) or any(item is None or isinstance(item, _NOT_SIZES) for item in items):
        raise ArgumentError(f"{name} takes one integer or {count}, got {value!r}")
    return items * count if len(items) == 1 else items


def _sides(padding: Any, x: Any, w: Any, stride: Sizes, dilation: Sizes) -> tuple[Sizes, Sizes]:
    if isinstance(padding, str):
        if fields.choice("a named padding", padding, ("same", "valid")) == "same":
            return calls.same_padding(x.shape[2:], w.shape[2:], stride, dilation)
        padding = 0
    pairs = [_each("a dimension's padding", item, 2) for item in _each("padding", padding, len(stride))]
    return tuple([first for first, _ in pairs]), tuple([second for _, second in pairs])


def _is_channels_last(x: Any, w: Any) -> bool:
    if x.dim() not in _CHANNELS_LAST:
        return strides.memory_format(strides.Layout(x.shape, x.stride(), ""), "nchw") == "nhwc"
    return _CHANNELS_LAST[x.dim()] in (suggest_memory_format(x), suggest_memory_format(w))


def dense_strides(shape: Sizes, channels_last: bool | None) -> Sizes:
    return strides.dense_strides(shape, strides.axis_order(len(shape), "nchw", "nhwc" if channels_last else "nchw"))


def is_dense(tensor: Any, channels_last: bool | None, dtype: Any) -> bool:
    if tensor.dtype is not dtype or tensor.is_neg():
        return False
    if not channels_last:
        return bool(tensor.is_contiguous())
    if (memory_format := _CHANNELS_LAST.get(tensor.dim())) is None:
        return bool(tensor.transpose(1, 2).is_contiguous())
    return bool(tensor.is_contiguous(memory_format=memory_format))


def dense(tensor: Any, channels_last: bool | None, dtype: Any) -> Any:
    """The tensor itself if it lies so and has that type, or else one copy."""
    if is_dense(tensor, channels_last, dtype):
        return tensor
    if channels_last and tensor.dim() == 3:
        return dense(tensor.transpose(1, 2), False, dtype).transpose(1, 2)
    memory_format = _CHANNELS_LAST[tensor.dim()] if channels_last else torch.contiguous_format
    return tensor.to(dtype, memory_format=memory_format, copy=True)


def spread(values: Any, channels: int) -> Any:
    """A bias or scale of any shape that holds one value or one a channel, as a vector."""
    return values if values.shape == (channels,) else values.reshape(-1).expand(channels)

"""The same convolutions by PyTorch's own kernels, and when those must run in place of ours."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._device import DeviceContext

from rawconv.errors import ArgumentError, CompileError, LoadError, NoDeviceError, ProblemError
from rawconv.torch.options import Options, dense

REFUSALS = (ArgumentError, ProblemError, CompileError, LoadError, NoDeviceError)
PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})

log = logging.getLogger(__package__)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled
_is_tracing = torch._C._is_tracing
_in_torch_func = torch._C._are_functorch_transforms_active


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work, which have rules only for PyTorch's ops."""
    return bool(_in_torch_func() or forward_ad._current_level >= 0)


def is_watched() -> bool:
    """Whether anything expects to see PyTorch's ops go by: a transform, a tracer or a mode."""
    if _dispatch_modes() or _in_torch_func() or forward_ad._current_level >= 0 or _is_tracing():
        return True
    if not _has_function_modes():
        return False
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


def note_refusal(shapes: Sequence[Any], error: Exception) -> None:
    log.info("PyTorch's own kernels run the convolution of %s: %s", " and ".join(map(str, map(tuple, shapes))), error)


def convolution(x: Any, w: Any, bias: Any, scale: Any, residual: Any, options: Options) -> Any:
    y = _transposed(x, w, options) if options.transposed else _forward(x, w, options)
    per_channel = (-1, *[1] * len(options.stride))
    if scale is not None:
        y = y * scale.to(y.dtype).reshape(per_channel)
    if bias is not None:
        y = y + bias.to(y.dtype).reshape(per_channel)
    if residual is not None:
        y = y + residual
    return activated(y, options.activation)


def activated(y: Any, activation: str | None) -> Any:
    return y if activation in (None, "none") else getattr(functional, str(activation))(y)


def weight_gradient(x: Any, gradient: Any, w_shape: Sequence[int], options: Options, dtype: Any) -> Any:
    if options.transposed:
        x, gradient = gradient, x
    x, padding = _evenly_padded(x, options)
    zeros = [0] * len(padding)
    geometry = (options.stride, padding, options.dilation, False, zeros, options.groups)
    found = torch.ops.aten.convolution_backward(
        gradient, x, x.new_zeros(w_shape), None, *geometry, (False, True, False)
    )
    return found[1].to(dtype)


def bias_gradient(gradient: Any, dtype: Any) -> Any:
    return gradient.sum((0, *range(2, gradient.dim())), dtype=dtype)


def in_format(y: Any, options: Options) -> Any:
    return dense(y, options.channels_last, y.dtype)


def _forward(x: Any, w: Any, options: Options) -> Any:
    x, padding = _evenly_padded(x, options)
    run = getattr(functional, f"conv{len(padding)}d")
    return run(x, w, None, options.stride, padding, options.dilation, options.groups)


def _transposed(x: Any, w: Any, options: Options) -> Any:
    run = getattr(functional, f"conv_transpose{len(options.stride)}d")
    extra = [left - right for left, right in zip(options.pad_left, options.pad_right, strict=True)]
    if all(0 <= more < step for more, step in zip(extra, options.stride, strict=True)):
        return run(x, w, None, options.stride, options.pad_left, extra, options.groups, options.dilation)
    whole = run(x, w, None, options.stride, 0, 0, options.groups, options.dilation)
    return functional.pad(whole, [-pad for pad in _pads(options)])


def _evenly_padded(x: Any, options: Options) -> tuple[Any, Sequence[Any]]:
    if options.pad_left == options.pad_right:
        return x, options.pad_left
    return functional.pad(x, _pads(options)), [0] * len(options.stride)


def _pads(options: Options) -> list[Any]:
    """In the order that `functional.pad` takes."""
    return [pad for pair in zip(options.pad_left[::-1], options.pad_right[::-1], strict=True) for pad in pair]

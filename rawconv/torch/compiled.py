"""What a compiled graph calls as it runs: the ops' implementations, and quicker ones for Inductor's code."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from rawconv.problems import calls
from rawconv.torch import launches
from rawconv.torch.options import Options, Sizes, dense, spread

_known: dict[Hashable, Callable[..., Any]] = {}


def convolution(x: Any, w: Any, bias: Any, scale: Any, residual: Any, *arguments: Any) -> Any:
    launch, tensors = _made_ready(x, w, bias, scale, residual, Options.of(arguments).for_tensors(x, w))
    return launch(*tensors)


def weight_gradient(x: Any, gradient: Any, w_shape: Sequence[int], dtype: Any, *arguments: Any) -> Any:
    options = Options.of(arguments)
    return _weight_gradient_of(x, gradient, tuple(w_shape), dtype, options)(x, gradient, out=None)


def convolution_into(x: Any, w: Any, *more: Any, options: tuple[Any, ...], present: tuple[bool, ...], out: Any) -> None:
    """`more` has those of bias, scale and residual that are `present`."""
    key = (options, present, x.shape, x.stride(), x.dtype, x.device, w.shape, w.stride())
    for tensor in more:
        key += (tensor.stride(), tensor.dtype)  # type: ignore[assignment]
    run = _known.get(key) or launches.remember(_known, key, _prepare(x, w, more, Options(*options), present))
    run(x, w, *more, out=out)


def weight_gradient_into(x: Any, gradient: Any, *, options: tuple[Any, ...], out: Any) -> None:
    key = (options, x.shape, x.dtype, x.device, gradient.shape, out.shape, out.dtype)
    if (run := _known.get(key)) is None:
        run = _weight_gradient_of(x, gradient, tuple(out.shape), out.dtype, Options(*options))
        launches.remember(_known, key, run)
    run(x, gradient, out=out)


def _weight_gradient_of(x: Any, gradient: Any, w_shape: Sizes, dtype: Any, options: Options) -> Callable[..., Any]:
    torch._check(gradient.shape == options.output_shape(x.shape, w_shape) and gradient.device == x.device)
    launch = launches.weight_gradient(launches.Call(tuple(x.shape), w_shape, options, x.dtype, x.device), dtype)
    form = (options.channels_last, x.dtype)
    return lambda x, gradient, out: launch(dense(x, *form), dense(gradient, *form), out=out)


def _prepare(x: Any, w: Any, more: Sequence[Any], options: Options, present: tuple[bool, ...]) -> Callable[..., Any]:
    given = (x, w, *_spread(more, present))
    launch, tensors = _made_ready(*given, options)  # type: ignore[call-arg]
    if any(before is not after for before, after in zip(given, tensors, strict=True)):
        return functools.partial(_convert_and_launch, options, present)
    if sorted(present, reverse=True) == list(present):
        return launch
    return lambda x, w, *more, out: launch(x, w, *_spread(more, present), out)


def _convert_and_launch(options: Options, present: tuple[bool, ...], x: Any, w: Any, *more: Any, out: Any) -> None:
    launch, tensors = _made_ready(x, w, *_spread(more, present), options)  # type: ignore[call-arg]
    launch(*tensors, out=out)


def _spread(more: Sequence[Any], present: tuple[bool, ...]) -> list[Any]:
    given = iter(more)
    return [next(given) if is_present else None for is_present in present]


def _made_ready(
    x: Any, w: Any, bias: Any, scale: Any, residual: Any, options: Options
) -> tuple[launches.Launch, list[Any]]:
    calls.common_type(x.dtype, w.dtype)
    for tensor in (w, bias, scale, residual):
        torch._check(tensor is None or tensor.device == x.device, lambda: f"every tensor must be on {x.device}")
    per_channel_type = launches.per_channel_type(bias, scale)
    present = (bias is not None, scale is not None, residual is not None, per_channel_type)
    call = launches.Call(tuple(x.shape), tuple(w.shape), options, x.dtype, x.device, *present)
    launch, shape = launches.convolution_or_stock(call), options.output_shape(x.shape, w.shape)
    tensors = [dense(factor, options.channels_last, x.dtype) for factor in (x, w)]
    for name, values in (("bias", bias), ("scale", scale)):
        if values is not None:
            calls.check_per_channel(name, values.shape, shape[1])
        tensors.append(None if values is None else dense(spread(values, shape[1]), False, per_channel_type))
    torch._check(residual is None or residual.shape == shape, lambda: f"the residual must have shape {shape}")
    return launch, [*tensors, None if residual is None else dense(residual, options.channels_last, x.dtype)]

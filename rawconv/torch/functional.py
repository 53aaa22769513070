"""`conv`, and the choice among the ways to run one: a ready launch, our op, or PyTorch's own kernels."""

from typing import Any

import torch

from rawconv.errors import ArgumentError
from rawconv.torch import eager, op, stock
from rawconv.torch.options import Options, Settings, checked_precision, parse

_OUR_TYPES = (torch.float16, torch.bfloat16, torch.float32)

_is_compiling, _is_watched, _PLAIN = torch.compiler.is_dynamo_compiling, stock.is_watched, stock.PLAIN_TYPES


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
    if not (type(x) in _PLAIN and type(w) in _PLAIN and (bias is None or type(bias) in _PLAIN)):
        for name, tensor in (("x", x), ("w", w), ("bias", x if bias is None else bias)):
            if not isinstance(tensor, torch.Tensor):
                kind = type(tensor).__name__
                raise ArgumentError(f"{name} must be a tensor, got {kind}; rawconv.conv takes other kinds")
    settings = (stride, padding, dilation, groups, None, activation, checked_precision(precision), False)
    if x.dtype != torch.float64 and not x.is_meta and (y := ours(x, w, bias, settings)) is not None:
        return y
    batch = x if x.dim() == w.dim() else x.unsqueeze(0)
    options = parse(Settings(*settings), batch, w, x.dtype)
    if x.dtype == torch.int8:  # for which PyTorch has no kernels
        y = op.convolve(batch, w, bias, options)
    else:
        y = stock.convolution(batch, w, bias, None, None, options)
    return y if batch is x else y.squeeze(0)


def ours(x: Any, w: Any, bias: Any, settings: tuple[Any, ...]) -> Any:
    """The result by our kernels, given the fields of `Settings`; None where only PyTorch's own will do."""
    if not (type(x) in _PLAIN and type(w) in _PLAIN and (bias is None or type(bias) in _PLAIN)):
        return None
    if _is_compiling():
        return _in_graph(x, w, bias, Settings(*settings))
    return None if _is_watched() else eager.convolve(x, w, bias, settings)


def _is_exporting() -> bool:
    """Up to PyTorch 2.11, Dynamo takes `torch.compiler.is_exporting()` for true under torch.compile too."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return bool(torch.compiler.is_exporting() if flag is None else flag)


def _are_plain(sizes: Any) -> bool:
    if isinstance(sizes, (list, tuple)):
        return all(map(_are_plain, sizes))
    return sizes is None or isinstance(sizes, (int, str, torch.SymInt))


def _in_graph(x: Any, w: Any, bias: Any, settings: Settings) -> Any:
    kind = x.device.type
    # An exported program is for runtimes that know nothing of our ops.
    if kind not in ("cuda", "cpu") or _is_exporting() or stock.is_transformed():
        return None
    lower = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    dtype = eager.lowered(x.dtype, lower)
    if dtype not in _OUR_TYPES or eager.lowered(w.dtype, lower) != dtype or x.layout != torch.strided:
        return None
    if settings.is_layer and bias is not None and eager.lowered(bias.dtype, lower) != dtype:
        return None
    if settings.is_layer and not _are_plain(settings[:5]):  # Dynamo takes NumPy's integers for tensors
        return None
    batch = x if x.dim() == w.dim() else x.unsqueeze(0)
    options: Options = parse(settings, batch, w, dtype)
    y = op.convolve(batch.to(dtype), w.to(dtype), bias, options)
    return y if batch is x else y.squeeze(0)

"""The operations, on NumPy, PyTorch, CuPy and JAX arrays and our own."""

import operator
from typing import Any

from rawconv.ops import arrangements
from rawconv.ops.dispatch import Operation, run
from rawconv.problems.calls import CONV_OPTIONS

_CONV = Operation(arrangements.conv, (*CONV_OPTIONS, "algorithm"))
_CONV_TRANSPOSE = Operation(arrangements.conv_transpose, (*_CONV.options, "output_padding"))
_conv_options = operator.itemgetter(*_CONV.options)
_conv_transpose_options = operator.itemgetter(*_CONV_TRANSPOSE.options)
_SHIFT_CONV = Operation(arrangements.shift_conv, ("shift_h", "shift_w", "border", "out_dtype"))
_GEMM = Operation(arrangements.gemm, ("trans_a", "trans_b", "precision", "out_dtype"), ("a", "b"))


def conv(
    x: Any,
    w: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "nchw",
    *,
    bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
    precision: str | None = None,
    out_dtype: Any = None,
    scale: Any = None,
    rounding: str = "even",
    vector: int = 1,
    filter_layout: str | None = None,
    input_op: str | None = None,
    weight_op: str | None = None,
    output_op: str | None = None,
    algorithm: str | None = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """A forward convolution in one, two or three dimensions. The result is an array of x's kind and memory format.

    `layout` names the order of the axes in `.shape`: "nchw" for x N,C,*size and w K,C/groups,*filter, or "nhwc" for
    x N,*size,C and w K,*filter,C/groups. `padding` is a number, one number or (left, right) pair a dimension, "same"
    or "valid". Each output is round(activation(sum * scale + bias + residual)), where scale and bias are one number or
    one a channel, and the residual is an array like the result. No gradient is recorded.
    """
    return run(_CONV, _conv_options(locals()), (x, w, bias, scale, residual, out), device, stream)


def conv_transpose(
    x: Any,
    w: Any,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "nchw",
    *,
    bias: Any = None,
    residual: Any = None,
    activation: str | None = None,
    precision: str | None = None,
    out_dtype: Any = None,
    scale: Any = None,
    rounding: str = "even",
    vector: int = 1,
    filter_layout: str | None = None,
    input_op: str | None = None,
    weight_op: str | None = None,
    output_op: str | None = None,
    algorithm: str | None = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """A transposed convolution, as PyTorch defines it, with the options of `conv`.

    w is C,K/groups,*filter in "nchw" and C,*filter,K/groups in "nhwc", for C channels of x and K of the result. An
    axis has (size - 1) * stride + (filter - 1) * dilation + 1 + output_padding outputs, less the padding on both
    sides; with `padding="same"` it has size * stride.
    """
    options = _conv_transpose_options(locals())
    return run(_CONV_TRANSPOSE, options, (x, w, bias, scale, residual, out), device, stream)


def _on_host(shifts: Any) -> Any:
    shifts = shifts.tolist() if hasattr(shifts, "tolist") else shifts
    return shifts.numpy().tolist() if hasattr(shifts, "numpy") else shifts


def shift_conv(
    x: Any,
    w: Any,
    shift_h: Any,
    shift_w: Any,
    border: str = "zero",
    *,
    out_dtype: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """y[k, h, w, n] is the sum over c of x[c, h + shift_h[c], w + shift_w[c], n] * w[c, k].

    `border="zero"` reads zero outside the image; "unshifted" shifts no channel at pixels within the largest shift of
    an edge. The shifts are read on the host, so tuples cost least.
    """
    options = (_on_host(shift_h), _on_host(shift_w), border, out_dtype)
    return run(_SHIFT_CONV, options, (x, w, None, None, None, out), device, stream)


def gemm(
    a: Any,
    b: Any,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: str | None = None,
    out_dtype: Any = None,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
) -> Any:
    """The matrix product of a and b, or of their transposes. A transposed view is used in place."""
    return run(_GEMM, (trans_a, trans_b, precision, out_dtype), (a, b, None, None, None, out), device, stream)

"""From the shapes and strides of a call's arrays to the problem that runs it with the fewest copies."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rawconv.errors import ArgumentError
from rawconv.ops.calls import Arrangement, dense
from rawconv.ops.strides import Layout, axis_order, dense_strides, memory_format
from rawconv.problems import calls
from rawconv.problems.conv import BIAS_TYPES, ConvProblem, layout_name

Layouts = Mapping[str, Layout]

_PER_CHANNEL_TYPES = ("fp32", "fp16", "bf16", "fp64", "int8", "int32", "int64")


def _without_zero(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    """An empty batch is checked like a batch of one."""
    return tuple(max(extent, 1) if index == axis else extent for index, extent in enumerate(shape))


def _output(shape: Sequence[int], axis: int, batch: int, dtype: str, order: Sequence[int] | None = None) -> Layout:
    resized = (*shape[:axis], batch, *shape[axis + 1 :])
    return Layout(resized, dense_strides(resized, order), str(dtype))


def _out_dtype(arrays: Layouts, asked: Any) -> Any:
    return arrays["out"].dtype if asked is None and "out" in arrays else asked


def _per_channel(name: str, array: Layout, k: int, dtype: str) -> tuple[Layout, Layout]:
    calls.check_per_channel(name, array.shape, k)
    if array.dtype not in _PER_CHANNEL_TYPES:
        raise ArgumentError(f"{name} is {array.dtype}; convert it to float32")
    stride = next((stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1), 0)
    return Layout((k,), (stride,), array.dtype), Layout((k,), (1,), dtype)


def _bias_dtype(arrays: Layouts) -> str:
    """The kernels read a bias and a scale of one such type as they are."""
    types = {arrays[name].dtype for name in ("bias", "scale") if name in arrays}
    return types.pop() if len(types) == 1 and types <= set(BIAS_TYPES) else "fp32"


def _residual(array: Layout, y: Layout) -> tuple[Layout, Layout]:
    if array.shape != y.shape:
        raise ArgumentError(f"residual has shape {array.shape}, but the output {y.shape}")
    if array.dtype not in (y.dtype, "fp16", "bf16") or y.dtype not in (array.dtype, "fp32"):
        raise ArgumentError(f"residual is {array.dtype}, but the output {y.dtype}; convert it")
    return array, y


def _convolution(
    describe: Callable[..., ConvProblem], arrays: Layouts, *, layout: str, out_dtype: Any, **options: Any
) -> Arrangement:
    x, w, named = arrays["x"], arrays["w"], layout_name(layout)
    problem = describe(
        _without_zero(x.shape, 0),
        w.shape,
        layout=named,
        dtype=calls.common_type(x.dtype, w.dtype),
        out_dtype=_out_dtype(arrays, out_dtype),
        bias="bias" in arrays,
        scaled="scale" in arrays,
        residual="residual" in arrays,
        bias_dtype=_bias_dtype(arrays),
        **options,
    )
    stored = named if problem.vector > 1 else memory_format(x, named)
    order = axis_order(len(x.shape), named, stored)
    y = _output(problem.output.shape, 0, x.shape[0], problem.out_dtype, order)
    inputs = {"x": dense(x, order), "w": dense(w, None if problem.filter_layout else order)}
    for name in ("bias", "scale"):
        if name in arrays:
            inputs[name] = _per_channel(name, arrays[name], problem.out_channels, problem.bias_dtype)
    if problem.residual:
        inputs["residual"] = _residual(arrays["residual"], y)
    names = {"y": "out"} if problem.direction == "forward" else {"x": "out", "y": "x"}
    return Arrangement(problem.restated(layout=stored), inputs, y, x.shape[0] == 0, names)


conv = functools.partial(_convolution, calls.conv_problem)
conv_transpose = functools.partial(_convolution, calls.conv_transpose_problem)


def shift_conv(arrays: Layouts, *, out_dtype: Any, **options: Any) -> Arrangement:
    x, w = arrays["x"], arrays["w"]
    types = {"dtype": calls.common_type(x.dtype, w.dtype), "out_dtype": _out_dtype(arrays, out_dtype)}
    problem = calls.shift_problem(_without_zero(x.shape, 3), w.shape, **types, **options)
    y = _output(problem.y_shape, 3, x.shape[3], problem.out_dtype)
    return Arrangement(problem, {"x": dense(x), "w": dense(w)}, y, empty=x.shape[3] == 0)


def gemm(arrays: Layouts, *, trans_a: bool, trans_b: bool, out_dtype: Any, **options: Any) -> Arrangement:
    a, b = arrays["x"], arrays["w"]
    types = {"dtype": calls.common_type(a.dtype, b.dtype, "a and b"), "out_dtype": _out_dtype(arrays, out_dtype)}
    row_axis = int(bool(trans_a))
    problem = calls.gemm_problem(_without_zero(a.shape, row_axis), b.shape, trans_a, trans_b, **types, **options)
    # A transposed view is used as it lies.
    flip_a, flip_b = (not each.is_dense() and abs(each.strides[0]) < abs(each.strides[1]) for each in (a, b))
    problem = dataclasses.replace(problem, trans_a=problem.trans_a != flip_a, trans_b=problem.trans_b != flip_b)
    inputs = {"x": dense(a, (1, 0) if flip_a else None), "w": dense(b, (1, 0) if flip_b else None)}
    y = _output(problem.y_shape, 0, a.shape[row_axis], problem.out_dtype)
    return Arrangement(problem, inputs, y, empty=a.shape[row_axis] == 0)

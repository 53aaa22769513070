"""The problem that a call's shapes and keywords describe. The operations and their references share these."""

from collections.abc import Sequence
from typing import Any

from rawconv.errors import ProblemError
from rawconv.numerics.types import type_name
from rawconv.problems import fields
from rawconv.problems.conv import MAX_DIMENSIONS, ConvProblem, layout_name
from rawconv.problems.gemm import GemmProblem
from rawconv.problems.shift import ShiftProblem

Shape = tuple[int, ...]

# What `conv_problem` takes from a call as it stands. Arrays, such as a bias, count only by being there.
CONV_OPTIONS = (
    *("stride", "padding", "dilation", "groups", "layout", "vector", "filter_layout", "precision", "out_dtype"),
    *("activation", "rounding", "input_op", "weight_op", "output_op"),
)


def common_type(x_dtype: Any, w_dtype: Any, names: str = "x and w") -> str:
    first, second = type_name(x_dtype), type_name(w_dtype)
    if first != second:
        raise ProblemError(f"{names} must have one type, but they are {first} and {second}")
    if first not in fields.INPUT_TYPES:
        raise ProblemError(f"{names} are {x_dtype}; convert them to float16, bfloat16, float32 or int8")
    return first


def same_padding(size: Shape, taps: Shape, stride: Shape, dilation: Shape) -> tuple[Shape, Shape]:
    """The padding that gives ceil(size / stride) outputs. An odd element goes on the right."""
    totals = [
        max(0, (-(-extent // step) - 1) * step + (count - 1) * spacing + 1 - extent)
        for extent, count, step, spacing in zip(size, taps, stride, dilation, strict=True)
    ]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)


def padding_sides(padding: Any, size: Shape, taps: Shape, stride: Any, dilation: Any) -> tuple[Shape, Shape]:
    """The left and right padding, from any of the ways to write it."""
    dims = len(size)
    if isinstance(padding, str):
        if fields.choice("a named padding", padding, ("same", "valid")) == "valid":
            return (0,) * dims, (0,) * dims
        steps = fields.integers("stride", stride, dims)
        return same_padding(size, taps, steps, fields.integers("dilation", dilation, dims))
    items = fields.listed(padding)
    if items is None:
        items = [padding] * dims
    pairs = [(item, item) if fields.listed(item) is None else tuple(item) for item in items]
    if len(pairs) != dims or any(len(pair) != 2 for pair in pairs):
        raise ProblemError(
            f"padding {fields.quote(padding)} does not suit {dims} spatial dimension(s): give a number, or a list with "
            "one number or one (left, right) pair for each dimension"
        )
    left, right = zip(*pairs, strict=True)
    return fields.integers("padding", left, dims, 0), fields.integers("padding", right, dims, 0)


def _split(shape: Shape, layout: str, vector: int) -> tuple[int, int, Shape]:
    """The outer extent, the channels and the spatial extents."""
    if vector > 1:
        return shape[0], shape[1] * vector, shape[2:-1]
    return (shape[0], shape[1], shape[2:]) if layout == "nchw" else (shape[0], shape[-1], shape[1:-1])


def conv_problem(
    x_shape: Shape,
    w_shape: Shape,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "nchw",
    vector: int = 1,
    filter_layout: str | None = None,
    **options: Any,
) -> ConvProblem:
    layout, vector = layout_name(layout), fields.integer("vector", vector)
    lanes = int(vector > 1)
    shapes = f"x has shape {x_shape} and w {w_shape}"
    if len(x_shape) != len(w_shape) or not 1 <= len(x_shape) - 2 - lanes <= MAX_DIMENSIONS:
        raise ProblemError(f"{shapes}, but both need {3 + lanes}, {4 + lanes} or {5 + lanes} axes, the batch included")
    if lanes and (x_shape[-1], w_shape[-1]) != (vector, vector):
        raise ProblemError(f"{shapes}, but with vector={vector} both must end in an axis of {vector}")
    n, c, size = _split(x_shape, layout, vector)
    if filter_layout is None:
        k, channels, taps = _split(w_shape, layout, vector)
    else:
        k, channels, taps = w_shape[-1 - lanes], w_shape[0] * vector, w_shape[1 : -1 - lanes]
    if channels * fields.integer("groups", groups) != c:
        raise ProblemError(
            f"{shapes}: in layout {layout}, x has {c} channels, but w takes {channels} in each of {groups} group(s)"
        )
    left, right = padding_sides(padding, size, taps, stride, dilation)
    options |= {"layout": layout, "vector": vector, "filter_layout": filter_layout}
    return ConvProblem(n, c, k, size, taps, stride, dilation, left, right, groups, **options)


def shift_problem(x_shape: Shape, w_shape: Shape, shift_h: Any, shift_w: Any, **options: Any) -> ShiftProblem:
    if len(x_shape) != 4 or len(w_shape) != 2 or x_shape[0] != w_shape[0]:
        raise ProblemError(f"x must be C,H,W,N and w must be C,K, but x has shape {x_shape} and w {w_shape}")
    c, height, width, n = x_shape
    return ShiftProblem(n, c, w_shape[1], (height, width), shift_h, shift_w, **options)


def gemm_problem(a_shape: Shape, b_shape: Shape, trans_a: bool, trans_b: bool, **options: Any) -> GemmProblem:
    if len(a_shape) != 2 or len(b_shape) != 2:
        raise ProblemError(f"a and b must be matrices, but their shapes are {a_shape} and {b_shape}")
    m, k = a_shape[::-1] if trans_a else a_shape
    rows, n = b_shape[::-1] if trans_b else b_shape
    if rows != k:
        raise ProblemError(f"cannot multiply {m} x {k} by {rows} x {n}: the inner sizes differ")
    return GemmProblem(m, n, k, trans_a, trans_b, **options)


def check_per_channel(name: str, shape: Sequence[int], k: int) -> None:
    """A bias or scale is one number, or one for each output channel."""
    if [extent for extent in shape if extent != 1] not in ([], [k]):
        raise ProblemError(f"{name} has shape {tuple(shape)}, but needs one value, or one for each of {k} channels")


def refuse_flag(name: str, value: Any) -> None:
    """A problem takes `bias=True`, so a call may be given it too, where it would count as 1."""
    if isinstance(value, bool):
        raise ProblemError(f"{name} takes a number, one number for each channel, or None; got {value}")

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


def _extents(
    x_shape: Shape, w_shape: Shape, layout: str, vector: int, filter_layout: str | None
) -> tuple[tuple[int, int, Shape], tuple[int, int, Shape]]:
    """The batch, channels and size of x; and the filters, channels and taps of w."""
    lanes = int(vector > 1)
    shapes = f"x has shape {x_shape} and w {w_shape}"
    if len(x_shape) != len(w_shape) or not 1 <= len(x_shape) - 2 - lanes <= MAX_DIMENSIONS:
        raise ProblemError(f"{shapes}, but both need {3 + lanes}, {4 + lanes} or {5 + lanes} axes, the batch included")
    if lanes and (x_shape[-1], w_shape[-1]) != (vector, vector):
        raise ProblemError(f"{shapes}, but with vector={vector} both must end in an axis of {vector}")
    if filter_layout is None:
        return _split(x_shape, layout, vector), _split(w_shape, layout, vector)
    return _split(x_shape, layout, vector), (w_shape[-1 - lanes], w_shape[0] * vector, w_shape[1 : -1 - lanes])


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
    (n, c, size), (k, channels, taps) = _extents(x_shape, w_shape, layout, vector, filter_layout)
    if channels * fields.integer("groups", groups) != c:
        raise ProblemError(
            f"x has shape {x_shape} and w {w_shape}: in layout {layout}, x has {c} channels, but w takes {channels} "
            f"in each of {groups} group(s)"
        )
    left, right = padding_sides(padding, size, taps, stride, dilation)
    options |= {"layout": layout, "vector": vector, "filter_layout": filter_layout}
    return ConvProblem(n, c, k, size, taps, stride, dilation, left, right, groups, **options)


def transposed_geometry(
    inputs: Shape, taps: Shape, stride: Any, padding: Any, output_padding: Any, dilation: Any
) -> dict[str, Shape]:
    """The fields of the layer whose data gradient is a transposed convolution of an image of size `inputs`."""
    dims = len(inputs)
    steps, gaps = fields.integers("stride", stride, dims), fields.integers("dilation", dilation, dims)
    extras = fields.integers("output_padding", output_padding, dims, 0)
    if any(extra >= max(step, gap) for extra, step, gap in zip(extras, steps, gaps, strict=True)):
        raise ProblemError(f"output_padding {extras} must be below the stride {steps} or the dilation {gaps}")
    scaled_up = tuple(extent * step for extent, step in zip(fields.integers("size", inputs, dims), steps, strict=True))
    left, right = padding_sides(padding, scaled_up, taps, steps, gaps)
    geometry = {"filter": taps, "stride": steps, "dilation": gaps, "pad_left": left}
    if isinstance(padding, str) and padding.strip().lower() == "same":
        if any(extras):
            raise ProblemError('padding="same" fixes the size of the output, so it takes no output_padding')
        return geometry | {"size": scaled_up, "pad_right": right}
    size, pad_right = [], []
    for axis, name in enumerate("DHW"[-dims:]):
        full = (inputs[axis] - 1) * steps[axis] + (taps[axis] - 1) * gaps[axis] + 1 + extras[axis]
        if left[axis] + right[axis] >= full:
            raise ProblemError(f"the output is empty along {name}: the padding takes away all {full} elements")
        size.append(full - left[axis] - right[axis])
        pad_right.append(right[axis] - max(0, extras[axis] - steps[axis] + 1))
    return geometry | {"size": tuple(size), "pad_right": tuple(pad_right)}


def conv_transpose_problem(
    x_shape: Shape,
    w_shape: Shape,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "nchw",
    vector: int = 1,
    filter_layout: str | None = None,
    **options: Any,
) -> ConvProblem:
    """The data gradient whose y is the call's x."""
    layout, vector = layout_name(layout), fields.integer("vector", vector)
    (n, k, inputs), (filters, channels, taps) = _extents(x_shape, w_shape, layout, vector, filter_layout)
    if filters != k:
        raise ProblemError(
            f"x has shape {x_shape} and w {w_shape}: in layout {layout}, x has {k} channels, but w takes {filters}. "
            "A transposed convolution's w starts with its input channels"
        )
    if k % fields.integer("groups", groups):
        raise ProblemError(f"x has {k} channels, which is not a multiple of groups = {groups}")
    options |= transposed_geometry(inputs, taps, stride, padding, output_padding, dilation)
    options |= {"layout": layout, "vector": vector, "filter_layout": filter_layout}
    return ConvProblem(n, channels * groups, k, groups=groups, direction="data", **options)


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

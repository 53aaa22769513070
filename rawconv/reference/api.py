"""The references, with the same keywords as the operations.

`algorithm`, `device` and `stream` change no result. They are taken so that one dict of options serves both.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rawconv.errors import ProblemError
from rawconv.numerics.dtypes import resolve
from rawconv.numerics.rounding import Floats, round_to
from rawconv.numerics.types import FLOATS, type_name
from rawconv.problems import calls, fields
from rawconv.problems.base import Problem
from rawconv.problems.conv import ConvProblem
from rawconv.problems.gemm import GemmProblem
from rawconv.problems.shift import ShiftProblem
from rawconv.reference import products
from rawconv.reference.epilogue import Epilogue
from rawconv.reference.evaluation import Widen, evaluate
from rawconv.reference.expected import Expected
from rawconv.reference.expressions import Function, as_function
from rawconv.reference.products import Array
from rawconv.reference.sums import Arithmetic

_OPS = ("input_op", "weight_op", "output_op")
_LEAST_OPERAND_ERROR = 2.0**-20  # of a device's fp32 functions


def host_array(array: Any) -> Array:
    """A NumPy array with the contents of any array, wherever it lives."""
    if hasattr(array, "detach"):
        tensor = array.detach().cpu()
        if type_name(tensor.dtype) == "bf16":  # which torch does not hand to NumPy
            return np.asarray(tensor.float().numpy().astype(resolve("bf16")))
        return np.asarray(tensor.numpy())
    if hasattr(array, "numpy"):
        return np.asarray(array.numpy())
    return np.asarray(array.get() if type(array).__module__.startswith("cupy") else array)


def _stored_type(x: Array, w: Array, names: str = "x and w") -> str:
    """The problem's type. Problems have no float64, but the references take it."""
    return "fp32" if x.dtype == w.dtype == np.float64 else calls.common_type(x.dtype, w.dtype, names)


def _per_channel(name: str, values: Any, wanted: bool, k: int, wide: bool) -> Floats | None:
    if (values is not None) != wanted:
        raise ProblemError(f"the problem has {'a' if wanted else 'no'} {name}, but {'none' if wanted else 'one'} came")
    if values is None:
        return None
    calls.refuse_flag(name, values)
    host = host_array(values)
    calls.check_per_channel(name, host.shape, k)
    return np.broadcast_to(host.astype(np.float64 if wide else np.float32).astype(np.float64).reshape(-1), k)


def _widener(op: str | Function | None, stored: str) -> Widen:
    if op is None:
        return lambda values: values.astype(np.float64, order="C")
    function = as_function(op)
    held = "fp64" if stored == "fp64" else "fp32"
    return lambda values: round_to(round_to(function(values.astype(np.float64)), held), stored).astype(np.float64)


def _expect(
    problem: Problem,
    x: Array,
    w: Array,
    accumulate: str | None,
    sample: int | None,
    bias: Any = None,
    scale: Any = None,
    ops: Mapping[str, str | Function | None] | None = None,
) -> Expected:
    wide = x.dtype == np.float64 and problem.dtype == "fp32"
    stored = "fp64" if wide else problem.dtype
    out_dtype = "fp64" if wide and isinstance(problem.out_dtype, fields.Implied) else str(problem.out_dtype)
    sums = type_name(accumulate or ("fp64" if wide else "fp32"))
    if stored != "int8":
        fields.choice("accumulate", sums, ("fp16", "bf16", "fp32", "fp64"))
    elif accumulate is not None:
        fields.choice("accumulate for int8", sums, ("int32",))

    input_op, weight_op, output_op = ((ops or {}).get(name) for name in _OPS)
    operand_error = 0.0
    if stored != "int8":
        rounding_step = max(2.0 ** (1 - FLOATS[stored].precision), _LEAST_OPERAND_ERROR)
        operand_error = rounding_step * sum(op is not None for op in (input_op, weight_op))

    epilogue = Epilogue(out_dtype)
    if isinstance(problem, ConvProblem):
        product = products.conv_product(problem, x, w)
        epilogue = Epilogue(
            out_dtype,
            problem.rounding,
            _per_channel("scale", scale, problem.scaled, problem.k, wide),
            _per_channel("bias", bias, problem.bias, problem.k, wide),
            problem.activation,
            None if output_op is None else as_function(output_op),
        )
    elif bias is not None or scale is not None:
        raise ProblemError("only a convolution takes a bias or a scale")
    elif isinstance(problem, ShiftProblem):
        product = products.shift_product(problem, x, w)
    else:
        assert isinstance(problem, GemmProblem)
        product = products.gemm_product(problem, x, w)

    arithmetic = Arithmetic(stored if wide and problem.math != "tf32" else problem.math, sums, operand_error)
    widen = _widener(input_op, stored), _widener(weight_op, stored)
    count = None if sample is None else fields.integer("sample", sample)
    return evaluate(product, problem.y_shape, arithmetic, epilogue, widen, count)


def expect(
    problem: Problem,
    x: Any,
    w: Any,
    *,
    bias: Any = None,
    scale: Any = None,
    accumulate: str | None = None,
    sample: int | None = None,
) -> Expected:
    """What a plan for `problem` should write, given these arguments."""
    x, w = host_array(x), host_array(w)
    for name, array, shape in (("x", x, problem.x_shape), ("w", w, problem.w_shape)):
        if array.shape != shape or type_name(array.dtype) != problem.dtype:
            raise ProblemError(f"{name} must be {problem.dtype} of shape {shape}, got {array.dtype} of {array.shape}")
    return _expect(
        problem, x, w, accumulate, sample, bias, scale, {name: getattr(problem, name, None) for name in _OPS}
    )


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
    activation: str | None = None,
    precision: str | None = None,
    out_dtype: Any = None,
    scale: Any = None,
    rounding: str = "even",
    vector: int = 1,
    filter_layout: str | None = None,
    input_op: str | Function | None = None,
    weight_op: str | Function | None = None,
    output_op: str | Function | None = None,
    algorithm: str | None = None,
    device: Any = None,
    stream: Any = None,
    accumulate: str | None = None,
    sample: int | None = None,
) -> Expected:
    """The reference for `rawconv.conv`.

    `accumulate` is the type in which the kernel under test keeps its sums, fp32 by default; it changes only the bound.
    `sample` limits the work to about that many outputs, which include the borders and the first and last tiles.
    """
    given = locals()
    options = {name: given[name] for name in calls.CONV_OPTIONS}
    ops = {name: options.pop(name) for name in _OPS}  # a problem holds no Python functions
    x, w = host_array(x), host_array(w)
    problem = calls.conv_problem(
        x.shape, w.shape, dtype=_stored_type(x, w), bias=bias is not None, scaled=scale is not None, **options
    )
    return _expect(problem, x, w, accumulate, sample, bias, scale, ops)


def shift_conv(
    x: Any,
    w: Any,
    shift_h: Any,
    shift_w: Any,
    border: str = "zero",
    *,
    out_dtype: Any = None,
    device: Any = None,
    stream: Any = None,
    accumulate: str | None = None,
    sample: int | None = None,
) -> Expected:
    """The reference for `rawconv.shift_conv`."""
    x, w = host_array(x), host_array(w)
    shifts = host_array(shift_h), host_array(shift_w)
    problem = calls.shift_problem(
        x.shape, w.shape, *shifts, border=border, dtype=_stored_type(x, w), out_dtype=out_dtype
    )
    return _expect(problem, x, w, accumulate, sample)


def gemm(
    a: Any,
    b: Any,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    precision: str | None = None,
    out_dtype: Any = None,
    device: Any = None,
    stream: Any = None,
    accumulate: str | None = None,
    sample: int | None = None,
) -> Expected:
    """The reference for `rawconv.gemm`."""
    a, b = host_array(a), host_array(b)
    dtype = _stored_type(a, b, "a and b")
    problem = calls.gemm_problem(
        a.shape, b.shape, trans_a, trans_b, dtype=dtype, precision=precision, out_dtype=out_dtype
    )
    return _expect(problem, a, b, accumulate, sample)

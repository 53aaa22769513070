"""The references, with the same keywords as the operations.

`algorithm` and `stream` are taken so that one dict of options serves both. `device` may only widen the bound.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rawconv.errors import ProblemError
from rawconv.numerics.order import Order
from rawconv.numerics.rounding import Floats, round_to
from rawconv.numerics.types import FLOATS, type_name
from rawconv.problems import calls, fields
from rawconv.problems.base import Problem
from rawconv.problems.conv import ConvProblem
from rawconv.problems.gemm import GemmProblem
from rawconv.problems.operands import Operand
from rawconv.problems.shift import ShiftProblem
from rawconv.reference import gradients, products
from rawconv.reference.arrays import host_array
from rawconv.reference.epilogue import Epilogue
from rawconv.reference.evaluation import Task, Widen, widen
from rawconv.reference.expected import Expected
from rawconv.reference.expressions import Function, as_function
from rawconv.reference.products import Array, Product
from rawconv.reference.sums import Arithmetic, sums_type

_OPS = ("input_op", "weight_op", "output_op")
_EPILOGUE_ARRAYS = {"bias": "bias", "scale": "scaled", "residual": "residual"}  # and the field that announces each
_CONV_PRODUCTS: dict[str, Callable[[ConvProblem, Array, Array], Product]] = {
    "forward": products.conv_product,
    "data": gradients.data_product,
    "weights": gradients.weights_product,
}
_LEAST_OPERAND_ERROR = 2.0**-20  # of a device's fp32 functions


def _stored_type(x: Array, w: Array, names: str = "x and w") -> str:
    """The problem's type. Problems have no float64, but the references take it."""
    return "fp32" if x.dtype == w.dtype == np.float64 else calls.common_type(x.dtype, w.dtype, names)


def _per_channel(name: str, values: Any, k: int, wide: bool) -> Floats | None:
    if values is None:
        return None
    calls.refuse_flag(name, values)
    host = host_array(values)
    calls.check_per_channel(name, host.shape, k)
    return np.broadcast_to(host.astype(np.float64 if wide else np.float32).astype(np.float64).reshape(-1), k)


def _widener(op: str | Function | None, stored: str) -> Widen:
    if op is None:
        return widen
    function = as_function(op)
    held = "fp64" if stored == "fp64" else "fp32"
    return lambda values: round_to(round_to(function(values.astype(np.float64)), held), stored).astype(np.float64)


def _product(problem: Problem, first: Array, second: Array) -> Product:
    """Of the problem's two factors, in the order of its operands."""
    if isinstance(problem, ShiftProblem):
        return products.shift_product(problem, first, second)
    if isinstance(problem, GemmProblem):
        return products.gemm_product(problem, first, second)
    assert isinstance(problem, ConvProblem)
    return _CONV_PRODUCTS[problem.direction](problem, first, second)


def _residual(values: Any, product: Product, shape: tuple[int, ...]) -> Array | None:
    if values is None:
        return None
    host = host_array(values)
    if host.shape != shape:
        raise ProblemError(f"residual has shape {host.shape}, but the output {shape}")
    return product.by_position(host)


def _task(
    problem: Problem,
    first: Array,
    second: Array,
    accumulate: str | None,
    extras: Mapping[str, Any] | None = None,
) -> Task:
    """`extras` has the epilogue's arrays and the expressions, by name."""
    extras = extras or {}
    wide = first.dtype == np.float64 and problem.dtype == "fp32"
    stored = "fp64" if wide else problem.dtype
    out_dtype = "fp64" if wide and isinstance(problem.out_dtype, fields.Implied) else str(problem.out_dtype)
    math_type = stored if wide and problem.math != "tf32" else problem.math

    input_op, weight_op, output_op = (extras.get(name) for name in _OPS)
    operand_error = 0.0
    if stored != "int8":
        rounding_step = max(2.0 ** (1 - FLOATS[stored].precision), _LEAST_OPERAND_ERROR)
        operand_error = rounding_step * sum(op is not None for op in (input_op, weight_op))

    product, shape = _product(problem, first, second), problem.output.shape
    epilogue = Epilogue(
        out_dtype,
        problem.epilogue.rounding,
        _per_channel("scale", extras.get("scale"), problem.out_channels, wide),
        _per_channel("bias", extras.get("bias"), problem.out_channels, wide),
        problem.epilogue.activation,
        None if output_op is None else as_function(output_op),
        _residual(extras.get("residual"), product, shape),
    )
    arithmetic = Arithmetic(math_type, sums_type(accumulate, stored), operand_error)
    wideners = _widener(input_op, stored), _widener(weight_op, stored)
    types = (math_type, math_type) if input_op is None and weight_op is None else None
    return Task(product, shape, arithmetic, epilogue, wideners, types)


def _factor(operand: Operand, values: Any) -> Array:
    if values is None:
        raise ProblemError(f"the problem reads {operand.name}, but none came")
    array = host_array(values)
    if array.shape != operand.shape or type_name(array.dtype) != operand.dtype:
        raise ProblemError(
            f"{operand.name} must be {operand.dtype} of shape {operand.shape}, got {array.dtype} of {array.shape}"
        )
    return array


def _bias_gradient(problem: ConvProblem, y: Array) -> Expected:
    product, epilogue = gradients.bias_product(problem, y), Epilogue(problem.bias_dtype)
    return Task(product, (problem.k,), Arithmetic(problem.math), epilogue).expected()


def expect(
    problem: Any,
    x: Any = None,
    w: Any = None,
    y: Any = None,
    *,
    bias: Any = None,
    scale: Any = None,
    residual: Any = None,
    output: str | None = None,
    device: Any = None,
    accumulate: str | None = None,
    sample: int | None = None,
    hardware: Any = None,
    order: Order | None = None,
) -> Expected:
    """What a plan for `problem` should write, given these arguments. Those that it writes are not looked at.

    `output="bias"` asks for a weight gradient's second output, the gradient of the bias. Given a plan in
    place of a problem, it gives that plan's very bits.
    """
    if not isinstance(problem, Problem):
        if not hasattr(problem, "problem"):
            raise ProblemError(f"expected a problem or a plan, got {fields.quote(problem)}")
        problem, hardware = problem.problem, hardware or problem
    given = {"x": x, "w": w, "y": y, "bias": bias, "scale": scale, "residual": residual}
    roles = {operand.name: operand.role for operand in problem.operands}
    first, second = (_factor(operand, given[operand.name]) for operand in problem.inputs[:2])
    if output is not None:
        output = fields.choice("output", output, [operand.name for operand in problem.outputs])
    if output == "bias" and isinstance(problem, ConvProblem):
        return _bias_gradient(problem, second)
    extras = {name: given[name] for name in _EPILOGUE_ARRAYS if roles.get(name) != "output"}
    for name, values in extras.items():
        if values is not None and not isinstance(problem, ConvProblem):
            raise ProblemError("only a convolution takes a bias, a scale or a residual")
        if (wanted := name in roles) != (values is not None):
            raise ProblemError(
                f"the problem has {'a' if wanted else 'no'} {name}, but {'none' if wanted else 'one'} came"
            )
    ops = {name: getattr(problem, name, None) for name in _OPS}
    return _task(problem, first, second, accumulate, extras | ops).expected(sample, device, hardware, order)


def expect_all(
    problem: Problem, inputs: Mapping[str, Any], sample: int | None = None, device: Any = None
) -> dict[str, Expected]:
    """Each of the problem's outputs, by name."""
    return {
        output.name: expect(problem, **inputs, output=output.name, sample=sample, device=device)
        for output in problem.outputs
    }


def _convolution(describe: Callable[..., ConvProblem], given: Mapping[str, Any], *own_options: str) -> Task:
    """From the arguments of `conv` or `conv_transpose`."""
    # A problem holds no Python functions, so the expressions go round it.
    options = {name: given[name] for name in (*calls.CONV_OPTIONS, *own_options) if name not in _OPS}
    options |= {field: given[name] is not None for name, field in _EPILOGUE_ARRAYS.items()}
    x, w = host_array(given["x"]), host_array(given["w"])
    problem = describe(x.shape, w.shape, dtype=_stored_type(x, w), **options)
    factors = (x, w) if problem.direction == "forward" else (w, x)
    return _task(problem, *factors, given["accumulate"], given)


def conv_task(given: Mapping[str, Any]) -> Task:
    return _convolution(calls.conv_problem, given)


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
    input_op: str | Function | None = None,
    weight_op: str | Function | None = None,
    output_op: str | Function | None = None,
    algorithm: str | None = None,
    device: Any = None,
    stream: Any = None,
    accumulate: str | None = None,
    sample: int | None = None,
    hardware: Any = None,
    order: Order | None = None,
) -> Expected:
    """The reference for `rawconv.conv`.

    `accumulate` is the type in which the kernel under test keeps its sums, fp32 by default; it changes only the bound.
    `sample` limits the work to about that many outputs, which include the borders and the first and last tiles.
    `hardware` names a chip, and makes the values the bits that its cores give when they sum in `order`. A plan names
    both.
    """
    return conv_task(locals()).expected(sample, device, hardware, order)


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
    input_op: str | Function | None = None,
    weight_op: str | Function | None = None,
    output_op: str | Function | None = None,
    algorithm: str | None = None,
    device: Any = None,
    stream: Any = None,
    accumulate: str | None = None,
    sample: int | None = None,
    hardware: Any = None,
    order: Order | None = None,
) -> Expected:
    """The reference for `rawconv.conv_transpose`."""
    return _convolution(calls.conv_transpose_problem, locals(), "output_padding").expected(
        sample, device, hardware, order
    )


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
    hardware: Any = None,
    order: Order | None = None,
) -> Expected:
    """The reference for `rawconv.shift_conv`."""
    x, w = host_array(x), host_array(w)
    shifts = host_array(shift_h), host_array(shift_w)
    problem = calls.shift_problem(
        x.shape, w.shape, *shifts, border=border, dtype=_stored_type(x, w), out_dtype=out_dtype
    )
    return _task(problem, x, w, accumulate).expected(sample, device, hardware, order)
